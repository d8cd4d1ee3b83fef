"""A few checksums of a log's steps, by which a policy knows the data that it was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.datasets.sampling import Steps

Print = Mapping[str, Any]
_KEPT = 512  # The least of the checksums, which are a random sample of them.
_LOGS = 4  # The most that a policy keeps the checksums of.
_MOST_DOUBLINGS, _MOST_NUMBERS, _TRIED = 6, 256, 200_000
_ODD = np.uint64(0x9E3779B97F4A7C15)


def added(known: Sequence[Print], steps: Steps, split: Any = None) -> list[Print]:
    """`known`, and last the print of `steps`. `split` stands for the part that was held out."""
    sums, doublings = _of_rows(steps), 0
    # A small task's steps come again by chance, so runs of them are summed until those do not.
    while doublings < _MOST_DOUBLINGS and len(np.unique(some := sums[:_TRIED])) < 0.999 * len(some):
        sums, doublings = _doubled(sums, doublings), doublings + 1
    text = "".join(f"{x:010x}" for x in np.unique(sums >> np.uint64(24))[:_KEPT].tolist())
    own = {"doublings": doublings, "checksums": text, "split": split}
    return [*(each for each in known if each != own), own][-_LOGS:]


def is_among(known: Sequence[Print], steps: Steps) -> bool:
    """Whether over a twentieth of the steps are in one of those logs."""
    if not known:
        return False
    of_rows = _of_rows(steps)
    for each in known:
        text, sums = each["checksums"], of_rows
        theirs = np.array([int(text[i : i + 10], 16) for i in range(0, len(text), 10)], np.uint64)
        for done in range(min(each["doublings"], _MOST_DOUBLINGS)):
            sums = _doubled(sums, done)
        sums = np.unique(sums >> np.uint64(24))
        sums = sums[sums <= theirs.max()] if len(theirs) == _KEPT else sums
        if np.isin(sums, theirs).sum() > len(sums) / 20:
            return True
    return False


def _of_rows(steps: Steps) -> np.ndarray:
    sums = np.zeros(steps.episodes.steps, np.uint64)
    for part in *steps.obs, steps.episodes.rewards:
        columns = part.reshape(len(part), -1).T
        for column in columns[:: -(-len(columns) // _MOST_NUMBERS)]:
            sums = _mixed(sums + column.astype("<f4").view("<u4"))
    return sums


def _doubled(sums: np.ndarray, done: int) -> np.ndarray:
    """From those of 2 ** done rows to those of twice as many."""
    return _mixed(_mixed(sums[: -(2**done)]) + sums[2**done :])


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x + _ODD) * _ODD
    return (x ^ (x >> np.uint64(29))) * _ODD
