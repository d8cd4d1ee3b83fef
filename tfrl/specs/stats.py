"""A run's counters, and the statistics of its recent episodes."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tfrl.specs.episode import EpisodeStats, summary


class RunStats:
    def __init__(self, window: int, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self.iterations: int = saved.get("iterations", 0)
        self.timesteps: int = saved.get("timesteps", 0)
        self.episodes: int = saved.get("episodes", 0)
        self.seconds: float = saved.get("seconds", 0.0)
        self.recent = collections.deque(
            (EpisodeStats(*row) for row in saved.get("recent", ())), window
        )
        self._steps, self._episodes, self._reward = 0, 0, 0.0  # Since the last result.
        self.spent = dict.fromkeys(("env", "act", "learn", "wait"), 0.0)  # Seconds.

    def add(self, steps: int, reward: float, episodes: Iterable[EpisodeStats]) -> None:
        """Counts real steps, the sum of their rewards, and the episodes that they finished."""
        self.timesteps += steps
        self._steps += steps
        self._reward += reward
        for episode in episodes:
            self.episodes += 1
            self._episodes += 1
            self.recent.append(episode)

    def result(self, seconds: float) -> dict[str, float]:
        """Ends an iteration, at `seconds` on the run's clock."""
        self.iterations += 1
        result = {
            "training_iteration": self.iterations,
            "timesteps_total": self.timesteps,
            "episodes_total": self.episodes,
            "episodes_in_window": len(self.recent),
            **summary(self.recent),
            "timesteps_this_iter": self._steps,
            "episodes_this_iter": self._episodes,
            "time_this_iter_s": seconds - self.seconds,
            "step_reward_mean": self._reward / self._steps if self._steps else math.nan,
            "time_total_s": seconds,
            "steps_per_s": self._steps / max(seconds - self.seconds, 1e-9),
        }
        for activity, spent in self.spent.items():
            result[f"time_{activity}_s"], self.spent[activity] = spent, 0.0
        self.seconds, self._steps, self._episodes, self._reward = seconds, 0, 0, 0.0
        return result

    def to_json(self) -> dict[str, Any]:
        names = ("iterations", "timesteps", "episodes", "seconds")
        return {name: getattr(self, name) for name in names} | {"recent": list(self.recent)}
