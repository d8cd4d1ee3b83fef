"""Environments written in TensorFlow, which are rolled out inside the compiled graph."""

import functools
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from tfrl.base.errors import ConfigError
from tfrl.ops.compiling import Compiled
from tfrl.specs.spaces import Layout


class GraphEnv(gymnasium.Env):
    """An environment written in TensorFlow, so that a whole rollout compiles into one call.

    In a subclass, set the two spaces and write three pure functions of `[B, ...]` tensors.

    `state` is any nest of tensors. `noise` is float32 `[B, noise_size]`, uniform in [0, 1).
    The result is also an ordinary Gymnasium environment, which is how it is evaluated.
    """

    noise_size = 1
    max_episode_steps: int | None = None

    def initial(self, noise: tf.Tensor) -> Any:
        """Returns the state at the start of an episode."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """Returns the observations, nested like the space."""
        raise NotImplementedError

    def transition(self, state: Any, action: Any, noise: tf.Tensor) -> tuple[Any, Any, Any]:
        """Returns the next state, the reward `[B]`, and whether the episode terminated `[B]`."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self._elapsed = self.initial(tf.constant(self._noise())), 0
        return _first(self.observe(self.state)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        leaves = [leaf[None] for leaf in self._actions.flatten(action)]
        self.state, outcome = self._advance(self.state, leaves, self._noise())
        obs, reward, terminated = _first(outcome)
        self._elapsed += 1
        return obs, float(reward), bool(terminated), self._elapsed == self.max_episode_steps, {}

    @functools.cached_property
    def _actions(self) -> Layout:
        return Layout(self.action_space, "action")

    @functools.cached_property
    def _advance(self) -> Compiled:
        def advance(state: Any, leaves: list[tf.Tensor], noise: tf.Tensor) -> Any:
            state, reward, terminated = self.transition(state, self._actions.nest(leaves), noise)
            return state, (self.observe(state), reward, terminated)

        return Compiled(advance, xla=False)

    def _noise(self) -> np.ndarray:
        return self.np_random.random((1, self.noise_size), np.float32)


def _first(nest: Any) -> Any:
    return tf.nest.map_structure(lambda tensor: tensor.numpy()[0], nest)


def unwrap(env: Any) -> GraphEnv:
    """The graph environment inside what `gymnasium.make` gave, with its time limit."""
    inner = env.unwrapped
    inner.spec = inner.spec or EnvSpec("GraphEnv")  # A time limit shows only through a spec.
    while env is not inner:
        if isinstance(env, wrappers.TimeLimit):
            spec: Any = env.spec
            inner.max_episode_steps = min(spec.max_episode_steps, inner.max_episode_steps or 2**31)
        elif not isinstance(env, wrappers.OrderEnforcing | wrappers.PassiveEnvChecker):
            raise ConfigError(
                f"{type(env).__name__} is Python, and cannot run around {type(inner).__name__} in "
                "the graph. Write what it does into the environment."
            )
        env = env.env
    return inner
