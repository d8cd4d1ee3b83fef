"""The two loops that move data from the workers to the sources, and from those to the learners."""

import collections
import contextlib
import functools
import logging
import queue
import statistics
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrl.configs.common import Config, OnlineConfig
from tfrl.envs.making import EnvMaker
from tfrl.ops.weights import WeightVector, named_variables, prefixed
from tfrl.rollout.league import League
from tfrl.rollout.spec import PolicySpec, Weights, WorkerSpec
from tfrl.rollout.workers import Workers
from tfrl.sources.base import Metrics, Source
from tfrl.specs.stats import RunStats
from tfrl.storage import migrations
from tfrl.training import runtime
from tfrl.training.policies import Policies
from tfrl.training.seen_inputs import SeenInputs

Batches = dict[str, Any]  # By policy, like the metrics of their updates.
Updates = dict[str, Metrics]


class LearnerThread(threading.Thread):
    """Calls `learn` on each item of a queue, holding `lock`."""

    def __init__(self, learn: Callable[[Batches, int], Updates], lock: Any) -> None:
        super().__init__(name="tfrl-learner", daemon=True)
        self.inbox = queue.SimpleQueue[tuple[Batches, int]]()
        self._outbox = queue.SimpleQueue[Updates]()
        self._learn, self._weights_lock = learn, lock
        self._stopping, self._error = threading.Event(), None
        self.start()

    def run(self) -> None:
        try:
            while not self._stopping.is_set():
                with contextlib.suppress(queue.Empty):
                    item = self.inbox.get(timeout=0.05)
                    with self._weights_lock:
                        self._outbox.put(self._learn(*item))
        except BaseException as error:
            self._error = error  # type: ignore[assignment]

    def results(self, timeout: float = 0) -> Updates:
        """Each policy's newest metrics since the last call. Raises what `learn` raised."""
        results: Updates = {}
        with contextlib.suppress(queue.Empty):
            results |= self._outbox.get(timeout=timeout)
            while True:
                results |= self._outbox.get_nowait()
        if self._error:
            raise self._error
        return results

    def stop(self) -> None:
        self._stopping.set()
        self.join()


class Loop:
    """What both share. Whatever it starts goes on `cleanup`."""

    workers: Workers | None = None
    league: League | None = None
    thread: LearnerThread | None = None
    mid_iteration = False  # Stays true after an iteration that was cut short.

    def __init__(
        self,
        config: Config,
        policies: Policies,
        sources: Mapping[str, Source],
        stats: RunStats,
        inputs: SeenInputs,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`sources` are those of the policies that are trained."""
        self.config, self.policies, self.sources = config, policies, sources
        self.first, self.stats, self._cleanup = next(iter(sources.values())), stats, cleanup
        self.lock = threading.RLock()  # Whoever holds it may read or write the weights.
        self._outcomes = collections.deque[tuple[int, float]]()  # That the league has yet to rate.
        self._has_begun, self._inputs = False, inputs

    def open(self, env: EnvMaker | None, env_processes: int, state: Mapping[str, Any]) -> None:
        """Starts the workers and the sources. `state` is what `state()` gave, when resuming."""
        if self.first.needs_workers:
            assert self.config.online and env
            specs = self._policy_specs(self.config.online)
            launch = state.get("incarnations", 0)
            spec = WorkerSpec(self.config.online.portable(), env, env_processes, specs, launch)
            self.workers = Workers(spec, self.stats, state, self._cleanup)
            for source in self.sources.values():
                source.workers = self.workers
        for source in self.sources.values():
            source.open(state, self._cleanup)
        self._publish()

    def _policy_specs(self, config: OnlineConfig) -> tuple[PolicySpec, ...]:
        specs, self._vectors = [], dict[str, WeightVector]()
        for policy in self.policies.each:
            learner, source = self.policies.learners[policy.name], self.sources.get(policy.name)
            job, sent = None, named_variables(learner.network)
            if source and source.has_job:
                job = functools.partial(type(learner).make_job, policy.config)
                sent = learner.weights
            self._vectors[policy.name] = WeightVector(sent)
            make_actor = functools.partial(runtime.make_actor, policy)
            specs.append(PolicySpec(policy, make_actor, job, source.width if source else 0))
        if config.self_play:
            self._actor = WeightVector(named_variables(self.first.learner.network))
            self.league = League(self._actor.read(), config.seed or 0, self.policies.updates)
        return tuple(specs)

    def wait_until_ready(self) -> None:
        """Returns when the first step can be taken."""
        if self.workers:
            self.workers.pool.wait_for_start()

    def status(self) -> Metrics:
        idle: Metrics = {"num_healthy_workers": 0, "num_worker_restarts": 0}
        return self.workers.status() if self.workers else idle

    def step(self) -> Metrics:
        """Makes the least amount of progress that is worth reporting."""
        if not self._has_begun:
            for source in self.sources.values():
                source.begin()
            self._publish()
            self._has_begun = True
        updates = {name: metrics for name, metrics in self._advance().items() if metrics}
        result = dict(next(iter(updates.values()), {}))
        if len(self.policies.each) > 1:
            result = {k: statistics.fmean(x[k] for x in updates.values() if k in x) for k in result}
            for name, metrics in updates.items():
                result |= prefixed(name, metrics)
        result = prefixed("learner", result)
        for source in self.sources.values():
            result |= {key: result.get(key, 0) + x for key, x in source.status().items()}
        return result | (self.league.status() if self.league else {})

    def _advance(self) -> Updates:
        raise NotImplementedError

    def _gather(self) -> bool:
        """Gives each source its pieces, and says whether anything came."""
        for sample in (samples := self.first.gather()):
            self._outcomes += sample.outcomes
            for piece in sample.pieces:
                self._inputs.add(piece)
                self.sources[piece.policy].add(piece)
        return bool(samples)

    def _take(self) -> Batches:
        return {k: x for k, source in self.sources.items() if (x := source.take()) is not None}

    def _learn(self, batches: Batches, timesteps: int) -> Updates:
        return {name: self.sources[name].learn(x, timesteps) for name, x in batches.items()}

    def _publish(self) -> None:
        """Gives the workers the weights as they are now, and self-play's opponent."""
        if not self.workers:
            return
        vectors = {name: vector.read() for name, vector in self._vectors.items()}
        versions = {k: int(x.state["updates"]) for k, x in self.policies.learners.items()}
        weights = Weights(vectors, versions)
        if league := self.league:
            while self._outcomes:
                league.rate(*self._outcomes.popleft())
            league.follow(self.policies.updates, self._actor.read())
            weights = Weights(vectors, versions, league.copies[league.opponent], league.matches)
        self.workers.weights = weights

    def _start_thread(self, learn: Callable[[Batches, int], Updates]) -> LearnerThread:
        thread = LearnerThread(learn, self.lock)
        self._cleanup.callback(thread.stop)
        return thread

    def weights_changed(self) -> None:
        """Called after the weights were set from outside."""
        for source in self.sources.values():
            source.weights_changed()
        self._publish()

    def state(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        state = {k: x for source in self.sources.values() for k, x in source.state().items()}
        if self.workers:
            state |= self.workers.state() | {"in_flight": self._can_go_on()}
        return state | ({"league": self.league.state()} if self.league else {})

    def arrays(self) -> dict[str, np.ndarray]:
        """Bulk data for a checkpoint."""
        arrays = {k: x for source in self.sources.values() for k, x in source.arrays().items()}
        if self.config.exact_resume:
            arrays |= prefixed("learner", self.policies.arrays())
        if self.workers and self._can_go_on():
            arrays |= self.workers.snapshot()
        return arrays | ({"league": np.stack(self.league.copies)} if self.league else {})

    def load_arrays(self, arrays: Mapping[str, np.ndarray], state: Mapping[str, Any]) -> None:
        for name, own in self.policies.arrays().items():
            if (stored := arrays.get(f"learner/{name}", np.zeros(0))).shape == own.shape:
                own[...] = stored
        is_exact = False
        if self.workers and self.config.exact_resume:
            is_exact = self.workers.restore(arrays if state.get("in_flight") else {})
        for source in self.sources.values():
            source.load_arrays(arrays, is_exact)
        if self.league and "league" in state and "league" in arrays:
            actor = named_variables(self.first.learner.network)
            copies = migrations.vectors_with_statistics(arrays["league"], actor)
            if copies.shape[1] == len(self.league.copies[0]):
                self.league.restore(state["league"], copies)
                self._publish()
            else:  # The policy's forecast has come or gone.
                logging.getLogger("tfrl").warning(
                    "The past copies do not fit the new settings, so self-play starts a new pool."
                )

    def _can_go_on(self) -> bool:
        return self.config.exact_resume and not self.mid_iteration


class SyncLoop(Loop):
    """Collects until some policy has a batch, and then learns from it.

    With `sample_async`, it collects the next batches meanwhile.
    """

    def open(self, env: EnvMaker | None, env_processes: int, state: Mapping[str, Any]) -> None:
        super().open(env, env_processes, state)
        self._next: Batches = {}
        if self.config.overlaps:
            self.thread = self._start_thread(self._learn)

    def _advance(self) -> Updates:
        updates: Updates = {}
        for _ in range(self.first.updates_per_step):
            batches, self._next = self._next or self._collect(), {}
            if self.thread:
                self.thread.results()  # Raises if it has died.
                self.thread.inbox.put((batches, self.stats.timesteps))
                try:
                    self._next = self._collect()
                finally:  # Between steps nothing runs, which keeps a run repeatable.
                    while not (updates := self.thread.results(0.1)):
                        pass
            else:
                updates |= self._learn(batches, self.stats.timesteps)
            self._publish()
        return updates

    def _collect(self) -> Batches:
        while not (batches := self._take()):
            self._gather()
        return batches


class AsyncLoop(Loop):
    """The workers run on while a thread learns. They pause while any source is full."""

    workers: Workers
    thread: LearnerThread

    def open(self, env: EnvMaker | None, env_processes: int, state: Mapping[str, Any]) -> None:
        super().open(env, env_processes, state)
        self.thread = self._start_thread(self._learn)

    def _advance(self) -> Updates:
        updates, has_sampled = self.thread.results(), False
        while not has_sampled or len(updates) < self.first.updates_per_step:
            if is_paused := any(source.is_full() for source in self.sources.values()):
                self.workers.pool.poll(0)
            else:
                has_sampled |= self._gather()
            if batches := self._take():
                self.thread.inbox.put((batches, self.stats.timesteps))
            updates |= self.thread.results(self.first.wait_s * (is_paused and not batches))
        return updates

    def _learn(self, batches: Batches, timesteps: int) -> Updates:
        updates = super()._learn(batches, timesteps)
        self._publish()
        return updates
