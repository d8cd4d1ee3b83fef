"""Many environments stepped in a Python loop, with next-step autoreset."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.envs.making import close_env
from tfrl.errors import DataError
from tfrl.policy.task import Task


class Episode(NamedTuple):
    reward: float
    length: int
    metrics: dict[str, float]


class EnvBatch:
    """Holds the current row of each environment: an observation, and how it was reached.

    An episode's final observation is a row of its own (`is_last`). The action chosen there is
    dropped, and the next row starts a new episode (`is_first`).
    """

    def __init__(
        self,
        make: Callable[[int], Any],
        task: Task,
        seeds: Sequence[int],
        info_metrics: Sequence[str] = (),
    ) -> None:
        self.task, self._info_metrics, size = task, info_metrics, len(seeds)
        self.obs = [np.zeros((size, *field.shape), field.dtype) for field in task.obs.fields]
        self.reward = np.zeros(size)
        self.is_first = np.ones(size, bool)
        self.is_last, self.terminated = np.zeros(size, bool), np.zeros(size, bool)
        self.calls = 0  # Counts calls into environments, for whoever watches for a hang...
        self.stepping = False  # ...which only this makes suspicious.
        self._returns, self._lengths = np.zeros(size), np.zeros(size, int)
        self._finished: list[Episode] = []
        self._write = self._writer()
        self.envs: list[Any] = []
        try:
            for i, seed in enumerate(seeds):
                self.envs.append(make(i))
                self._write(i, _observation(self.envs[i].reset(seed=seed)))
            task.check(self.obs)
        except BaseException:
            self.close()
            raise

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        """Moves the `active` environments on by a row. `actions` is `[B, ...]` for each field."""
        chosen, resets, write = self._members(actions), self.is_last.tolist(), self._write
        outcomes, infos = [], {}
        self.stepping = True
        for i in active:
            self.calls += 1
            if resets[i]:
                write(i, _observation(self.envs[i].reset()))
                outcomes.append((0.0, False, False))
            else:
                obs, reward, terminated, truncated, info = self.envs[i].step(chosen[i])
                write(i, obs)  # At once: the environment may reuse its array.
                if type(reward) is not float:
                    reward = as_reward(reward)
                outcomes.append((reward, bool(terminated), bool(terminated or truncated)))
                if self._info_metrics and (terminated or truncated):
                    infos[i] = _metrics(info, self._info_metrics)
        self.stepping = False
        rows = slice(None) if len(active) == len(self.envs) else list(active)
        self._record(rows, outcomes, infos)

    def _record(self, rows: Any, outcomes: Sequence[Any], infos: Mapping[int, Any]) -> None:
        reward, terminated, is_last = zip(*outcomes, strict=True)
        self.is_first[rows] = self.is_last[rows]
        self.reward[rows], self.terminated[rows], self.is_last[rows] = reward, terminated, is_last
        self.task.check(self.obs, ~self.is_last)
        if not np.abs(self.reward).max() < 3.4e38:
            bad = self.reward[~(np.abs(self.reward) < 3.4e38)][0]
            raise DataError(f"The reward is {bad}, which is not a finite float32.")
        self._returns[rows] += self.reward[rows]
        self._lengths[rows] += ~self.is_first[rows]
        for i in np.flatnonzero(self.is_last & (self._lengths > 0)).tolist():
            episode = Episode(float(self._returns[i]), int(self._lengths[i]), infos.get(i, {}))
            self._finished.append(episode)
            self._returns[i] = self._lengths[i] = 0

    def take_episodes(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        envs, self.envs = self.envs, []
        with contextlib.ExitStack() as stack:  # One that fails to close does not spare the rest.
            for env in envs:
                stack.callback(close_env, env)

    def _members(self, actions: Sequence[np.ndarray]) -> list[Any]:
        layout = self.task.action
        columns = [f.members(rows) for f, rows in zip(layout.fields, actions, strict=True)]
        if not layout.fields[0].path:
            return columns[0]
        return [layout.nest(leaves) for leaves in zip(*columns, strict=True)]

    def _writer(self) -> Callable[[int, Any], None]:
        layout, rows, first = self.task.obs, self.obs, self.task.obs.fields[0]

        def write(i: int, obs: Any) -> None:
            for column, leaf in zip(rows, layout.flatten(obs), strict=True):
                column[i] = leaf

        def write_array(i: int, obs: Any) -> None:  # The common case, five times faster.
            if type(obs) is np.ndarray and obs.shape == shape and obs.dtype is dtype:
                column[i] = obs
            else:
                write(i, obs)

        column, shape, dtype = rows[0], first.shape, first.dtype
        return write if first.path else write_array


def _observation(reset: Any) -> Any:
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], Mapping)):
        raise DataError("An environment's `reset` must return (observation, info).")
    return reset[0]


def as_reward(value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise DataError(f"A reward must be one number, not {value!r}.") from None


def _metrics(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """A key that holds a dict stands for each of its entries."""
    found: dict[str, Any] = {}
    for key in keys:
        if key in info:
            found |= info[key] if isinstance(info[key], Mapping) else {key: info[key]}
    try:
        return {str(name): float(value) for name, value in found.items()}
    except (TypeError, ValueError):
        raise DataError(f"`info_metrics` must name numbers, but `info` holds {found}.") from None
