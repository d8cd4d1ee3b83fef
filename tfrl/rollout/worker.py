"""Steps environments with a copy of the policy. A plain class: the pool decides where it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl import registry
from tfrl.compiling import Compiled
from tfrl.configs.common import OnlineConfig
from tfrl.envs.batch import EnvBatch, Episode
from tfrl.envs.making import EnvContext, make_env
from tfrl.errors import DataError
from tfrl.models.weights import WeightVector
from tfrl.policy.graph import explore_as, make_network
from tfrl.policy.network import Network
from tfrl.policy.task import Task
from tfrl.rollout.fragment import Fragment, join

# Given the worker's own network, makes a function of (fragment, timesteps) to run on each sample.
Job = Callable[[Any, Network], Callable[[Fragment, int], Any]]


class Sample(NamedTuple):
    fragment: Fragment
    episodes: list[Episode]
    source: tuple[int, int]  # The worker's index and its incarnation.
    version: int  # Of the weights that acted.
    result: Any  # Of the worker's job, if it has one.


class Worker:
    def __init__(
        self, index: int, incarnation: int, config: OnlineConfig, task: Task, job: Job | None
    ) -> None:
        """`config` holds objects, not names. No two `incarnation`s of a run share any seed."""
        self.index, self.incarnation, self.config = index, incarnation, config
        for module in config.imports:
            registry.import_module(module)
        self.network = make_network(config, task)
        self._weights, self._version = WeightVector(self.network), -1
        self._act = Compiled(self._act_on, graph=config.compile, xla=config.xla)
        self._job = job(config, self.network) if job else None

        size = config.envs_per_sampler
        self._random = np.random.default_rng([config.seed or 0, 1, incarnation])
        self._state = tf.constant(self.network.initial_state(size))
        self._next_env = self._steps = 0
        first = np.random.default_rng([config.seed or 0, 0]).integers(2**31) + incarnation * size
        self.envs = EnvBatch(
            lambda i: make_env(config.env, EnvContext(config.env_config, index, i)),
            task,
            [int(first + i) % 2**31 for i in range(size)],
            config.info_metrics,
        )

    def sample(
        self, weights: np.ndarray | None, version: int, columns: int, timesteps: int
    ) -> Sample:
        """`columns` sequences, from as many rounds of its environments as that takes."""
        if weights is not None:
            self._weights.write(weights)
            self._version = version
        explore_as(self.network, self.config, timesteps, self.index)
        size = len(self.envs.envs)
        fragment = join(
            [self._round(min(size, columns - done)) for done in range(0, columns, size)]
        )
        result = self._job(fragment, timesteps) if self._job else None
        source = (self.index, self.incarnation)
        return Sample(fragment, self.envs.take_episodes(), source, self._version, result)

    def foreach_env(self, fn: Callable[[Any], Any]) -> list[Any]:
        return [fn(env) for env in self.envs.envs]

    def progress(self) -> int | None:
        """A number that stays the same only while one call to an environment lasts."""
        return self.envs.calls if self.envs.stepping else None

    def close(self) -> None:
        self.envs.close()

    def _round(self, count: int) -> Fragment:
        """One fragment from the `count` environments whose turn it is."""
        envs, network, length = self.envs, self.network, self.config.rollout_fragment_length
        size = len(envs.envs)
        active = sorted((self._next_env + i) % size for i in range(count))
        self._next_env = (self._next_env + count) % size
        state = self._state
        fragment = Fragment.zeros(network.task, length + 1, size, 0)._replace(state=state.numpy())
        # One array for the small inputs, since each argument of a call has its price.
        signals = self._random.random((length, size, 2 + network.noise_size), np.float32)

        for t in range(length):
            self._record(fragment, t)
            signals[t, :, 0], signals[t, :, 1] = envs.reward, envs.is_first
            state, chosen, *actions = self._act(state, signals[t], *(x[t] for x in fragment.obs))
            chosen = chosen.numpy()
            if not np.isfinite(chosen).all():
                raise DataError(
                    "The policy's output is not finite. Check its weights, or lower `lr`."
                )
            fragment.log_prob[t], fragment.action[t] = chosen[:, 0], chosen[:, 1:]
            self._steps += 1
            try:
                envs.step([leaf.numpy() for leaf in actions], active)
            except DataError as error:
                raise DataError(f"{error} (worker {self.index}, step {self._steps})") from None
        self._record(fragment, length)

        if count == size:
            self._state = state
            return fragment
        moved = np.isin(np.arange(size), active)[:, None]
        self._state = tf.constant(np.where(moved, state.numpy(), fragment.state))
        return fragment.columns(active)

    def _record(self, fragment: Fragment, t: int) -> None:
        envs = self.envs
        for rows, leaf in zip(fragment.obs, envs.obs, strict=True):
            rows[t] = leaf
        fragment.reward[t], fragment.terminated[t] = envs.reward, envs.terminated
        fragment.is_first[t], fragment.is_last[t] = envs.is_first, envs.is_last

    def _act_on(self, state: tf.Tensor, signals: tf.Tensor, *obs: tf.Tensor) -> list[tf.Tensor]:
        network = self.network
        reward, is_first, noise = signals[:, 0], signals[:, 1] > 0, signals[:, 2:]
        draw, log_prob, state = network.step(obs, reward, is_first, state, noise)
        actions = network.actions.to_tensors(state[:, : network.task.action_size])
        return [state, tf.concat([log_prob[:, None], draw], 1), *actions]
