"""One episode in each of many copies of a graph environment, stepped from Python."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfrl.envs.batch import EnvBatch
from tfrl.envs.graph import GraphEnv
from tfrl.ops.compiling import Compiled
from tfrl.specs.task import Task


class GraphBatch(EnvBatch):
    def __init__(self, env: GraphEnv, size: int, task: Task) -> None:
        super().__init__(task, size, ())
        self._env, self._advance = env, Compiled(self._transition, xla=False)

    def begin(self, seed: int) -> Self:
        """Copy i plays the episode that `reset(seed=seed + i)` starts, and then stands still."""
        super().__init__(self.task, self.size, ())
        self._generators = [np.random.default_rng(seed + i) for i in range(self.size)]
        self._world, self._elapsed = self._env.initial(tf.constant(self._noise())), 0
        self._write(self._env.observe(self._world), slice(None))
        return self

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        self._world, *outcome = self._advance(self._world, list(actions), self._noise())
        obs, reward, terminated = tf.nest.map_structure(np.asarray, outcome)
        which, self._elapsed = list(active), self._elapsed + 1
        self._write(obs, which)
        terminated = terminated.ravel()[which]
        is_last = terminated | (self._elapsed == self._env.max_episode_steps)
        self.record(which, reward.ravel()[which], terminated, is_last, {})

    def _transition(self, world: Any, leaves: list[tf.Tensor], noise: tf.Tensor) -> Any:
        world, reward, terminated = self._env.transition(
            world, self.task.action.nest(leaves), noise
        )
        return world, self._env.observe(world), reward, terminated

    def _noise(self) -> np.ndarray:
        return np.stack([x.random(self._env.noise_size, np.float32) for x in self._generators])

    def _write(self, obs: Any, which: Any) -> None:
        for column, field in zip(self.obs, self.task.obs.fields, strict=True):
            column[which] = np.asarray(self.task.obs.pick(obs, field.path))[which]
