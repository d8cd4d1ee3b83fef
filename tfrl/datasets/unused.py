"""Whether a column that has no role could change the result, and in which role."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import DataError
from tfrl.configs.offline import FLAGS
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
    "ignore": "another reward",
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
    name, kind, values = plain(column.name), column.kind, column.values
    look = looks_like(column.name)
    lasts, ended = order.ends - 1, order.flags & Flag.ENDED
    steps = np.delete(np.diff(values), lasts[:-1])  # Within episodes.
    falls, ties = np.count_nonzero(steps < 0), np.count_nonzero(steps == 0)
    if len(distinct := np.unique(values)) == 1:
        return "constant" if kind == "number" and not look else None

    if distinct.tolist() == [0, 1] and len(steps):
        role = look if look in FLAGS else None
        is_at_ends = values.sum() == values[lasts].sum()
        flags = ended > 0, ended == Flag.TRUNCATED, ended == Flag.TERMINATED
        is_known = roles & FLAG_OF.keys() and any((values[lasts] == x).all() for x in flags)
        if (is_at_ends and is_known) or (role == "start" and steps.max() <= 0 < falls):
            return None
        if role or (is_at_ends and not roles & {"terminated", "done"}):
            return role or "terminated"

    if (
        kind == "date"
        or look == "time"
        or (re.fullmatch(_PERIOD, name) and falls > 0.9 * len(steps))
    ):
        repeats_rows = 0 < ties < len(steps) / 2 and ended.any()  # More ties are a coarse clock.
        return "time" if "time" not in roles and (falls or repeats_rows) else None

    is_id, repeats = look == "episode", len(distinct) <= len(values) / 2
    if repeats and ties < len(steps):
        takes_turns = np.mean(values[len(distinct) :] == values[: -len(distinct)]) > 0.9
        finals = len(values) - 1 - np.unique(values[::-1], return_index=True)[1]
        each_ends = np.isin(finals, lasts[ended > 0]).all() and "episode" not in roles
        is_stream = each_ends or (takes_turns and "time" not in roles) or order.fault
        could_be = is_id or ("episode" not in roles and (kind == "text" or "obs" in given))
        if (is_stream and could_be) or (is_id and "episode" not in given):
            return "episode"
    if "obs" in given or is_id or (kind == "text" and not repeats and len(distinct) > 20):
        return None
    return "ignore" if re.search("reward|return", name) else "obs"
