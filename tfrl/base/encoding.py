"""Bytes as text, for configs and data alike."""

import io
import json
from typing import IO


def open_text(stream: IO[bytes], errors: str = "surrogateescape") -> io.TextIOWrapper:
    """Reads UTF-8, UTF-16 or UTF-32, with any line ends.

    A byte of any other encoding stays marked, to be refused only where it matters.
    """
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors)  # type: ignore[attr-defined]
