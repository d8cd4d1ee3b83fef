"""Groups of runs side by side, and whether their seeds can tell them apart."""

import dataclasses
import logging
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from tfrl.analysis import curves
from tfrl.base.errors import ConfigError, suggest
from tfrl.configs import text
from tfrl.storage.run_directory import METRICS, SEEDS
from tfrl.training import held_out
from tfrl.training.final_score import KEPT
from tfrl.training.final_score import MEAN as FINAL_SCORE
from tfrl.training.run import stored_limits

TRAINING_SCORE = "episode_reward_mean"
_log = logging.getLogger("tfrl")


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    runs: int
    mean: float
    low: float | None  # Of a 95% bootstrap interval, which one run cannot give.
    high: float | None
    scores: list[float]
    steps: float  # This and the seconds are means.
    seconds: float
    settings: dict[str, Any]  # Those that differ between the groups.
    costs: dict[str, float]  # The means of `cost_mean/<key>` and `cost_over_share/<key>`.
    over_a_limit: int  # Runs whose final policy clearly is.


@dataclasses.dataclass(frozen=True)
class Comparison:
    metric: str
    groups: list[Group]  # The highest first, and those that are over a limit last.
    unfinished: list[str]  # Runs that have reached none of their limits.
    missing: list[str]  # Seeds that were asked for, and have no results.


def compare(paths: Sequence[str | Path], metric: str | None = None) -> Comparison:
    """A run's score is its last value of `metric`, by default the score of its final policy.

    Runs go together if they differ only in their seed, and were not in different `paths` that
    each hold several.
    """
    groups = _groups(paths)
    every = [run for runs in groups for run in runs]
    metric = metric or _default_metric(groups)
    if not any(_last(run, metric) is not None for run in every):
        known = {key for run in every for result in run.results for key in result}
        raise ConfigError(f"No run has a value of {metric!r}. {suggest(metric, known - {metric})}")
    for run in (run for run in every if _last(run, metric) is None):
        _log.warning("%s has no %s, and is left out.", run.path, metric)
    scored = [[run for run in runs if _last(run, metric) is not None] for runs in groups]
    unfinished = [str(run.path) for run in every if _is_unfinished(run)]
    return Comparison(
        metric, _ranked(list(filter(None, scored)), metric), unfinished, _missing(every)
    )


def _groups(paths: Sequence[str | Path]) -> list[list[curves.Run]]:
    parts: dict[Any, list[curves.Run]] = {}
    seen = set()
    for path in (path for path in paths if not str(path).endswith((".log", ".yaml"))):  # From a *.
        for run in curves.read_runs([path]):
            if run.path.resolve() not in seen:
                seen.add(run.path.resolve())
                is_itself = Path(path).expanduser() in (run.path, run.path / METRICS)
                parts.setdefault(
                    repr(stored_limits(run.path)) if is_itself else (path,), []
                ).append(run)
    return [runs for part in parts.values() for runs in curves.group(part).values()]


def _default_metric(groups: Sequence[Sequence[curves.Run]]) -> str:
    """Kinds of return are never mixed, and no group or finished run is dropped for one."""
    finished = [[run for run in runs if not _is_unfinished(run)] for runs in groups]
    for key in FINAL_SCORE, held_out.MEAN:
        if all(x and all(_last(run, key) is not None for run in x) for x in finished):
            return key
    return TRAINING_SCORE


def _last(run: curves.Run, key: str) -> float | None:
    if key.startswith("final/"):  # An earlier one is of weights that training has since changed.
        run = dataclasses.replace(run, results=run.results[-1:])
    values = run.series("timesteps_total", key)[1]
    return float(values[-1]) if len(values) else None


def _is_unfinished(run: curves.Run) -> bool:
    limits = stored_limits(run.path)
    if not limits.given() or _last(run, FINAL_SCORE) is not None:
        return not run.results
    keys = TRAINING_SCORE, "timesteps_total", "time_total_s", *(limits.stop_at or ())
    last = {key: -math.inf if (x := _last(run, key)) is None else x for key in keys}
    is_solved = limits.stop_return is not None and last[TRAINING_SCORE] >= limits.stop_return
    return not (is_solved or limits.ran_out(last))


def _missing(runs: Sequence[curves.Run]) -> list[str]:
    records = [x for x in dict.fromkeys(run.path.parent / SEEDS for run in runs) if x.exists()]
    asked = [x.with_name(f"seed-{seed}") for x in records for seed in text.read(x).get("seeds", ())]
    return [str(path) for path in asked if not (path / METRICS).exists()]


def _ranked(groups: Sequence[Sequence[curves.Run]], metric: str) -> list[Group]:
    keys = dict.fromkeys(key for runs in groups for key in runs[0].settings if key != "seed")
    # A setting that only some algorithm or model has follows from that choice.
    kinds = {(x[0].settings.get("algo"), x[0].settings.get("model.name")) for x in groups}
    differ = [
        key
        for key in keys
        if len(
            {
                repr(x[0].settings.get(key))
                for x in groups
                if key in x[0].settings or len(kinds) == 1
            }
        )
        > 1
    ]
    names = [os.path.commonpath([x.path.absolute() for x in runs]) for runs in groups]
    found = []
    for runs, name in zip(groups, names, strict=True):
        is_alone = sum(Path(other).is_relative_to(name) for other in names) == 1
        others = f" (+{len(runs) - 1})" * (len(runs) > 1)
        name = os.path.relpath(name) if is_alone else f"{runs[0].path}{others}"
        found.append(_group(name, runs, metric, differ))
    return sorted(found, key=lambda group: (group.over_a_limit > 0, -group.mean))


def _group(name: str, runs: Sequence[curves.Run], metric: str, keys: Sequence[str]) -> Group:
    def last(key: str) -> list[float]:
        return [_last(run, key) or 0.0 for run in runs]

    steps, seeds = last("timesteps_total"), [run.settings.get("seed", run.path) for run in runs]
    if min(steps) < 0.5 * max(steps):
        _log.warning("The runs of %s have from %d to %d steps.", name, min(steps), max(steps))
    if len(set(map(str, seeds))) < len(seeds):
        _log.warning("Some runs of %s have the same seed, so its interval is too narrow.", name)
    scores, mean = last(metric), statistics.fmean
    low, high = interval(scores) if len(scores) > 1 else (None, None)
    spent = mean(steps), mean(last("time_total_s"))
    settings = {key: runs[0].settings[key] for key in keys if key in runs[0].settings}
    at = "final/" * metric.startswith("final/")
    names = [f"{x}/{key}" for key in runs[0].limits for x in ("cost_mean", "cost_over_share")]
    costs, over = {key: mean(last(at + key)) for key in names}, last(KEPT).count(-1)
    return Group(name, len(runs), mean(scores), low, high, scores, *spent, settings, costs, over)


def interval(scores: Sequence[float]) -> tuple[float, float]:
    if len(set(scores)) == 1:
        return scores[0], scores[0]
    found = stats.bootstrap([scores], np.mean, method="percentile", rng=0).confidence_interval
    return float(found.low), float(found.high)


def differ(a: Sequence[float], b: Sequence[float]) -> bool:
    """Welch's test at 5%. With few seeds a bootstrap interval is too narrow to decide by."""
    if min(len(a), len(b)) < 2:
        return False
    moments = [f(x) for x in (a, b) for f in (statistics.fmean, statistics.stdev, len)]
    return bool(stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue < 0.05)
