"""Many environments stepped from Python: one by one, or as one Gymnasium `VectorEnv`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfrl.base.errors import DataError
from tfrl.base.global_random import current, install
from tfrl.envs.isolated import Isolated
from tfrl.envs.time_steps import InfoMetrics, TimeSteps, as_reward, costs_in, first_observation
from tfrl.envs.vector import info_of
from tfrl.specs.task import Task


class EnvBatch(TimeSteps):
    def __init__(self, task: Task, size: int, info_metrics: Sequence[str]) -> None:
        super().__init__(task, size)
        self.metrics_from = InfoMetrics(info_metrics)

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        """Moves the `active` environments on by a row. `actions` is `[B, ...]` for each field."""
        raise NotImplementedError

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        raise NotImplementedError

    def restart_first(self, seed: int) -> None:
        """After something else has played in the first environment, or in a whole vector: cuts its
        episode short, uncounted, and seeds it, or its next ones would follow the other's seed."""
        raise NotImplementedError

    def _drop(self, which: Any) -> None:
        self.is_last[which], self._returns[which], self._lengths[which] = True, 0, 0
        self._spent[which] = 0


class LoopBatch(EnvBatch):
    isolate: Callable[[Any], Any] = Isolated

    def __init__(
        self, envs: Sequence[Any], task: Task, seed: int, info_metrics: Sequence[str]
    ) -> None:
        self._envs = [self.isolate(env) for env in envs]
        self._begin(task, seed, info_metrics)

    def _begin(self, task: Task, seed: int, info_metrics: Sequence[str]) -> None:
        super().__init__(task, len(self._envs), info_metrics)
        self._write = self._writer()
        for i, env in enumerate(self._envs):
            self._write(i, first_observation(env.reset(seed=seed + i)))
        task.check(self.obs)

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        chosen, resets = self.task.action.members(actions), self.is_last.tolist()
        envs, write, rewards, metrics = self._envs, self._write, [0.0] * self.size, {}
        terminals, ends = np.zeros((2, self.size), bool)
        self.stepping, outer, limits = True, current(), self.task.limits
        try:
            for i in active:
                self.calls += 1
                if self.abandoned:  # Here too, since one row of many slow environments is long.
                    self.check_wanted()
                own = envs[i]
                if resets[i]:
                    write(i, first_observation(own.reset()))
                    continue
                if own.may_draw:  # `own.step` would put `outer` back every time.
                    install(own.stream.state)
                obs, reward, terminated, truncated, info = own.env.step(chosen[i])
                if own.may_draw:
                    own.stream.state = current()
                write(i, obs)  # At once: the environment may reuse its array.
                rewards[i] = reward if type(reward) is float else as_reward(reward)
                if limits:
                    self.costs[i] = costs_in(info, limits)
                if terminated or truncated:
                    terminals[i], ends[i] = bool(terminated), True
                    metrics[i] = self.metrics_from(info)
        finally:
            install(outer)
        self.stepping = False
        which: Any = slice(None) if len(active) == self.size else list(active)
        self.record(which, np.array(rewards)[which], terminals[which], ends[which], metrics)

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        return [env.call(fn) for env in self._envs]

    def restart_first(self, seed: int) -> None:
        self._drop(0)
        self._envs[0].reset(seed=seed)

    def _writer(self) -> Callable[[int, Any], None]:
        layout, rows, first = self.task.obs, self.obs, self.task.obs.fields[0]

        def write(i: int, obs: Any) -> None:
            for column, leaf in zip(rows, layout.flatten(obs), strict=True):
                column[i] = leaf

        # The common cases, without the general checks. `TimeSteps.record` checks the values.
        def write_array(i: int, obs: Any) -> None:
            if type(obs) is np.ndarray and obs.shape == shape and obs.dtype is dtype:
                column[i] = obs
            else:
                write(i, obs)

        def write_index(i: int, obs: Any) -> None:
            if type(obs) is np.int64 or (type(obs) is int and abs(obs) < 2**63):
                column[i] = obs
            else:
                write(i, obs)

        column, shape, dtype = rows[0], first.shape, first.dtype
        is_index = shape == () and dtype == np.int64
        return write if first.path else write_index if is_index else write_array


class VectorBatch(EnvBatch):
    """All of its environments are always active."""

    def __init__(self, vector: Any, task: Task, seed: int, info_metrics: Sequence[str]) -> None:
        super().__init__(task, vector.num_envs, info_metrics)
        self._vector = Isolated(vector)
        self._restart: int | None = None  # The seed of a reset that takes the next step's place.
        self._write(first_observation(self._vector.reset(seed=seed)))
        task.check(self.obs)

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        if self._restart is not None:
            seed, self._restart = self._restart, None
            self._write(first_observation(self._vector.reset(seed=seed)))
            self.record(slice(None), 0.0, False, False, {})
            return
        layout = self.task.action
        chosen = layout.nest([f.own(x) for f, x in zip(layout.fields, actions, strict=True)])
        self.calls += 1
        self.stepping = True
        obs, reward, terminated, truncated, info = self._vector.step(chosen)
        self.stepping = False
        if "final_obs" in info or "final_observation" in info:
            raise DataError(
                "This vector environment resets in the step that ends an episode, and tfrl needs "
                "each final observation as a step of its own. Make it with next-step autoreset."
            )
        self._write(obs)
        for i in np.flatnonzero(~self.is_last).tolist() if self.task.limits else ():
            self.costs[i] = costs_in(info_of(info, i), self.task.limits)
        is_last = np.logical_or(terminated, truncated)
        ended = np.flatnonzero(is_last).tolist() if self.metrics_from.keys else []
        metrics = {i: self.metrics_from(info_of(info, i)) for i in ended}
        self.record(slice(None), np.where(self.is_last, 0, reward), terminated, is_last, metrics)

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        return [self._vector.call(fn)]

    def restart_first(self, seed: int) -> None:
        self._drop(slice(None))
        self._restart = seed

    def _write(self, obs: Any) -> None:
        for column, leaf in zip(self.obs, self.task.obs.flatten(obs, (self.size,)), strict=True):
            column[...] = leaf
