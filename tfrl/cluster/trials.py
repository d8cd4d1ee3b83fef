"""Runs trials on Ray Tune, as a source of them dictates. It knows no RL."""

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune

from tfrl.base import machine
from tfrl.base.errors import ConfigError
from tfrl.base.imports import Imports
from tfrl.cluster.ray_hosts import connected

Report = Callable[[dict[str, Any]], None]


class Source(Protocol):
    def ask(self) -> tuple[str, dict[str, Any]] | None:
        """A name and a job; None if the next must wait for those that are running."""

    def is_finished(self) -> bool:
        """Whether no job will follow."""

    def hear(self, name: str, report: Mapping[str, Any]) -> bool:
        """Gives whether the trial should stop. Its `report` then raises, and it unwinds."""

    def end(self, name: str, has_crashed: bool) -> None: ...


class _Stop(BaseException):
    """Unwinds a trial. Tune's own way of stopping one does not wait for that."""


class _Stops:
    """A Ray actor that holds the names of the trials that should stop."""

    def __init__(self) -> None:
        self._names = set[str]()

    def add(self, name: str) -> None:
        self._names.add(name)

    def has(self, name: str) -> bool:
        return name in self._names


class _Searcher(tune.search.Searcher):
    def __init__(self, source: Source) -> None:
        super().__init__("unused", "max")
        self.source, self.names = source, dict[str, str]()

    def suggest(self, trial_id: str) -> Any:
        if self.source.is_finished():
            return self.FINISHED
        if not (asked := self.source.ask()):
            return None
        self.names[trial_id] = asked[0]
        return {"job": list(asked)}  # In a list, which Tune leaves as it is.

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if name := self.names.pop(trial_id, None):
            self.source.end(name, error)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()  # The source keeps its own record, and without pickle.


class _Failures(tune.Callback):
    """Tune tells no searcher of a trial whose reused process could not take it."""

    def __init__(self, searcher: _Searcher) -> None:
        self._searcher = searcher

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        for trial in (x for x in trials if x.status == x.ERROR):
            self._searcher.on_trial_complete(trial.trial_id, error=True)


def run(
    work: Callable[[dict[str, Any], Report], None],
    source: Source,
    bundles: list[float],
    address: str | None,
) -> None:
    """Calls `work(job, report)` for each job. `bundles` is a trial's CPUs, then its workers'."""
    here, imports = Path.cwd(), Imports.here()

    def trial(config: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # Another node may lack it.
            os.chdir(here)
        imports.adopt()
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", TF_CPP_MIN_LOG_LEVEL="3")
        os.environ[machine.CORES] = str(int(sum(bundles)))
        os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "600"  # A busy machine needs over 2 s.
        name, job = config["job"]

        def report(values: dict[str, Any]) -> None:
            tune.report(values)  # It returns once `hear` has.
            if ray.get(stops.has.remote(name)):
                raise _Stop

        with contextlib.suppress(_Stop):
            work(job, report)

    def hear(trial_id: str, report: Mapping[str, Any]) -> bool:
        if source.hear(name := searcher.names[trial_id], report):
            ray.get(stops.add.remote(name))
        return False

    searcher, need = _Searcher(source), sum(bundles)
    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            own = max(machine.cores(), math.ceil(need))
            cleanup.enter_context(connected(address, own, shows_output=False))
        if (cpus := ray.cluster_resources().get("CPU", 0)) < need:
            raise ConfigError(f"A trial needs {need:g} CPUs, and the Ray cluster has {cpus:g}.")
        stops: Any = (
            ray.remote(_Stops).options(num_cpus=0, max_restarts=-1, max_task_retries=-1).remote()
        )
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        # Ctrl-C is the caller's to answer, and each run has logs of its own.
        os.environ.update(TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
        os.environ.update(TUNE_DISABLE_STRICT_METRIC_CHECKING="1", RAY_AIR_NEW_OUTPUT="0")
        tune.run(
            trial,
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=int(cpus // need),  # So each is drawn as late as it can be.
            stop=hear,
            callbacks=[_Failures(searcher)],
            resources_per_trial=tune.PlacementGroupFactory([{"CPU": x} for x in bundles if x]),
            reuse_actors=True,  # TensorFlow then loads once.
            storage_path=cleanup.enter_context(tempfile.TemporaryDirectory()),
            raise_on_failed_trial=False,
            verbose=0,
        )
