"""A run's workers, as the driver sees them: it gives them weights and collects their samples."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrl.cluster.hosts import Hosts, LocalHosts
from tfrl.cluster.pool import Call, FaultPolicy, Pool
from tfrl.configs.common import OnlineConfig
from tfrl.rollout.noise import DONE, least_epsilon
from tfrl.rollout.spec import Sample, Weights, WorkerSpec
from tfrl.rollout.worker import Worker
from tfrl.specs.fragment import part_of
from tfrl.specs.stats import RunStats

_log = logging.getLogger("tfrl")


def make_hosts(config: OnlineConfig) -> Hosts:
    if not config.num_workers:
        return LocalHosts()
    from tfrl.cluster.ray_hosts import RayHosts  # Ray is imported only where it is used.

    return RayHosts(
        config.ray_address,
        config.num_workers,
        config.num_cpus_per_worker,
        config.worker_timeout_s,
        config.worker_start_timeout_s,
    )


class Workers:
    weights: Weights  # What the next samples are taken with. A learner thread may replace them.
    is_sampling = False  # Only then may an iteration be cut short for lack of time.

    def __init__(
        self,
        spec: WorkerSpec,
        stats: RunStats,
        state: Mapping[str, Any],
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`state` is what `state()` gave, when resuming."""
        self.spec, self.config = spec, (config := spec.config)
        self._stats, self._indices = stats, config.worker_indices
        self.hosts = make_hosts(config)
        cleanup.callback(self.hosts.close)
        self.faults = FaultPolicy(
            config.ignore_worker_failures,
            config.max_worker_retries,
            config.worker_timeout_s,
            config.worker_start_timeout_s,
        )
        self.pool = Pool(
            self.hosts, self._indices, Worker, (spec,), self.faults, first_launch=spec.first_launch
        )
        cleanup.callback(self.pool.close)
        self.pool.restarts, self._turn = state.get("restarts", 0), state.get("turn", 0)
        self._shared: tuple[Any, Any] = None, None  # Weights, and their one copy for all workers.
        self._sent: dict[int, tuple[int, Weights]] = {}  # To which launch of each worker.
        self._calls: dict[int, Call] = {}
        # Each generator's state, as it came with the newest data: a save then waits for nobody.
        self.generators: dict[str, Any] = dict(state.get("generators", {}))
        self._stages: dict[str, list[int]] = dict(state.get("stages", {}))  # They outlive a worker.
        for index in self._indices:
            if generator := self.generators.get(f"worker{index}"):
                self.pool.submit(index, "set_generator", generator, is_work=False)
        if not config.num_workers:
            self.pool.wait_for_start()

    def gather(self, columns: int) -> list[Sample]:
        """Exactly `columns` sequences by the current weights, from whichever workers run."""
        samples: list[Sample] = []
        while columns:
            running = self._running()
            self._turn += 1  # Uneven shares go to each worker in turn.
            count, unit = len(running), self.config.column_unit
            shares = {
                index: (columns // unit + (i + self._turn) % count) // count * unit
                for i, index in enumerate(running)
            }
            samples += (arrived := self._sample(shares))
            columns -= sum(shares[sample.worker] for sample in arrived)
        return samples

    def gather_round(self) -> list[Sample]:
        """A round of its environments from each worker that is running, and from at least one."""
        columns = self.config.envs_per_sampler
        while not (samples := self._sample(dict.fromkeys(self._running(), columns))):
            pass
        return samples

    def stream(self, columns: int, timeout: float) -> list[Sample]:
        """Sets every idle worker sampling, and gives whatever has arrived within `timeout`."""
        first = not self._sent
        for index in self.pool.running():
            if index not in self._calls:
                self._calls[index] = self._request(index, columns)
        with self._sampling():
            if first:  # So that the first result speaks of every worker.
                self.pool.wait(self._calls.values())
            self.pool.poll(0 if any(call.done for call in self._calls.values()) else timeout)
        done = [self._calls.pop(index) for index, call in list(self._calls.items()) if call.done]
        return [self._counted(call.value) for call in done if not call.failure]

    def steps_taken(self) -> int:
        """For another thread: the steps of the driver's own environments, if it has any."""
        return worker.sampler.rows.calls if (worker := self._local()) else 0

    def local_envs(self) -> list[Any]:
        """Those that are being trained in, in this process."""
        return worker.envs if (worker := self._local()) else []

    def lend_env(self, fn: Callable[[Any], Any]) -> Any:
        """Calls `fn` on the first of the driver's environments, which it may play in."""
        return self.pool.broadcast("lend_env", fn, remember=False)[0]

    def foreach_env(self, fn: Callable[[Any], Any], remember: bool) -> list[Any]:
        by_worker = self.pool.broadcast("foreach_env", fn, remember=remember)
        return [result for results in by_worker for result in results]

    def status(self) -> dict[str, float]:
        healthy = self.pool.num_healthy if self.config.num_workers else 0
        status: dict[str, float] = {"num_healthy_workers": healthy}
        status["num_worker_restarts"] = self.pool.restarts
        if self.config.has_epsilon:
            stages = [x for i in self._indices for x in self._stages.get(f"worker{i}", ())]
            planned = self.config.epsilon_at(self._stats.timesteps, 0)
            status["epsilon"] = max(planned, least_epsilon(stages or [DONE]))
        return status

    def state(self) -> dict[str, Any]:
        return {
            "incarnations": self.pool.next_launch,
            "restarts": self.pool.restarts,
            "turn": self._turn,
            "generators": dict(self.generators),
            "stages": dict(self._stages),
        }

    def snapshot(self) -> dict[str, np.ndarray]:
        """The episodes in flight."""
        snapshots = self.pool.broadcast("snapshot", remember=False)
        return {f"worker{i}/{name}": x for i, arrays in snapshots for name, x in arrays.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Whether every worker goes on from a `snapshot`. If not, a warning says why."""
        message = "This resume is not exact, and %s new episodes: %s"
        saved = {name.partition("/")[0] for name in arrays if name.startswith("worker")}
        if saved != {f"worker{index}" for index in self._indices}:
            reason = (
                "that takes a checkpoint of a whole iteration, saved with `exact_resume` and the "
                "same environment, seed and workers."
            )
            _log.warning(message, "begins", reason)
            return False
        calls = [
            self.pool.submit(i, "restore", part_of(arrays, f"worker{i}/"), is_work=False)
            for i in self._indices
        ]
        self.pool.wait(calls)
        for call in calls:
            if reason := call.failure.message if call.failure else call.value:
                _log.warning(message, f"worker {call.index} begins", reason)
        return not any(call.failure or call.value for call in calls)

    def _local(self) -> Worker | None:
        return None if self.config.num_workers else self.pool.local_actor(0)

    def _running(self) -> list[int]:
        self.pool.poll(0)
        while not (running := self.pool.running()):
            self.pool.poll()
        return running

    def _sample(self, shares: Mapping[int, int]) -> list[Sample]:
        calls = [self._request(index, columns) for index, columns in shares.items() if columns]
        with self._sampling():
            self.pool.wait(calls)
        return [self._counted(call.value) for call in calls if not call.failure]

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        self.is_sampling = True
        try:
            yield
        finally:
            self.is_sampling = False

    def _request(self, index: int, columns: int) -> Call:
        weights, launch = self.weights, self.pool.launch(index)
        if self._shared[0] is not weights:
            self._shared = weights, self.hosts.share(weights)
        sent_to, sent = self._sent.get(index, (None, None))
        news = None if sent_to == launch and sent is weights else self._shared[1]
        self._sent[index] = launch, weights
        stages = self._stages.get(f"worker{index}", ())
        return self.pool.submit(index, "sample", news, columns, self._stats.timesteps, stages)

    def _counted(self, sample: Sample) -> Sample:
        stats, name = self._stats, f"worker{sample.worker}"
        self.generators[name], self._stages[name] = sample.generator, sample.stages
        stats.add(sample.steps, sample.reward, sample.episodes)
        stats.spent["env"] += sample.env_seconds / self.config.num_samplers
        stats.spent["act"] += sample.act_seconds / self.config.num_samplers
        return sample
