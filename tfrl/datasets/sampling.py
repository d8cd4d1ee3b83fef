"""Batches of logged steps: windows for a Decision Transformer, and fragments for all else.

A batch depends on a seed and the update's number alone, so a resumed run draws the same ones.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfrl.datasets.episodes import Episodes
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

UNKNOWN = "is_unknown"  # The extra that marks a final row whose observation the log lacks.
_BLOCK = 1 << 22  # Numbers that go into the normalisers at a time.


class Windows(NamedTuple):
    """`[K, B]` consecutive steps of one episode in each column, padded before its start."""

    rows: Fragment  # Here a row's reward is for its own action.
    returns_to_go: Any
    t: Any  # The step of the episode; negative in padding.

    def count_steps(self) -> int:
        return int(np.count_nonzero(self.t >= 0))


class Steps:
    """A data set as the arrays that a network takes."""

    def __init__(self, episodes: Episodes, task: Task) -> None:
        self.episodes, self.task = episodes, task
        self.obs = task.obs.flatten(episodes.observations, (episodes.steps,))
        self._finals = task.obs.flatten(episodes.final_observations, episodes.ends.shape)
        self.actions = task.action_vector(task.action.flatten(episodes.actions, (episodes.steps,)))

    def blocks(self) -> Iterator[slice]:
        rows = max(1, _BLOCK // sum(field.size for field in self.task.obs.fields))
        return (slice(i, i + rows) for i in range(0, self.episodes.steps, rows))

    @functools.cached_property
    def returns_to_go(self) -> np.ndarray:
        """For each step, the sum of its own and the later rewards of its episode."""
        data = self.episodes
        result = np.empty(data.steps, np.float32)
        for start, end in zip(data.starts.tolist(), data.ends.tolist(), strict=True):
            result[start:end] = np.cumsum(data.rewards[start:end][::-1], dtype=np.float64)[::-1]
        return result

    def fragment(self, rows: np.ndarray, state: np.ndarray, **fields: Any) -> Fragment:
        """The steps `[T, B]`. Its actions are as applied: a learner turns them into raw ones."""
        empty = Fragment.zeros(self.task, len(rows), len(state), 0)
        return empty._replace(
            obs=tuple(leaf[rows] for leaf in self.obs),
            action=self.actions[rows],
            state=state,
            **fields,
        )

    def as_played(self, index: "EpisodeIndex", places: Any, state: Any, is_new: Any) -> Fragment:
        """`[T + 1, B]` places as a worker would give them. Each episode's last is its final row."""
        data = self.episodes
        episode, size, t = index.find(places % index.size)
        first = data.starts[episode]
        rows, is_last = np.minimum(first + t, data.ends[episode] - 1), t == size - 1
        is_first, is_final = t == 0, first + t > rows
        is_first[0] |= is_new
        fragment = self.fragment(
            rows,
            state,
            reward=np.where(t == 0, np.float32(0), data.rewards[first + t - 1]),
            is_first=is_first,
            is_last=is_last,
            mask=~is_last,
            terminated=is_last & data.terminated[rows],
        )
        for leaf, finals in zip(fragment.obs, self._finals, strict=True):
            leaf[is_final] = finals[episode[is_final]]
        return fragment


class EpisodeIndex:
    """Some episodes end to end, each followed by `gap` more places."""

    def __init__(self, episodes: Episodes, which: np.ndarray, gap: Any) -> None:
        self.which, self.sizes = which, (episodes.ends - episodes.starts + gap)[which]
        self.offsets = np.r_[0, np.cumsum(self.sizes)]
        self.size = int(self.offsets[-1])

    def find(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each place: its episode, that one's number of places, and how far in it is."""
        index = np.searchsorted(self.offsets, places, "right") - 1
        return self.which[index], self.sizes[index], places - self.offsets[index]


class WindowSampler:
    """Windows that end on a step drawn uniformly from the episodes `which`."""

    def __init__(self, steps: Steps, which: np.ndarray, shape: tuple[int, int], seed: int) -> None:
        self._steps, self._shape, self._seed = steps, shape, seed
        self._index = EpisodeIndex(steps.episodes, which, 0)

    def sample(self, number: int) -> Windows:
        length, width = self._shape
        places = np.random.default_rng([self._seed, 3, number]).integers(
            self._index.size, size=width
        )
        episode, _, last = self._index.find(places)
        t = last + np.arange(1 - length, 1)[:, None]
        rows = self._steps.episodes.starts[episode] + np.maximum(t, 0)
        state, reward = np.zeros((width, 1), np.float32), self._steps.episodes.rewards[rows]
        fragment = self._steps.fragment(rows, state, reward=reward)
        return Windows(fragment, self._steps.returns_to_go[rows], t.astype(np.int32))


class FragmentSampler:
    """`[T + 1, B]` fragments like a worker's.

    With a memory, each column reads on from where it was, through episode after episode, and the
    caller hands its state back. Without, each fragment starts anywhere.
    """

    def __init__(
        self, steps: Steps, which: np.ndarray, shape: tuple[int, int], seed: int, has_memory: bool
    ) -> None:
        self._steps, self._shape, self._seed, self._has_memory = steps, shape, seed, has_memory
        self._index = EpisodeIndex(
            steps.episodes, np.random.default_rng([seed, 4]).permutation(which), 1
        )

    def sample(
        self, number: int, state: np.ndarray, *, from_starts: bool = False, count: int = 1
    ) -> Fragment:
        """`count` fragments side by side, from `number` on.

        With `from_starts`, fragment 0 begins where episodes do, so its memory is exact.
        """
        (length, width), index, data = self._shape, self._index, self._steps.episodes
        random = np.random.default_rng([self._seed, 3, 0 if self._has_memory else number])
        numbers = number + np.arange(count).repeat(width)
        if self._has_memory:
            origins = random.integers(index.size, size=width)
            origins -= from_starts * index.find(origins)[2]
            origins = np.tile(origins, count) + numbers * length
        else:
            origins = random.integers(index.size, size=width * count)
        places = (origins + np.arange(length + 1)[:, None]) % index.size
        fragment = self._steps.as_played(index, places, state, self._has_memory & (numbers == 0))
        is_unknown = fragment.is_last & ~data.has_final[index.find(places)[0]]
        return fragment._replace(extras={UNKNOWN: is_unknown})


def _transitions(data: Episodes) -> EpisodeIndex:
    """An episode that was cut off with no final observation loses its last step, since what
    followed that action is unknown."""
    has_final_row = data.has_final | data.terminated[data.ends - 1]
    return EpisodeIndex(data, np.arange(len(data.ends)), has_final_row)


def count_rounds(data: Episodes, streams: int, length: int, overlap: int) -> int:
    return math.ceil((math.ceil(_transitions(data).size / streams) + overlap) / length)


def rounds(
    data: Episodes, task: Task, streams: int, length: int, overlap: int
) -> Iterator[Fragment]:
    """All of the data, for replay: `[length + 1, streams]` fragments whose states are empty.

    Each stream reads its share and `overlap` rows more, so no step is lost where two shares meet.
    """
    steps, index, state = Steps(data, task), _transitions(data), np.zeros((streams, 0), np.float32)
    places = np.arange(streams) * index.size // streams + np.arange(length + 1)[:, None]
    for number in range(count_rounds(data, streams, length, overlap)):
        yield steps.as_played(index, places + number * length, state, number == 0)
