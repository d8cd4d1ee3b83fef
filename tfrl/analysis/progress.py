"""Whether a run's return has risen, from its metrics alone."""

import math
from typing import NamedTuple

import numpy as np

from tfrl.analysis.curves import Run

_EPISODES = 10  # The fewest that say anything.


class Progress(NamedTuple):
    first: float = math.nan
    best: float = math.nan
    last: float = math.nan
    noise: float = math.nan  # A change that chance could well give.

    @property
    def is_stalled(self) -> bool:
        return self.last - self.first <= self.noise

    @property
    def has_fallen(self) -> bool:
        """Whether more than half of what was gained has been lost again."""
        return self.best - self.last > max(0.5 * (self.best - self.first), 2 * self.noise)


def column(run: Run, key: str) -> np.ndarray:
    return run.series("timesteps_total", key)[1]


def progress_of(run: Run) -> Progress:
    keys = "episode_reward_mean", "episode_reward_min", "episode_reward_max", "episodes_in_window"
    rows = np.array([[result.get(key) for key in keys] for result in run.results], float)
    rows = rows[np.isfinite(rows).all(1) & (rows[:, 3] >= _EPISODES)] if len(rows) else rows
    # Rivals' returns may sum to the same, however well they play.
    is_team = any(key.startswith("agent_reward") for result in run.results[-1:] for key in result)
    if len(rows) < 4 or run.settings.get("self_play") or (is_team and not np.ptp(rows[:, :3])):
        return Progress()
    means, (_, low, high, count) = rows[:, 0], rows[0]
    # The first episodes' range is about four deviations, or two if there are only two outcomes.
    noise = (high - low) / math.sqrt(count)
    return Progress(means[0], means.max(), means[-max(len(means) // 10, 1) :].mean(), noise)
