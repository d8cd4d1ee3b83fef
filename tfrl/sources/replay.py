"""Sources that draw from replay: in the driver, or in shards of their own."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfrl.cluster.pool import Call, Pool
from tfrl.configs.off_policy import ApexSettings, ReplaySettings
from tfrl.datasets import sampling
from tfrl.envs.goals import Goals
from tfrl.envs.making import close_env, make_env
from tfrl.replay.buffer import Replay, ReplayBatch, ReplaySpec, require_room
from tfrl.rollout.hindsight import Hindsight
from tfrl.rollout.shaping import clipped
from tfrl.rollout.spec import Piece, Sample
from tfrl.sources.base import Metrics, Source
from tfrl.specs.fragment import Fragment, part_of

_log = logging.getLogger("tfrl")
_MAX_BACKLOG = 4  # Pieces of each worker that may wait to be stored.
_CATCH_UP = 3  # Logged steps that are paid their updates along with each new one.
_REFILLING = (
    "Replay starts empty, and is refilled with `learning_starts` steps before learning goes on. "
    "Only a run's newest checkpoint holds it, for the same task, workers and sizes."
)
Settings = TypeVar("Settings", bound=ReplaySettings)


class _Replaying(Source[Settings]):
    def size_up(self, machines: int = 1) -> None:
        config, self.task, self._prefix = self.config, self.policy.task.full, self.policy.prefix
        own = config.portable().model_copy(update={"seed": self.own.seed})
        self.spec = ReplaySpec(own, self.learner.state_size, self.policy.role)
        require_room(self.spec, self.task, machines / sum(x.is_trained for x in self.run.policies))
        self.width = config.envs_per_sampler * self.spec.seats
        self.draws = config.updates_per_call * config.batch_columns  # Windows for one call.
        self.cost = config.updates_per_call * config.batch_rows


class Replayed(_Replaying[ReplaySettings]):
    """Stores each round, and learns from as much as `training_intensity` has earned."""

    def open(self, state: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        super().open(state, cleanup)
        self.hindsight = self._open_hindsight(cleanup) if self.config.relabels else None
        self._generators = self.workers.generators if self.needs_workers else {}
        launch = self.workers.pool.next_launch if self.needs_workers else self.updates
        self.replay = Replay(0, launch, self.spec, self.task, 1)
        if generator := self._generators.get(f"{self._prefix}replay0"):
            self.replay.set_generator(generator)
        self._earned = state.get(f"{self._prefix}earned", 0.0)  # Rows that may be learned from.
        logged = 0 if self.data is None else self.data.steps
        self._unpaid = state.get(f"{self._prefix}unpaid", logged)  # Logged steps yet to earn.
        self._has_news = False

    def _open_hindsight(self, cleanup: contextlib.ExitStack) -> Hindsight:
        """The functions of goals come from a copy in this process."""
        envs, spec = self.workers.local_envs(), self.workers.spec
        if not envs:
            envs = [make_env(spec.env, spec.context(0, 0, 0), self.config.seed)]
            cleanup.callback(close_env, envs[0])
        return Hindsight(self.config, self.task, Goals(envs[0]))

    def begin(self) -> None:
        config, learner = self.config, self.learner
        if self.data is None or self.replay.filled():
            return
        state = np.zeros((self.width * config.num_samplers, learner.state_size), np.float32)
        shape = len(state), config.rollout_fragment_length, config.window_rows
        for logged in sampling.rounds(self.data, self.task, *shape):
            if config.shapes_rewards:
                logged = logged.with_learned_reward(clipped(logged.reward, config.clip_rewards))
            if not self.stats.timesteps:
                learner.observe(logged, 0)
            fragment, state = learner.as_sampled(logged, state)
            self.replay.add_logged(fragment)

    def add(self, piece: Piece) -> None:
        seen = self.hindsight.for_statistics(piece.fragment) if self.hindsight else piece.fragment
        self.learner.observe(self.priced(seen), self.stats.timesteps)
        fragment, self._has_news = self.learner.with_critic_state(piece.fragment), True
        if self.replay.add(fragment, piece.origin) >= max(self.config.learning_starts, 1):
            rows = fragment.log_prob[1:].size
            self._unpaid -= (logged := min(self._unpaid, _CATCH_UP * rows))
            self._earned += self.config.training_intensity * (rows + logged)

    def take(self) -> int | None:
        """The number of calls that have been earned. It is 0 while only the normalisers learn."""
        if not self._has_news:
            return None
        calls, self._earned = divmod(self._earned, self.cost)
        self._has_news = False
        return int(calls)

    def learn(self, calls: int, timesteps: int) -> Metrics:
        metrics: Metrics = {}
        for _ in range(calls):
            batch = self.replay.sample(self.draws, timesteps)
            if self.hindsight:
                batch = self.hindsight.relabelled(batch, self.replay)
            if self.prices:
                batch = batch._replace(windows=self.prices.penalised(batch.windows))
            metrics, errors = self.learner.update(batch, timesteps)
            if self.config.prioritized_replay:
                self.replay.update(batch.keys, errors)
        return metrics

    def state(self) -> dict[str, Any]:
        self._generators[f"{self._prefix}replay0"] = self.replay.get_generator()
        own = {f"{self._prefix}earned": self._earned, f"{self._prefix}unpaid": self._unpaid}
        return super().state() | own

    def arrays(self) -> dict[str, np.ndarray]:
        is_wanted = self.config.checkpoint_replay or self.config.exact_resume
        contents = self.replay.contents() if is_wanted else {}
        return {f"0/{self._prefix}{name}": array for name, array in contents.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], is_exact: bool) -> None:
        if self.replay.load(part_of(arrays, f"0/{self._prefix}")):
            return
        if self.data is not None:
            _log.warning("Replay starts again from `data`. `checkpoint_replay` keeps the rest.")
        elif self.stats.timesteps:
            _log.warning(_REFILLING)


class LoggedReplay(Replayed):
    """Replay that only `data` fills. A time step is then one that is drawn from it."""

    needs_workers = False

    def take(self) -> int:
        self.stats.add(self.cost, math.nan, [])
        return 1


class _Drawn(NamedTuple):
    batch: ReplayBatch
    shard: int
    launch: int
    fresh: list[Fragment]  # For the normalisers.


class Sharded(_Replaying[ApexSettings]):
    """Workers fill shards of replay, and a learner thread drains them.

    The driver's own thread only routes: pieces to shards, batches to the learner, priorities back.
    """

    is_threaded = has_job = True
    updates_per_step, wait_s = 0, 0.005

    def size_up(self, machines: int = 1) -> None:
        self._count = min(self.config.num_replay_buffer_shards, self.config.num_samplers)
        super().size_up(self._count if self.config.ray_address else 1)

    def open(self, state: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        self.shards = Pool(
            self.workers.hosts,
            range(self._count),
            Replay,
            (self.spec, self.task, self._count),
            dataclasses.replace(self.workers.faults, ignore_worker_failures=False),
            name="Replay shard",
            first_launch=self.workers.pool.next_launch,
            is_light=True,
        )
        cleanup.callback(self.shards.close)
        for index in range(self._count):
            if generator := self.workers.generators.get(f"{self._prefix}replay{index}"):
                self.shards.submit(index, "set_generator", generator, is_work=False)
        self._filled: dict[int, int] = {}  # Rows, by a shard's launch.
        self._writes: list[tuple[int, Call]] = []  # In flight, each with its shard's launch.
        self._reads: list[tuple[int, Call]] = []
        self._fresh = collections.deque[Fragment](maxlen=64)
        self._errors = collections.deque[tuple[_Drawn, np.ndarray]]()  # From the learner thread.
        self._sampled_rows = self._replayed_rows = 0  # Since learning could begin.
        self._unlearned = 0  # Batches that the learner has been given, and has not finished.

    def begin(self) -> None:
        self.shards.wait_for_start()

    def gather(self) -> list[Sample]:
        return self.workers.stream(self.config.envs_per_sampler, self.wait_s)

    def add(self, piece: Piece) -> None:
        self._fresh.append(piece.fragment)
        self._sampled_rows += bool(self._ready()) * piece.fragment.log_prob[1:].size
        if (index := piece.origin[0] % self._count) in self.shards.running():
            call = self.shards.submit(index, "add", piece.fragment, piece.origin, piece.result)
            self._writes.append((self.shards.launch(index), call))

    def is_full(self) -> bool:
        owed = self.config.min_training_intensity * self._sampled_rows - self._replayed_rows
        backlog = len(self._writes) >= _MAX_BACKLOG * self.config.num_samplers
        return backlog or (owed > self.cost and bool(self._ready()))

    def take(self) -> _Drawn | None:
        """Keeps the learner's queue full, within the cap on learning."""
        config, shards = self.config, self.shards
        while self._errors:
            (batch, index, launch, _), errors = self._errors.popleft()
            self._unlearned -= 1
            if launch == shards.launch(index) and index in shards.running():
                shards.submit(index, "update", batch.keys, errors)
        has_room = len(self._reads) + self._unlearned <= config.learner_queue_size
        earned = config.training_intensity * self._sampled_rows - self._replayed_rows
        if has_room and earned >= self.cost and (ready := self._ready()):
            index = ready[self._replayed_rows // self.cost % len(ready)]
            self._replayed_rows += self.cost
            call = shards.submit(index, "sample", self.draws, self.stats.timesteps)
            self._reads.append((shards.launch(index), call))
        shards.drain()
        while done := _take_done(self._writes):
            self._filled[done[0]] = done[1].value
        if not (done := _take_done(self._reads)):
            return None
        launch, call = done
        self.workers.generators[f"{self._prefix}replay{call.index}"] = call.value.generator
        drawn = _Drawn(call.value, call.index, launch, list(self._fresh))
        self._fresh.clear()
        self._unlearned += 1
        return drawn

    def learn(self, drawn: _Drawn, timesteps: int) -> Metrics:
        for fragment in drawn.fresh:
            self.learner.observe(fragment, timesteps)
        metrics, errors = self.learner.update(drawn.batch, timesteps)
        self._errors.append((drawn, errors))
        return metrics

    def status(self) -> Metrics:
        waiting = max(self._unlearned - 1, 0)
        return {"num_shard_restarts": self.shards.restarts, "learner/queue_size": waiting}

    def arrays(self) -> dict[str, np.ndarray]:
        indices = self.shards.running() if self.config.checkpoint_replay else []
        self.shards.wait(calls := [self.shards.submit(index, "contents") for index in indices])
        parts = ((f"{call.index}/{self._prefix}", call.value or {}) for call in calls)
        return {owner + name: x for owner, contents in parts for name, x in contents.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], is_exact: bool) -> None:
        parts = (part_of(arrays, f"{i}/{self._prefix}") for i in range(self._count))
        self.shards.wait(calls := [self.shards.submit(i, "load", x) for i, x in enumerate(parts)])
        self._filled = {self.shards.launch(call.index): call.value or 0 for call in calls}
        if not all(self._filled.values()):
            _log.warning(_REFILLING)

    def _ready(self) -> list[int]:
        """The shards that hold their share of `learning_starts`."""
        least = max(self.config.learning_starts / self._count, 1)
        running = self.shards.running()
        return [i for i in running if self._filled.get(self.shards.launch(i), 0) >= least]


def _take_done(calls: list[tuple[int, Call]]) -> tuple[int, Call] | None:
    """Forgets the calls that failed, and takes out the first that succeeded."""
    calls[:] = [(launch, call) for launch, call in calls if not call.failure]
    return next((calls.pop(i) for i, (_, call) in enumerate(calls) if call.done), None)
