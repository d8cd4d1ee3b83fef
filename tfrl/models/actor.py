"""The actor: all of a model that workers and exports get."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.actions import Actions
from tfrl.ops.distributions import Distribution
from tfrl.specs.description import Acts
from tfrl.specs.task import Task


class Step(NamedTuple):
    """One step of acting. Every tensor is `[B, ...]`."""

    action: tf.Tensor  # As applied: in the environment's units, and clipped.
    raw_action: tf.Tensor  # As sampled, which is what `log_prob` is of.
    log_prob: tf.Tensor
    state: tf.Tensor


class Actor(keras.Model):
    """Its state is `[B, state_size]`, and begins with the previous applied action."""

    state_size: int
    noise_size: int
    reads_reward: bool
    acts: Acts = "greedy"  # How its policy plays unless it is told.
    extra_inputs: dict[str, float] = {}  # noqa: RUF012  Further `[B]` inputs, with defaults.

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.actions = task, Actions(task)

    def step(
        self,
        obs: Sequence[tf.Tensor],
        reward: tf.Tensor,
        is_first: tf.Tensor,
        state: tf.Tensor,
        noise: tf.Tensor | None = None,
        **extra_inputs: tf.Tensor,
    ) -> Step:
        """Acts on `[B, ...]`, greedily without `noise`."""
        obs = [leaf[None] for leaf in obs]
        policy, memory = self.next_policy(obs, reward, is_first, state, **extra_inputs)
        raw = policy.mode() if noise is None else policy.sample(noise[None])
        action = self.actions.apply(raw[0])
        return Step(action, raw[0], policy.log_prob(raw)[0], tf.concat([action, *memory], 1))

    def next_policy(
        self, *inputs: Any, **extra_inputs: Any
    ) -> tuple[Distribution, list[tf.Tensor]]:
        """A distribution with batch shape `[1, B]`, and the next state's parts after the action."""
        raise NotImplementedError

    def with_previous_action(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([action, state[:, self.task.action_size :]], 1)

    def initial_state(self, batch_size: int) -> np.ndarray:
        """Any values would do: `is_first` replaces them."""
        return np.zeros([batch_size, self.state_size], np.float32)

    def explore(self, epsilon: float) -> None:
        """Sets exploration that follows a schedule instead of being learned, if there is any."""
