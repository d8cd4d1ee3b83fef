"""A summary of each input that a policy saw, to compare later logs with. NumPy only.

It holds statistics, and no whole observation.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.specs.names import names_of
from tfrl.specs.spaces import Field
from tfrl.specs.task import MASK_KEY, Task

AGES = 16  # Steps of an episode are grouped as 0, 1, 2-3, 4-7 and so on.
_WIDEST = 512  # Of a larger field, such as a picture, only the mean of some elements is followed.
_CHOICES = 32  # A discrete input with more is taken for a number.
_FEWEST_CHANGES = 30  # With fewer, it is not known how long an input may stand still.
_BLOCKS, _BLOCK_STEPS = 16, 1000  # Too few episodes are cut into so many parts, if this long.


class Seen(NamedTuple):
    """Observations, episode after episode."""

    parts: Sequence[np.ndarray]  # `[N, K]` for each field: see `followed`.
    is_first: np.ndarray  # Of an episode, or of as much of one as there is.
    ages: np.ndarray  # Steps since the episode began.

    @property
    def groups(self) -> np.ndarray:
        return np.frexp(self.ages)[1].clip(0, AGES - 1)

    @property
    def units(self) -> np.ndarray:
        """The stretch that each row is in. Stretches are taken to be independent."""
        size, begins = len(self.ages), self.is_first.copy()
        if begins.sum() < _BLOCKS / 2 and size / begins.sum() > 2 * _BLOCK_STEPS:
            begins[:: max(size // _BLOCKS, _BLOCK_STEPS)] = True
        return begins.cumsum() - 1


class Column(NamedTuple):
    name: str
    choice: str | None  # For a discrete input, whose `values` are then 1 where it is this.
    values: np.ndarray


def of_episodes(parts: Sequence[np.ndarray], lengths: Any) -> Seen:
    ages = np.arange(len(parts[0])) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return Seen(parts, ages == 0, ages)


def followed(task: Task, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each field's `[..., *shape]` as `[..., K]`. They may be views."""
    parts = []
    for field, leaf in zip(task.obs.fields, leaves, strict=True):
        flat = np.reshape(leaf, (*leaf.shape[: leaf.ndim - len(field.shape)], -1))
        size = flat.shape[-1]
        parts.append(flat if size <= _WIDEST else flat[..., _some(size)].mean(-1)[..., None])
    return parts


def _some(size: int) -> np.ndarray:
    """Scattered over rows, columns and channels."""
    return (np.arange(64) * 0.6180339887 % 1 * size).astype(int)


def is_whole(field: Field) -> bool:
    """Whether each of its elements is followed, as a number."""
    return not field.is_discrete and field.size <= _WIDEST and field.path[:1] != (MASK_KEY,)


def names(field: Field) -> list[str]:
    """By its column or key, or as obs[3]."""
    stem = ".".join(map(str, field.path)) if field.path and isinstance(field.path[0], str) else ""
    stem, columns = stem or field.label, [] if field.categories else names_of(field.space)
    if field.size > _WIDEST or (field.size == 1 and field.path):
        return [stem]
    if len(set(columns)) == field.size:
        return columns
    return [stem + f"[{', '.join(map(str, at))}]" * bool(at) for at in np.ndindex(field.shape)]


def columns(task: Task, seen: Seen) -> Iterator[Column]:
    for field, part in zip(task.obs.fields, seen.parts, strict=True):
        for i, name in enumerate(names(field) if field.path[:1] != (MASK_KEY,) else ()):
            count = field.counts.flat[i] if field.is_discrete else math.inf
            if count > _CHOICES or field.width > _WIDEST:
                yield Column(name, None, part[:, i].astype(float))
                continue
            for index in range(int(count)):
                value = field.starts.flat[i] + index
                choice = repr(field.categories[index]) if field.categories else str(value)
                yield Column(name, choice, (part[:, i] == value).astype(float))


def summary(task: Task, seen: Seen, source: str) -> dict[str, Any]:
    """Plain values. `source` is data, play or training."""
    units, groups = seen.units, seen.groups
    counts, inputs = np.bincount(groups, minlength=AGES)[: groups.max() + 1], []
    for name, choice, x in columns(task, seen):
        both, changes = (x, np.abs(x - x.mean())), np.diff(x) != 0
        # One that holds for a whole episode, as a site's size does, is not stuck.
        moves = changes.sum() if seen.is_first.all() else changes[~seen.is_first[1:]].sum()
        by_age = [
            np.where(counts, np.bincount(groups, y) / counts.clip(1), y.mean()).tolist()
            for y in both
        ]
        inputs.append(
            {
                "name": name,
                "choice": choice,
                "low": x.min().item(),
                "high": x.max().item(),
                "deciles": np.quantile(x[:: len(x) // 100_000 + 1], [0.1, 0.5, 0.9]).tolist(),
                "std": x.std().item(),
                "longest_run": runs(x).max().item() if moves >= _FEWEST_CHANGES else None,
                # Of the value, and of its distance from its mean:
                "means": [y.mean().item() for y in both],
                "means_by_age": by_age,
                "variances": [long_run_variance(y, units) for y in both],
            }
        )
    sizes = {"steps": len(units), "episodes": int(seen.is_first.sum()), "units": int(units[-1]) + 1}
    return {"source": source, **sizes, "inputs": inputs}


def runs(values: np.ndarray) -> np.ndarray:
    """The lengths of the stretches in which the value stands still."""
    return np.diff(np.flatnonzero(np.r_[True, np.diff(values) != 0, True]))


def long_run_variance(values: np.ndarray, units: np.ndarray) -> float:
    """The variance of the mean, times the number of values, however a unit's are correlated."""
    totals = np.bincount(units, values - values.mean())
    return float(totals @ totals) / len(values) * len(totals) / max(len(totals) - 1, 1)


def ranges(task: Task, profile: Any) -> dict[str, list[list[float]]]:
    """By tensor, each number's least, middle and greatest value."""
    each = {x["name"]: (x["low"], x["deciles"][1], x["high"]) for x in profile["inputs"]}
    return {
        field.name: np.transpose([each[name] for name in names(field)]).tolist()
        for field in filter(is_whole, task.obs.fields)
    }


def far_bounds(low: Any, middle: Any, high: Any) -> tuple[Any, Any]:
    """What lies beyond these is no mere tail. A side with a long one gets more room."""
    least = (high - low) / 8 + 1e-3 * np.abs(middle) + 1e-6
    return low - 4 * np.maximum(middle - low, least), high + 4 * np.maximum(high - middle, least)
