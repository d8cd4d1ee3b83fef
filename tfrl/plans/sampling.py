"""The base of the plans that have workers: it gives them weights and collects their samples."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrl.actors.hosts import Hosts, LocalHosts
from tfrl.actors.pool import Call, FaultPolicy, Pool
from tfrl.ops.weights import WeightVector, named_variables
from tfrl.plans.base import Metrics, Plan, part_of
from tfrl.rollout.spec import WorkerSpec
from tfrl.rollout.worker import Sample, Worker

_log = logging.getLogger("tfrl")


@dataclasses.dataclass(eq=False)
class _Weights:
    vector: np.ndarray
    version: int  # The learner's count of updates.
    shared: Any = None  # Stored once, for every worker, when the first one needs it.


class SamplingPlan(Plan):
    worker_class: type = Worker
    workers_have_job = False  # If so, each runs the learner's job on what it samples.

    def open(self, state: Mapping[str, Any]) -> None:
        config, learner, first = self.config, self.learner, state.get("incarnations", 0)
        self.hosts = self._make_hosts()
        self.cleanup.callback(self.hosts.close)
        self._indices = range(1, config.num_workers + 1) or range(1)
        self.faults = FaultPolicy(
            **{name: getattr(config, name) for name in FaultPolicy.__match_args__}
        )
        self.workers = Pool(
            self.hosts,
            self._indices,
            self.worker_class,
            (self._worker_spec(first),),
            self.faults,
            first_launch=first,
        )
        self.cleanup.callback(self.workers.close)
        self.workers.restarts = state.get("restarts", 0)
        self._vector = WeightVector(
            learner.weights if self.workers_have_job else named_variables(learner.network)
        )
        self._sent: dict[int, tuple[int, _Weights]] = {}  # To which launch of each worker.
        self._calls: dict[int, Call] = {}
        self._turn = state.get("turn", 0)
        self._in_flight = state.get("in_flight", False)  # The checkpoint's episodes can go on.
        # Each generator's state, as it came with the newest data: a save then waits for nobody.
        self.generators: dict[str, Any] = dict(state.get("generators", {}))
        self.stages: dict[str, list[int]] = dict(state.get("stages", {}))  # They outlive a worker.
        for index in self._indices:
            if generator := self.generators.get(f"worker{index}"):
                self.workers.submit(index, "set_generator", generator, is_work=False)
        self.weights_changed()
        if not config.num_workers:
            self.wait_until_ready()

    def _worker_spec(self, first_launch: int) -> WorkerSpec:
        config, learner = self.config.model_copy(update={"data": None}), type(self.learner)
        return WorkerSpec(
            make_actor=self.make_actor,
            make_job=functools.partial(learner.make_job, config) if self.workers_have_job else None,
            epsilon_at=config.epsilon_at,
            env=config.env,
            env_config=config.env_config,
            imports=config.imports,
            ignore_keys=config.ignore_keys,
            info_metrics=config.info_metrics,
            seed=config.seed,
            num_workers=config.num_workers,
            num_envs=config.envs_per_sampler,
            num_env_processes=config.num_env_processes or 1,
            timeouts_s=(config.worker_timeout_s, config.worker_start_timeout_s),
            fragment_length=config.rollout_fragment_length,
            hold_noise=config.holds_noise,
            clip_rewards=config.clip_rewards,
            exploration_bonus=config.exploration_bonus,
            stagger=config.staggers,
            exact_resume=config.exact_resume,
            compile=config.compile,
            xla=config.xla,
            first_replacement=first_launch + config.num_samplers,
        )

    def _make_hosts(self) -> Hosts:
        config = self.config
        if not config.num_workers:
            return LocalHosts()
        from tfrl.actors.ray_hosts import RayHosts  # Ray is imported only where it is used.

        return RayHosts(
            config.ray_address,
            config.num_workers,
            config.num_cpus_per_worker,
            config.worker_timeout_s,
            config.worker_start_timeout_s,
        )

    def wait_until_ready(self) -> None:
        self.workers.wait_for_start()

    def weights_changed(self) -> None:
        self._weights = _Weights(self._vector.read(), int(self.learner.state["updates"]))

    def gather(self, columns: int) -> list[Sample]:
        """Exactly `columns` sequences by the current weights, from whichever workers run."""
        samples: list[Sample] = []
        while missing := columns - sum(sample.fragment.width for sample in samples):
            running = self._running()
            self._turn += 1  # Uneven shares go to each worker in turn.
            count, unit = len(running), self.config.column_unit
            shares = [
                (missing // unit + (i + self._turn) % count) // count * unit for i in range(count)
            ]
            samples += self._sample(dict(zip(running, shares, strict=True)))
        return samples

    def gather_round(self, columns: int) -> list[Sample]:
        """`columns` sequences from each worker that is running, and from at least one."""
        while not (samples := self._sample(dict.fromkeys(self._running(), columns))):
            pass
        return samples

    def _running(self) -> list[int]:
        self.workers.poll(0)
        while not (running := self.workers.running()):
            self.workers.poll()
        return running

    def _sample(self, shares: Mapping[int, int]) -> list[Sample]:
        calls = [self._request(index, columns) for index, columns in shares.items() if columns]
        with self._sampling():
            self.workers.wait(calls)
        return [self._counted(call.value) for call in calls if not call.failure]

    def stream(self, columns: int, timeout: float = 0.1) -> list[Sample]:
        """Sets every idle worker sampling, and gives whatever has arrived within `timeout`."""
        first = not self._sent
        for index in self.workers.running():
            if index not in self._calls:
                self._calls[index] = self._request(index, columns)
        with self._sampling():
            if first:  # So that the first result speaks of every worker.
                self.workers.wait(self._calls.values())
            self.workers.poll(0 if any(call.done for call in self._calls.values()) else timeout)
        done = [self._calls.pop(index) for index, call in list(self._calls.items()) if call.done]
        return [self._counted(call.value) for call in done if not call.failure]

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        self.is_sampling = True
        try:
            yield
        finally:
            self.is_sampling = False

    def steps_taken(self) -> int | None:
        """For another thread: the steps of the driver's own environments, if it has any."""
        worker = None if self.config.num_workers else self.workers.local_actor(0)
        return worker.calls if worker else None

    def local_envs(self) -> list[Any]:
        worker = None if self.config.num_workers else self.workers.local_actor(0)
        return worker.envs if worker else []

    def lend_env(self, fn: Callable[[Any], Any]) -> Any:
        """Calls `fn` on the first of the driver's environments, which it may play in."""
        return self.workers.broadcast("lend_env", fn, remember=False)[0]

    def foreach_env(self, fn: Callable[[Any], Any], remember: bool) -> list[Any]:
        by_worker = self.workers.broadcast("foreach_env", fn, remember=remember)
        return [result for results in by_worker for result in results]

    def status(self) -> Metrics:
        healthy = self.workers.num_healthy if self.config.num_workers else 0
        return {"num_healthy_workers": healthy, "num_worker_restarts": self.workers.restarts}

    def state(self) -> dict[str, Any]:
        return {
            "incarnations": self.workers.next_launch,
            "restarts": self.workers.restarts,
            "turn": self._turn,
            "generators": dict(self.generators),
            "stages": dict(self.stages),
            "in_flight": self.config.exact_resume and not self.mid_iteration,
        }

    def arrays(self) -> dict[str, np.ndarray]:
        if not self.config.exact_resume or self.mid_iteration:
            return {}
        snapshots = self.workers.broadcast("snapshot", remember=False)
        return {f"worker{i}/{name}": x for i, arrays in snapshots for name, x in arrays.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        if not self.config.exact_resume:
            return
        message = "This resume is not exact, and %s new episodes: %s"
        saved = {name.partition("/")[0] for name in arrays if name.startswith("worker")}
        if not self._in_flight or saved != {f"worker{index}" for index in self._indices}:
            reason = (
                "that takes a checkpoint of a whole iteration, saved with `exact_resume` and the "
                "same environment, seed and workers."
            )
            _log.warning(message, "begins", reason)
            return
        calls = [
            self.workers.submit(i, "restore", part_of(arrays, f"worker{i}"), is_work=False)
            for i in self._indices
        ]
        self.workers.wait(calls)
        for call in calls:
            if reason := call.failure.message if call.failure else call.value:
                _log.warning(message, f"worker {call.index} begins", reason)

    def lag(self, sample: Sample) -> int:
        """Updates since the weights that made `sample`."""
        return int(self.learner.state["updates"]) - sample.version

    def _request(self, index: int, columns: int) -> Call:
        weights = self._weights  # Read once: a learner thread may replace it.
        has = (self.workers.launch(index), weights)
        if weights.shared is None:
            weights.shared = self.hosts.share(weights.vector)
        news = None if self._sent.get(index) == has else weights.shared
        self._sent[index] = has
        return self.workers.submit(
            index, "sample", news, weights.version, columns, self.stats.timesteps, self._hint(index)
        )

    def _hint(self, index: int) -> Any:
        """The last argument of a worker's `sample`."""
        return self.stages.get(f"worker{index}", ())

    def _totals(self, sample: Sample) -> tuple[int, float]:
        """Its steps, and the sum of their rewards."""
        fragment = sample.fragment
        return fragment.count_steps(), float(fragment.reward[1:].sum(dtype=np.float64))

    def _counted(self, sample: Sample) -> Sample:
        self.generators[f"worker{sample.source[0]}"] = sample.generator
        self.stages[f"worker{sample.source[0]}"] = sample.stages
        self.stats.add(*self._totals(sample), sample.episodes)
        self.stats.spent["env"] += sample.env_seconds / self.config.num_samplers
        self.stats.spent["act"] += sample.act_seconds / self.config.num_samplers
        return sample
