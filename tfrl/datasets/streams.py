"""Logged episodes as the fragments that a number of environments would have given, for replay."""

import math
from collections.abc import Iterator

import numpy as np

from tfrl.datasets.episodes import Episodes
from tfrl.datasets.sampling import EpisodeIndex, Steps
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task


def _index(data: Episodes) -> EpisodeIndex:
    """An episode that was cut off with no final observation loses its last step, since what
    followed that action is unknown."""
    has_final_row = data.has_final | data.terminated[data.ends - 1]
    return EpisodeIndex(data, np.arange(len(data.ends)), has_final_row)


def count_rounds(data: Episodes, streams: int, length: int, overlap: int) -> int:
    return math.ceil((math.ceil(_index(data).size / streams) + overlap) / length)


def rounds(
    data: Episodes, task: Task, streams: int, length: int, overlap: int
) -> Iterator[Fragment]:
    """`[length + 1, streams]` fragments, whose actions are as applied and whose states are empty.

    The episodes lie end to end in a circle. Each stream reads its share and `overlap` rows more,
    so that no step is lost where two shares meet.
    """
    steps, index, state = Steps(data, task), _index(data), np.zeros((streams, 0), np.float32)
    places = np.arange(streams) * index.size // streams + np.arange(length + 1)[:, None]
    for number in range(count_rounds(data, streams, length, overlap)):
        yield steps.as_played(index, places + number * length, state, number == 0)
