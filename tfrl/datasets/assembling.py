"""From a table's rows to whole episodes, or to the mapping that the table needs."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import DataError
from tfrl.datasets import mapping, ordering, unused, values
from tfrl.datasets.columns import Text, Tree, Vector, array_of, leaves, map_leaves, take
from tfrl.datasets.mapping import DoubtError, listed
from tfrl.datasets.ordering import FLAG_OF, Flag, Log, Order, at
from tfrl.datasets.table import Table


class Assembled(NamedTuple):
    obs: Tree
    actions: Tree
    finals: Tree  # [episodes, ...]: the last observation stands in where there is none.
    fields: dict[str, Any]  # The other fields of `Episodes`.
    warnings: list[str]


def assemble(table: Table, length: int | None, source: str) -> Assembled:
    if not (size := table.rows):
        raise DataError(f"There are no steps in {source}.")
    (found, followed), categories = table.finish(), dict(table.given.get("categories", {}))
    in_order = functools.partial(values.in_order, categories=categories, place=table.place)
    obs, actions = (map_leaves(in_order, found.pop(role)) for role in ("obs", "action"))
    no_obs = _gaps(obs, np.any)
    gaps = {"obs": no_obs[:size], "action": _gaps(actions, np.any)}
    log = _log(table, found, gaps, _gaps(actions, np.all))
    order = ordering.arrange(log, length, bool(table.sources.keys() & FLAG_OF))
    _doubt_unused(table, found, order, source)
    if order.fault:
        raise DataError(order.fault)

    rows, ends = order.rows, order.ends
    lasts, lengths = at(rows, ends - 1), np.diff(ends, prepend=0)
    is_closed = (log.flags[lasts] & Flag.CLOSING > 0) & (lengths > 1)
    # Blank rows close episodes only in a log that closes every finished one. Otherwise, gaps.
    is_flagged = (log.flags[lasts] | log.flags[at(rows, ends - 1 - is_closed)]) & Flag.ENDED > 0
    is_due = is_flagged if is_flagged.any() else (ends < size) | (is_closed.sum() < 2)
    is_closed &= is_closed[is_due].all()
    log.flags[lasts[is_closed]] &= ~np.uint8(Flag.GAP)
    keep = _whole_episodes(table, log, order, gaps)
    terminated = _terminations(table, order, lengths - is_closed, length, source)
    if is_closed.any() or not keep.all():
        is_step = np.repeat(keep, lengths)
        is_step[ends[is_closed] - 1] = False
        rows, ends = at(rows, np.flatnonzero(is_step)), np.cumsum((lengths - is_closed)[keep])
    rows = slice(size) if isinstance(rows, slice) else rows

    after = np.where(found["has_next"][lasts], lasts + 1, lasts) if "has_next" in found else lasts
    after = np.where(np.isin(lasts, followed), size + np.searchsorted(followed, lasts), after)
    after = np.where(is_closed | no_obs[after], lasts, after)
    fields = {"ends": ends, "has_final": (is_closed | (after != lasts))[keep], "roles": table.roles}
    truncated = (order.flags & Flag.ENDED > 0) & ~terminated
    for name, flags in ("terminated", terminated), ("truncated", truncated):
        fields[name] = np.zeros(ends[-1], bool)
        fields[name][ends - 1] = flags[keep]
    if "action_logp" in found:
        found["action_prob"] = np.exp(np.minimum(found["action_logp"], 700))
    fields["action_probs"] = found["action_prob"][rows] if "action_prob" in found else None
    fields["rewards"] = found["reward"][rows].astype(np.float32, copy=False)
    fields["columns"] = table.given | ({"categories": categories} if categories else {})
    del log, found  # Ids and times make room for the sorted copies.
    finals, obs, actions = take(obs, after[keep]), take(obs, rows), take(actions, rows)
    obs = map_leaves(_narrowed, obs) if no_obs.any() else obs
    actions = map_leaves(_narrowed, actions) if "action" in gaps else actions
    return Assembled(obs, actions, finals, fields, order.warnings)


def _gaps(tree: Tree, among: Any) -> np.ndarray:
    """`[rows]`, true where any or all of a row's values are missing."""
    found = []
    for leaf in leaves(tree):
        array = array_of(leaf).reshape(len(array_of(leaf)), -1)
        if isinstance(leaf, Text):
            found.append(array[:, 0] < 0)
        elif array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            found.append(among(~np.isfinite(array), 1))
        else:
            found.append(np.zeros(len(array), bool))
    return among(found, 0) if found[1:] else found[0]


def _narrowed(leaf: Any) -> Any:
    """Gaps turn whole numbers into floats."""
    if isinstance(leaf, Vector):
        return Vector(values.narrow(leaf.array), leaf.names)
    return leaf if isinstance(leaf, Text) else values.narrow(leaf)


def _log(table: Table, found: Any, gaps: dict[str, Any], no_action: np.ndarray) -> Log:
    """Each row's flags, id and time. It leaves in `gaps` the roles that have any."""
    flags, roles = np.zeros(table.rows, np.uint8), table.sources.keys()
    for role in found.keys() & FLAG_OF:
        flags[(column := found.pop(role)) == 1] |= FLAG_OF[role]
        # Some loggers write a flag only where an episode ends.
        gaps[role] = (blank := column != column) & (blank.sum() < (column == 0).sum())
    if table.sources.get("terminated") is True:
        flags |= Flag.TERMINATED
    elif "done" in roles and roles & {"terminated", "truncated"}:
        other = Flag.TRUNCATED if "terminated" in roles else Flag.TERMINATED
        flags[flags & Flag.ENDED == Flag.DONE] |= other
        flags &= ~np.uint8(Flag.DONE)
    if no_action.any():
        flags[no_action & ~gaps["obs"] & ~(np.abs(found["reward"]) > 0)] |= Flag.CLOSING
    gaps |= {role: _gaps(found[role], np.any) for role in ("reward", "time") if role in found}
    for role in list(gaps):
        flags[gaps[role]] |= Flag.GAP
        if not gaps[role].any():
            del gaps[role]
    ids, *more = found.pop("episode", [None])
    for text in [ids, *more] if ids else ():
        typed = [name for name in text.names if name.rstrip(".").isalpha() and len(name) > 2]
        spellings = {values.spelling(name): name for name in typed[:1000]}  # More are generated.
        for name in (name for name in typed[:1000] if spellings[values.spelling(name)] != name):
            other = spellings[values.spelling(name)]
            raise DataError(f"{text.column} has both {name!r} and {other!r}. Spell them alike.")
    for part in more:
        width = len(part.names)
        pairs, codes = np.unique(ids.array.astype(int) * width + part.array, return_inverse=True)
        ids = Text(
            codes, [f"{ids.names[x // width]} {part.names[x % width]}" for x in pairs.tolist()]
        )
    time, sizes = found.get("time"), np.diff(table.file_starts or [0], append=table.rows)
    has_dates = table.kinds.get(table.sources.get("time", "")) == "date"
    if "time" in gaps:  # Such a row stays after the one before it.
        time = np.nan_to_num(time[np.maximum.accumulate(np.arange(table.rows) * ~gaps["time"])])
    time = None if time is None or (time.min() == time.max() and not has_dates) else time
    files = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
    return Log(flags, ids, time, has_dates, files, table.place)


def _doubt_unused(table: Table, found: Any, order: Order, source: str) -> None:
    roles, clock = table.sources.keys(), table.sources.get("time")
    if clock and "obs" in table.given and "time" not in table.given and order.is_sorted:
        rises = np.diff(found["time"][order.rows])
        if table.kinds[clock] == "number" and np.mean(rises == np.median(rises)) <= 0.5:
            reason = (
                f"{source}: {clock!r} would reorder the rows. If it is a clock, give it as `time`."
            )
            ignore = mapping.with_more(table.given.get("ignore"), [clock])
            raise DoubtError([reason], table.given | {"ignore": ignore})
    likely: dict[Any, list[str]] = {}
    for name in (name for name in table.kinds if ("unused", name) in found):
        column = name, str(table.kinds[name]), found["unused", name][order.rows]
        role, name = unused.likely_role(*column, order, roles, table.given)
        likely.setdefault(role, []).append(name)
    for role in (role for role in unused.LOOKS if role in likely):
        if role == "obs":  # A constant is harmless, but belongs with the other inputs.
            likely[role] = [
                x for x in table.kinds if x in likely[role] + likely.get("constant", [])
            ]
        names = likely[role][: None if role in ("obs", "ignore") else 1]
        both = mapping.with_more(table.given.get(role, table.sources.get(role)), names)
        reason = f"{source}: {str(names)[1:-1]} would not be used, but may be {unused.LOOKS[role]}."
        changes = {role: names[0] if both == names[:1] else both}
        is_vague = role == "terminated" and re.search("done|finish|end", names[0].lower())
        if is_vague and not roles & {"episode", *FLAG_OF}:  # It may be true at a time limit too.
            changes["truncated"] = names[0]
        raise DoubtError([reason], table.given | changes)


def _terminations(
    table: Table, order: Order, lengths: np.ndarray, limit: int | None, source: str
) -> np.ndarray:
    """A `done` is a termination, unless many episodes stop at the greatest length."""
    done = order.flags & Flag.DONE > 0
    longest = lengths[done].max(initial=0)
    count, before = (np.count_nonzero(lengths[done] == n) for n in (longest, longest - 1))
    piles_up = count > max(1, min(2 * int(before), int(done.sum()) // 2))
    if not limit and longest > 1 and piles_up:
        limit, name = longest, listed(table.sources["done"])[0]
        fact = f"{source}: {name!r} ends {count} of {done.sum()} episodes after {limit} steps"
        if "terminated" not in table.given and "eps_id" not in table.roles:
            reason = (
                f"{fact}, which may be a time limit. As both `terminated` and `truncated`, it "
                "counts as one there. If those are true ends, give it as `terminated` alone."
            )
            raise DoubtError([reason], table.given | {"terminated": name, "truncated": name})
        if "terminated" not in table.given:  # RLlib's `dones` is known to have both meanings.
            order.warnings.append(f"{fact}, which is taken for a time limit.")
    return (order.flags & Flag.TERMINATED > 0) | (done & (lengths != limit))


def _whole_episodes(table: Table, log: Log, order: Order, gaps: dict[str, Any]) -> np.ndarray:
    """`[episodes]`, false for those that `columns.drop` leaves out."""
    keep, drop = np.ones(len(order.ends), bool), listed(table.given.get("drop"))
    for kind, rows in ("gaps", np.flatnonzero(log.flags & Flag.GAP)), ("skips", order.skips):
        if not len(rows):
            continue
        places = rows if isinstance(order.rows, slice) else np.isin(order.rows, rows).nonzero()[0]
        episodes = np.unique(np.searchsorted(order.ends, places, "right"))
        if kind == "gaps":
            names = listed(table.sources[next(role for role in gaps if gaps[role][rows[0]])])
            first = f"{log.place(rows[0])}: {' or '.join(names)[:200]} is empty, NaN or too large"
        else:
            first = f"{log.step(rows[0])} comes after a missing step"
        text = (
            f"{first}. Rows with {kind}: {len(rows)}, in {len(episodes)} of {len(keep)} episodes."
        )
        way = mapping.as_flag(table.given | {"drop": [*drop, kind] if drop else kind})
        keep[episodes] &= kind not in drop
        if not keep.any() or (kind == "gaps" and len(episodes) == len(keep)):
            raise DataError(f"{text} No episode is whole. Fill them in, or leave that column out.")
        if kind == "gaps" and kind not in drop:
            raise DataError(f"{text} Fill them in, or drop those episodes with:\n  {way}")
        outcome = "Those are dropped." if kind in drop else f"To drop those episodes: {way}"
        order.warnings.append(f"{text} {outcome}")
    return keep
