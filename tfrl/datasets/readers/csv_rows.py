"""CSV with a row for each step, as programs and spreadsheets write it. Arrow does the parsing."""

import contextlib
import csv
import functools
import logging
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfrl.base.errors import DataError
from tfrl.datasets import limits, mapping, values
from tfrl.datasets.columns import Chunk, lines_at
from tfrl.datasets.readers import arrow

_log = logging.getLogger("tfrl")
_HEADER_WITHIN = 50  # Lines: titles and notes may come first.
_BLOCK = 1 << 20  # Characters parsed at a time.
_NO_ROW = re.compile(r"[\s,;|\"]*|```\w*")
_TOTALS = re.compile(r"(?i)\W*(grand )?(total|sum)s?[\s\":]*[,;\t|]")


def read(name: str, file: IO[str], columns: dict[str, Any]) -> Iterator[Chunk]:
    head = [limits.read_line(file, name).removeprefix("\ufeff") for _ in range(_HEADER_WITHIN + 1)]
    at = max(range(_HEADER_WITHIN), key=lambda i: _likeness(head[i], columns))
    title, delimiter = head[at], _delimiter(head[at])
    titles = _cells(title.rstrip(f"{delimiter} \n"), delimiter)
    header, first = (
        [x or f"Unnamed: {i}" for i, x in enumerate(titles)],
        _cells(head[at + 1], delimiter),
    )
    roles = mapping.resolve(header, columns, f"{name}, line {at + 1}")
    width = len(header) if any(first[len(header) :]) else max(len(header), len(first))
    if _are_units(first, header.index(roles.sources["reward"])):
        _log.warning(f"{name}, line {at + 2} has no numbers: taken for units.")
        at += 1
    wanted = {str(header.index(x)): x for x in [*mapping.listed(roles.sources), *roles.watched]}
    keys = {title: key for key, title in wanted.items()}
    numeric = set(mapping.listed(roles.sources)) - set(roles.as_text)
    mark, line = "", at + 2  # The decimal mark, once it is known.
    for text in _blocks(name, "".join(head[at + 1 :]), file):
        text = text.replace("\ufeff", "").replace(title, "\n")  # Joining files repeats both.
        text = text.replace("\0", "") if "\0" in text else text  # Some exports pad text with it.
        if delimiter == " " or f"{delimiter} " in title:
            text = re.sub(f"(?m)(^|{re.escape(delimiter)}) +", r"\1", text)
        parse = functools.partial(_parse, name, text, line, delimiter, width, wanted, roles.as_text)
        table, lines, line = parse(mark)
        if not mark and (mark := _decimal_mark([table[keys[x]] for x in numeric])) == ",":
            table, lines, line = parse(mark)
        if len(table):
            get = functools.partial(_column, table, keys, mark)
            yield Chunk(roles, get, lines_at(name, lines))


def _delimiter(line: str) -> str:
    return delimiter if (delimiter := max(",;\t|", key=line.count)) in line else " "


def _cells(line: str, delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):  # A cell that is too long for a header.
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(rows, [])]
    return []


def _likeness(line: str, columns: dict[str, Any]) -> tuple[int, int]:
    """How much a line is like a header: its roles, and then its words."""
    words = [cell for cell in _cells(line, _delimiter(line))[:1000] if cell[:1].isalpha()]
    roles = {mapping.role_of(cell, columns) for cell in words} - {None}
    return len(roles) * (len(roles) > 1), len(words) * (_delimiter(line) != " ")


def _are_units(cells: list[str], reward: int) -> bool:
    """Whether a row has no number, and no reward or gap in its place."""
    if len(cells) <= reward or any(re.search(r"(?<![\w^/])\d", cell) for cell in cells):
        return False
    is_gap = cells[reward] not in ("", "-") and values.MISSING.fullmatch(cells[reward])
    return any(cells) and not is_gap and cells[reward].lower() not in values.WORDS


def _blocks(name: str, text: str, file: IO[str]) -> Iterator[str]:
    while text := text + file.read(_BLOCK) + limits.read_line(file, name):
        while '"' in text and text.count('"') % 2 and len(text) < limits.MAX_LINE:  # In a cell.
            if not (more := file.read(len(text)) + limits.read_line(file, name)):
                break
            text += more
        if _TOTALS.match(text[-1 << 16 :].rstrip().rpartition("\n")[2]):
            raise DataError(f"{name} has a row of totals. Remove it.")
        yield text
        text = ""


def _parse(
    name: str, text: str, line: int, delimiter: str, width: int, wanted: Any, texts: Any, mark: str
) -> tuple[Any, Any, int]:
    """The `wanted` columns, the line of each row, and the number of the next line."""
    odd: list[Any] = []
    # Arrow cannot hand over a row that is not UTF-8, so other encodings' bytes are spelt out.
    data, keys = text.encode(errors="backslashreplace"), [str(i) for i in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=keys),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values='"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: odd.append(row) or "skip",  # type: ignore[func-returns-value]
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types={key: pa.string() for key in wanted if wanted[key] in texts},
            decimal_point=mark or ".",
            null_values=[""],
            strings_can_be_null=True,
            include_columns=list(wanted),
        ),
        pa.system_memory_pool(),
    )
    for row in (row for row in odd if not _NO_ROW.fullmatch(row.text)):
        raise DataError(
            f"{name}, line {line + row.number - 1} has {row.actual_columns} cells, but the "
            f"header has {width}. If the file was cut off there, remove that line."
        )
    lines: Any = range(line, after := line + len(table) + len(odd))
    lines = np.delete(lines, [row.number - 1 for row in odd]) if odd else lines
    if all(column.null_count for column in table.columns):
        filled = functools.reduce(pc.or_, map(pc.is_valid, table.columns))
        table, lines = table.filter(filled), np.asarray(lines)[filled.to_numpy()]
    return table, lines, after


def _decimal_mark(columns: list[Any]) -> str:
    """The one that the numbers show, if any do."""
    texts = [column for column in columns if column.type == pa.string()]
    for mark, form in (",", values.DECIMAL_COMMA), (".", r"[-+ ]*[\d,]*\.\d+ *"):
        if any(pc.any(pc.match_substring_regex(x, f"^(?:{form})$")).as_py() for x in texts):
            return mark
    return "." * any(column.type == pa.float64() for column in columns)


def _column(table: Any, keys: dict[str, str], mark: str, title: str) -> Any:
    found = arrow.values_of(table[keys[title]].combine_chunks(), title, mark)
    return values.narrow(found) if isinstance(found, np.ndarray) else found
