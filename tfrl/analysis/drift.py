"""Finds the inputs of a log that are unlike those that a policy was trained on. No TensorFlow.

Steps of an episode are correlated, so every test counts episodes.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.analysis import figures
from tfrl.base.errors import CheckpointError, ConfigError
from tfrl.configs.logs import checked_columns
from tfrl.datasets import training_data
from tfrl.datasets.episodes import Episodes
from tfrl.datasets.readers import opening
from tfrl.serving import address, origin
from tfrl.specs import profile
from tfrl.specs.profile import Column, Seen
from tfrl.specs.task import Task

_ALARMS = 0.01  # The chance that a healthy log has any shift, or any too frequent new extreme.
_LEAST_SHIFT, _LEAST_RATIO = 0.25, 1.5  # In deviations; and of the spreads. Less is of no account.
_FEW = 10  # So few episodes say little of their own variance.
_SOURCES = {
    "data": "its training data",
    "play": "the episodes that gave its final score",
    "training": "its newest training steps",
    "baseline": "the baseline",
}


class Finding(NamedTuple):
    gravity: tuple[int, float]
    kind: str
    evidence: str


def drift(
    policy: str | Path,
    data: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    baseline: Any = None,
    agent: Any = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Compares the inputs in a log with those that a policy was trained on.

    Args:
      policy: An export, a run or a checkpoint.
      data: A decision log, or other logged episodes: a path or an `Episodes`.
      columns: What each column of `data` is. By default, it is as in the policy's own log.
      baseline: A log that is known to be healthy, to compare with instead.
      agent: With several agents, the one whose policy made the log.
      out: A picture to draw the inputs in.

    Returns:
      A dict with `findings`, the gravest first. Each has its `input`, its `kinds` (`range`,
        `frozen`, `shift` or `spread`) and the `evidence` in words. `steps` and `episodes` count the
        log, `reference` says what it was compared with, and `least_shift` is the shift of a typical
        input, in deviations, that would have been found. It is None if none could be.

    Raises:
      CheckpointError: The policy cannot be read, or holds no record of its inputs.
      DataError: A log cannot be read, or does not fit the policy.
    """
    if address.is_address(policy):
        raise ConfigError(f"{policy} is a server. Give the export directory that it serves.")
    picture = None if out is None else figures.check_path(out)
    task, usual = origin.inputs_of(Path(policy).expanduser(), agent)
    given = checked_columns({} if columns is None else columns)
    if baseline is not None:
        usual = profile.summary(task, _read(baseline, task, given), "baseline")
    elif usual is None:
        raise CheckpointError(
            f"{policy} holds no record of its inputs, as before tfrl 0.3.0. Give a healthy log as "
            "`baseline`, or resume its run for an iteration and export it again."
        )
    seen = _read(data, task, given)
    result = compare(task, usual, seen)
    if picture:
        draw(result, task, usual, seen, picture)
    return result


def _read(data: Any, task: Task, columns: dict[str, Any]) -> Seen:
    ignored = task.log.get("ignored_keys", ())
    if isinstance(data, Episodes):
        data = data.in_spaces(task.obs.space, task.action.space, ignore_keys=ignored)
    elif not columns and (calls := opening.decisions_in(data)):  # They need no rewards.
        calls.require_inputs_of(task)
        rows = calls.has_action
        is_first = np.r_[True, ~calls.goes_on[:-1]][rows]
        return Seen(
            profile.followed(task, [x[rows] for x in calls.obs]), is_first, calls.step[rows]
        )
    else:
        data = training_data.read(data, task, columns, ignore_keys=ignored)
    parts = profile.followed(task, task.obs.flatten(data.observations, (data.steps,)))
    return profile.of_episodes(parts, data.ends - data.starts)


def compare(task: Task, usual: Any, seen: Seen) -> dict[str, Any]:
    tests, found = _Tests(usual, seen), dict[str, dict[str, Finding]]()
    for column, known in zip(profile.columns(task, seen), usual["inputs"], strict=True):
        for finding in filter(None, tests.on(column, known)):
            own = found.setdefault(column.name, {})  # Of a discrete input's choices, the gravest.
            own[finding.kind] = max(finding, own.get(finding.kind, finding))
    findings = []
    for name in sorted(found, key=lambda name: max(found[name].values()), reverse=True):
        each = sorted(found[name].values(), reverse=True)
        evidence = " ".join(x.evidence for x in each)
        findings.append({"input": name, "kinds": [x.kind for x in each], "evidence": evidence})
    least = float(np.median(tests.least_shifts)) if tests.least_shifts else None
    return {
        "findings": findings,
        "steps": len(seen.ages),
        "episodes": int(seen.is_first.sum()),
        "reference": {key: usual[key] for key in ("source", "steps", "episodes")},
        "least_shift": least,
    }


class _Tests:
    def __init__(self, usual: Any, seen: Seen) -> None:
        self._usual, self._units, self._groups = usual, seen.units, seen.groups
        self._count = int(self._units[-1]) + 1
        self._level = _ALARMS / (3 * max(len(usual["inputs"]), 1))
        self.least_shifts: list[float] = []

    def on(self, column: Column, known: Any) -> list[Finding | None]:
        if column.choice is not None:
            return [self._share(column, known), _frozen(column, known)]
        x = column.values
        found = [self._range(x, known), _frozen(column, known), self._shift(x, known)]
        return found if any(found) else [self._spread(x, known)]

    def _range(self, x: np.ndarray, known: Any) -> Finding | None:
        low, high = known["low"], known["high"]
        bottom, top = profile.far_bounds(low, known["deciles"][1], high)
        slack = 1e-3 * (high - low) + 1e-5 * max(-low, high)
        is_out, is_far = (x < low - slack) | (x > high + slack), (x < bottom) | (x > top)
        if not any(self._is_too_often(is_out & side) for side in (x < low, x > high)):
            is_out = is_far
        if not is_out.any():
            return None
        values, times = np.unique(x[is_out], return_counts=True)
        text = f"It left its range of {_n(low)} to {_n(high)} in {_part(is_out)}"
        if times.max() >= max(times.sum() / 2, min(times.sum(), 2)):
            text += f", and was exactly {values[times.argmax()]:.7g} in {times.max():,}."
        else:
            text += f", and ran from {_n(x.min())} to {_n(x.max())}."
        return Finding((int(is_far.any()), is_out.mean()), "range", text)

    def _is_too_often(self, is_new: np.ndarray) -> bool:
        """In a healthy log, each episode with a new extreme is the log's own by mere chance."""
        sizes = (self._count, self._usual["units"]), (len(is_new), self._usual["steps"])
        chance = max(own / (own + other) for own, other in sizes)
        return chance ** len(np.unique(self._units[is_new])) < self._level / 2

    def _share(self, column: Column, known: Any) -> Finding | None:
        x, before = column.values, known["means"][0]
        if not before and self._is_too_often(x > 0):
            text = f"It is {column.choice} in {_part(x > 0)}, and never was before."
            return Finding((1, x.mean()), "range", text)
        if not (size := self._change(x, known, 0)):
            return None
        text = f"It is {column.choice} in {x.mean():.0%} of the steps, and was in {before:.0%}."
        return Finding((0, size), "shift", text)

    def _shift(self, x: np.ndarray, known: Any) -> Finding | None:
        if not (size := self._change(x, known, 0)):
            return None
        mean, std = known["means"][0], known["std"]
        text = f"Its mean is {_n(x.mean())}, and was {_n(mean)} with a deviation of {_n(std)}."
        return Finding((0, size), "shift", text + _factor(x, known))

    def _spread(self, x: np.ndarray, known: Any) -> Finding | None:
        distance = np.abs(x - known["means"][0])
        size, ends = self._change(distance, known, 1), (distance.mean(), known["means"][1])
        if not size or max(ends) < _LEAST_RATIO * min(ends):
            return None
        text = f"Its deviation is {_n(x.std())}, and was {_n(known['std'])}."
        return Finding((0, size), "spread", text + _factor(x, known))

    def _change(self, x: np.ndarray, known: Any, which: int) -> float:
        """How far the mean has moved, in deviations, if Welch's test finds that it has."""
        from scipy import special  # It is slow to import.

        # A log of episodes that have only begun is compared with the beginnings too.
        mean, by_age = known["means"][which], known["means_by_age"][which]
        matched = np.r_[by_age, [by_age[-1]] * profile.AGES][self._groups].mean()
        gap = abs(x.mean() - np.clip(x.mean(), min(mean, matched), max(mean, matched)))
        variances = np.array([known["variances"][which], profile.long_run_variance(x, self._units)])
        freedom = np.array([self._usual["units"], self._count]) - 1
        variances = np.where(freedom < _FEW, variances.max(), variances)
        freedom = np.where(freedom < _FEW, freedom.max(), freedom)
        errors = variances / [self._usual["steps"], len(x)]
        size = known["std"] or float(np.abs(x).max())
        if not (freedom.all() and size):
            return 0.0
        shares = errors / errors.sum() if errors.any() else 0.5
        quantile = special.stdtrit(1 / (shares**2 / freedom).sum(), 1 - self._level / 2)
        least = max(quantile * math.sqrt(errors.sum()) / size, _LEAST_SHIFT)
        self.least_shifts += [least] * (not which and known["std"] > 0)
        return gap / size if gap / size > least else 0.0


def _frozen(column: Column, known: Any) -> Finding | None:
    lengths, usual = profile.runs(column.values), known["longest_run"]
    if usual is None or not (is_long := lengths >= max(10, 4 * usual)).any():
        return None
    value = column.values[lengths.cumsum()[lengths.argmax()] - 1]
    if column.choice is not None and not value:
        return None
    text = (
        f"It stood still at {column.choice or _n(value)} for {lengths.max():,} steps in a row, and "
        f"never did for more than {usual:,}."
    )
    return Finding((1, lengths[is_long].sum() / lengths.sum()), "frozen", text)


def _factor(x: np.ndarray, known: Any) -> str:
    factor = x.std() / known["std"] if known["std"] else 0
    if factor and abs(math.log(factor)) > math.log(2):
        found = np.quantile(x, [0.1, 0.5, 0.9]) / factor
        if np.abs(found - known["deciles"]).max() < known["std"] / 2:
            return f" It looks about {_n(float(f'{factor:.2g}'))} times as large: another unit?"
    return ""


def _n(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:.4g}"


def _part(marks: np.ndarray) -> str:
    return f"{marks.sum():,} of {len(marks):,} steps"


def in_words(result: Mapping[str, Any]) -> list[str]:
    reference, count = result["reference"], len(result["findings"])
    lines = [
        f"{count or 'No'} input{'s differ' if count > 1 else ' differs'} from "
        f"{_SOURCES[reference['source']]} ({reference['episodes']:,} episodes), in this log's "
        f"{result['steps']:,} steps of {result['episodes']:,} episodes."
    ]
    lines += [f"- {x['input']}: {x['evidence']}" for x in result["findings"]]
    if (least := result["least_shift"]) is None:
        lines.append("There are too few episodes to look for shifts.")
    elif least > 0.5:
        lines.append(f"With so few episodes, a shift under {least:.1f} deviations may be missed.")
    if reference["source"] == "training" and count:
        lines.append(
            "Training explores, which can shift inputs too. --baseline takes a healthy log."
        )
    return lines


def draw(result: Mapping[str, Any], task: Task, usual: Any, seen: Seen, out: Path) -> None:
    """The inputs with findings, and then others, over the log's steps."""
    kinds: Mapping[str, Sequence[str]] = {x["input"]: x["kinds"] for x in result["findings"]}
    names = list(dict.fromkeys([*kinds, *(x["name"] for x in usual["inputs"])]))[:8]
    with figures.drawing(out, 9, 1.1 + 1.5 * len(names)) as figure:
        panels = dict(
            zip(names, figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], strict=True)
        )
        for (name, choice, x), known in zip(
            profile.columns(task, seen), usual["inputs"], strict=True
        ):
            if (axes := panels.get(name)) is None:
                continue
            starts = np.arange(0, len(x), len(x) // 400 + 1)
            means = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
            axes.set_title(f"{name}: {', '.join(kinds.get(name, ['as usual']))}", loc="left")
            if choice is not None:
                colour = axes.plot(starts, means, lw=1)[0].get_color()
                axes.axhline(known["means"][0], color=colour, ls="--", lw=1)
                axes.annotate(choice, (1.01, known["means"][0]), xycoords=("axes fraction", "data"))
                continue
            colour, (lower, _, upper) = "C3" if name in kinds else "C0", known["deciles"]
            axes.axhspan(known["low"], known["high"], color="0.92", label="Usual range")
            axes.axhspan(lower, upper, color="0.78", label="Its middle 80%")
            ends = np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)
            axes.fill_between(starts, *ends, color=colour, alpha=0.3, lw=0, label="The log's range")
            axes.plot(starts, means, colour, lw=1, label="Its mean")
        figure.axes[-1].set_xlabel("Steps of the log, episode after episode")
        handles = max((x.get_legend_handles_labels()[0] for x in figure.axes), key=len)
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
