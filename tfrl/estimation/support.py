"""Where a policy does what the log never did. NumPy only."""

import numpy as np

from tfrl.estimation.log import Log

_BINS = 16  # Of a continuous element, between the least and the greatest that were logged.
_STRAYS, _USUAL, _TIMES = 4, 10, 10  # See `_gap`.


class Bins:
    """Each element of the logged actions, and of the policy's first draw, as a choice."""

    def __init__(self, log: Log, chosen: np.ndarray) -> None:
        groups, own = len(log.task.counts), chosen[:, 0]
        low, high = log.actions.min(0), log.actions.max(0)
        step = np.r_[np.ones(groups), np.maximum((high - low)[groups:] / _BINS, 1e-30)]
        counts = np.r_[(high - low)[:groups] + 1, np.full(len(low) - groups, _BINS)].astype(int)
        self.groups = groups
        self.exists = np.arange(counts.max()) < counts[:, None]
        self.logged, self.chosen = (
            np.clip((x - low) / step, 0, counts - 1).astype(int) for x in (log.actions, own)
        )
        margin = np.r_[np.zeros(groups), step[groups:]] + 1e-6 * np.abs(low)
        self.is_outside = ((own < low - margin) | (own > high + margin)).any(1)


def unsupported(bins: Bins, usual: np.ndarray) -> np.ndarray:
    """Marks the steps at which the log has no example of the policy's action.

    `usual` says how likely the logger was to take each element of that action. Only its order is
    used, since no model's probabilities can be trusted near zero.
    """
    marks = bins.is_outside.copy()
    same = bins.logged == bins.chosen
    tests = list(zip(usual.T, same.T, strict=True))
    if bins.groups > 1:  # Choices that each occur may never occur together.
        tests.append((usual[:, : bins.groups].sum(1), same[:, : bins.groups].all(1)))
    for likely, agrees in tests:
        order = np.flatnonzero(~bins.is_outside)[np.argsort(likely[~bins.is_outside], stable=True)]
        marks[order[: _gap(agrees[order])]] = True
    return marks


def _gap(agrees: np.ndarray) -> int:
    """How many rows at the start have no agreement, or a few strays, where the rate at which
    agreements go on to come would have given many times more."""
    places = np.flatnonzero(agrees)
    if len(places) <= _STRAYS + _USUAL:
        return len(agrees) if len(agrees) > 2 * len(places) else 0
    counts = np.arange(_STRAYS + 1)
    spacing = (places[counts + _USUAL] - places[counts]) / _USUAL
    return int(places[counts][places[counts] > _TIMES * (counts + 1) * spacing].max(initial=0))
