"""Learning curves: runs' metrics, grouped by their settings, and drawn."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.analysis import figures
from tfrl.base.errors import ConfigError, DataError, suggest
from tfrl.configs import plain
from tfrl.storage import migrations
from tfrl.storage.run_directory import CONFIG, METRICS

_MAX_LINE = 1 << 20
_POINTS = 500  # Along a curve that is a mean of several runs.
_AXES = {"timesteps_total": "steps", "time_total_s": "seconds"}
_log = logging.getLogger("tfrl")


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]  # By dotted key.
    results: list[dict[str, Any]]

    @property
    def limits(self) -> dict[str, float]:
        """Its `constraints`."""
        return {k[12:]: x for k, x in self.settings.items() if k.startswith("constraints.")}

    def series(self, x: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The points at which both are finite numbers, in order of `x`."""
        pairs = [(result.get(x), result.get(metric)) for result in self.results]
        points = [p for p in pairs if all(isinstance(v, int | float) for v in p)]
        array = np.array(sorted(points), float).reshape(-1, 2)
        array = array[np.isfinite(array).all(1)]
        return array[:, 0], array[:, 1]


@dataclasses.dataclass(frozen=True)
class Curve:
    """The mean of some runs, and their lowest and highest, where all of them have data."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int
    rest: list[tuple[np.ndarray, np.ndarray]]  # The parts of single runs before and after that.


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Each path is a run, its metrics file, or a directory with runs in it."""
    found: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        own = [file for file in (path, path / METRICS) if file.name == METRICS and file.is_file()]
        if not (inside := own or sorted(path.rglob(METRICS))):
            reason = f"holds no run: there is no {METRICS}" if path.exists() else "does not exist"
            raise ConfigError(f"{path} {reason}. Give the --run_dir of `tfrl train`.")
        found |= {file.resolve(): file for file in inside}
    return [_read(file) for file in found.values()]


def _read(file: Path) -> Run:
    config, results = file.with_name(CONFIG), []
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(iter(lambda: lines.readline(_MAX_LINE), b""), 1):
                try:
                    results += [dict(json.loads(line).items())] if line.strip() else []
                except (ValueError, AttributeError, RecursionError):
                    if lines.read(1):  # A run that is still going may be writing its last line.
                        raise DataError(f"{file}, line {number} is not a JSON result.") from None
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
    return Run(
        file.parent,
        plain.dotted(migrations.read_config(config)) if config.exists() else {},
        results,
    )


def group(runs: Sequence[Run], by: Sequence[str] = ()) -> dict[str, list[Run]]:
    """Runs by a legend's label. By default, those that differ only in their seed go together."""
    known = dict.fromkeys(key for run in runs for key in run.settings)
    by = ["model.name" if key == "model" else key for key in by]
    for key in by:
        if key not in known:
            raise ConfigError(f"No run has the setting {key!r}. {suggest(key, known)}")
    groups: dict[str, list[Run]] = {}
    if by:
        for run in runs:
            parts = [f"{k}={run.settings[k]}" if k in run.settings else f"{k} unset" for k in by]
            groups.setdefault(", ".join(parts), []).append(run)
        return groups
    keys = [key for key in known if key != "seed"]
    for run in runs:
        same = repr([run.settings.get(key) for key in keys]) if run.settings else str(run.path)
        groups.setdefault(same, []).append(run)
    firsts = [members[0] for members in groups.values()]
    return dict(zip(_shortest_labels(firsts, keys), groups.values(), strict=True))


def _labels(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    return [
        ", ".join(f"{key}={run.settings[key]}" for key in keys if key in run.settings)
        or str(run.path)
        for run in runs
    ]


def _shortest_labels(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Names only settings that tell more runs apart than those before them did."""
    chosen: list[str] = []

    def kinds(keys: Sequence[str]) -> int:
        return len({repr([run.settings.get(key) for key in keys]) for run in runs})

    for key in keys:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    labels = _labels(runs, chosen or ["algo", "model.name"])
    return labels if len(set(labels)) == len(runs) else [str(run.path) for run in runs]


def combine(runs: Sequence[Run], x: str, metric: str) -> Curve | None:
    """Runs log at different points, so each is interpolated. A mean of fewer would jump."""
    series = [pair for run in runs if len((pair := run.series(x, metric))[0])]
    if not series:
        return None
    first, last = max(xs[0] for xs, _ in series), min(xs[-1] for xs, _ in series)
    grid = np.unique(np.concatenate([xs for xs, _ in series]))
    grid = grid[(first <= grid) & (grid <= last)]
    if len(series) > 1 and len(grid) > _POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _POINTS).round().astype(int)]
    rows = np.array([np.interp(grid, xs, ys) for xs, ys in series])
    rest = series
    if len(grid):
        parts = [
            (part, xs, ys)
            for xs, ys in series
            for part in (np.r_[xs[xs < first], first], np.r_[last, xs[xs > last]])
        ]
        rest = [(part, np.interp(part, xs, ys)) for part, xs, ys in parts if len(part) > 1]
    return Curve(grid, rows.mean(0), rows.min(0), rows.max(0), len(series), rest)


def plot(
    paths: Sequence[str | Path],
    out: str | Path,
    metrics: Sequence[str] = (),
    x: str = "timesteps_total",
    group_by: Sequence[str] = (),
) -> Any:
    """Writes a panel for each metric to `out`, and gives the Matplotlib figure."""
    runs, out = read_runs(paths), figures.check_path(out)
    known = {key for run in runs for result in run.results for key in result}
    if not known:
        raise DataError(f"{runs[0].path} has no results yet.")
    costs = sorted(key for key in known if key.startswith(("cost_mean/", "cost_over_share/")))
    metrics = metrics or ["episode_reward_mean", *costs]
    for key in (x, *metrics):
        if key not in known:
            raise ConfigError(f"No run has the metric {key!r}. {suggest(key, known)}")
    groups = group(runs, group_by)

    with figures.drawing(out, 8, 1.5 + 3 * len(metrics)) as figure:
        panels = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
        for panel, metric in zip(panels, metrics, strict=True):
            _draw(panel, groups, x, metric)
            for run in runs:
                for limit in (x for key, x in run.limits.items() if metric == f"cost_mean/{key}"):
                    panel.axhline(limit, color="k", ls=":", lw=1)
        panels[-1].set_xlabel(_AXES.get(x, x))
        if len(envs := {str(run.settings.get("env") or "") for run in runs}) == 1:
            panels[0].set_title(envs.pop())
    return figure


def _draw(panel: Any, groups: Mapping[str, Sequence[Run]], x: str, metric: str) -> None:
    lines, labels, rest = [], [], []
    for number, (label, runs) in enumerate(groups.items()):
        if (curve := combine(runs, x, metric)) is None:
            _log.warning("%s has no value of %s to draw.", label, metric)
            continue
        colour, dashes = f"C{number % 10}", ("-", "--", ":", "-.")[number // 10 % 4]
        marker = "o" if len(curve.x) < 20 else ""
        lines += panel.plot(curve.x, curve.mean, color=colour, ls=dashes, marker=marker, ms=3)
        labels.append(label + f" ({curve.runs} runs)" * (curve.runs > 1))
        if curve.runs > 1:
            panel.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.2, lw=0)
        rest += [(xs, ys, colour) for xs, ys in curve.rest]
    for xs, ys, colour in rest:
        panel.plot(xs, ys, color=colour, lw=0.7, alpha=0.5, marker="." if len(xs) == 1 else "")
    if not lines:
        raise DataError(f"No run has a value of {metric} yet.")
    panel.set_ylabel(metric)
    panel.grid(alpha=0.3)
    panel.legend(lines, labels, frameon=False)
