"""Samples with a copy of the policy. A plain class: the pool decides where it runs."""

import contextlib
import functools
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.vector import VectorEnv

from tfrl.base import random_state, registry
from tfrl.base.errors import ConfigError, DataError
from tfrl.envs import graph
from tfrl.envs.batch import EnvBatch, LoopBatch, VectorBatch
from tfrl.envs.making import EnvContext, close_env, make_env, make_envs, require_distinct
from tfrl.envs.processes import ParallelBatch, Process
from tfrl.envs.recorded import RecordedBatch
from tfrl.envs.vector import FirstOfVector
from tfrl.ops.weights import WeightVector, named_variables, prefixed
from tfrl.rollout.env_schedule import EnvSchedule
from tfrl.rollout.noise import least_epsilon
from tfrl.rollout.samplers import GraphSampler, PythonSampler, Sampler
from tfrl.rollout.shaping import Shaping
from tfrl.rollout.spec import WorkerSpec
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.fragment import Fragment, join


class Sample(NamedTuple):
    fragment: Fragment
    episodes: list[EpisodeStats]
    source: tuple[int, int]  # The worker's index, and a number that only a break makes skip.
    version: int  # Of the weights that acted.
    result: Any  # Of the worker's job, if it has one.
    env_seconds: float
    act_seconds: float  # All else that the worker did.
    generator: Any  # Its state afterwards, for a checkpoint.
    stages: list[int]  # Of each environment's search; see `HeldNoise`.


class Worker:
    def __init__(self, index: int, launch: int, spec: WorkerSpec) -> None:
        """No two launches of a run share any seed."""
        self.index, self.launch, self.spec = index, launch, spec
        for module in spec.imports:
            registry.import_module(module)
        self.network = spec.make_actor()
        self._job: Any = None
        weights: Mapping = named_variables(self.network)
        if spec.make_job:
            self._job, weights = spec.make_job(self.network)
        self._weights, self._version = WeightVector(weights), -1
        self._number = launch << 32
        self._schedule = EnvSchedule(spec.num_envs, spec.fragment_length, spec.stagger)
        self._random = np.random.default_rng([spec.seed, 1, launch])
        size = sum(field.size for field in self.network.task.full.obs.fields)
        self._shaping = Shaping(spec, size) if spec.clip_rewards or spec.exploration_bonus else None
        self._processes: list[Process] = []
        with contextlib.ExitStack() as self._cleanup:
            self.envs = self._open_envs()
            try:
                self.sampler = self._begin_episodes(spec.first_seed(launch))
            except DataError as error:
                raise DataError(f"{error} (worker {index}, step 0)") from None
            self._cleanup = self._cleanup.pop_all()

    def sample(
        self,
        weights: np.ndarray | None,
        version: int,
        columns: int,
        timesteps: int,
        stages: Sequence[int] = (),
    ) -> Sample:
        """`columns` sequences, from as many rounds of its environments as that takes."""
        began, sampler = time.perf_counter(), self.sampler
        self._number += 1
        if weights is not None:
            self._weights.write(weights)
            self._version = version
        sampler.env_seconds = 0.0
        sampler.noise.begin(timesteps, stages)
        epsilon = self.spec.epsilon_at(timesteps, self.index)
        self.network.explore(max(epsilon, least_epsilon(sampler.noise.stages)))
        fragments, episodes = [], []
        while columns:
            fresh = self._round(self._schedule.take(columns))
            fragments.append(self._shaping(fresh, timesteps) if self._shaping else fresh)
            sampler.noise.saw(fragments[-1])
            columns -= fragments[-1].width
            episodes += (ended := sampler.rows.take_episodes())
            self._schedule.saw(ended)
        fragment = join(fragments)
        fragment = fragment._replace(env_id=fragment.env_id + self.index * self.spec.num_envs)
        result = self._job(fragment, timesteps) if self._job else None
        source = self.index, self._number
        rest = time.perf_counter() - began - sampler.env_seconds
        seconds, generator = (sampler.env_seconds, rest), random_state.get_state(self._random)
        stages = sampler.noise.stages.tolist()
        return Sample(
            fragment, episodes, source, self._version, result, *seconds, generator, stages
        )

    def set_generator(self, state: Any) -> None:
        random_state.set_state(self._random, state)

    def snapshot(self) -> tuple[int, dict[str, np.ndarray]]:
        """Its index, and what another worker needs to sample exactly as this one would."""
        own = {
            "number": self._number,
            "steps": self.sampler.steps,
            "next": self._schedule.next,
            "waits": self._schedule.waits,
            "generator": random_state.get_state(self._random),
        }
        arrays = self.sampler.rows.snapshot() | self._carried() | self._shaped()
        return self.index, arrays | {"worker": np.array(json.dumps(own).encode())}

    def restore(self, saved: Mapping[str, np.ndarray]) -> str | None:
        """Goes on from a snapshot, or else begins new episodes and gives the reason."""
        carried = self._carried()
        if any(name not in saved or saved[name].shape != x.shape for name, x in carried.items()):
            return "the number of environments, or the size of their state, has changed."
        try:
            self.sampler.rows.restore(saved)
        except Exception as error:  # An environment that has gone another way may refuse an action.
            self.sampler = self._begin_episodes(self._new_seed())
            return str(error) if isinstance(error, DataError) else f"the replay raised {error!r}."
        leaves = [tf.constant(saved[name]) for name in carried]
        self.sampler.carry = tf.nest.pack_sequence_as(self.sampler.carry, leaves)
        for name, array in self._shaped().items():
            array[...] = saved.get(name, 0)  # The checkpoint may have had no bonus.
        own = json.loads(saved["worker"].item())
        self._number, self.sampler.steps = own["number"], own["steps"]
        self._schedule.next, self._schedule.waits = own["next"], own["waits"]
        self.set_generator(own["generator"])
        return None

    def foreach_env(self, fn: Callable[[Any], Any]) -> list[Any]:
        rows = self.sampler.rows
        results = rows.foreach(fn) if isinstance(rows, EnvBatch) else [fn(self.envs[0])]
        self.sampler.envs_changed()
        return results

    def lend_env(self, fn: Callable[[Any], Any]) -> Any:
        """Lets `fn` play in the first environment. Only `exact_resume` keeps its episode."""
        rows = self.sampler.rows
        saved = self.snapshot()[1] if isinstance(rows, RecordedBatch) else None
        try:
            return fn(self.envs[0])
        finally:
            if saved is None:
                if isinstance(rows, EnvBatch):  # A graph's episodes are the sampler's own.
                    rows.restart_first(self._new_seed())
            elif reason := self.restore(saved):
                message = "After an evaluation in its environment, training begins new episodes: %s"
                logging.getLogger("tfrl").warning(message, reason)

    @property
    def calls(self) -> int | None:
        """How many have been made into its environments, where they are counted."""
        return getattr(self.sampler.rows, "calls", None)

    def progress(self) -> int | None:
        return self.sampler.progress()

    def abandon(self) -> None:
        """From another thread: ends the sample in progress, so that `close` can run."""
        self.sampler.rows.abandoned = True

    def close(self) -> None:
        self._cleanup.close()

    def _carried(self) -> dict[str, np.ndarray]:
        return {
            f"carry/{i}": np.array(x) for i, x in enumerate(tf.nest.flatten(self.sampler.carry))
        }

    def _shaped(self) -> dict[str, np.ndarray]:
        return prefixed("shaping", self._shaping.arrays()) if self._shaping else {}

    def _round(self, active: list[int]) -> Fragment:
        try:
            return self.sampler.run(active)
        except DataError as error:
            raise DataError(f"{error} (worker {self.index}, step {self.sampler.steps})") from None

    def _open_envs(self) -> list[Any]:
        spec = self.spec
        first, size = self._make_env(0), spec.num_envs
        if isinstance(getattr(first, "unwrapped", None), graph.GraphEnv):
            if spec.info_metrics:
                raise ConfigError("`info_metrics` is set, but a graph environment has no `info`.")
            return [graph.unwrap(first)]
        if isinstance(first, FirstOfVector):
            if first.vector.num_envs != size:
                raise ConfigError(
                    f"This vector has {first.vector.num_envs} environments, not {size}."
                )
            return [first.vector]
        own, *others = np.array_split(range(size), min(spec.num_env_processes, size))
        for share in others:
            contexts = [self._context(i) for i in share.tolist()]
            make = functools.partial(make_envs, spec.env, contexts, spec.imports, spec.seed)
            self._processes.append(Process(make, len(share), *spec.timeouts_s))
            self._cleanup.callback(self._processes[-1].close)
        envs = [first, *map(self._make_env, range(1, len(own)))]
        require_distinct(envs)
        return envs

    def _new_seed(self) -> int:
        return int(self._random.integers(2**30))

    def _begin_episodes(self, seed: int) -> Sampler:
        spec, network, first = self.spec, self.network, self.envs[0]
        if isinstance(first, graph.GraphEnv):
            return GraphSampler(spec, network, first, self._random)
        if isinstance(first, VectorEnv):
            batch: Any = VectorBatch(first, network.task.full, seed, spec.info_metrics)
        elif self._processes:
            batch = ParallelBatch(
                self.envs, self._processes, network.task.full, seed, spec.info_metrics
            )
        else:
            kind = RecordedBatch if spec.exact_resume else LoopBatch
            batch = kind(self.envs, network.task.full, seed, spec.info_metrics)
        return PythonSampler(spec, network, batch, self._random)

    def _context(self, index: int) -> EnvContext:
        return self.spec.context(self.index, index, self.launch)

    def _make_env(self, index: int) -> Any:
        env = make_env(self.spec.env, self._context(index), self.spec.seed)
        self._cleanup.callback(close_env, env)
        return env
