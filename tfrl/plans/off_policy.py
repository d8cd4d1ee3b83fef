"""Plans that learn from replay."""

import collections
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.actors.pool import Call, Pool
from tfrl.datasets import streams
from tfrl.plans.base import Metrics, learner_metrics, part_of
from tfrl.plans.sampling import SamplingPlan
from tfrl.replay.buffer import Replay, ReplayBatch, ReplaySpec, require_room
from tfrl.rollout.noise import least_epsilon
from tfrl.rollout.shaping import clipped
from tfrl.specs.fragment import Fragment

_log = logging.getLogger("tfrl")
_MAX_BACKLOG = 4  # Rounds of each worker that may wait to be stored.
_CATCH_UP = 3  # Logged steps that are paid their updates along with each new one.


def _say_refilling() -> None:
    _log.warning(
        "Replay starts empty, and is refilled with `learning_starts` steps before learning goes "
        "on. Only a run's newest checkpoint holds it, for the same task, workers and sizes."
    )


def replay_spec(config: Any, state_size: int) -> ReplaySpec:
    return ReplaySpec(
        capacity=config.replay_capacity,
        workers=range(1, config.num_workers + 1) or range(1),
        num_envs=config.envs_per_sampler,
        fragment_length=config.rollout_fragment_length,
        burn_in=config.burn_in_rows,
        sequence_length=config.sequence_length,
        n_step=config.n_step,
        state_size=state_size,
        stores_state=config.model.has_memory,
        alpha=config.priority_alpha if config.prioritized_replay else 0,
        beta=config.priority_beta,
        seed=config.seed,
        stacked_frames=config.stacked_frames,
        learned_reward=config.shapes_rewards,
    )


class ReplayPlan(SamplingPlan):
    """Samples into replay, then learns from as much as `training_intensity` has earned."""

    def open(self, state: Mapping[str, Any]) -> None:
        config, task = self.config, self.learner.network.task.full
        spec = replay_spec(config, self.learner.state_size)
        require_room(spec, task)
        super().open(state)
        self.replay = Replay(0, self.workers.next_launch, spec, task, 1)
        if generator := self.generators.get("replay0"):
            self.replay.set_generator(generator)
        self._earned = state.get("earned", 0.0)  # Rows that may be learned from.
        logged = 0 if config.data is None else config.data.steps
        self._unpaid = state.get("unpaid", logged)  # Logged steps that have earned nothing yet.

    def _store_logged(self) -> None:
        """This waits for the first step, since `init_from` sets the weights after `open`."""
        config, learner = self.config, self.learner
        count = config.envs_per_sampler * config.num_samplers
        shape = count, config.rollout_fragment_length, config.window_rows
        state = np.zeros((count, learner.state_size), np.float32)
        for number, logged in enumerate(
            streams.rounds(config.data, learner.network.task.full, *shape)
        ):
            if config.shapes_rewards:
                logged = logged.with_learned_reward(clipped(logged.reward, config.clip_rewards))
            if not self.stats.timesteps:
                learner.observe(logged, 0)
            fragment, state = learner.as_sampled(logged, state)
            self.replay.add_logged(fragment, number)
        self.weights_changed()

    def step(self) -> Metrics:
        config, learner = self.config, self.learner
        if config.data is not None and not self.replay.filled():
            self._store_logged()
        for sample in (samples := self.gather_round(config.envs_per_sampler)):
            learner.observe(sample.fragment, self.stats.timesteps)
            fragment = learner.with_critic_state(sample.fragment)
            if self.replay.add(fragment, sample.source) >= max(config.learning_starts, 1):
                rows = sample.fragment.log_prob[1:].size
                self._unpaid -= (logged := min(self._unpaid, _CATCH_UP * rows))
                self._earned += config.training_intensity * (rows + logged)
        updates, cost = [], config.updates_per_call * config.batch_rows
        while self._earned >= cost:
            self._earned -= cost
            now = self.stats.timesteps
            batch = self.replay.sample(config.updates_per_call * config.batch_columns, now)
            metrics, errors = learner.update(batch, now)
            if config.prioritized_replay:
                self.replay.update(batch.keys, errors)
            updates.append(metrics)
        self.weights_changed()
        if not hasattr(config, "epsilon"):
            return learner_metrics(updates)
        least = least_epsilon([sample.stages for sample in samples])
        epsilon = max(config.epsilon_at(self.stats.timesteps, 0), least)
        return learner_metrics(updates) | {"epsilon": epsilon}

    def state(self) -> dict[str, Any]:
        self.generators["replay0"] = self.replay.get_generator()
        return super().state() | {"earned": self._earned, "unpaid": self._unpaid}

    def arrays(self) -> dict[str, np.ndarray]:
        is_wanted = self.config.checkpoint_replay or self.config.exact_resume
        contents = self.replay.contents() if is_wanted else {}
        return super().arrays() | {f"0/{name}": array for name, array in contents.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().load_arrays(arrays)
        if self.replay.load(part_of(arrays, 0)):
            return
        if self.config.data is not None:
            _log.warning("Replay starts again from `data`. `checkpoint_replay` keeps the rest.")
        elif self.stats.timesteps:
            _say_refilling()


class ShardedPlan(SamplingPlan):
    """Workers fill shards of replay, and a learner thread drains them.

    This thread only routes: samples to shards, batches to the learner, and priorities back.
    """

    workers_have_job = True

    def open(self, state: Mapping[str, Any]) -> None:
        config, network = self.config, self.learner.network
        self._count = min(config.num_replay_buffer_shards, config.num_samplers)
        machines = self._count if config.ray_address else 1
        spec = replay_spec(config, network.state_size)
        require_room(spec, network.task, machines)
        super().open(state)
        self.shards = Pool(
            self.hosts,
            range(self._count),
            Replay,
            (spec, network.task, self._count),
            dataclasses.replace(self.faults, ignore_worker_failures=False),
            name="Replay shard",
            first_launch=self.workers.next_launch,
            is_light=True,
        )
        self.cleanup.callback(self.shards.close)
        for index in range(self._count):
            if generator := self.generators.get(f"replay{index}"):
                self.shards.submit(index, "set_generator", generator, is_work=False)
        self._filled: dict[int, int] = {}  # Rows, by a shard's launch.
        self._writes: list[tuple[int, Call]] = []  # In flight, each with its shard's launch.
        self._reads: list[tuple[int, Call]] = []
        self._fresh: collections.deque[Fragment] = collections.deque(maxlen=64)  # For statistics.
        self._sampled_rows = self._replayed_rows = 0  # Since learning could begin.
        self._thread = self.start_thread(self._learn, config.learner_queue_size)

    def wait_until_ready(self) -> None:
        super().wait_until_ready()
        if hasattr(self, "shards"):
            self.shards.wait_for_start()

    def step(self) -> Metrics:
        config, updates, before = self.config, [], self.stats.timesteps
        cost = config.updates_per_call * config.batch_rows
        while self.stats.timesteps == before:
            behind = config.min_training_intensity * self._sampled_rows - self._replayed_rows > cost
            backlog = len(self._writes) >= _MAX_BACKLOG * config.num_samplers
            paused = backlog or (behind and bool(self._ready()))
            if paused:
                self.workers.poll(0)
            else:
                self._store(self.stream(config.envs_per_sampler, 0.005))
            for metrics, (index, launch), *update in self._thread.results(0.005 * paused):
                updates.append(metrics)
                if launch == self.shards.launch(index) and index in self.shards.running():
                    self.shards.submit(index, "update", *update)
            self._fetch(cost)
        status = {"num_shard_restarts": self.shards.restarts}
        return (
            learner_metrics(updates) | status | {"learner/queue_size": self._thread.inbox.qsize()}
        )

    def _store(self, samples: list[Any]) -> None:
        for sample in samples:
            self._fresh.append(sample.fragment)
            self._sampled_rows += bool(self._ready()) * sample.fragment.log_prob[1:].size
            if (index := sample.source[0] % self._count) in self.shards.running():
                call = self.shards.submit(
                    index, "add", sample.fragment, sample.source, sample.result
                )
                self._writes.append((self.shards.launch(index), call))

    def _fetch(self, cost: int) -> None:
        """Keeps the learner's queue full, within the cap on learning."""
        config, inbox, now = self.config, self._thread.inbox, self.stats.timesteps
        room = len(self._reads) + inbox.qsize() < inbox.maxsize
        earned = self._replayed_rows + cost <= config.training_intensity * self._sampled_rows
        if room and earned and (ready := self._ready()):
            index = ready[self._replayed_rows // cost % len(ready)]
            self._replayed_rows += cost
            call = self.shards.submit(
                index, "sample", config.updates_per_call * config.batch_columns, now
            )
            self._reads.append((self.shards.launch(index), call))
        self.shards.drain()
        for launch, call in _take_done(self._writes):
            self._filled[launch] = call.value
        for launch, call in _take_done(self._reads):
            self.generators[f"replay{call.index}"] = call.value.generator
            inbox.put((call.value, (call.index, launch), list(self._fresh), now))
            self._fresh.clear()

    def _ready(self) -> list[int]:
        """The shards that hold their share of `learning_starts`."""
        least = max(self.config.learning_starts / self._count, 1)
        running = self.shards.running()
        return [i for i in running if self._filled.get(self.shards.launch(i), 0) >= least]

    def _learn(
        self, item: tuple[ReplayBatch, tuple[int, int], list[Fragment], int]
    ) -> tuple[Any, ...]:
        batch, shard, fresh, timesteps = item
        for fragment in fresh:
            self.learner.observe(fragment, timesteps)
        metrics, errors = self.learner.update(batch, timesteps)
        self.weights_changed()
        return metrics, shard, batch.keys, errors

    def arrays(self) -> dict[str, np.ndarray]:
        if not self.config.checkpoint_replay:
            return {}
        calls = [self.shards.submit(index, "contents") for index in self.shards.running()]
        self.shards.wait(calls)
        return {f"{c.index}/{name}": x for c in calls for name, x in (c.value or {}).items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        indices = range(self._count)
        calls = [self.shards.submit(i, "load", part_of(arrays, i)) for i in indices]
        self.shards.wait(calls)
        self._filled = {self.shards.launch(call.index): call.value or 0 for call in calls}
        if not all(self._filled.values()):
            _say_refilling()


def _take_done(calls: list[tuple[int, Call]]) -> list[tuple[int, Call]]:
    """Removes the calls that are over, and gives those that succeeded."""
    succeeded = [(tag, call) for tag, call in calls if call.done and not call.failure]
    calls[:] = [(tag, call) for tag, call in calls if not call.done]
    return succeeded
