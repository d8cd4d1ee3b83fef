"""A column's values as arrays: numbers, categories, ids or times. A missing number is NaN."""

import contextlib
import dataclasses
import datetime
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NoReturn

import numpy as np

from tfrl.base.errors import DataError, suggest
from tfrl.datasets import limits, mapping, printed
from tfrl.datasets.columns import Text, Tree, Vector, Where, array_of, count_rows, natural_key
from tfrl.specs.names import match_key

WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}
MISSING = re.compile(r"(?i)|[-?.]|#[A-Z/0]+[!?]?|n/?a|<na>|na[nt]|nil|none|null|missing")
_BLANK = {"", "nan", "<na>", "n/a", "#n/a", "nat"}  # Among text, "none" may be a category.
# Numbers whose decimal mark can only be a comma: 0,125 and 12,5 and 1.234,567, but not 1,234.
DECIMAL_COMMA = r"[^\w(\[]*((0|\d{4,}|\d+[. ][\d. ]+),\d+|\d*,(\d{1,2}|\d{4,}|\d+[eE].\d*))\s*"
_AMOUNT = re.compile(r"\W*\d[\d.,' ]*\W*( \w+)?|\S{0,3} ?\d+[.,]\d+\S{0,5}")  # $5, (2), 1.5kg
_DAYS = "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%b %d, %Y"
DATES = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")]  # Only proposed.
_NESTED = list, tuple, np.ndarray, Mapping
_LIST_THEM = "list the column's values under `categories` in `columns`"


class Parser:
    """Reads the columns of one data set, and remembers which are text and which are numbers."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._given, self._text = columns, list(columns.get("categories", ()))
        self._numbers = set[str]()
        self.where: Where = str

    def _refuse(self, row: Any, label: str, problem: str) -> NoReturn:
        raise DataError(f"{self.where(int(row))}: {label} {problem}.")

    def _refuse_cell(self, text: Text, index: int, problem: str) -> NoReturn:
        cell = text.names[index].strip()[:60]
        self._refuse(np.argmax(text.array == index), text.column, f"is {cell!r}, {problem}")

    def gather(self, source: Any, get: Any, keep: Any = dict) -> Tree:
        """The columns of a role. `keep` chooses among the keys of a dict."""
        if isinstance(source, str):
            return self.tree(get(source), source, keep)
        if isinstance(source, dict):
            parts = {key: self.gather(x, get) for key, x in keep(source).items()}
            return {key: x.array if isinstance(x, Vector) else x for key, x in parts.items()}
        is_numbered = isinstance(source, mapping.Parts)
        names = source if is_numbered else keep(dict.fromkeys(source))
        parts = {name: self.tree(get(name), name) for name in names}
        shapes = [x.shape[1:] if isinstance(x, np.ndarray) else None for x in parts.values()]
        count_rows(parts, self.where)
        if is_numbered and None not in shapes and len(set(shapes)) == 1:
            return np.stack(list(parts.values()), 1)
        if any(shape is None or len(shape) > 1 for shape in shapes):
            return parts
        names = [name for name, x in parts.items() for _ in range(x[:1].size)]
        return Vector(np.column_stack(list(parts.values())), names)

    def tree(self, values: Any, label: str, keep: Any = dict, depth: int = 0) -> Tree:
        """One column as `[rows, ...]` arrays."""
        if depth > limits.MAX_DEPTH:
            self._refuse(0, label, f"is nested more than {limits.MAX_DEPTH} deep")
        if {type(name) for name in getattr(values, "columns", ())} == {str}:  # A data frame.
            if len(set(names := list(values.columns))) < len(names):
                self._refuse(0, label, f"has the columns {names}, but needs each name once")
            return self.gather(names, values.__getitem__, keep)
        if isinstance(values, Mapping | tuple) and values:
            is_dict = isinstance(values, Mapping)
            pairs = keep(values).items() if is_dict else enumerate(values)
            parts = {k: self.tree(x, f"{label}[{k!r}]", depth=depth + 1) for k, x in pairs}
            return parts if is_dict else tuple(parts.values())
        if isinstance(values, Vector) or (isinstance(values, Text) and not values.column):
            return values
        is_text = match_key(label, self._text) in self._text
        if not isinstance(values, Text):
            with contextlib.suppress(ValueError):  # Ragged.
                if (
                    (array := np.asarray(values)).ndim
                    and array.dtype.kind in "biuf"
                    and not is_text
                ):
                    self._numbers.add(label)
                    return array
            if isinstance(values, str | bytes) or not isinstance(values, Sized) or not len(values):
                self._refuse(0, label, f"needs a value for each step, not {reprlib.repr(values)}")
            rows = values if isinstance(values, list) else np.asarray(values).tolist()
            if any(isinstance(row, _NESTED) for row in rows):
                return self.tree(self._transposed(rows, label, keep), label, depth=depth)
            values = as_text(rows, label)
        if not is_text:
            found = [self._value(values, index) for index in range(len(values.names))]
            if any(isinstance(x, _NESTED) for x in found):
                return self.tree([found[i] for i in values.array.tolist()], label, keep, depth)
            odd = [index for index, x in enumerate(found) if isinstance(x, str)]
            if has_numbers := any(isinstance(x, float) and x == x for x in found):
                self._numbers.add(label)
            # Until a number shows up, a word such as "none" is a category.
            has_words = any(x.isalpha() and x.lower() not in WORDS for x in _tidied(values.names))
            if not odd and (label in self._numbers or not has_words):
                return narrow(np.array(found, float))[values.array]
            if has_numbers or (odd and all(_AMOUNT.fullmatch(found[index]) for index in odd)):
                self._refuse_cell(
                    values, odd[0], f"not a plain number. Correct it, or {_LIST_THEM}"
                )
            self._text.append(label)
        return Text(values.array, _tidied(values.names), label)

    def _transposed(self, rows: list[Any], label: str, keep: Any) -> Any:
        """From a dict, a tuple of unlike things or a vector in each row, to the same of columns."""
        first: Any = next(row for row in rows if isinstance(row, _NESTED))
        is_dict, sizes = (
            isinstance(first, Mapping),
            {len(x) if isinstance(x, _NESTED) else -1 for x in first},
        )
        is_mixed = len(sizes) > 1 or any(isinstance(x, Mapping) for x in first)
        keys = list(keep(first) if is_dict else range(len(first) * is_mixed))
        found: list[Any] = []
        for row in rows:
            with contextlib.suppress(LookupError, OverflowError, TypeError, ValueError):
                if not isinstance(row, _NESTED) and (row is None or MISSING.fullmatch(str(row))):
                    found.append([None] * len(keys) if keys else np.full(np.shape(first), np.nan))
                    continue
                if keys and len(keep(row) if is_dict else row) == len(keys):
                    found.append([row[key] for key in keys])
                    continue
                if not keys and (array := np.array(row, float)).shape == np.shape(first):
                    found.append(array)
                    continue
            like = "numbers" if row is first else f"shaped like {reprlib.repr(first)}"
            self._refuse(len(found), label, f"is {reprlib.repr(row)}, but must be {like}")
        if not keys:
            return np.stack(found)
        parts = map(list, zip(*found, strict=True))
        return dict(zip(keys, parts, strict=True)) if is_dict else tuple(parts)

    def _value(self, text: Text, index: int) -> Any:
        """A float, an int for a word such as `true`, lists and dicts, or else the text."""
        cell = (
            unicodedata.normalize("NFKC", text.names[index]).replace("\N{MINUS SIGN}", "-").strip()
        )
        mark = text.decimal_mark or "," * bool(re.fullmatch(DECIMAL_COMMA, cell))
        if MISSING.fullmatch(cell) or cell.lower() in WORDS:
            return WORDS.get(cell.lower(), np.nan)
        if printed.is_printed(cell) and not (mark == "," and re.fullmatch(r"\([\d.,]+\)", cell)):
            try:
                return printed.parse(cell)
            except ValueError as error:
                self._refuse_cell(text, index, str(error))
        digits, between = cell, {",": "[. ']", ".": "[, ']", "": "[ ']"}[mark]
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+([.,]\d*)?", cell):
            digits = re.sub(between, "", cell)
        if mark != "." and re.fullmatch(r"[-+]?\d*\.\d+" if mark else r"[-+]?\d+,\d{3}", digits):
            self._refuse_cell(
                text,
                index,
                "whose mark may be for decimals or thousands. Use one decimal mark, and no other",
            )
        with contextlib.suppress(ValueError):  # Python would take 1_2 for twelve.
            return float((digits.replace(",", ".") if mark == "," else digits).replace("_", "?"))
        return cell

    def number(self, values: Any, label: str) -> np.ndarray:
        if isinstance(column := self.tree(values, label), Text):
            self._refuse_cell(column, column.names.index(max(column.names)), "not a number")
        if not isinstance(column := array_of(column), np.ndarray) or column.size != len(column):
            self._refuse(0, label, "must be one number for each step")
        return column.reshape(-1)

    def flag(self, values: Any, label: str) -> np.ndarray:
        has_rows = isinstance(values, Iterable) and not isinstance(values, Mapping)
        if has_rows and isinstance(next(iter(values), 0), str | bytes):
            values = as_text(values, label)
        if isinstance(values, Text):
            names = [{"y": "yes", "n": "no"}.get(x.strip().lower(), x) for x in values.names]
            values = dataclasses.replace(values, names=names)
        column = self.number(values, label)
        for row in np.flatnonzero((column != 0) & (column != 1) & (column == column))[:1]:
            problem = "but must be true, false, 1 or 0. If it is no flag, put it under `ignore`"
            self._refuse(row, label, f"is {column[row]:g}, {problem} in `columns`")
        return narrow(1 - column if isinstance(label, mapping.Not) else column)

    def time(self, values: Any, label: str, form: str | None) -> tuple[str, np.ndarray]:
        """Whether it holds a "number" or a "date", and the values, with dates in microseconds."""
        if not isinstance(values, Text):
            if (array := np.asarray(values)).dtype.kind in "mM":
                array = array.astype(f"{array.dtype.kind}8[us]")
                return "date", np.where(np.isnat(array), np.nan, array.view(np.int64))
            if array.dtype.kind in "biuf":
                return "number", self.number(array, label)
            values = as_text(array.tolist(), label)
        cells = ["" if MISSING.fullmatch(cell.strip()) else cell.strip() for cell in values.names]
        if not isinstance(self._value(values, cells.index(max(cells))), str):
            return "number", self.number(values, label)
        times = np.full(len(cells), np.nan)
        for index in np.flatnonzero(cells).tolist():
            try:
                times[index] = _microseconds(cells[index], form)
            except ValueError:
                if not form and (fits := [x for x in DATES if _all_parse(cells, x)]):
                    reason = f"{self.where(0)}: {label} has dates like {' or '.join(fits)}."
                    raise mapping.DoubtError(
                        [reason], self._given | {"time_format": fits[0]}
                    ) from None
                like = f"not a number or a date like {form or '2024-01-31 18:30'}"
                self._refuse_cell(
                    values, index, f"{like}. Correct it, or give `time_format` in `columns`"
                )
        return "date", times[values.array]

    def ids(self, values: Any, label: str) -> Text:
        if isinstance(values, list) and set(map(type, values)) != {int}:
            values = as_text(values, label)
        elif not isinstance(values, Text):
            array = np.asarray(values, object if isinstance(values, list) else None)
            if array.size != len(array):
                self._refuse(0, label, "must hold one id for each step")
            changes, array = np.ones(len(array), bool), array.ravel()
            with contextlib.suppress(TypeError):  # pandas' NA cannot be compared.
                changes[1:] = array[1:] != array[:-1]
            firsts = as_text(array[changes].tolist(), label)
            values = Text(firsts.array[np.cumsum(changes) - 1], firsts.names, label)
        if "" in (names := [name.removesuffix(".0") for name in _tidied(values.names)]):
            self._refuse_cell(values, names.index(""), "so the episode id is missing")
        return Text(values.array, names, label)


def _tidied(cells: list[str]) -> list[str]:
    names = (unicodedata.normalize("NFC", cell).strip() for cell in cells)
    return ["" if name.lower() in _BLANK else name for name in names]


def _all_parse(cells: list[str], form: str) -> bool:
    with contextlib.suppress(ValueError):
        return all(_microseconds(cell, form) is not None for cell in cells if cell)
    return False


def _microseconds(cell: str, form: str | None) -> int:
    kind = datetime.datetime
    iso = cell.replace("/", "-").replace(" UTC", "Z") + "-01" * (len(cell) == 7)
    found = kind.strptime(cell, form) if form else kind.fromisoformat(iso)
    return round(found.replace(tzinfo=found.tzinfo or datetime.UTC).timestamp() * 1e6)


def as_text(rows: Any, label: str) -> Text:
    index: dict[str, int] = {}
    cells = (x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in rows)
    codes = [index.setdefault("" if x is None else str(x), len(index)) for x in cells]
    return Text(np.array(codes, np.int32), list(index), label)


def narrow(array: np.ndarray) -> np.ndarray:
    """Whole numbers as small integers. A spreadsheet does not keep 1.0 apart from 1."""
    is_whole = array.dtype.kind == "i" or (
        array.dtype.kind == "f" and (array == array.round()).all()
    )
    if not is_whole or (most := max(array.max(initial=0), -float(array.min(initial=0)))) >= 2**24:
        return array
    return array.astype(np.int8 if most < 128 else np.int32)


def spelling(name: str) -> str:
    """What is the same however a word was typed."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def in_order(leaf: Any, categories: dict[str, list[str]], place: Where) -> Any:
    """A whole column of text, numbered as `categories` says, or else sorted and added to them."""
    if not (isinstance(leaf, Text) and leaf.column):
        return leaf
    given = mapping.listed(categories.get(key := match_key(leaf.column, categories)))
    names = categories[key] = given or sorted(leaf.names, key=natural_key)
    codes, spellings = {name: code for code, name in enumerate(names)}, dict[str, str]()
    for index, name in enumerate(leaf.names):
        other = spellings.setdefault(spelling(name), name)
        if re.search(r"[\udc80-\udcff]|\\udc[89a-f]", name):
            problem = "which is not UTF-8. Save the file as UTF-8."
        elif name not in codes:
            problem = f"which is not among its categories. {suggest(name, names)}"
        elif other != name and not given:
            problem = f"but is {other!r} elsewhere. Spell them alike, or {_LIST_THEM}."
        elif index == limits.MAX_CATEGORIES:
            problem = f"which is past the limit of {limits.MAX_CATEGORIES:,} categories."
        else:
            continue
        row = int(np.argmax(leaf.array == index))
        raise DataError(f"{place(row)}: {leaf.column} is {name!r}, {problem}")
    array = np.array([*map(codes.get, leaf.names), -1], np.int32)[leaf.array]
    return Text(array, names, "" if given else leaf.column)
