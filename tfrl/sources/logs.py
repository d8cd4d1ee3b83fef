"""Sources that read logged episodes as they are, and measure on those that they hold out."""

import contextlib
import dataclasses
import logging
import math
import statistics
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from tfrl.configs.common import OfflineConfig
from tfrl.datasets.episodes import Episodes
from tfrl.datasets.sampling import FragmentSampler, Steps, WindowSampler
from tfrl.learning import logged
from tfrl.sources.base import Metrics, Source

_CALL_NUMBERS = 1 << 22  # Of observations, in the batches of one compiled call.


class _Logged(Source[OfflineConfig]):
    needs_workers = False

    def size_up(self) -> None:
        assert self.data is not None
        self.steps = Steps(self.data, self.policy.task)
        self.shape = self.own.sequence_length, self.own.batch_columns
        self.seed = self.own.seed or 0

    def split(self, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episodes to learn from, and those to hold out."""
        episodes = np.random.default_rng([self.seed, 5]).permutation(usable)
        count = min(math.ceil(self.config.held_out_share * len(episodes)), len(episodes) - 1)
        self.held_out = episodes[:count]
        return episodes[count:], episodes[:count]

    def update(self) -> tuple[Metrics, int]:
        """One call's metrics, and the steps of data that it took."""
        raise NotImplementedError

    def holdout_loss(self) -> float:
        raise NotImplementedError

    def take(self) -> int:
        return self.config.updates_per_iteration

    def learn(self, count: int, timesteps: int) -> Metrics:
        updates = []
        for _ in range(count):
            metrics, steps = self.update()
            self.stats.add(steps, math.nan, [])
            updates.append(metrics)
        # One small batch's loss is noisy, so an iteration reports the mean of its updates'.
        losses = [key for key in metrics if "loss" in key]
        return metrics | {key: statistics.fmean(x[key] for x in updates) for key in losses}

    def status(self) -> Metrics:
        return {"holdout_loss": self.holdout_loss()} if len(self.held_out) else {}

    def state(self) -> dict[str, Any]:
        return {"seeded": True}


class LoggedWindows(_Logged):
    """For the Decision Transformer."""

    def open(self, state: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        finished = np.flatnonzero(self.steps.episodes.finished)  # The others' returns are unknown.
        self._trained, self._held_out = (
            WindowSampler(self.steps, which, self.shape, self.seed)
            for which in self.split(finished)
        )
        self.weights_changed()

    def weights_changed(self) -> None:
        """They may come from other data, and this data's returns must not be clamped."""
        self.learner.observe(self.steps, 0)

    def update(self) -> tuple[Metrics, int]:
        windows = self._trained.sample(self.updates)
        return self.learner.update(windows, self.stats.timesteps).metrics, windows.count_steps()

    def holdout_loss(self) -> float:
        scores = (self.learner.evaluate(self._held_out.sample(i), 0) for i in range(8))
        return statistics.fmean(score.metrics["loss"] for score in scores)


class LoggedFragments(_Logged):
    """For behaviour cloning."""

    def open(self, state: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        self._state = self.learner.network.initial_state(self.own.batch_columns)
        self._trained, self._held_out = (
            FragmentSampler(self.steps, which, self.shape, self.seed, self.own.model.has_memory)
            for which in self.split(np.arange(len(self.steps.episodes.ends)))
        )
        if not state:  # The normalisers are set from all of the data, and do not move afterwards.
            self.learner.observe(self.steps, 0)

    def update(self) -> tuple[Metrics, int]:
        fragment = self._trained.sample(self.updates, self._state)
        metrics, self._state = self.learner.update(fragment, self.stats.timesteps)
        return metrics, fragment.count_steps()

    def holdout_loss(self) -> float:
        state, losses = np.zeros_like(self._state), []
        for number in range(16):
            fragment = self._held_out.sample(number, state, from_starts=True)
            metrics, state = self.learner.evaluate(fragment, 0)
            losses.append(metrics["loss"])
        return statistics.fmean(losses)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"state": self._state}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], is_exact: bool) -> None:
        if arrays["state"].shape == self._state.shape:  # The batch's size may have been changed.
            self._state = arrays["state"]


class LoggedBatches(_Logged):
    """For IQL, whose learner takes many batches in one call, and carries their memory itself."""

    def size_up(self) -> None:
        """A log that marks no end as final, and has nothing after its ends, is taken at its word,
        as an estimate takes it: an episode that is shorter than others has earned all it will."""
        data = cast(Episodes, self.data)
        lengths = data.ends - data.starts
        is_early = data.finished & ~data.has_final & (lengths < lengths.max())
        if is_early.any() and not data.terminated.any():
            logging.getLogger("tfrl").warning(
                "No episode is marked as terminated, so the %d that are shorter than the longest "
                "are taken to be. If they were only cut off, log `next_obs` too.",
                is_early.sum(),
            )
            terminated = data.terminated.copy()
            terminated[data.ends[is_early] - 1] = True
            self.data = dataclasses.replace(data, terminated=terminated)
        super().size_up()

    def weights_changed(self) -> None:
        """They may come from data whose rewards are in another unit."""
        logged.observe_returns(self.learner.model, self.steps)

    def open(self, state: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        trained, _ = self.split(np.arange(len(self.steps.episodes.ends)))
        has_memory, wanted = self.own.model.has_memory, self.config.updates_per_iteration
        self._sampler = FragmentSampler(self.steps, trained, self.shape, self.seed, has_memory)
        most = _CALL_NUMBERS // (self.own.batch_rows * self.policy.task.obs.width)
        self._count = max(x for x in range(1, min(max(most, 1), 100) + 1) if wanted % x == 0)
        if not state:
            self.learner.observe(self.steps, 0)

    def take(self) -> int:
        return self.config.updates_per_iteration // self._count

    def update(self) -> tuple[Metrics, int]:
        no_state = np.zeros((self._count * self.own.batch_columns, 0), np.float32)
        fragment = self._sampler.sample(self.updates, no_state, count=self._count)
        return self.learner.update(fragment, self.stats.timesteps).metrics, fragment.count_steps()

    def status(self) -> Metrics:
        return {}

    def arrays(self) -> dict[str, np.ndarray]:
        return {"state": self._memory.numpy()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], is_exact: bool) -> None:
        if arrays["state"].shape == self._memory.shape:
            self._memory.assign(arrays["state"])

    @property
    def _memory(self) -> Any:
        return cast(Any, self.learner).memory
