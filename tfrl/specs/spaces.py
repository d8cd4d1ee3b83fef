"""Gymnasium spaces as flat lists of arrays, and as JSON. NumPy only."""

import contextlib
import dataclasses
import functools
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError, DataError, suggest
from tfrl.specs.names import Category, Label, named, names_of

MAX_NUMBERS = 1 << 25  # In one observation or action, with discrete values one-hot.
MAX_FIELDS = 10_000

Path = tuple[Any, ...]
_PLAIN = np.ndarray, list, tuple, int
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """One array of a possibly nested space."""

    path: Path  # The keys and indices that lead to it.
    label: str  # For people: obs['arm'][0].
    name: str  # For tensors: obs_arm_0.
    space: Any

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.space.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @functools.cached_property
    def width(self) -> int:
        """How many numbers it is to a model, which sees discrete values one-hot."""
        is_one_hot = self.is_discrete and not self.is_binary
        return int(self.counts.sum(dtype=float)) if is_one_hot else self.size

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The type in which it is stored and sent: one that TF Serving's JSON can carry."""
        own = np.dtype(self.space.dtype)
        if own.kind == "f":
            return np.dtype(np.float32)
        if isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return np.dtype(np.int64)
        return np.dtype(np.int64) if own.kind == "u" and own.itemsize > 1 else own

    @functools.cached_property
    def is_discrete(self) -> bool:
        return not isinstance(self.space, spaces.Box)

    @property
    def is_binary(self) -> bool:
        return isinstance(self.space, spaces.MultiBinary)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many values each element of a discrete field can take."""
        if self.is_binary:
            return np.full(self.shape, 2)
        counts = self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec
        return np.asarray(counts, np.int64)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The value that index 0 stands for; zero where the field is not discrete."""
        return np.broadcast_to(getattr(self.space, "start", 0), self.shape).astype(np.int64)

    @property
    def categories(self) -> list[str]:
        """The text that each value stands for, if the field was text in a log."""
        return names_of(self.space) if isinstance(self.space, spaces.Discrete) else []

    def index(self, category: str) -> int:
        if category not in self.categories:
            raise DataError(
                f"{self.label} is {category!r}, which is none of the categories that were learned. "
                f"{suggest(category, self.categories)}"
            )
        return self.categories.index(category) + int(self.starts)

    def cast(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array of this field's type, or a `DataError` that says why not."""
        try:
            array = np.asarray(value)
        except ValueError:  # Ragged.
            array = np.asarray(None)
        if array.dtype.kind == "U" and self.categories:
            array = np.reshape([self.index(text) for text in array.ravel().tolist()], array.shape)
        if array.dtype.kind not in "biuf":
            raise DataError(f"{self.label} must be numbers, but is {reprlib.repr(value)}.")
        if array.shape != batch + self.shape:
            raise DataError(
                f"{self.label} has shape {array.shape}, but its space has shape "
                f"{batch + self.shape}."
            )
        if array.dtype == self.dtype:
            return array
        with np.errstate(invalid="ignore", over="ignore"):
            result = array.astype(self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(result, array):
            raise DataError(
                f"{self.label} must be whole numbers that fit {self.dtype}, but holds "
                f"{array[result != array][0]}."
            )
        return result

    def invalid(self, array: np.ndarray) -> np.ndarray:
        """Marks the elements of `[..., *shape]` that no model could read.

        A Box's bounds are not enforced, since many environments overstep their own.
        """
        if self.is_discrete:
            return (array < self.starts) | (array >= self.starts + self.counts)
        return ~np.isfinite(array)

    def check(self, array: np.ndarray) -> None:
        bad = self.invalid(array)
        if bad.any():
            reason = f"outside {self.space}" if self.is_discrete else "not a finite float32"
            raise DataError(f"{self.label} holds {array[bad][0]}, which is {reason}.")

    def own(self, actions: np.ndarray) -> np.ndarray:
        """A copy of actions in the space's own type."""
        result = np.array(actions, self.space.dtype)
        if not self.is_discrete and result.dtype != self.dtype:  # Rounding may cross a bound.
            np.clip(result, self.space.low, self.space.high, out=result)
        return result

    def members(self, rows: np.ndarray) -> list[Any]:
        """`[N, ...]` actions as N members of the space."""
        if isinstance(self.space, spaces.Discrete):
            return rows.tolist()
        rows = self.own(rows)
        return [rows[i, ...] for i in range(len(rows))]


class Layout:
    """The fields of a space, in an order that does not depend on how a Dict was written."""

    def __init__(self, space: spaces.Space, root: str) -> None:
        self.space, self.root, self.names = space, root, names_of(space)
        self.fields: list[Field] = []
        taken: set[str] = set()
        for path, leaf in _leaves(space, root, ()):
            words = [root, *(re.sub("[^a-z0-9_]", "_", str(key).lower()) for key in path)]
            name = stem = "_".join(words)
            number = 1
            while name in taken:
                number += 1
                name = f"{stem}_{number}"
            taken.add(name)
            if len(taken) > MAX_FIELDS:
                raise ConfigError(
                    f"The {root} space has more than the limit of {MAX_FIELDS:,} parts. Join some "
                    "into one Box."
                )
            self.fields.append(Field(path, _label(root, path), name, leaf))
        if not self.fields or not all(field.size for field in self.fields):
            raise ConfigError(f"The {root} space {space} has an empty part; remove it.")
        self.width = sum(field.width for field in self.fields)
        widest = [int(field.counts.max()) for field in self.fields if field.is_discrete]
        # A policy pads the choices of every discrete action to the largest.
        table = max(widest, default=0) * sum(f.size for f in self.fields if f.is_discrete)
        if (numbers := max(self.width, table * (root == "action"))) > MAX_NUMBERS:
            raise ConfigError(
                f"The {root} space takes {numbers:,} numbers, with discrete values one-hot, and "
                f"the limit is {MAX_NUMBERS:,}. Shrink it, or use a Box for a quantity."
            )

    def flatten(self, value: Any, batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """One array for each field. `batch` is the leading shape that every array has."""
        value = self._regroup(value, batch) if self.names else value
        return [field.cast(self.pick(value, field.path), batch) for field in self.fields]

    def stacked(self, values: Sequence[Any]) -> list[np.ndarray]:
        """`[N, ...]` copies of the fields of N values."""
        first, size = values[0], (len(values),)
        is_shallow = all(len(field.path) < 2 for field in self.fields)
        with contextlib.suppress(DataError, LookupError, TypeError, ValueError):  # All at once.
            if type(first) is dict and is_shallow and not isinstance(self.space, spaces.Tuple):
                return self.flatten({key: [x[key] for x in values] for key in first}, size)
            if not self.fields[0].path and all(type(x) in _PLAIN for x in values):
                return [self.fields[0].cast(values, size)]
        return [np.array(leaves) for leaves in zip(*map(self.flatten, values), strict=True)]

    @functools.cached_property
    def in_order(self) -> list[Field]:
        """The fields as a log's columns had them."""
        if not (self.names and self.fields[0].path):
            return self.fields
        return sorted(self.fields, key=lambda field: self.names.index(field.path[0]))

    def _regroup(self, value: Any, batch: tuple[int, ...]) -> Any:
        """A space from a log takes its columns by name, or as a vector in their order."""
        if hasattr(value, "keys") and any(isinstance(key, str) for key in value.keys()):  # noqa: SIM118
            value = dict(value)  # It may be a row of a data frame.
            return self.to_vector(value, batch) if self.space.shape else value
        sizes = [field.size for field in self.fields]
        if not isinstance(self.space, spaces.Dict) or isinstance(value, Mapping):
            return value
        if (vector := np.asarray(value, object)).shape != (*batch, sum(sizes)):
            raise DataError(
                f"{self.root} must be a dict with the keys {self.names}, or {sum(sizes)} values in "
                f"that order, not {reprlib.repr(value)}."
            )
        order = self.in_order
        pieces = np.split(vector, np.cumsum([field.size for field in order])[:-1], -1)
        parts = {f: x.reshape(batch + f.shape).tolist() for f, x in zip(order, pieces, strict=True)}
        return self.nest([parts[field] for field in self.fields])

    def to_vector(self, parts: Mapping[Any, Any], batch: tuple[int, ...] = ()) -> np.ndarray:
        """Named parts side by side, in the order of the log's columns."""
        if missing := [name for name in self.names if name not in parts]:
            raise DataError(f"{self.root} lacks the key {missing[0]!r}; it has {list(parts)}.")
        columns = [np.reshape(parts[name], (*batch, -1)) for name in dict.fromkeys(self.names)]
        return np.concatenate(columns, -1)

    def nest(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `flatten`, for leaves of any kind."""
        return _nest(self.space, iter(leaves))

    def member(self, leaves: Sequence[np.ndarray]) -> Any:
        """One action, as an environment expects it."""
        pairs = zip(self.fields, leaves, strict=True)
        parts = [field.members(np.asarray(leaf)[None])[0] for field, leaf in pairs]
        for i, field in enumerate(self.fields):
            if field.categories:
                parts[i] = Category(parts[i])
                parts[i].name = field.categories[parts[i] - int(field.starts)]
        return self.nest(parts)

    def named_members(self, leaves: Sequence[np.ndarray]) -> list[Any]:
        """As `members`, but a category also has its name."""
        if not self._has_categories:
            return self.members(leaves)
        return [self.member(row) for row in zip(*leaves, strict=True)]

    @functools.cached_property
    def _has_categories(self) -> bool:
        return any(field.categories for field in self.fields)

    def observation(self, leaves: Sequence[np.ndarray]) -> Any:
        """A copy of one, as an environment or a log gives it."""
        parts: list[Any] = []
        for field, leaf in zip(self.fields, leaves, strict=True):
            parts.append(leaf.astype(field.space.dtype) if field.shape else leaf.item())
            if field.categories:
                parts[-1] = Label(field.categories[leaf - field.starts])
                parts[-1].number = int(leaf)
        return self.nest(parts)

    def members(self, leaves: Sequence[np.ndarray]) -> list[Any]:
        """`[N, ...]` fields of actions, as N that an environment expects."""
        columns = [field.members(rows) for field, rows in zip(self.fields, leaves, strict=True)]
        if not self.fields[0].path:
            return columns[0]
        return [self.nest(row) for row in zip(*columns, strict=True)]

    def pick(self, value: Any, path: Path) -> Any:
        """The part of a nested value that `path` leads to."""
        space: Any = self.space
        for depth, key in enumerate(path):
            if isinstance(space, spaces.Dict):
                if not isinstance(value, Mapping):
                    problem = f"must be a dict with keys {list(space)}, not {reprlib.repr(value)}"
                else:
                    problem = "" if key in value else f"lacks the key {key!r}; it has {list(value)}"
            elif isinstance(value, tuple | list | np.ndarray) and np.iterable(value):
                wrong = len(value) != len(space)
                problem = f"has {len(value)} parts, but its space has {len(space)}" if wrong else ""
            else:
                problem = f"must be a tuple of {len(space)}, not {reprlib.repr(value)}"
            if problem:
                raise DataError(f"{_label(self.root, path[:depth])} {problem}.")
            space, value = space[key], value[key]
        return value


def _label(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def _keys(space: Any) -> list[Any]:
    return sorted(space.spaces, key=lambda key: (str(key), isinstance(key, str)))


def _leaves(space: Any, root: str, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for key in _keys(space):
            if not isinstance(key, str | int):
                raise ConfigError(f"{_label(root, path)} has the key {key!r}; use text or an int.")
            yield from _leaves(space[key], root, (*path, key))  # type: ignore[index]
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, root, (*path, index))
    elif isinstance(space, _LEAVES):
        yield path, space
    else:
        skip = (
            f" If nothing needs it, set ignore_keys=[{path[0]}]."
            if path and root == "obs" and isinstance(path[0], str)
            else ""
        )
        raise ConfigError(
            f"{_label(root, path)} is a {type(space).__name__} space, which tfrl does not support. "
            "Wrap the environment to use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, "
            f"Dict or Tuple.{skip}"
        )


def _nest(space: spaces.Space, leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(space[key], leaves) for key in _keys(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(part, leaves) for part in space.spaces)
    return next(leaves)


def to_json(space: Any) -> dict[str, Any]:
    """A space as strict JSON values. Equal spaces with the same names give equal values."""
    return _to_json(space) | ({"names": names_of(space)} if names_of(space) else {})


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, to_json(space[key])] for key in _keys(space)]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    shape, dtype = [int(size) for size in space.shape], space.dtype.name
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": shape}
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}


def _bound_to_json(bound: np.ndarray) -> Any:
    """One value if all are equal, else a flat list. JSON has no infinity, so that is text."""
    flat = bound.ravel()
    same = (flat == flat[0]).all()
    values = [x if np.isfinite(x) else str(x) for x in (flat[:1] if same else flat).tolist()]
    return values[0] if same else values


def from_json(value: Mapping[str, Any]) -> spaces.Space:
    """The inverse of `to_json`. A few bytes can state a huge space, so it is measured first."""
    if (size := _stated_size(value)) > MAX_NUMBERS:
        raise ValueError(f"a space of {size:,} numbers is past the limit of {MAX_NUMBERS:,}")
    return _from_json(value)


def _stated_size(value: Mapping[str, Any]) -> int:
    parts = [part[1] if value["type"] == "Dict" else part for part in value.get("spaces", ())]
    own = math.prod(abs(int(size)) for size in value.get("shape", ())[:64])
    return sum(map(_stated_size, parts)) + own * ("shape" in value)


def _from_json(value: Mapping[str, Any]) -> spaces.Space:
    space: Any = _unnamed(value)
    if not (names := value.get("names")):
        return space
    if isinstance(space, spaces.Dict):
        fits = len(names) == len(space) and set(names) == set(space)
    else:
        count = space.n if isinstance(space, spaces.Discrete) else math.prod(space.shape)
        fits = len(names) == count and all(isinstance(name, str) for name in names)
    if not fits:
        raise ValueError(f"the names {reprlib.repr(names)} are not those of {space}")
    return named(space, names)


def _unnamed(value: Mapping[str, Any]) -> spaces.Space:
    match value["type"]:
        case "Dict":
            return spaces.Dict([(key, _from_json(part)) for key, part in value["spaces"]])
        case "Tuple":
            return spaces.Tuple([_from_json(part) for part in value["spaces"]])
        case "Discrete":
            return spaces.Discrete(value["n"], start=value["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(value["nvec"], dtype=value["dtype"], start=value["start"])
        case "MultiBinary":
            shape = value["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Box":
            shape, dtype = tuple(value["shape"]), np.dtype(value["dtype"])
            low, high = (np.array(value[side], dtype) for side in ("low", "high"))
            low, high = (x.reshape(shape) if x.ndim else np.full(shape, x) for x in (low, high))
            return spaces.Box(low, high, shape, dtype.type)
    raise ValueError(f"unknown type of space {value['type']!r}")
