"""Finds the files of a data set, and hands each to the reader that its content calls for."""

import contextlib
import glob
import gzip
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tfrl.base.encoding import open_text
from tfrl.base.errors import DataError, Error
from tfrl.datasets import columns, limits
from tfrl.datasets.columns import Chunk
from tfrl.datasets.readers import arrays, decisions, json_lines, minari_sets
from tfrl.datasets.table import Table

File = tuple[str, Iterator[Any]]  # Of chunks, or of one part of a decision log.

# What lies beside data in a folder or an archive, and is not data.
_CLUTTER = re.compile(
    r"(.*/)?([._][^/]*(/.*)?|(readme|licen[cs]e)[^/]*|[^/]*\.(md|crc)|thumbs\.db|desktop\.ini"
    r"|namespace_metadata\.json)",
    re.IGNORECASE,
)
_UNREAD = {
    b"\x80": "a pickle, which tfrl never opens since it can run code. If you trust it, load it "
    "yourself and pass its arrays to tfrl.Episodes.from_arrays",
    b"\x93NUMPY": "a single NumPy array. Save observations, actions and rewards with numpy.savez",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data",
}


def read(patterns: list[str], table: Table) -> None:
    parts: list[decisions.Part] = []
    for path in [path for pattern in patterns for path in _find(pattern)]:
        with _naming_errors(str(path)):
            for name, chunks in _open_path(path, table.given):
                table.file_starts.append(table.rows)
                with _naming_errors(name):
                    for chunk in chunks:
                        if isinstance(chunk, decisions.Part):
                            parts.append(chunk)
                        else:
                            table.add(chunk)
    if parts and table.rows:
        raise DataError(
            f"{parts[0].name} is a decision log, which cannot be read together with other data, as "
            f"in {table.place(0)}. Train on one, and then on the other with `init_from`."
        )
    if parts:
        table.file_starts = [0]
        with _naming_errors(parts[0].name):
            table.add(decisions.Calls(parts).chunk())


def decisions_in(source: Any) -> decisions.Calls | None:
    """The calls of a path or a list of paths, if those are a decision log and nothing else."""
    if hasattr(source, "columns"):
        return None
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    parts: list[decisions.Part] = []
    for path in [path for pattern in patterns for path in _find(os.fspath(pattern))]:
        try:
            with _naming_errors(str(path)):
                found: list[Any] = [next(chunks, None) for _, chunks in _open_path(path, {})]
        except DataError:  # It may need `columns`. If not, `read` will say the same.
            return None
        parts += [x for x in found if isinstance(x, decisions.Part)]
        if not (found and all(isinstance(x, decisions.Part) for x in found)):
            return None
    with _naming_errors(parts[0].name):
        return decisions.Calls(parts)


def _open_path(path: Path, given: Any) -> Iterator[File]:
    if path.is_dir():
        yield str(path), minari_sets.read(path)
    else:
        with path.open("rb") as stream:
            yield from _open(
                str(path), stream, given, limits.Budget(str(path), path.stat().st_size)
            )


def _find(pattern: str) -> list[Path]:
    with _naming_errors(pattern):
        path = Path(pattern).expanduser()
        if not pattern:
            found = []
        elif path.exists():
            found = [path]
        elif (known := minari_sets.local_path(pattern)) is not None:
            found = [known]
        else:
            matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 - may be absolute.
            found = [Path(x) for x in matches if not _CLUTTER.fullmatch(Path(x).name)]
        if not found:
            raise DataError(f"No file or folder matches {pattern!r} (from {Path.cwd()}).")
        files = {file for each in found for file in _walk(each, frozenset())}
    if not files:
        raise DataError(f"{pattern} holds no data files.")
    return sorted(files, key=columns.natural_key)


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (folder := minari_sets.data_folder(path)) is not None:
        yield folder
    elif path.is_file():
        yield path
    elif not path.is_dir():
        raise DataError(f"{path} is a pipe, a device or a broken link. Give a file or a folder.")
    elif path.resolve() not in above:  # A link may lead back up.
        for child in path.iterdir():
            if not _CLUTTER.fullmatch(child.name):
                yield from _walk(child, above | {path.resolve()})


def _open(
    name: str, stream: IO[bytes], given: Any, budget: limits.Budget, depth: int = 0
) -> Iterator[File]:
    head = stream.read(4096)
    stream.seek(0)
    if depth > 3:
        raise DataError(f"{name} is archives within archives. Unpack it first.")
    if head.startswith(b"\x1f\x8b"):
        with gzip.open(stream) as inner:
            while block := inner.read(1 << 20):  # Measured first, as parsing is far slower.
                budget.spend(len(block))
            inner.seek(0)
            yield from _open(name, inner, given, budget, depth + 1)  # type: ignore[arg-type]
    elif head.startswith(b"PK\x03\x04"):
        yield from _open_zip(name, stream, given, budget, depth)
    elif head.startswith(b"\x89HDF"):
        yield name, arrays.read_hdf5(name, stream, given, budget)
    elif head.startswith(b"PAR1"):
        from tfrl.datasets.readers import arrow  # Arrow takes a while to load.

        yield name, arrow.read_parquet(name, stream, given, budget)
    else:
        for magic, what in _UNREAD.items():
            if head.startswith(magic):
                raise DataError(f"{name} is {what}.")
        yield name, _read_text(name, stream, given, budget)


def _open_zip(
    name: str, stream: IO[bytes], given: Any, budget: limits.Budget, depth: int
) -> Iterator[File]:
    with zipfile.ZipFile(stream) as archive:
        _check_index(archive, stream)
        budget.spend(sum(member.file_size for member in archive.infolist()))
        members = [x for x in archive.namelist() if not (x.endswith("/") or _CLUTTER.fullmatch(x))]
        if "[Content_Types].xml" in members:
            raise DataError(f"{name} is an Excel workbook. Save it as CSV.")
        if members and all(member.endswith(".npy") for member in members):
            yield name, arrays.read_npz(name, archive, given)
            return
        for member in sorted(members, key=columns.natural_key):
            with archive.open(member) as inner:
                yield from _open(f"{name}/{member}", inner, given, budget, depth + 1)


def _check_index(archive: zipfile.ZipFile, stream: IO[bytes]) -> None:
    """A zip's index has no checksum, and damage to it could hide a column or a whole file."""
    stream.seek(max(stream.seek(0, os.SEEK_END) - (1 << 17), 0))
    end_record = stream.read().rpartition(b"PK\x05\x06")[2]
    stated = int.from_bytes(end_record[6:8], "little")
    if stated not in (len(archive.infolist()) & 0xFFFF, 0xFFFF):  # The last means "too many".
        raise ValueError(f"its index lists {len(archive.infolist())} of {stated} files")
    for member in archive.infolist():
        archive.open(member).close()  # Compares the name with the one beside the data.


def _read_text(name: str, stream: IO[bytes], given: Any, budget: limits.Budget) -> Iterator[Chunk]:
    start = (file := open_text(stream)).read(1 << 14)
    file.seek(0)
    if not start.strip():
        raise DataError(f"{name} is empty.")
    if "\0" in start.partition("\n")[0]:
        raise DataError(
            f"{name} is in no format that tfrl reads. Those are Minari, JSON, CSV, Parquet, HDF5 "
            "and .npz, plain or in a zip or gzip file."
        )
    if re.match(r"(\s*(```|//).*\n)*\s*(\{|\[\s*([\[{\]]|$))", start):
        yield from json_lines.read(name, file, given, budget)
    else:
        from tfrl.datasets.readers import csv_rows  # Arrow takes a while to load.

        yield from csv_rows.read(name, file, given)


@contextlib.contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Libraries raise errors of every type on a damaged file."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        hint = "" if getattr(error, "filename", None) else " It may be cut off or damaged."
        reason = f"{type(error).__name__}: {str(error)[:300]}"
        raise DataError(f"{name} cannot be read ({reason}).{hint}") from error
