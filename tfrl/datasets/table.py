"""Joins the chunks that readers give into arrays for each role, in the order of the files."""

import bisect
import contextlib
import dataclasses
import functools
import operator
from typing import Any

import numpy as np

from tfrl.base.errors import DataError
from tfrl.configs.logs import ROLES
from tfrl.datasets import columns, limits, mapping, unused
from tfrl.datasets.columns import Chunk, Named, Text, Tree, Vector, array_of, leaves, map_leaves
from tfrl.datasets.fitting import aligned, require_supported
from tfrl.datasets.ignoring import KeyFilter
from tfrl.datasets.ordering import FLAG_OF
from tfrl.datasets.values import Parser


class _Column:
    """An array of unknown length. A bytearray grows in place, so it takes little extra memory."""

    def __init__(self, fill: float = np.nan) -> None:
        self._data, self.rows, self._fill = bytearray(), 0, fill
        self._dtype, self._codes = np.dtype(bool), dict[str, int]()
        self._like: Any = np.zeros(0)

    def put(self, at: int, leaf: Any, place: str) -> None:
        """Rows that were left out before `at` become gaps. `place` names the column too."""
        if not self.rows:
            self._like = columns.take(leaf, [])
        now, before = (
            "text" if isinstance(x, Text) else f"numbers of shape {[*array_of(x).shape[1:]]}"
            for x in (leaf, self._like)
        )
        if now != before:
            fix = " List its values under `categories` in `columns`." * ("text" in (now, before))
            raise DataError(f"{place} holds {now}, but held {before} before.{fix}")
        array, codes = array_of(leaf), self._codes
        if isinstance(leaf, Text):
            numbers = [codes.setdefault(x, len(codes)) if x else -1 for x in leaf.names]
            array = np.array(numbers, np.int32)[array]
        elif isinstance(leaf, Vector) and isinstance(self._like, Vector):
            array = aligned(leaf, self._like.names, place)
        self._pad(at)
        self._append(array)

    def _pad(self, size: int) -> None:
        fill = np.int32(-1) if isinstance(self._like, Text) else np.float32(self._fill)
        if size > self.rows:
            self._append(np.full((size - self.rows, *array_of(self._like).shape[1:]), fill))

    def _append(self, rows: np.ndarray) -> None:
        dtype = np.promote_types(self._dtype, rows.dtype)
        if dtype.kind == "f" and np.float64 not in (self._dtype, rows.dtype):
            dtype = np.dtype(np.float32)
        if dtype != self._dtype:  # Whole numbers at first, and fractions later, say.
            self._data = bytearray(np.frombuffer(self._data, self._dtype).astype(dtype).data)
        self._data += np.ascontiguousarray(rows, dtype).data
        self._dtype, self.rows = dtype, self.rows + len(rows)

    def get(self, size: int) -> Any:
        self._pad(size)
        like = self._like
        array = np.frombuffer(self._data, self._dtype).reshape(-1, *array_of(like).shape[1:])
        if not isinstance(like, Named):
            return array
        return dataclasses.replace(like, array=array, names=list(self._codes) or like.names)


class Table:
    """Takes the chunks of one file after another."""

    def __init__(self, given: dict[str, Any], keys: KeyFilter) -> None:
        self.given, self.keys, self._parser = given, keys, Parser(given)
        self.rows, self._bytes, self.file_starts = 0, 0, list[int]()
        self.roles: dict[str, str] = {}  # Of every column that was met.
        self.sources: dict[str, Any] = {}  # Of every role.
        self.declared: columns.Declared = (None, None)
        self.kinds: dict[
            str, str | None
        ] = {}  # Of the time, and of unused columns that may matter.
        self._trees: dict[Any, Tree] = {}  # By role, or by ("unused", name).
        self._finals: list[tuple[np.ndarray, Tree]] = []
        self._places: list[tuple[int, columns.Where]] = []
        self._stated: Any = None

    def place(self, row: int) -> str:
        first, where = self._places[bisect.bisect_right(self._places, row, key=lambda x: x[0]) - 1]
        return where(int(row - first))

    def add(self, chunk: Chunk) -> None:
        self._describe(chunk)
        self._parser.where, get = chunk.where, functools.cache(chunk.get)
        sources = chunk.roles.sources
        found = {
            role: self._read(role, sources[role], get)
            for role in sources
            if role != "next_obs" and sources[role] is not True
        }
        if not (size := columns.count_rows(found, chunk.where)):
            return
        if not all(array_of(x).size for x in leaves(found)):
            raise DataError(f"{chunk.where(0)}: an observation, action or reward is empty.")
        self._places.append((self.rows, chunk.where))
        if twins := sources.get("next_obs"):
            after = self._read("obs", sources["obs"], lambda name: get(twins[name]))
            columns.count_rows({"obs": found["obs"], "next_obs": after}, chunk.where)
            if isinstance(after, Vector) and isinstance(now := found["obs"], Vector):
                after = aligned(after, now.names, chunk.where(0), may_rename=True)
            rows = np.flatnonzero(_jumps(after, found["obs"]))
            self._finals.append((self.rows + rows, columns.take(after, rows)))
            found["has_next"] = np.ones(size, bool)
        elif chunk.finals and len(rows := chunk.finals[0]):
            after = self._read("obs", "obs", lambda _: chunk.finals[1])
            self._finals.append((self.rows + rows, after))
        for name in (name for name in chunk.roles.watched if self.kinds.get(name, True)):
            with contextlib.suppress(DataError):  # Then it is no column of steps.
                kind, values = unused.as_numbers(self._parser, get(name), name)
                matters = len(values) == size and unused.may_matter(name, values, self.given)
                if self.kinds.setdefault(name, kind if matters else None) and len(values) == size:
                    found["unused", name] = _exact(values)  # type: ignore[index]
        for role, tree in found.items():
            self._put(role, tree, self.rows, chunk.where(0))
        self.rows += size
        limits.require_room(self._bytes, chunk.where(0))

    def _describe(self, chunk: Chunk) -> None:
        sources, names, place = chunk.roles.sources, chunk.roles.names, chunk.where(0)
        if not names and (keys := [key for key in ROLES if key in self.given]):
            raise mapping.MisfitError(
                f"{place}: this format says itself what is what. Leave {keys} out of `columns`."
            )
        self.sources |= sources
        self.roles |= {name: "ignored" for name in names if name not in self.roles}
        for role, source in reversed(sources.items() if names else ()):
            source = self.keys.drop(source) if role == "obs" else source
            self.roles |= dict.fromkeys(mapping.listed(source), role)
        if chunk.declared is not self._stated:
            declared = self.keys.drop(chunk.declared[0]), chunk.declared[1]
            require_supported(declared, place)
            if self.rows and declared != self.declared:
                if not any(isinstance(x.get(0), Text) for x in leaves(self._trees["obs"])):
                    raise DataError(
                        f"{place} states the spaces {declared}, but {self.place(0)} states "
                        f"{self.declared}. Load data of one kind at a time."
                    )
                declared = None, None  # Each has its own categories.
            self._stated = chunk.declared
            self.declared = self.declared if declared == self.declared else declared

    def _read(self, role: str, source: Any, get: Any) -> Tree:
        parser, names = self._parser, mapping.listed(source)
        if role == "episode":
            return tuple(parser.ids(get(name), name) for name in names)
        if role == "time":
            self.kinds[source], time = parser.time(
                get(source), source, self.given.get("time_format")
            )
            return _exact(time)
        if role in FLAG_OF:
            return np.fmax.reduce([parser.flag(get(name), name) for name in names])
        if role.startswith("action_"):
            return parser.number(get(source), source).astype(float)
        if role == "reward":
            return _single(parser.number(get(source), source))
        return map_leaves(
            _single, parser.gather(source, get, self.keys.drop if role == "obs" else dict)
        )

    def _put(self, role: Any, tree: Tree, at: int, place: str) -> None:
        if all(map(_is_blank, leaves(tree))):  # It does not even say what shape it has.
            return
        fill = 0 if role in (*FLAG_OF, "has_next") or isinstance(role, tuple) else np.nan
        stored = self._trees.setdefault(role, map_leaves(lambda _: _Column(fill), tree))
        now, before = (map_leaves(lambda _: "...", x) for x in (tree, stored))
        if now != before:
            raise DataError(f"{place}: {role} has the parts {now}, but had {before} before.")
        for column, leaf in zip(leaves(stored), leaves(tree), strict=True):
            if not _is_blank(leaf):
                column.put(at, leaf, f"{place}: {role}")
                self._bytes += array_of(leaf).nbytes

    def finish(self) -> tuple[dict[Any, Tree], np.ndarray]:
        """The arrays, and some rows whose next observations follow the last of `obs`."""
        size = self.rows
        for rows, tree in self._finals:
            self._put("obs", tree, size, f"{self.place(rows[0])}, the next step")
            size += len(rows)
        trees = {role: _Column() for role in ("obs", "action", "reward")} | self._trees
        found = {
            role: map_leaves(
                operator.methodcaller("get", size if role == "obs" else self.rows), tree
            )
            for role, tree in trees.items()
        }
        followed = np.concatenate([np.zeros(0, int), *(rows for rows, _ in self._finals)])
        self._trees, self._finals = {}, []
        return found, followed


def _is_blank(leaf: Any) -> bool:
    is_float = (array := array_of(leaf)).dtype.kind == "f"
    return is_float and np.isnan(array.flat[0]) and np.isnan(array).all()


def _jumps(after: Tree, obs: Tree) -> np.ndarray:
    """`[rows]`, true where the next observation may not be that of the next row."""
    jumps = np.zeros(len(array_of(leaves(obs)[0])), bool)
    for x, y in zip(leaves(after), leaves(obs), strict=False):
        if isinstance(x, Text) or (x := array_of(x)).shape != (y := array_of(y)).shape:
            return ~np.zeros_like(jumps)
        jumps[:-1] |= (x[:-1] != y[1:]).any(tuple(range(1, x.ndim)))
    return np.r_[jumps[:-1], True]


def _single(leaf: Any) -> Any:
    if isinstance(leaf, Vector):
        return Vector(_single(leaf.array), leaf.names)
    with np.errstate(over="ignore"):  # What is too large becomes a gap.
        return leaf.astype(np.float32, copy=False) if array_of(leaf).dtype.kind == "f" else leaf


def _exact(values: np.ndarray) -> np.ndarray:
    """Floats that are no wider than the values need."""
    short = _single(values := values.astype(float))
    return short if (short == values).all() else values
