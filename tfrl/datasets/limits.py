"""How much a data set may ask of the machine. `docs/formats.md` states these limits."""

import functools
from typing import IO

from tfrl.base import machine
from tfrl.base.errors import DataError

MAX_BYTES = 64 << 30  # Of all arrays together.
MAX_LINE = 256 << 20  # Characters in a line, or in a JSON document that spans lines.
MAX_DEPTH = 16  # Dicts and tuples inside one another.
MAX_CATEGORIES = 65_536  # Different texts in a column.
MAX_EXPANSION = 200  # Times its own size that a compressed file may become ...
FREE_EXPANSION = 256 << 20  # ... once it is past this many bytes.
CHUNK_ROWS = 4096  # Rows parsed at a time, which bounds the memory that parsing takes.
_memory = functools.cache(machine.memory)


def require_room(size: int, place: str) -> None:
    if size > (most := min(MAX_BYTES, _memory() // 2)):
        raise DataError(
            f"{place}: the data takes more than {most / 2**30:.1f} GiB. The limit is half of the "
            f"machine's memory, and {MAX_BYTES >> 30} GiB at most. Load fewer files."
        )


def read_line(file: IO[str], name: str) -> str:
    if len(line := file.readline(MAX_LINE + 1)) > MAX_LINE:
        raise DataError(f"{name} has a line longer than the limit of {MAX_LINE >> 20} MiB.")
    return line


class Budget:
    """Counts what one file expands to, and refuses it when that is too much."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.limit = self.left = max(FREE_EXPANSION, MAX_EXPANSION * size)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise DataError(
                f"{self.name} expands to more than {self.limit >> 20} MiB. The limit is "
                f"{MAX_EXPANSION} times a file's size, or {FREE_EXPANSION >> 20} MiB if that is "
                "more. If the file is sound, store it without compression."
            )
