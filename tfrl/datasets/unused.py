"""Whether a column that has no role could change the result, and in which role."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import DataError
from tfrl.configs.logs import FLAGS
from tfrl.datasets.columns import Text, array_of, leaves
from tfrl.datasets.mapping import looks_like, plain
from tfrl.datasets.ordering import FLAG_OF, Flag, Order
from tfrl.datasets.values import Parser, as_text

_PERIOD = r"day|week|month|year|hour|period|turn|round|seq|sequence|.*time"  # Or else an input.
LOOKS = {  # Mixed streams and missed ends make other columns look wrong, so they come first.
    "episode": "the id of streams that would be mixed",
    **dict.fromkeys(FLAGS, "a flag for where episodes start or end"),
    "time": "a clock, and the rows are not in its order",
    "obs": "another input",
    "action_prob": "the probability of the action",
    "ignore": "a reward, an id or an end flag. If so, give it that role instead",
}


class Column(NamedTuple):
    name: str
    kind: str  # "number", "date" or "text".
    values: np.ndarray  # A number that stands for each row.


def as_numbers(parser: Parser, values: Any, name: str) -> tuple[str, np.ndarray]:
    with contextlib.suppress(DataError, ValueError):
        kind, numbers = parser.time(values, name)
        return kind, np.nan_to_num(numbers)
    with contextlib.suppress(DataError):
        if not isinstance(tree := parser.tree(values, name), Text):
            arrays = [np.nan_to_num(array_of(x)) for x in leaves(tree)]
            return "number", np.sum([x.reshape(len(x), -1).sum(1, float) for x in arrays], 0)
    text = values if isinstance(values, Text) else as_text(np.atleast_1d(values), name)
    return "text", np.array([hash(cell.strip()) % 2**52 for cell in text.names])[text.array]


def may_matter(name: str, kind: str, values: np.ndarray, given: dict[str, Any]) -> bool:
    """Whoever lists the inputs has chosen among the other quantities."""
    if (
        "obs" not in given
        or kind != "number"
        or looks_like(name)
        or re.fullmatch(_PERIOD, plain(name))
    ):
        return True
    return bool((values % 1 == 0).all() and ("episode" not in given or values.max() <= 1))


def likely_role(column: Column, order: Order, roles: Any, given: dict[str, Any]) -> str | None:
    """The values are in `order`. `roles` are those that the log has already."""
    name, kind, values, look = plain(column.name), *column[1:], looks_like(column.name)
    distinct, has_flags = np.unique(values), bool(roles & FLAG_OF.keys())
    steps = np.delete(np.diff(values), order.ends[:-1] - 1)  # Within episodes.
    falls, ties = np.count_nonzero(steps < 0), np.count_nonzero(steps == 0)
    if len(distinct) == 1:
        return "constant" if kind == "number" and not look else None

    if distinct.tolist() == [0, 1] and len(steps):
        at_ends, ended = values[order.ends - 1], order.flags & Flag.ENDED
        is_at_ends = values.sum() == at_ends.sum()
        known = ended > 0, ended == Flag.TRUNCATED, ended == Flag.TERMINATED
        if is_at_ends and has_flags and any((at_ends == flags).all() for flags in known):
            return None
        if look == "start" and steps.max() <= 0 < falls:
            return None
        if look in FLAGS or (is_at_ends and not roles & {"terminated", "done"}):
            return look if look in FLAGS else "terminated"
    if look in FLAGS and kind == "text":  # The reason for an end, say.
        return None if has_flags else "ignore"

    counts_down = re.fullmatch(_PERIOD, name) and falls > 0.9 * len(steps)
    if kind == "date" or look == "time" or counts_down:
        repeats = 0 < ties < len(steps) / 2 and (order.flags & Flag.ENDED).any()  # Or is coarse.
        return "time" if "time" not in roles and (falls or repeats) else None

    is_label = len(distinct) <= len(values) / 2
    if is_label and ties < len(steps) and (look == "episode" or "episode" not in roles):
        is_named = look == "episode" and "episode" not in given
        if is_named or _has_streams(
            column, len(distinct), order, look == "episode" or kind == "text"
        ):
            return "episode"
        if kind == "text" and "obs" in given and not has_flags and "episode" not in roles:
            return "ignore"  # Nothing else tells its rows apart.

    is_free_text = kind == "text" and not is_label and len(distinct) > 20
    if "obs" in given or look == "episode" or is_free_text:
        return None
    if look == "action_prob" and distinct[0] > 0:
        return None if roles & {"action_prob", "action_logp"} else look
    return "ignore" if re.search("reward|return", name) else "obs"


def _has_streams(column: Column, count: int, order: Order, is_likely: bool) -> bool:
    """Whether the rows of each of its `count` values take turns, lie together or stop at a flag."""
    values = column.values
    lasts = len(values) - 1 - np.unique(values[::-1], return_index=True)[1]
    each_ends = np.isin(lasts, order.ends[order.flags & Flag.ENDED > 0] - 1).all()
    takes_turns = np.mean(values[count:] == values[:-count]) > 0.9
    lie_together = np.count_nonzero(np.diff(values)) < count
    return bool(each_ends or order.fault or takes_turns or (is_likely and lie_together))
