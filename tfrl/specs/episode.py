"""What is reported of a finished episode."""

import math
import statistics
from collections.abc import Collection
from typing import NamedTuple


class EpisodeStats(NamedTuple):
    reward: float
    length: int
    metrics: dict[str, float]
    agents: dict[str, float] = {}  # noqa: RUF012  Each one's return, where there are several.


def summary(episodes: Collection[EpisodeStats]) -> dict[str, float]:
    """By their keys in a result. A named value's mean is over the episodes that have it."""
    result = {}
    columns = {"reward": [e.reward for e in episodes], "len": [e.length for e in episodes]}
    for name, values in columns.items():
        for kind, reduce in {"mean": statistics.fmean, "min": min, "max": max}.items():
            result[f"episode_{name}_{kind}"] = reduce(values) if values else math.nan  # type: ignore[operator]
    groups = {"custom_metrics": [e.metrics for e in episodes]}
    for group, rows in (groups | {"agent_reward_mean": [e.agents for e in episodes]}).items():
        for key in sorted({key for row in rows for key in row}):
            result[f"{group}/{key}"] = statistics.fmean(row[key] for row in rows if key in row)
    return result
