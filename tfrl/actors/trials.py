"""Runs trials on Ray Tune, as a source of them dictates. It knows no RL."""

import contextlib
import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune

from tfrl.actors.ray_hosts import connected
from tfrl.base import machine
from tfrl.base.errors import ConfigError

Report = Callable[[dict[str, Any]], None]


class Source(Protocol):
    def ask(self) -> tuple[str, dict[str, Any]] | None:
        """A name and a job; None if the next must wait for those that are running."""

    def is_finished(self) -> bool:
        """Whether no job will follow."""

    def hear(self, name: str, report: Mapping[str, Any]) -> bool:
        """Gives whether the trial should stop."""

    def end(self, name: str, has_crashed: bool) -> None: ...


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
        return {"job": [asked[1]]}  # In a list, which Tune leaves as it is.

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.source.end(self.names[trial_id], error)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()  # The source keeps its own record, and without pickle.


def run(
    work: Callable[[dict[str, Any], Report], None],
    source: Source,
    bundles: list[float],
    address: str | None,
) -> None:
    """Calls `work(job, report)` for each job. `bundles` is a trial's CPUs, then its workers'."""
    here, paths = Path.cwd(), [os.path.abspath(path) for path in sys.path]  # noqa: PTH100

    def trial(config: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # Another node may lack it.
            os.chdir(here)
        sys.path += [path for path in paths if path not in sys.path]
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", TF_CPP_MIN_LOG_LEVEL="3")
        os.environ.update({machine.CORES: str(int(sum(bundles))), "TFRL_ONE_MODEL": "0"})
        work(config["job"][0], tune.report)

    searcher, need = _Searcher(source), sum(bundles)
    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            own = max(machine.cores(), math.ceil(need))
            cleanup.enter_context(connected(address, own, shows_output=False))
        if (cpus := ray.cluster_resources().get("CPU", 0)) < need:
            raise ConfigError(f"A trial needs {need:g} CPUs, and the Ray cluster has {cpus:g}.")
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        # Ctrl-C is the caller's to answer, and each run has logs of its own.
        os.environ.update(TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
        os.environ.update(TUNE_DISABLE_STRICT_METRIC_CHECKING="1", RAY_AIR_NEW_OUTPUT="0")
        tune.run(
            trial,
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=int(cpus // need),  # So each is drawn as late as it can be.
            stop=lambda trial_id, report: source.hear(searcher.names[trial_id], report),
            resources_per_trial=tune.PlacementGroupFactory([{"CPU": x} for x in bundles if x]),
            reuse_actors=True,  # TensorFlow then loads once.
            storage_path=cleanup.enter_context(tempfile.TemporaryDirectory()),
            raise_on_failed_trial=False,
            verbose=0,
        )
