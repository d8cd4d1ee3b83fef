"""Samples with a copy of each policy. A plain class: the pool decides where it runs."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from tfrl.base import machine, random_state, registry
from tfrl.base.errors import ConfigError, DataError
from tfrl.configs.common import OnlineConfig
from tfrl.envs import graph, pool
from tfrl.envs.batch import LoopBatch, VectorBatch
from tfrl.envs.making import close_env, make_env, require_distinct
from tfrl.envs.processes import ParallelBatch, Process, Share, share_out
from tfrl.envs.recorded import RecordedBatch
from tfrl.envs.tables import GameBatch, Rules, Tables
from tfrl.envs.time_steps import InfoMetrics
from tfrl.envs.vector import FirstOfVector
from tfrl.ops.weights import WeightVector, named_variables, prefixed
from tfrl.rollout.env_schedule import EnvSchedule
from tfrl.rollout.noise import least_epsilon
from tfrl.rollout.samplers import GraphSampler, PythonSampler, Sampler
from tfrl.rollout.seats import GameSampler
from tfrl.rollout.shaping import Shaping
from tfrl.rollout.spec import Piece, PolicySpec, Sample, Weights, WorkerSpec
from tfrl.specs.fragment import Columns, Fragment, part_of


class _Player:
    """One policy's actor, and its columns on their way to the driver."""

    def __init__(self, config: OnlineConfig, spec: PolicySpec, index: int, launch: int) -> None:
        self.policy, self.actor = spec.policy, spec.make_actor()
        self._config, self._index, self._width = config, index, spec.width
        self._job: Any = None
        weights: Mapping = named_variables(self.actor)
        if spec.make_job:
            self._job, weights = spec.make_job(self.actor)
        self.weights, self.version, self.number = WeightVector(weights), -1, launch << 32
        self.held, self._shaping = Columns(), None
        if config.shapes_rewards:
            columns = config.envs_per_sampler * (self.policy.role.seats if self.policy.role else 1)
            size = sum(field.size for field in self.policy.task.full.obs.fields)
            self._shaping = Shaping(config, columns, size)

    def add(self, fragment: Fragment, timesteps: int) -> None:
        if self.policy.is_trained:
            self.held.add(self._shaping(fragment, timesteps) if self._shaping else fragment)

    def pieces(self, timesteps: int) -> Iterator[Piece]:
        envs, workers = self._config.envs_per_sampler, self._config.num_samplers
        while fragment := self.held.take(self._width or self.held.width):
            seat, env = np.divmod(fragment.env_id, envs)
            fragment = fragment._replace(env_id=(seat * workers + self._index) * envs + env)
            result = self._job(fragment, timesteps) if self._job else None
            self.number += 1
            origin = self._index, self.number
            yield Piece(self.policy.name, fragment, origin, self.version, result)

    def shaped(self) -> dict[str, np.ndarray]:
        own = self._shaping.arrays() if self._shaping else {}
        return prefixed(f"{self.policy.prefix}shaping", own)


class Worker:
    def __init__(self, index: int, launch: int, spec: WorkerSpec) -> None:
        """No two launches of a run share any seed."""
        self.index, self.spec, config = index, spec, spec.config
        for module in config.imports:
            registry.import_module(module)
        self.players = {x.policy.name: _Player(config, x, index, launch) for x in spec.policies}
        self._team = {x.policy.role: x.policy.task for x in spec.policies if x.policy.role}
        self._opponent = spec.policies[0].make_actor() if config.self_play else None
        self._past = WeightVector(named_variables(self._opponent)) if self._opponent else None
        size, length = config.envs_per_sampler, config.rollout_fragment_length
        self._schedule = EnvSchedule(size, length, config.staggers)
        self._random = np.random.default_rng([config.seed or 0, 1, launch])
        self._processes: list[Process] = []
        with contextlib.ExitStack() as self._cleanup:
            self.envs = self._open_envs(launch)
            try:
                self.sampler = self._begin_episodes(spec.first_seed(launch))
            except DataError as error:
                raise DataError(f"{error} (worker {index}, step 0)") from None
            self._cleanup = self._cleanup.pop_all()

    def sample(
        self, weights: Weights | None, columns: int, timesteps: int, stages: Sequence[int] = ()
    ) -> Sample:
        """Moves an environment on by a fragment's length `columns` times, in as many rounds as
        that takes. With one agent, each time fills a column."""
        began, sampler, sample = time.perf_counter(), self.sampler, Sample(self.index)
        if weights:
            self._set_weights(weights)
        sampler.noise.begin(timesteps, stages)
        epsilon = self.spec.config.epsilon_at(timesteps, self.index)
        for player in self.players.values():
            if player.policy.is_trained:  # The others, and self-play's past copy, play their best.
                player.actor.explore(max(epsilon, least_epsilon(sampler.noise.stages)))
        while columns:
            active, known = self._schedule.take(columns), len(sample.episodes)
            try:
                filled = sampler.run(active, sample)
            except DataError as error:
                raise DataError(f"{error} (worker {self.index}, step {sampler.steps})") from None
            for name, fragment in filled:
                sampler.noise.saw(fragment)
                self.players[name].add(fragment, timesteps)
            self._schedule.saw(sample.episodes[known:])
            columns -= len(active)
        sample.pieces = [x for player in self.players.values() for x in player.pieces(timesteps)]
        sample.generator = random_state.get_state(self._random)
        sample.stages = sampler.noise.stages.tolist()
        sample.act_seconds = time.perf_counter() - began - sample.env_seconds
        return sample

    def _set_weights(self, weights: Weights) -> None:
        for name, player in self.players.items():
            player.weights.write(weights.vectors[name])
            player.version = weights.versions[name]
        if self._past:
            assert weights.opponent is not None
            self._past.write(weights.opponent)
            self.sampler.match = weights.match

    def set_generator(self, state: Any) -> None:
        random_state.set_state(self._random, state)

    def snapshot(self) -> tuple[int, dict[str, np.ndarray]]:
        """Its index, and what another worker needs to sample exactly as this one would."""
        own = {
            "steps": self.sampler.steps,
            "next": self._schedule.next,
            "waits": self._schedule.waits,
            "generator": random_state.get_state(self._random),
        }
        arrays = self.sampler.rows.snapshot() | prefixed("carry", self.sampler.carried())
        for player in self.players.values():
            own[f"{player.policy.prefix}number"] = player.number
            arrays |= player.shaped() | prefixed(
                f"{player.policy.prefix}held", player.held.arrays()
            )
        return self.index, arrays | {"worker": np.array(json.dumps(own).encode())}

    def restore(self, saved: Mapping[str, np.ndarray]) -> str | None:
        """Goes on from a snapshot, or else begins new episodes and gives the reason."""
        carried = part_of(saved, "carry/")
        if _shapes(carried) != _shapes(self.sampler.carried()):
            return "the number of environments, or the size of their state, has changed."
        try:
            self.sampler.rows.restore(saved)
        except Exception as error:  # An environment that has gone another way may refuse an action.
            self.sampler = self._begin_episodes(int(self._random.integers(2**30)))
            for player in self.players.values():
                player.number, player.held = player.number + 1, Columns()
            return str(error) if isinstance(error, DataError) else f"the replay raised {error!r}."
        self.sampler.carry_on(carried)
        own = json.loads(saved["worker"].item())
        for player in self.players.values():
            for name, array in player.shaped().items():
                array[...] = saved.get(name, 0)  # The checkpoint may have had no bonus.
            player.held = Columns(part_of(saved, f"{player.policy.prefix}held/"))
            player.number = own[f"{player.policy.prefix}number"]
        self.sampler.steps = own["steps"]
        self._schedule.next, self._schedule.waits = own["next"], own["waits"]
        self.set_generator(own["generator"])
        return None

    def foreach_env(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self.sampler.foreach(fn)

    def lend_env(self, fn: Callable[[Any], Any]) -> Any:
        """Lets `fn` play in the first environment. Only `exact_resume` keeps its episode."""
        if not self.spec.config.exact_resume:
            with self.sampler.lending():
                return fn(self.envs[0])
        saved = self.snapshot()[1]
        try:
            return fn(self.envs[0])
        finally:
            if reason := self.restore(saved):
                message = "After an evaluation in its environment, training begins new episodes: %s"
                logging.getLogger("tfrl").warning(message, reason)

    def progress(self) -> int | None:
        """A number that stays the same only while one call to an environment lasts."""
        return self.sampler.rows.calls if self.sampler.rows.stepping else None

    def abandon(self) -> None:
        """From another thread: ends the sample in progress, so that `close` can run."""
        self.sampler.rows.abandoned = True

    def close(self) -> None:
        self._cleanup.close()

    def _open_envs(self, launch: int) -> list[Any]:
        spec, config, size = self.spec, self.spec.config, self.spec.config.envs_per_sampler

        def make(index: int) -> Any:
            env = make_env(spec.env, spec.context(self.index, index, launch), config.seed)
            self._cleanup.callback(close_env, env)
            return env

        first = make(0)
        if config.vector:
            return [first]  # To lend.
        if isinstance(getattr(first, "unwrapped", None), graph.GraphEnv):
            if config.info_metrics:
                raise ConfigError("`info_metrics` is set, but a graph environment has no `info`.")
            return [graph.unwrap(first)]
        if isinstance(first, FirstOfVector):
            if first.vector.num_envs != size:
                raise ConfigError(
                    f"This vector has {first.vector.num_envs} environments, not {size}."
                )
            return [first.vector]
        contexts = [spec.context(self.index, i, launch) for i in range(size)]
        kind = Tables if self._team else Share
        own, self._processes = share_out(
            spec.env, contexts, spec.env_processes, config, self._cleanup, kind
        )
        envs = [first, *map(make, range(1, own))]
        require_distinct(envs)
        return envs

    def _begin_episodes(self, seed: int) -> Sampler:
        config, first, metrics = self.spec.config, self.envs[0], self.spec.config.info_metrics
        actors = {name: player.actor for name, player in self.players.items()}
        if self._team:
            rules = Rules(self._team, config.ignore_keys, InfoMetrics(metrics), config.exact_resume)
            games = GameBatch(self.envs, self._processes, rules, seed)
            return GameSampler(config, actors, self._opponent, games, self._random)
        actor, task = actors[""], actors[""].task.full
        if isinstance(first, graph.GraphEnv):
            return GraphSampler(config, actor, first, self._random)
        if config.vector:
            given, size = (
                pool.arguments(self.spec.env, config.env_config, task),
                config.envs_per_sampler,
            )
            threads = math.ceil(config.num_cpus_per_worker) if config.workers else machine.cores()
            batch: Any = pool.PoolBatch(given, task, size, seed, max(min(threads, size), 1))
            self._cleanup.callback(batch.close)
        elif isinstance(first, VectorEnv):
            batch = VectorBatch(first, task, seed, metrics)
        elif self._processes:
            batch = ParallelBatch(self.envs, self._processes, task, seed, metrics)
        else:
            kind = RecordedBatch if config.exact_resume else LoopBatch
            batch = kind(self.envs, task, seed, metrics)
        return PythonSampler(config, actor, batch, self._random)


def _shapes(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
