"""The current row of many environments, however they are stepped."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.errors import DataError
from tfrl.policy.task import Task


class Episode(NamedTuple):
    reward: float
    length: int
    metrics: dict[str, float]


class Rows:
    """Each environment's observation and how it was reached, checked, with its episodes' totals.

    An episode's final observation is a row of its own (`is_last`). The action chosen there is
    dropped, and the next row starts a new episode (`is_first`): next-step autoreset.
    """

    def __init__(self, task: Task, size: int) -> None:
        self.task, self.size = task, size
        self.obs = [np.zeros((size, *field.shape), field.dtype) for field in task.obs.fields]
        self.reward = np.zeros(size)
        self.is_first = np.ones(size, bool)
        self.is_last, self.terminated = np.zeros(size, bool), np.zeros(size, bool)
        self._returns, self._lengths = np.zeros(size), np.zeros(size, int)
        self._finished: list[Episode] = []

    def record(
        self, which: Any, reward: Any, terminated: Any, is_last: Any, metrics: Mapping[int, Any]
    ) -> None:
        """Moves the environments `which` on, once their new observations are in `obs`."""
        self.is_first[which] = self.is_last[which]
        self.reward[which], self.terminated[which], self.is_last[which] = (
            reward,
            terminated,
            is_last,
        )
        self.task.check(self.obs, ~self.is_last)
        if not np.abs(self.reward).max() < 3.4e38:
            bad = self.reward[~(np.abs(self.reward) < 3.4e38)][0]
            raise DataError(f"The reward is {bad}, which is not a finite float32.")
        self._returns[which] += self.reward[which]
        self._lengths[which] += ~self.is_first[which]
        for i in np.flatnonzero(self.is_last & (self._lengths > 0)).tolist():
            episode = Episode(float(self._returns[i]), int(self._lengths[i]), metrics.get(i, {}))
            self._finished.append(episode)
            self._returns[i] = self._lengths[i] = 0

    def take_episodes(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished


def as_reward(value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise DataError(f"A reward must be one number, not {value!r}.") from None


def first_observation(reset: Any) -> Any:
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], Mapping)):
        raise DataError("An environment's `reset` must return (observation, info).")
    return reset[0]


def metrics_from(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """A key that holds a dict stands for each of its entries."""
    found: dict[str, Any] = {}
    for key in keys:
        if key in info:
            found |= info[key] if isinstance(info[key], Mapping) else {key: info[key]}
    try:
        return {str(name): float(value) for name, value in found.items()}
    except (TypeError, ValueError):
        raise DataError(f"`info_metrics` must name numbers, but `info` holds {found}.") from None
