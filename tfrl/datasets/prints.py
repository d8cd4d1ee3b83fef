"""A few checksums of a log's episodes, by which a policy knows the data that it was trained on."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.datasets.sampling import Steps

_KEPT = 256  # The least of the checksums, which are a random sample of them.
_RUN = 32  # Rows.
_LOGS = 4  # The most that a policy keeps the checksums of.
_TRIED = 2000  # Episodes, to tell whether they repeat.


def added(known: Sequence[Mapping[str, Any]], steps: Steps) -> list[Mapping[str, Any]]:
    """`known` with the print of `steps`."""
    some = _checksums(steps, 0, _TRIED)
    # Short episodes of a small task come again by chance, so those are joined to the next ones.
    least_rows = 0 if len(np.unique(some)) >= 0.99 * len(some) else _RUN
    sums = np.unique(_checksums(steps, least_rows))[:_KEPT]
    own = {"least_rows": least_rows, "checksums": sums.astype(">u4").tobytes().hex()}
    return [*(each for each in known if each != own), own][-_LOGS:]


def is_among(known: Sequence[Mapping[str, Any]], steps: Steps) -> bool:
    """Whether over a twentieth of the episodes are in one of those logs."""
    for each in known:
        theirs = np.frombuffer(bytes.fromhex(each["checksums"]), ">u4")
        sums = _checksums(steps, each["least_rows"])
        sums = sums[sums <= theirs.max()] if len(theirs) == _KEPT else sums
        if np.isin(sums, theirs).sum() > len(sums) / 20:
            return True
    return False


def _checksums(steps: Steps, least_rows: int, count: int | None = None) -> np.ndarray:
    data, sums = steps.episodes, []
    parts = [np.ascontiguousarray(x) for x in (*steps.obs, data.rewards)]
    for start, end in zip(data.starts[:count].tolist(), data.ends[:count].tolist(), strict=True):
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part[start : max(end, start + least_rows)].data, checksum)
        sums.append(checksum)
    return np.array(sums, np.uint32)
