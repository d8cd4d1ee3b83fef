"""Samples with a copy of the policy. A plain class: the pool decides where it runs."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrl import registry
from tfrl.configs.common import OnlineConfig
from tfrl.envs import graph
from tfrl.envs.batch import LoopBatch, VectorBatch
from tfrl.envs.making import EnvContext, close_env, make_env
from tfrl.envs.rows import Episode
from tfrl.envs.vector import FirstOfVector
from tfrl.errors import ConfigError, DataError
from tfrl.models.weights import WeightVector
from tfrl.policy.graph import explore_as, make_network
from tfrl.policy.network import Network
from tfrl.policy.task import Task
from tfrl.rollout.fragment import Fragment, join
from tfrl.rollout.rounds import GraphRounds, PythonRounds, Rounds
from tfrl.rollout.turns import Turns

# Given the worker's own network, makes a function of (fragment, timesteps) to run on each sample.
Job = Callable[[Any, Network], Callable[[Fragment, int], Any]]


class Sample(NamedTuple):
    fragment: Fragment
    episodes: list[Episode]
    source: tuple[int, int]  # The worker's index, and a number that only a break makes skip.
    version: int  # Of the weights that acted.
    result: Any  # Of the worker's job, if it has one.
    env_seconds: float
    act_seconds: float  # All else that the worker did.


class Worker:
    def __init__(
        self,
        index: int,
        incarnation: int,
        config: OnlineConfig,
        task: Task,
        job: Job | None,
        first_incarnation: int = 0,
    ) -> None:
        """`config` holds objects, not names. No two `incarnation`s of a run share any seed."""
        self.index, self.incarnation, self.config = index, incarnation, config
        self._is_replacement = incarnation >= first_incarnation + config.num_samplers
        for module in config.imports:
            registry.import_module(module)
        self.network = make_network(config, task)
        self._weights, self._version = WeightVector(self.network), -1
        self._job = job(config, self.network) if job else None
        self._number = incarnation << 32
        self._turns = Turns(config)
        with contextlib.ExitStack() as self._cleanup:
            self.rounds = self._open_envs()
            self._cleanup = self._cleanup.pop_all()

    def sample(
        self, weights: np.ndarray | None, version: int, columns: int, timesteps: int
    ) -> Sample:
        """`columns` sequences, from as many rounds of its environments as that takes."""
        began, rounds = time.perf_counter(), self.rounds
        self._number += 1
        if weights is not None:
            self._weights.write(weights)
            self._version = version
        explore_as(self.network, self.config, timesteps, self.index)
        rounds.env_seconds = 0.0
        fragments, episodes = [], []
        while columns:
            fragments.append(self._round(self._turns.take(columns)))
            columns -= fragments[-1].width
            episodes += (ended := rounds.rows.take_episodes())
            self._turns.saw(ended)
        fragment = join(fragments)
        result = self._job(fragment, timesteps) if self._job else None
        source = self.index, self._number
        rest = time.perf_counter() - began - rounds.env_seconds
        return Sample(fragment, episodes, source, self._version, result, rounds.env_seconds, rest)

    def foreach_env(self, fn: Callable[[Any], Any]) -> list[Any]:
        results = [fn(env) for env in self._envs]
        self.rounds.envs_changed()
        return results

    def progress(self) -> int | None:
        return self.rounds.progress()

    def abandon(self) -> None:
        """From another thread: ends the sample in progress, so that `close` can run."""
        self.rounds.rows.abandoned = True

    def close(self) -> None:
        self._cleanup.close()

    def _round(self, active: list[int]) -> Fragment:
        try:
            return self.rounds.run(active)
        except DataError as error:
            raise DataError(f"{error} (worker {self.index}, step {self.rounds.steps})") from None

    def _open_envs(self) -> Rounds:
        config, network, size = self.config, self.network, self.config.envs_per_sampler
        random = np.random.default_rng([config.seed or 0, 1, self.incarnation])
        # Environment i is seeded with this plus i.
        seed = int(np.random.default_rng([config.seed or 0, 0]).integers(2**30))
        seed += self.incarnation * size % 2**30

        first = self._make_env(0)
        if isinstance(getattr(first, "unwrapped", None), graph.GraphEnv):
            if config.info_metrics:
                raise ConfigError("`info_metrics` is set, but a graph environment has no `info`.")
            self._envs = [graph.unwrap(first)]
            return GraphRounds(config, network, self._envs[0], random)
        if isinstance(first, FirstOfVector):
            if first.vector.num_envs != size:
                raise ConfigError(
                    f"This vector has {first.vector.num_envs} environments, not {size}."
                )
            self._envs = [first.vector]
            batch: Any = VectorBatch(first.vector, network.task, seed, config.info_metrics)
        else:
            self._envs = [first, *map(self._make_env, range(1, size))]
            batch = LoopBatch(self._envs, network.task, seed, config.info_metrics)
        return PythonRounds(config, network, batch, random)

    def _make_env(self, index: int) -> Any:
        context = EnvContext(
            self.config.env_config,
            self.index,
            index,
            num_workers=self.config.num_workers,
            recreated_worker=self._is_replacement,
        )
        env = make_env(self.config.env, context)
        self._cleanup.callback(close_env, env)
        return env
