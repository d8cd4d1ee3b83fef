"""The current row of many environments, however they are stepped."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.base.errors import DataError, WorkerError
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.task import Task

_PATIENCE = 20  # Episodes before a key that never appears is taken for a misspelling.


class Stepped:
    """What another thread may see of environments that are being stepped, or do to them."""

    calls = 0  # Counts calls into environments, for whoever watches for a hang...
    stepping = False  # ...which only this makes suspicious.
    abandoned = False  # Ends a round early.

    def check_wanted(self) -> None:
        if self.abandoned:
            raise WorkerError("This worker is being stopped.")


class TimeSteps(Stepped):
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
        self.costs, self._spent = np.zeros((2, size, len(task.limits)))  # Of the step, and so far.
        self._finished: list[EpisodeStats] = []

    def record(
        self, which: Any, reward: Any, terminated: Any, is_last: Any, metrics: Mapping[int, Any]
    ) -> None:
        """Moves the environments `which` on, once their new observations are in `obs`."""
        self.check_wanted()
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
        if self.task.limits:
            self.costs[self.is_first] = 0
            self._spent[which] += self.costs[which]
        self._lengths[which] += ~self.is_first[which]
        for i in np.flatnonzero(self.is_last & (self._lengths > 0)).tolist():
            totals = float(self._returns[i]), int(self._lengths[i])
            costs = with_limits(self._spent[i], self.task.limits)
            self._finished.append(EpisodeStats(*totals, metrics.get(i, {}), costs=costs))
            self._returns[i] = self._lengths[i] = self._spent[i] = 0

    def take_episodes(self) -> list[EpisodeStats]:
        finished, self._finished = self._finished, []
        return finished

    def snapshot(self) -> dict[str, np.ndarray]:
        """What `restore` needs to go on with the episodes in flight."""
        return {"is_last": self.is_last, "returns": self._returns, "lengths": self._lengths}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, array in self.snapshot().items():
            array[...] = saved[name]


def as_reward(value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise DataError(f"A reward must be one number, not {value!r}.") from None


def costs_in(info: Mapping[str, Any], keys: Collection[str]) -> list[float]:
    costs = []
    for key in keys:
        if key not in info:
            raise DataError(
                f"`constraints` names {key!r}, which must be in every step's `info`, but this one "
                f"has {list(info) or 'nothing'}."
            )
        try:
            costs.append(float(np.asarray(info[key]).item()))
        except (TypeError, ValueError):
            costs.append(math.nan)
        if not abs(costs[-1]) < 3.4e38:
            raise DataError(f"The cost {key!r} must be one finite number, not {info[key]!r}.")
    return costs


def with_limits(costs: np.ndarray, limits: Mapping[str, float]) -> dict[str, Sequence[float]]:
    """As an `EpisodeStats` holds them."""
    return {key: (x, limits[key]) for key, x in zip(limits, costs.tolist(), strict=True)}


def first_observation(reset: Any) -> Any:
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], Mapping)):
        raise DataError("An environment's `reset` must return (observation, info).")
    return reset[0]


class InfoMetrics:
    """Takes the values of `keys` from an episode's last `info`. A dict stands for its entries."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys, self._unseen, self._episodes = keys, set(keys), 0

    def __call__(self, info: Mapping[str, Any]) -> dict[str, float]:
        if not self.keys:
            return {}
        self._unseen -= info.keys()
        self._episodes += 1
        if self._unseen and self._episodes == _PATIENCE:
            message = "`info_metrics` names %s, but %d episodes have ended with only %s in `info`."
            logging.getLogger("tfrl").warning(message, sorted(self._unseen), _PATIENCE, list(info))
        found: dict[str, Any] = {}
        for key in info.keys() & self.keys:
            found |= info[key] if isinstance(info[key], Mapping) else {key: info[key]}
        try:
            return {str(name): float(value) for name, value in found.items()}
        except (TypeError, ValueError):
            raise DataError(f"`info_metrics` must name numbers, but `info` has {found}.") from None
