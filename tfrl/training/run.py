"""Training from start to finish: limits, logging, checkpoints and the final export."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrl.base.errors import ConfigError, Error, suggest
from tfrl.configs import plain, text
from tfrl.configs.common import Config
from tfrl.serving import layout
from tfrl.storage import checkpoint, migrations, tracking
from tfrl.storage.run_directory import BEST, CONFIG, LIMITS, RunDirectory
from tfrl.training import setup
from tfrl.training.ending import OVERTIME_S, Ending
from tfrl.training.limits import Limits
from tfrl.training.signals import Interrupted, OutOfTime, Signals, deadline
from tfrl.training.watch import Watch

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

Result = dict[str, Any]
_log = logging.getLogger("tfrl")


def train(
    config: Config | None = None,
    *,
    run_dir: str | Path | None = None,
    stop_return: float | None = None,
    stop_steps: float | None = None,
    stop_seconds: float | None = None,
    export_dir: str | Path | None = None,
    export_every_s: float | None = None,
    resume: bool = False,
    init_from: str | Path | None = None,
    callback: Callable[[Result], Any] | None = None,
    stop_at: Mapping[str, float] | None = None,
) -> Result:
    """Trains until the first limit is reached. This is what `tfrl train` calls.

    Args:
      config: The algorithm and its settings. When resuming, None means the run's own config, and
        also its own limits unless you give any.
      run_dir: Where to save the config, metrics and checkpoints. With None, nothing is saved.
      stop_return: Stops once the last `metrics_window` episodes have reached this mean return, and
        new episodes confirm it for the weights that are stored.
      stop_steps: Stops at this `timesteps_total`.
      stop_seconds: Stops at this `time_total_s`.
      export_dir: Exports the final policy here, as the next version of a SavedModel.
      export_every_s: Also exports during training, this many seconds apart.
      resume: Continues from the newest checkpoint in `run_dir`, or starts if there is none.
      init_from: A run, checkpoint or export whose weights and normalisers a new run starts from.
      callback: A function that is called with each result. It can return True to stop training.
      stop_at: Private. Limits on other keys of a result, from an RLlib file's `stop`.

    Returns:
      The last iteration's result, a flat dict of numbers. With an environment, its `final/` keys
        give the stored policy's score on new episodes.

    Raises:
      ConfigError: A setting or an argument is invalid.
      DataError: The environment or the data has an invalid value, such as NaN.
      WorkerError: An environment raised an exception, or the workers could not be replaced.
      CheckpointError: The run directory or the export cannot be read or written.
      KeyboardInterrupt: The process received SIGINT or SIGTERM. The run saves first.
    """
    limits = Limits(stop_return, stop_steps, stop_seconds, stop_at)
    if resume and run_dir is None:
        raise ConfigError("`resume` needs the `run_dir` to continue.")
    stored = stored_config(run_dir, required=config is None) if resume else {}  # Checks its format.
    if config is None:
        config = plain.from_plain(stored)
        if resume and not limits.given():
            limits = stored_limits(run_dir)
    if not isinstance(config, Config):
        raise ConfigError(
            f"`config` must be a config, such as tfrl.PPOConfig(...), not {config!r}."
        )
    if limits.stop_return is not None and not config.plays_episodes:
        raise ConfigError("`stop_return` needs an `env` and `evaluation_episodes` to measure it.")
    if limits.stop_return is not None and config.is_self_play:
        raise ConfigError(
            "`stop_return` does not apply to `self_play`, where the return does not measure "
            "strength. Use `stop_steps` or `stop_seconds`."
        )
    if export_dir is not None:
        layout.require_room(Path(export_dir).expanduser(), "saved_model")
    export_if_due = _exporter(export_dir, export_every_s)
    if config.tracking and run_dir is None:
        raise ConfigError("`tracking` sends what a run's directory holds, so give a `run_dir`.")
    tracking.require_installed(config.tracking)

    with contextlib.ExitStack() as cleanup:
        watch = cleanup.enter_context(Watch())
        run = None if run_dir is None else cleanup.enter_context(RunDirectory(run_dir, resume))
        if run and resume and checkpoint.candidates(run.path):
            saved = checkpoint.read(run.path)
            config = config if init_from is None else setup.with_model_of(saved, config)
            algorithm = setup.resume_from(saved, config)
        else:
            algorithm = (
                setup.build(config) if init_from is None else setup.start_from(init_from, config)
            )
        cleanup.enter_context(algorithm)
        algorithm.run_name = run.path.resolve().name if run else None
        if export_dir is not None:
            _require_room(Path(export_dir).expanduser(), algorithm)
        trackers = cleanup.enter_context(
            tracking.Tracking(config.tracking, Path(run.path if run else ""))
        )
        if run and init_from is not None and not algorithm.stats.iterations:
            _save(run, algorithm)  # Or a resume after an early death would start from nothing.
        ending = Ending(algorithm, limits, cleanup)
        result = _loop(algorithm, run, limits, ending, callback, export_if_due, watch, trackers)
        for notice in algorithm.steady_inputs():
            _log.warning(notice)
        if export_dir is not None:
            trackers.export = algorithm.export(export_dir)
            _log.info("Exported %s", trackers.export)
        return result


def _require_room(base: Path, algorithm: "Algorithm") -> None:
    """Refuses now what would stop the final export."""
    team = {role.name: task for role, task in algorithm.team.items()}
    layout.require_team_room(base, team, "saved_model")
    for name, task in (team or {"": algorithm.network.task}).items():
        layout.require_same_spaces(base / name, task, algorithm.config)


def stored_config(run_dir: Any, required: bool = False) -> dict[str, Any]:
    """The settings of the run in `run_dir`; none if there is no run yet."""
    path = Path(run_dir).expanduser() / CONFIG
    if required and not path.exists():
        raise ConfigError(
            f"{run_dir} holds no run to resume, and no config was given to start one."
        )
    return migrations.read_config(path) if path.exists() else {}


def stored_limits(run_dir: Any) -> Limits:
    """The limits that the run in `run_dir` was last started with."""
    path = Path(run_dir).expanduser() / LIMITS
    values = text.read(path) if path.exists() else {}
    known = [field.name for field in dataclasses.fields(Limits)]
    for key in values.keys() - known:
        raise ConfigError(f"{path} has an unknown limit {key!r}. {suggest(key, known)}")
    return Limits(**values)


def _exporter(export_dir: Any, every_s: Any) -> Callable[["Algorithm"], None]:
    """A function that exports once `every_s` have passed since it last did, or was first called."""
    if every_s is not None and not (hasattr(every_s, "__float__") and every_s > 0):
        raise ConfigError(f"`export_every_s` must be a number above 0, not {every_s!r}.")
    if every_s is not None and export_dir is None:
        raise ConfigError("`export_every_s` needs an `export_dir` to write to.")
    due = None

    def export_if_due(algorithm: "Algorithm") -> None:
        nonlocal due
        if due is not None and time.monotonic() >= due:
            due = None
            try:
                _log.info("Exported %s", algorithm.export(export_dir))
            except Error as error:  # Not worth a run: the next export may succeed.
                _log.warning("%s Training goes on.", error)
        due = due or time.monotonic() + (every_s or math.inf)

    return export_if_due


def _save(run: RunDirectory, algorithm: "Algorithm") -> None:
    if algorithm.best:
        algorithm.best.write()
    config = algorithm.config
    run.save(
        algorithm.save, algorithm.stats.iterations, config.keep_checkpoints, config.exact_resume
    )


def _loop(
    algorithm: "Algorithm",
    run: RunDirectory | None,
    limits: Limits,
    ending: Ending,
    callback: Any,
    export_if_due: Callable[["Algorithm"], None],
    watch: Watch,
    trackers: tracking.Tracking,
) -> Result:
    config, stats = algorithm.config, algorithm.stats
    result = None
    if run:
        algorithm.keep_best(run.path / BEST)
        result = run.begin(
            plain.to_plain(config), limits.given(), stats.iterations, stats.timesteps
        )
        trackers.begin(stats.iterations)
    result = result and result | {"episodes_in_window": len(stats.recent)}
    if result and algorithm.has_new_task:
        result = {key: x for key, x in result.items() if not key.startswith("final/")}
    result = result and result | (algorithm.final or {})
    if run and result and limits.reached(result, config):
        ending.has_ended = True
        if algorithm.final is None and not algorithm.has_new_task:  # A signal came first.
            result |= ending.now(result)
            _save(run, algorithm)
        reached = ", ".join(f"{name}={value:.12g}" for name, value in limits.flat().items())
        _log.info("This run has already reached a limit (%s). Give a new one to go on.", reached)
    saved_iteration, saved_at = stats.iterations, time.monotonic()
    logged = stats.iterations  # Behind the stats if an evaluation or the log's write is cut short.

    def save() -> None:
        nonlocal saved_iteration, saved_at
        if run and stats.iterations > saved_iteration:
            saved_iteration = stats.iterations  # First: a save that fails is not tried twice.
            if config.exact_resume and (algorithm.loop.mid_iteration or logged < stats.iterations):
                _log.warning(
                    "An iteration was cut short, and `exact_resume` cannot go on from there. A "
                    "resume repeats the work since the last checkpoint."
                )
                return
            _save(run, algorithm)
            saved_at = time.monotonic()

    # An exact resume needs whole iterations.
    seconds = math.inf if config.exact_resume else limits.stop_seconds or math.inf
    left = max(seconds - stats.seconds, 0) + OVERTIME_S

    def is_overdue() -> bool:
        may_cut = algorithm.is_evaluating or bool(
            algorithm.workers and algorithm.workers.is_sampling
        )
        return may_cut and algorithm.seconds() >= seconds + OVERTIME_S

    with Signals(is_patient=config.exact_resume) as signals, deadline(left, is_overdue):
        try:
            while not (signals.received or ending.has_ended):
                with signals.interruptible():
                    export_if_due(algorithm)
                    watch.begin(algorithm.loop)
                    try:
                        result = algorithm.train()
                    except OutOfTime:
                        _log.warning("`stop_seconds` has passed, so this iteration is cut short.")
                        result = algorithm.end_iteration()
                    try:
                        limits.require_known(result)
                        result |= {} if signals.received else ending.if_due(result)
                        answer = callback and callback(dict(result))
                        is_told = isinstance(answer, bool | np.bool_) and answer
                        if is_told and not (ending.has_ended or signals.received):
                            result |= ending.now(result)
                    finally:  # Last, since the final score belongs in the last row.
                        if run:
                            run.log(result)
                        logged = stats.iterations
                if time.monotonic() - saved_at >= config.checkpoint_every_s:
                    save()
        finally:  # Also when an environment or the callback raised: the weights are sound.
            save()
    if signals.received:
        raise Interrupted(signals.received)
    assert result
    return result
