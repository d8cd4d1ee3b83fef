"""Judging a policy on logged episodes, and saying what came of it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.analysis import figures
from tfrl.base.errors import ConfigError
from tfrl.configs.logs import DataSettings
from tfrl.datasets import prints, training_data
from tfrl.datasets.sampling import Steps
from tfrl.serving.policy import Policy
from tfrl.training import runtime
from tfrl.training.final_score import readable

_NAMES = {
    "fitted_q": "Fitted Q evaluation",
    "importance_sampling": "Importance sampling",
    "doubly_robust": "Doubly robust",
}
_COLOURS = {"better": "C2", "worse": "C3", "unknown": "C0"}
_log = logging.getLogger("tfrl")


def on_logs(
    policy: Any, logs: DataSettings, seed: int, explore: bool | None, target_return: float | None
) -> dict[str, Any]:
    """`policy` is a `Policy`, or a rule."""
    is_rule = not isinstance(policy, Policy)
    if is_rule and (explore or target_return is not None):
        name = "explore" if explore else "target_return"
        raise ConfigError(f"`{name}` is for a trained policy, not for a controller.")
    own = None if is_rule else policy.description.task
    if own and own.behind:
        _log.warning("The log must hold observations that have passed %s.", ", ".join(own.behind))
    known = own.log if own else {}
    steps = Steps(*training_data.fitted(logs, own, known.get("ignored_keys", ()), is_judged=True))
    from tfrl.estimation import estimate, replaying  # They load TensorFlow.

    runtime.tune_xla()
    log, left_out = estimate.log_of(steps, np.arange(len(steps.episodes.ends)), seed)
    if is_rule:
        replayed = replaying.of_rule(policy, log, seed)
    else:
        replayed = replaying.of_policy(policy, log, seed, explore, target_return)
    is_seen = prints.is_among(known.get("trained_on", ()), steps)
    result = estimate.estimate(log, replayed, seed, is_seen)
    if logs.episode_length:
        left_out.append(
            f"Only the {logs.episode_length:,} steps of each episode count. If these were cut from "
            "a longer run, a policy can look better by using up what the logger had built."
        )
    return result | {"warnings": result["warnings"] + left_out}


def draw(result: Mapping[str, Any], out: Path) -> None:
    """The headline interval, and each estimator's own, against the logged return."""
    rows = {"This policy": result}
    if len(result["estimators"]) > 1:
        for name, each in result["estimators"].items():
            rows[f"{_NAMES[name]}\neffective episodes: {each['effective_episodes']:,.0f}"] = each
    with figures.drawing(out, 7, 1.7 + 0.5 * len(rows)) as figure:
        axes = figure.add_subplot(xlabel="Mean return of an episode, with its 95% interval")
        for place, each in enumerate(rows.values()):
            colour, width = ("grey", 2) if place else (_COLOURS[result["verdict"]], 4)
            axes.plot([each["low"], each["high"]], [place, place], colour, lw=width)
            axes.plot(each["estimate"], place, "o", color=colour, ms=2.5 * width)
        axes.axvline(result["logged_mean"], color="k", ls="--", label="The logged policy")
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(ylim=(len(rows) - 0.4, -0.6), title=headline(result))
        figure.legend(loc="outside lower right", frameon=False)


def headline(result: Mapping[str, Any]) -> str:
    if result["verdict"] != "unknown":
        return f"This policy is {result['verdict']} than the one that made the log."
    if result["can_tell"]:
        return "Unknown: any difference is too small for this log to show."
    return "Unknown: this log cannot tell whether the policy is better."


def in_words(result: Mapping[str, Any]) -> str:
    keys = "estimate", "low", "high", "logged_mean"
    mean, low, high, logged = readable(*(result[key] for key in keys))
    lines = [
        headline(result),
        f"It would earn about {mean} an episode (95% interval {low} to {high}), where the log's "
        f"{result['episodes']:,} episodes earned {logged}.",
    ]
    return "\n".join(lines + [f"- {warning}" for warning in result["warnings"]])
