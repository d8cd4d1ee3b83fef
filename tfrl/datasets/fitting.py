"""Spaces for data that states none, and data as the arrays of given spaces."""

import logging
import re
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError, DataError
from tfrl.datasets.columns import Named, Text, Tree, Vector, array_of, leaves, map_leaves
from tfrl.specs.names import match_part, named, names_of
from tfrl.specs.spaces import Field, Layout

_log = logging.getLogger("tfrl")
_MAX_CHOICES = 1024  # Whole numbers over a wider range than this are taken for a quantity.
_BLOCK = 1 << 16  # Rows checked at a time, so that checks take no memory to speak of.


def infer(tree: Tree, root: str, key: Any = None) -> spaces.Space:
    """The space that `obs` or `action` arrays seem to come from."""
    if isinstance(tree, dict):
        is_flat = key is None and not any(isinstance(x, dict | tuple) for x in tree.values())
        parts = spaces.Dict({name: infer(part, root, name) for name, part in tree.items()})
        return named(parts, tree if is_flat else ())
    if isinstance(tree, tuple):
        return spaces.Tuple([infer(part, root, index) for index, part in enumerate(tree)])
    if isinstance(tree, Text):
        return named(spaces.Discrete(len(tree.names)), tree.names)
    if isinstance(tree, Vector):
        vector = infer(tree.array, root, key)
        return named(vector, tree.names if vector.shape else ())
    shape, kind = tree.shape[1:], tree.dtype.kind
    if key == "action_mask" or (kind == "b" and shape):
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape or 1)
    if root == "obs" and shape and tree.dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    if root == "obs" and (shape or kind == "f" or key is not None):
        return spaces.Box(-np.inf, np.inf, shape if shape or key is not None else (1,))

    low, high = tree.min(0).astype(float), tree.max(0).astype(float)
    start = np.minimum(low, 0)
    whole = kind != "f" or (not shape and all((x == x.round()).all() for x in _blocks(tree)))
    if whole and (high - start < _MAX_CHOICES).all():
        if tree[0].size == 1:
            return spaces.Discrete(int((high - start).item()) + 1, start=int(start.item()))
        return spaces.MultiDiscrete((high - start + 1).astype(int), start=start.astype(int))
    if root == "obs":
        return spaces.Box(-np.inf, np.inf, (1,))
    return _box_around(*np.atleast_1d(low, high))


def _box_around(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    """The values' own range, since a wider one would let a policy exceed the real limits.

    Only a bound that all but touches a round number is taken for it: -1.9993 becomes -2.
    """
    span = high - low
    unit = 10 ** np.floor(np.log10(np.where(span > 0, span, 1)))
    below, above = np.floor(low / unit + 1e-4) * unit, np.ceil(high / unit - 1e-4) * unit
    low = np.where(np.abs(below - low) <= span / 200, below, low)
    high = np.where(np.abs(above - high) <= span / 200, above, high)
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def widen_to_mask(action_space: spaces.Space, observation_space: spaces.Space) -> spaces.Space:
    """An inferred space, with the choices that the mask lists but the data never took."""
    layout = Layout(action_space, "action")
    masks = [f for f in Layout(observation_space, "obs").fields if f.path[:1] == ("action_mask",)]
    groups = sum(field.size for field in layout.fields if field.is_discrete)
    sizes = [mask.size for mask in masks]
    if len(masks) == 1 and masks[0].shape[:-1] == (groups,):  # A row for each element.
        sizes = [masks[0].shape[-1]] * groups
    if not masks or len(sizes) != groups or any(field.is_binary for field in layout.fields):
        return action_space  # Nothing says which entries are whose.
    parts = []
    for field in layout.fields:
        part = field.space
        if field.is_discrete:
            own, sizes = sizes[: field.size], sizes[field.size :]
            counts = np.maximum(field.counts, np.reshape(own, field.shape))
            kind: Any = spaces.MultiDiscrete if field.shape else spaces.Discrete
            if field.categories and counts != field.counts:
                raise DataError("List every action under `categories`, in the order of the mask.")
            part = named(kind(counts, start=part.start), names_of(part))
        parts.append(part)
    return named(as_space(layout.nest(parts)), layout.names)


def as_space(tree: Tree) -> spaces.Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: as_space(part) for key, part in tree.items()})
    return spaces.Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree


def _blocks(array: np.ndarray) -> list[np.ndarray]:
    return [array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK)]


def require_supported(declared: tuple[Any, Any], place: str) -> None:
    for space, root in zip(declared, ("obs", "action"), strict=True):
        try:
            if space is not None:
                Layout(space, root)
        except ConfigError as error:  # There is no environment here to wrap.
            raise DataError(f"{place}: {re.sub(r' Wrap the.*?Tuple.', '', str(error))}") from None


def with_names(tree: Tree, space: Any) -> Tree:
    """The arrays of a space, with the names that it keeps."""
    names = names_of(space)
    if isinstance(space, spaces.Dict):
        return {key: with_names(tree[key], space[key]) for key in names or tree}
    if names and isinstance(space, spaces.Discrete):
        return Text(tree - space.start, names)
    return Vector(tree, names) if names else tree


def aligned(vector: Vector, names: list[str], place: str, may_rename: bool = False) -> np.ndarray:
    """The elements in the order of `names`. Other names may take the places of missing ones."""
    own = vector.names if vector.names == names else [match_part(x, names) for x in vector.names]
    if len(own) == len(names) and all(
        x == y or (may_rename and x not in names) for x, y in zip(own, names, strict=True)
    ):
        return vector.array
    if sorted(own) != sorted(names):
        raise DataError(f"{place} has the columns {vector.names}, where {names} are expected.")
    return np.hstack([vector.array[:, np.equal(own, name)] for name in dict.fromkeys(names)])


def conform(
    layout: Layout, source: str, may_rename: bool, tree: Tree, checks: bool = True
) -> tuple[Tree, spaces.Space]:
    """`tree` in the shapes and types of a space, and that space with the data's names."""
    rows, fields, nested = len(array_of(leaves(tree)[0])), layout.fields, layout.fields[0].path
    space: Any = layout.space
    form = getattr(tree, "names", None) or map_leaves(lambda x: [*array_of(x).shape[1:]], tree)
    is_dict = isinstance(space, spaces.Dict)
    has_more = layout.root == "obs" and is_dict and len(form) > len(space)
    misfit = DataError(
        f"{source}: {layout.root} has shape {form}, which does not fit the space {space}."
        + " Name the keys to leave out in ignore_keys." * has_more
    )
    if isinstance(tree, dict) and not nested:  # Named columns, for a vector.
        parts = {str(key): _numbered(x, None, checks) for key, x in tree.items()}
        if not all(isinstance(x, np.ndarray) and x.ndim <= 2 for x in parts.values()):
            raise misfit
        names = [key for key, x in parts.items() for _ in range(x[0].size)]
        tree = Vector(np.column_stack(list(parts.values())), names)
    if isinstance(tree, Vector) and is_dict:
        tree = {key: tree.array[:, np.equal(tree.names, key)] for key in tree.names}
    elif isinstance(tree, Vector) and space.shape == (len(tree.names),):
        space = named(space, layout.names or tree.names)
        tree = aligned(tree, names_of(space), source, may_rename)
    flat = array_of(tree)
    if isinstance(flat, np.ndarray) and (nested or flat[0].size != fields[0].size):
        order = layout.in_order
        pieces = dict(zip(order, _split(flat.reshape(rows, -1), order), strict=False))
        found = [pieces[field] for field in fields if pieces]
    else:
        try:
            found = [_follow(tree, field.path) for field in fields]
        except (KeyError, IndexError, TypeError):
            raise misfit from None
        found = found if sorted(map(id, found)) == sorted(map(id, leaves(tree))) else []
    if not found:
        raise misfit
    result = []
    for field, leaf in zip(fields, found, strict=True):
        array = _numbered(leaf, field, checks)
        if not isinstance(array, np.ndarray) or array[0].size != field.size:
            raise misfit
        if array[0].squeeze().ndim > 1 and array.shape[1:] != field.shape:  # Channels first, say.
            raise misfit
        result.append(_cast(array.reshape(rows, *field.shape), field, source, checks))
    return layout.nest(result), space


def _numbered(leaf: Any, field: Field | None, warns: bool) -> Any:
    """Categories as the numbers that a field has for them, or else in their own order."""
    if not isinstance(leaf, Text):
        return array_of(leaf)
    if field and field.categories:
        return np.array([field.index(name) for name in leaf.names])[leaf.array]
    if leaf.column and warns:
        _log.warning(
            f"The values of {leaf.column} are numbered in the order {leaf.names}. If the "
            "environment has another, list them under `categories` in `columns`."
        )
    return leaf.array + (field.starts if field else 0)


def _follow(tree: Tree, path: tuple[Any, ...]) -> Tree:
    for key in path:
        if isinstance(tree, np.ndarray | Named):
            raise KeyError(key)
        tree = tree[match_part(key, tree) if isinstance(tree, dict) else key]
    return tree


def _split(flat: np.ndarray, fields: list[Field]) -> list[np.ndarray]:
    """Fields from their values side by side, plain or one-hot as RLlib stores them; or none."""
    sizes = [field.size for field in fields]
    if flat.shape[1] == sum(sizes):
        return np.split(flat, np.cumsum(sizes)[:-1], axis=1)
    hot = [isinstance(f.space, spaces.Discrete | spaces.MultiDiscrete) for f in fields]
    sizes = [int(f.counts.sum()) if h else f.size for f, h in zip(fields, hot, strict=True)]
    if flat.shape[1] != sum(sizes):
        return []
    arrays = np.split(flat, np.cumsum(sizes)[:-1], axis=1)
    for index in np.flatnonzero(hot):
        field = fields[index]
        groups = np.split(arrays[index], np.cumsum(field.counts)[:-1], axis=1)
        if not all((g.max(1) == 1).all() and (np.count_nonzero(g, 1) == 1).all() for g in groups):
            return []
        arrays[index] = np.stack([g.argmax(1) for g in groups], 1) + field.starts.ravel()
    return arrays


def _cast(array: np.ndarray, field: Field, source: str, checks: bool) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        result = array.astype(field.dtype, copy=False)
    if field.dtype.kind == "f" or not checks:
        return result
    for index, (before, after) in enumerate(zip(_blocks(array), _blocks(result), strict=True)):
        if (bad := (before != after) | field.invalid(after)).any():
            at = tuple(np.argwhere(bad)[0])
            raise DataError(
                f"{source}, row {index * _BLOCK + at[0]}: {field.label} holds {before[at]}, "
                f"which is not in {field.space}."
            )
    return result


def _reach(field: Field) -> float:
    return max(-float(field.space.low.min()), float(field.space.high.max()))


def bound_actions(
    actions: Tree, layout: Layout, source: str, *, normalized: bool, clip: bool
) -> Tree:
    """Continuous actions in the units of their space, and inside it."""
    arrays = layout.flatten(actions, (len(leaves(actions)[0]),))
    boxes = [index for index, field in enumerate(layout.fields) if not field.is_discrete]
    bounded = [index for index in boxes if layout.fields[index].space.is_bounded()]
    if normalized and not bounded:
        raise ConfigError(
            f"actions_in_input_normalized needs a bounded Box to scale to, not {layout.space}."
        )
    for index in boxes:
        field, array = layout.fields[index], arrays[index]
        low, high = field.space.low.astype(float), field.space.high.astype(float)
        if normalized and index in bounded:
            if not clip and (bad := np.abs(array) > 1.01).any():
                at = tuple(np.argwhere(bad)[0])
                raise DataError(
                    f"{source}, row {at[0]}: {field.label} holds {array[at]}, but "
                    "actions_in_input_normalized says that it lies in [-1, 1]. Leave that setting "
                    "out if the actions are in the environment's units, or set clip_actions=true "
                    "if the environment clipped what was logged."
                )
            array = low + (np.clip(array, -1, 1) + 1) / 2 * (high - low)
        slack = 0.01 * (high - low) if index in bounded else 1e-6
        if not clip and (bad := (array < low - slack) | (array > high + slack)).any():
            at = tuple(np.argwhere(bad)[0])
            raise DataError(
                f"{source}, row {at[0]}: {field.label} holds {array[at]}, which is outside "
                f"{field.space}. Set actions_in_input_normalized=true if -1 and 1 stand for the "
                "bounds, or clip_actions=true if the environment clipped what was logged."
            )
        wider = index in bounded and _reach(field) > 1.1
        if wider and not normalized and np.abs(array).max() <= 1.001:
            _log.warning(
                f"Every {field.label} in {source} lies in [-1, 1], but the space is {field.space}. "
                "If -1 and 1 stand for its bounds, as in RLlib's logs, set "
                "actions_in_input_normalized=true."
            )
        arrays[index] = np.clip(array, low, high).astype(field.dtype)
    return layout.nest(arrays)
