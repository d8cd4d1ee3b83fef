"""Whether a column that has no role could change the result, and in which role."""

import contextlib
import re
from typing import Any

import numpy as np

from tfrl.base.errors import DataError
from tfrl.configs.logs import FLAGS
from tfrl.datasets.columns import Text, array_of, leaves
from tfrl.datasets.mapping import NO_INPUT, VAGUE, looks_like, plain
from tfrl.datasets.ordering import FLAG_OF, Flag, Order, at
from tfrl.datasets.values import DATES, Parser, as_text

LOOKS = {  # Mixed streams and missed ends make other columns look wrong, so they come first.
    "episode": "the id of streams that would be mixed",
    **dict.fromkeys(FLAGS, "a flag for where episodes start or end"),
    "time": "a clock, and the rows may not be in its order",
    "obs": "another input",
    "action_prob": "the probability of the action",
    "ignore": "a reward, an id or an end flag. If so, give it that role instead",
}
_DATE = re.compile(
    r"\d+[-/.:]\d+[-/.: ].*|\d+:\d\d|(\w+,? )?([A-Za-z]{3,9}[ -]\d+, |\d+.\w{3,9}.)\d{4}.*"
)


def as_numbers(parser: Parser, values: Any, name: str) -> tuple[str, np.ndarray]:
    """A number for each row, and whether it stands for a "number", "date", "odd date" or "text"."""
    with contextlib.suppress(DataError):
        return "number", np.nan_to_num(parser.flag(values, name))
    for form in None, *DATES:
        with contextlib.suppress(DataError, ValueError):
            kind, numbers = parser.time(values, name, form)
            return kind, np.nan_to_num(numbers)
    with contextlib.suppress(DataError):
        if not isinstance(tree := parser.tree(values, name), Text):
            arrays = [np.nan_to_num(array_of(x)) for x in leaves(tree)]
            return "number", np.sum([x.reshape(len(x), -1).sum(1, float) for x in arrays], 0)
    text = values if isinstance(values, Text) else as_text(np.atleast_1d(values), name)
    kind = "odd date" if all(_DATE.fullmatch(cell) for cell in text.names if cell) else "text"
    return kind, np.array([hash(cell.strip()) % 2**52 for cell in text.names])[text.array]


def may_matter(name: str, values: np.ndarray, given: dict[str, Any]) -> bool:
    """Fractions that wander could only be an input."""
    steps = np.sign(np.diff(values.astype(float)))
    is_clock = looks_like(name) or abs(steps.sum()) >= np.count_nonzero(steps) / 2
    return bool(is_clock or (values % 1 == 0).all() or _may_be_input(name, given))


def _may_be_input(name: str, given: dict[str, Any]) -> bool:
    """Whoever lists the inputs has chosen among the quantities."""
    return "obs" not in given and not NO_INPUT.fullmatch(plain(name))


def likely_role(
    name: str, kind: str, values: np.ndarray, order: Order, roles: Any, given: dict[str, Any]
) -> tuple[str | None, str]:
    """The role, and the column as that would name it. `roles` are those that the log has."""
    look, (distinct, counts) = looks_like(name), np.unique(values, return_counts=True)
    inside = np.delete(np.arange(len(values) - 1), order.ends[:-1] - 1)  # Rows with a next step.
    steps = values[inside + 1] - values[inside]
    falls, ties = np.count_nonzero(steps < 0), np.count_nonzero(steps == 0)
    is_input = _may_be_input(name, given) and look != "episode"
    if len(distinct) == 1:
        return "constant" if is_input and kind == "number" and not look else None, name

    if distinct.tolist() == [0, 1] and len(steps) and look != "episode":
        is_inverse = counts[1] > counts[0] and look != "start"
        if (role := _flag_role(values != is_inverse, look, order, roles)) != "":
            if role and plain(name) in VAGUE and "episode" in given and values[inside].any():
                return "ignore", name
            return role, "not " * bool(is_inverse) + name
    elif look in FLAGS and (kind == "text" or len(distinct) == 3):  # The reason for an end, say.
        return None if {"terminated", "truncated"} <= roles else "ignore", name

    # Flags on the last rows show that the order is right, so then it is a countdown.
    is_confirmed = roles & FLAG_OF.keys() and order.ends[0] > 1 and not order.fault
    runs_back = 0 < falls == len(steps) and not (is_confirmed or re.search("left|remain", name))
    if kind.endswith("date") or (kind == "number" and (look == "time" or runs_back)):
        repeats = 0 < ties < len(steps) / 2 and (order.flags & Flag.ENDED).any()  # Or is coarse.
        if "time" not in roles and (falls or repeats or (kind == "odd date" and ties < len(steps))):
            return "time", name
        if kind != "number" or look == "time":
            return None, name

    is_label = len(distinct) <= len(values) / 2
    if is_label and ties < len(steps):
        jumps = at(order.rows, inside + 1) - at(order.rows, inside) != 1
        joins_runs = jumps.mean() < 0.5 and jumps[steps != 0].all()
        has_streams = "episode" not in roles and _has_streams(values, kind, order)
        if look == "episode" or joins_runs or has_streams or (order.fault and kind == "text"):
            return "episode", name
        if kind == "text" and not is_input and not roles & {"episode", *FLAG_OF}:
            return "ignore", name  # Nothing else tells its rows apart.

    if not is_input or (kind == "text" and not is_label and len(distinct) > 20):  # Free text.
        return None, name
    if look == "action_prob" and distinct[0] > 0:
        return None if roles & {"action_prob", "action_logp"} else look, name
    return "ignore" if re.search("reward|return", name.lower()) else "obs", name


def _flag_role(is_set: np.ndarray, look: str | None, order: Order, roles: Any) -> str | None:
    """None if it adds nothing to the ends that are known, and empty if it is no flag."""
    rows, ended = np.flatnonzero(is_set), order.flags & Flag.ENDED
    has_termination = bool(roles & {"terminated", "done"})
    if is_at_ends := np.isin(rows + 1, order.ends).all():
        known = ended > 0, ended == Flag.TRUNCATED, ended == Flag.TERMINATED
        if roles & FLAG_OF.keys() and any((is_set[order.ends - 1] == x).all() for x in known):
            return None
    if look == "start" and np.isin(rows, np.r_[0, order.ends]).all():
        return None
    if look in FLAGS or (is_at_ends and not has_termination):
        return look if look in FLAGS else "terminated"
    # Episodes that it would cut off at one length show a time limit.
    edges = np.union1d(rows + 1, np.r_[0, order.ends])
    lengths = np.diff(edges)[~np.isin(edges[1:], order.ends)]
    if not len(lengths) or lengths.min() < 3 or roles & {"episode", "truncated", "done"}:
        return ""
    return (
        "truncated" * bool(lengths.min() == np.diff(edges).max())
        if has_termination
        else "terminated"
    )


def _has_streams(values: np.ndarray, kind: str, order: Order) -> bool:
    """Whether the rows of each value take turns, lie together or stop at a flag."""
    lasts = len(values) - 1 - np.unique(values[::-1], return_index=True)[1]
    each_ends = np.isin(lasts, order.ends[order.flags & Flag.ENDED > 0] - 1).all()
    takes_turns = np.mean(values[len(lasts) :] == values[: -len(lasts)]) > 0.9
    lie_together = kind == "text" and np.count_nonzero(np.diff(values)) < len(lasts)
    return bool(each_ends or takes_turns or lie_together or order.fault)
