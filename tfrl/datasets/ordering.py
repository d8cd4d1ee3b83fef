"""Which rows of a log make each episode, and in what order, by ids, times and flags.

`breaks`, `same` and their like have a place between every two rows.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import DataError
from tfrl.datasets.columns import Where, natural_key


class Flag:
    """The bits that a row may have. A closing row holds nothing but an observation."""

    TERMINATED, TRUNCATED, DONE, START, CUT, GAP, CLOSING = (1 << bit for bit in range(7))
    ENDED = TERMINATED | TRUNCATED | DONE


FLAG_OF = {x: getattr(Flag, x.upper()) for x in ("terminated", "truncated", "done", "start", "cut")}


class Log(NamedTuple):
    """Rows in the order of their files."""

    flags: np.ndarray
    ids: Any  # `Text`, or None.
    time: Any  # Numbers, or None.
    has_dates: bool
    files: np.ndarray
    place: Where

    def step(self, row: int) -> str:
        time = self.time[row]
        when = np.datetime64(round(time / 1e6), "s") if self.has_dates else f"step {time:.15g}"
        episode = f" of episode {self.ids.names[self.ids.array[row]]}" if self.ids else ""
        return f"{self.place(row)}: {when}{episode}"


class Order(NamedTuple):
    rows: Any  # The log's rows, episode after episode; a slice if they are so already.
    ends: np.ndarray  # [episodes], in that order.
    flags: np.ndarray  # [episodes], of all rows. TRUNCATED is added where an end is implied.
    skips: np.ndarray  # Rows of the log that come after a missing step.
    is_sorted: bool  # By time.
    fault: str  # Why the rows cannot be trusted, if so.
    warnings: list[str]


def at(rows: Any, places: Any) -> Any:
    return places if isinstance(rows, slice) else rows[places]


def _changes(values: np.ndarray) -> np.ndarray:
    return values[1:] != values[:-1]


def arrange(log: Log, length: int | None, has_flag_columns: bool) -> Order:
    ids = log.ids.array if log.ids else np.zeros(len(log.flags), np.int8)
    rows, rank = _sort(log, ids)
    rows = rows if isinstance(rows, slice) or len(ids) >> 31 else rows.astype(np.int32)
    flags, same = log.flags[rows], ~_changes(ids[rows])
    closing, starts = flags & Flag.CLOSING > 0, flags[1:] & Flag.START > 0
    has_ends = (flags & Flag.ENDED).any()
    breaks = flags[:-1] & (Flag.ENDED | Flag.CUT) > 0
    is_early = breaks & same & closing[1:] & ~starts  # The flag is on the row before a closing one.
    breaks = (breaks & ~is_early) | np.r_[False, is_early][:-1] | ~same | starts
    warnings = (_break_at_files if log.time is None else _break_by_time)(log, rows, breaks, same)
    if not (log.ids or has_ends or length or breaks.any()):
        breaks |= closing[:-1]
    # Whether an episode that has no flag is finished all the same.
    is_marked = (log.ids and not has_flag_columns) or (flags & Flag.START).any() or breaks.any()
    cuts = np.zeros(0, int)
    if length:
        edges = itertools.pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(flags)])
        cuts = np.concatenate([np.arange(a + length, b + 1, length) for a, b in edges])
        cuts = cuts[~np.r_[closing, False][cuts]]
        breaks[cuts[cuts < len(flags)] - 1] = True
    fault = _find_fault(log, rows, breaks, same)
    skips = cuts[:0] if fault or log.time is None else at(rows, _skips(log, rows, breaks))

    ends = np.r_[np.flatnonzero(breaks) + 1, len(flags)]
    firsts, order, is_mixed = np.r_[0, ends[:-1]], np.arange(len(ends)), False
    if not isinstance(rows, slice):
        low, high = np.minimum.reduceat(rows, firsts), np.maximum.reduceat(rows, firsts)
        is_mixed = (high - low >= ends - firsts).any()
        order = np.argsort(low if rank is None else rank[low], kind="stable")
    own, lengths = np.bitwise_or.reduceat(flags, firsts)[order], (ends - firsts)[order]
    if has_ends:  # Then one that has no flag when its log stops was still running.
        is_marked = np.r_[~_changes(log.files[at(rows, ends - 1)][order]), False] & (not is_mixed)
    is_cut = (np.isin(ends, cuts) | closing[ends - 1])[order] | is_marked
    own[is_cut & (own & (Flag.ENDED | Flag.CUT) == 0)] |= Flag.TRUNCATED
    ends = np.cumsum(lengths)
    if (np.diff(order) != 1).any():
        rows = rows[np.repeat(firsts[order] - ends + lengths, lengths) + np.arange(len(flags))]
    return Order(rows, ends, own, skips, rank is not None, fault, warnings)


def _sort(log: Log, ids: np.ndarray) -> tuple[Any, Any]:
    """The rows by id, and by time where that is clear; then also a key to order episodes by."""
    rows: Any = np.argsort(ids, kind="stable") if (ids[1:] < ids[:-1]).any() else slice(None)
    if log.time is None:
        return rows, None
    t, flags, same = log.time[rows], log.flags[rows], ~_changes(ids[rows])
    falls = same & (t[1:] < t[:-1])
    if falls.any() and not log.has_dates and (t % 1).any():  # Seconds may start again at an end.
        is_end = (flags[:-1] & Flag.ENDED > 0) & np.r_[False, same][:-1]
        falls &= ~is_end & (flags[1:] & Flag.START == 0) & bool(log.ids or falls.mean() > 0.5)
    if not falls.any():
        return rows, None
    names = log.ids.names if log.ids else [""]
    rank = np.argsort(sorted(range(len(names)), key=lambda i: natural_key(names[i])))[ids]
    for shares_ids in (True, False) if log.ids else (False,):  # Each file may have its own.
        keys = (log.time, rank) if shares_ids else (log.time, log.files, rank)
        order = np.lexsort(keys)
        differs = np.any([_changes(key[order]) for key in keys], 0)
        if (differs | (log.flags[order[1:]] & Flag.GAP > 0)).all():
            return order, rank if shares_ids else rank + len(names) * log.files.astype(int)
    return rows, None


def _break_by_time(log: Log, rows: Any, breaks: np.ndarray, same: np.ndarray) -> list[str]:
    """An episode begins where a count starts again, or where a new file goes back in time."""
    t, across = log.time[rows], _changes(log.files[rows])
    back = ~breaks & (t[1:] <= t[:-1]) & (log.flags[rows][1:] & Flag.GAP == 0)
    again = back & (t[1:] == t.min()) & (not (log.ids and log.has_dates))
    again &= (t[1:] < t[:-1]) | (not (log.ids or log.has_dates))
    breaks |= again | (back & across)
    first = at(rows, np.flatnonzero(again & ~across & bool(log.ids))[:1] + 1)
    return [
        f"{log.step(x)} is repeated, and taken for the start of another episode." for x in first
    ]


def _break_at_files(log: Log, rows: Any, breaks: np.ndarray, same: np.ndarray) -> list[str]:
    """Without times, nothing may say whether an episode goes on in a later file."""
    across, is_reused = _changes(log.files[rows]), same & breaks
    leaps = ~breaks & across & (not log.ids or (not isinstance(rows, slice) and np.diff(rows) != 1))
    if log.ids and (is_reused & across).any() and not (is_reused & ~across).any():
        breaks |= leaps  # Each file has its own ids.
    elif leaps.any():
        doubt = (
            f"{log.place(at(rows, np.argmax(leaps) + 1))} follows an unfinished episode in an "
            "earlier file, and nothing says whether that is one episode or two. Give `time` in "
            "`columns`, or give each episode an id of its own."
        )
        if log.ids and not (log.flags & Flag.ENDED).any():
            raise DataError(doubt)
        return [f"{doubt} It is taken for one."]
    return []


def _find_fault(log: Log, rows: Any, breaks: np.ndarray, same: np.ndarray) -> str:
    ended = (flags := log.flags[rows]) & Flag.ENDED > 0
    heads = np.flatnonzero(np.r_[True, ~same] & np.r_[same, False])  # Of ids with several rows.
    early = heads[ended[heads] & (flags[heads + 1] & Flag.CLOSING == 0)]
    least = 2 if isinstance(rows, slice) else 1  # One could be chance, unless sorting did it.
    if len(early) >= least and len(early) > len(heads) / 2 and ended.sum() <= (~same).sum() + 1:
        return (
            f"{log.place(at(rows, early[0]))} ends its episode, as most episodes' first rows do. "
            "If the log is newest first, give a rising `time` in `columns`."
        )
    if log.time is None or breaks.all():
        return ""
    t = log.time[rows]
    falls, ties = t[1:] < t[:-1], t[1:] == t[:-1]
    wrong = (falls | ties) & ~breaks | ties & (t[1:] > t.min()) & same & ended[1:] & ended[:-1]
    wrong = falls if not log.ids and falls.mean() > 0.5 else wrong
    for i in np.flatnonzero(wrong & (flags[1:] & Flag.GAP == 0))[:1]:
        problem = "is repeated" if ties[i] else "is out of order"
        return (
            f"{log.step(at(rows, i + 1))} {problem}. Keep one row for each step. In `columns`, "
            "`episode` keeps sites apart, `terminated: true` makes each row an episode, and "
            "`ignore` leaves a column out."
        )
    return ""


def _skips(log: Log, rows: Any, breaks: np.ndarray) -> np.ndarray:
    """Where a regular clock misses a step, or a count begins late in a few episodes."""
    t, firsts = log.time[rows], np.r_[0, np.flatnonzero(breaks) + 1]
    rises = np.diff(t[: 1 << 16])[~breaks[: (1 << 16) - 1]]
    stride = np.quantile(rises, 0.5, method="lower") if len(rises) else 0
    if not stride or np.mean(rises == stride) <= 0.5:
        return firsts[:0]
    late = t[firsts] > t.min()
    reach = np.maximum.reduceat(t, firsts)[~late].max()
    late &= (t[firsts] <= reach) & (late.mean() <= 0.5) & (not log.has_dates)
    leaps = np.subtract(t[1:], t[:-1], out=np.empty(len(breaks), np.float32)) > 1.5 * stride
    return np.r_[np.flatnonzero(~breaks & leaps) + 1, firsts[late]]
