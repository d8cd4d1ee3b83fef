"""The names that a space keeps from the log it was learned on.

They are a vector's columns (one for each element), a Dict's keys in the log's order, or a
Discrete's categories. Gymnasium has no place for them, so they are an attribute of the space.
"""

import copy
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any


def named(space: Any, names: Iterable[Any]) -> Any:
    """A copy of `space` with `names`, or `space` itself if there are none."""
    if names := list(names):
        space = copy.copy(space)
        space.names = names
    return space


def names_of(space: Any) -> list[Any]:
    return vars(space).get("names", [])


def match_key(key: Any, keys: Iterable[Any]) -> Any:
    """The one of `keys` that stands for `key`, or else `key` itself.

    JSON and HDF5 have only text for keys, and a column's case and punctuation may vary.
    """
    if key in (keys := list(keys)):
        return key
    for form in str, _letters:
        if len(alike := [own for own in keys if form(own) == form(key)]) == 1:
            return alike[0]
    return key


def match_part(key: Any, keys: Collection[Any]) -> Any:
    """Likewise, where the column `obs_speed` stands for the key `speed`."""
    bare = {re.sub(r"(?i)^(obs|action)_", "", str(own)): own for own in keys}
    if (found := match_key(key, keys)) in keys:
        return found
    return bare.get(match_key(re.sub(r"(?i)^(obs|action)_", "", str(key)), bare), key)


def _letters(key: Any) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(key)).casefold())


class Category(int):
    """A discrete action that was text in the log. It is its index, and prints as its `name`."""

    name: str

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.name}: {int(self)}>"


class Label(str):
    """An observed value that was text in the log. It also equals, and serves as, its `number`."""

    number: int
    __hash__ = str.__hash__

    def __index__(self) -> int:
        return self.number

    __int__ = __index__

    def __eq__(self, other: object) -> bool:
        return other == (str(self) if isinstance(other, str) else self.number)

    def __ne__(self, other: object) -> bool:
        return not self == other
