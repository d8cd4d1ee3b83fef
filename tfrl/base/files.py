"""Writing files so that a crash leaves either the old contents or the new, and reading them."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tfrl.base.errors import CheckpointError, ConfigError

PARTIAL = ".partial"


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    """Turns a failure to write into an error that says where and why."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {what}: {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_directory(path.parent)


def write_text(path: Path, text: str) -> None:
    with writing(path), replacing(path) as file:
        file.write(text.encode())


def sync_directory(path: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can open a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_at_most(path: Path, limit: int) -> bytes:
    """Raises a `ValueError`, which the caller words as damage."""
    if _regular(path).stat().st_size > limit:
        raise ValueError(f"{path.name} is larger than the limit of {limit:,} bytes")
    return path.read_bytes()


def digest(path: Path) -> str:
    with _regular(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _regular(path: Path) -> Path:
    if path.exists() and not path.is_file():  # A pipe or a device might never end.
        raise ValueError(f"{path.name} is not a regular file")
    return path


def numbered(directory: Path) -> list[Path]:
    """The subdirectories whose names are numbers, lowest first."""
    found = directory.iterdir() if directory.is_dir() else ()
    return sorted(
        (p for p in found if p.name.isdecimal() and p.is_dir()), key=lambda p: int(p.name)
    )


def require_writable(directory: Path, setting: str) -> None:
    """Refuses, before any work is done, a directory that could not be made or written."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ConfigError(f"`{setting}` is {directory}, but {nearest} is not a writable directory.")
