"""What readers hand over: the rows of a file a chunk at a time, and trees of arrays."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import DataError

Tree = Any  # An array or a `Named`, or dicts and tuples of them.
Where = Callable[[int], str]  # From a row of a chunk to its place: "a.csv, line 7".
Declared = tuple[spaces.Space | None, spaces.Space | None]  # Of observations and of actions.


@dataclasses.dataclass(frozen=True)
class Named:
    array: np.ndarray
    names: list[str]


class Vector(Named):
    """`[rows, size]` numbers, and the column that each element came from."""


@dataclasses.dataclass(frozen=True)
class Text(Named):
    """`[rows]` indices into `names`. Once it is read as categories, -1 is a gap."""

    column: str = ""  # Empty where the order of `names` is settled.
    decimal_mark: str = "."


class Roles(NamedTuple):
    sources: dict[str, Any]  # For each role a column's name, or lists and dicts of names.
    names: Sequence[str] = ()  # All columns of a table. None where the format names the roles.
    watched: Sequence[str] = ()  # Those that have no role, but might need one.
    as_text: Sequence[str] = ()  # Those whose digits are not numbers.


class Chunk(NamedTuple):
    """Consecutive rows of one file, as its reader found them."""

    roles: Roles
    get: Callable[[str], Any]  # From the name of a column to its values.
    where: Where
    declared: Declared = (None, None)
    finals: tuple[np.ndarray, Tree] | None = None  # Some rows, and the observations after them.


def own_chunk(values: dict[str, Any], where: Where, *more: Any) -> Chunk:
    """A chunk of `values` by role."""
    sources = {role: {"obs": role} if role == "next_obs" else role for role in values}
    return Chunk(Roles(sources), values.__getitem__, where, *more)


def rows_from(name: str, first: int) -> Where:
    """Places in a file that has rows and no lines. They count from 0, as its arrays do."""
    return lambda row: f"{name}, row {first + row}"


def lines_at(name: str, numbers: Any) -> Where:
    return lambda row: f"{name}, line {numbers[row]}"


def natural_key(name: object) -> list[Any]:
    """A sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]{1,100})", str(name))
    return [(int(piece), piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def array_of(leaf: Any) -> np.ndarray:
    return leaf.array if isinstance(leaf, Named) else leaf


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, dict):
        return [leaf for key in sorted(tree, key=repr) for leaf in leaves(tree[key])]
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple) else [tree]


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, part) for part in tree)
    return function(tree)


def take(tree: Tree, rows: Any) -> Tree:
    def part(x: Any) -> Any:
        return dataclasses.replace(x, array=x.array[rows]) if isinstance(x, Named) else x[rows]

    return map_leaves(part, tree)


def count_rows(found: dict[str, Tree], where: Where) -> int:
    """The length of the columns, which must all have the same."""
    lengths = {k: {(array_of(x).shape or (0,))[0] for x in leaves(v)} for k, v in found.items()}
    if len(sizes := set().union(*lengths.values())) > 1:
        shown = ", ".join(f"{name} {'/'.join(map(str, n))}" for name, n in lengths.items())
        raise DataError(
            f"{where(min(sizes))}: the columns have unequal lengths ({shown}). "
            "Each needs one value for every step."
        )
    return sizes.pop()
