"""What is reported of a finished episode."""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple


class EpisodeStats(NamedTuple):
    reward: float
    length: int
    metrics: dict[str, float]
    agents: dict[str, float] = {}  # noqa: RUF012  Each one's return, where there are several.
    costs: dict[str, Sequence[float]] = {}  # noqa: RUF012  Each one's sum, and its limit.


def summary(episodes: Collection[EpisodeStats]) -> dict[str, float]:
    """By their keys in a result. A named value's mean is over the episodes that have it."""
    result = {}
    columns = {"reward": [e.reward for e in episodes], "len": [e.length for e in episodes]}
    for name, values in columns.items():
        for kind, reduce in {"mean": statistics.fmean, "min": min, "max": max}.items():
            result[f"episode_{name}_{kind}"] = reduce(values) if values else math.nan  # type: ignore[operator]
    groups = {"custom_metrics": [e.metrics for e in episodes]}
    groups["agent_reward_mean"] = [e.agents for e in episodes]
    groups["cost_mean"] = [{k: x[0] for k, x in e.costs.items()} for e in episodes]
    groups["cost_over_share"] = [{k: _over(*x) > 0 for k, x in e.costs.items()} for e in episodes]
    for group, rows in groups.items():
        for key in sorted({key for row in rows for key in row}):
            result[f"{group}/{key}"] = statistics.fmean(row[key] for row in rows if key in row)
    return result


def keeps_limits(episodes: Collection[EpisodeStats], errors: float = 0.0) -> bool:
    """Whether each mean cost, plus so many standard errors, is within its limit."""
    for key in {key for episode in episodes for key in episode.costs}:
        over = [_over(*episode.costs[key]) for episode in episodes if key in episode.costs]
        error = statistics.stdev(over) / math.sqrt(len(over)) if len(over) > 1 else 0
        if statistics.fmean(over) + errors * error > 0:
            return False
    return True


def _over(cost: float, limit: float) -> float:
    return cost - limit - 1e-6 * abs(limit)  # A sum that equals its limit may round to more.
