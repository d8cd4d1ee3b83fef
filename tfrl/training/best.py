"""Which weights a run keeps in `best/`."""

import contextlib
import math
import statistics
from collections.abc import Callable
from pathlib import Path

from tfrl.base.errors import CheckpointError
from tfrl.plans.stats import RunStats
from tfrl.storage import checkpoint

_EPISODES = 20  # Fewer would be mostly luck, and more would lag behind the weights.


class Best:
    """Goes by evaluations if the run has them, and otherwise by its newest training episodes."""

    def __init__(self, path: Path, evaluates: bool) -> None:
        self.path, self.key = path, "score" if evaluates else "training_score"
        self._score, self._episodes = -math.inf, 0
        self._unwritten: Callable[[Path], None] | None = None
        self.is_greedy = False
        with contextlib.suppress(CheckpointError):  # None yet.
            state = checkpoint.read(path).state
            # A run that has scored greedy play alone, as 0.1.0 did, goes on doing so.
            self.is_greedy = "score" in state and "is_sampled" not in state
            score = state.get(self.key)
            # Training returns never displace a checkpoint that was evaluated, or put there by hand.
            unscored = -math.inf if evaluates else math.inf
            self._score = score if isinstance(score, int | float) else unscored

    def training_score(self, stats: RunStats) -> float | None:
        """The mean return since the last time, once that is of enough episodes."""
        if (count := stats.episodes - self._episodes) < _EPISODES or not stats.recent:
            return None
        self._episodes = stats.episodes
        return statistics.fmean(episode.reward for episode in list(stats.recent)[-count:])

    def offer(self, score: float, copy: Callable[[], Callable[[Path], None]]) -> None:
        """`copy()` takes a checkpoint in memory, and gives the function that writes it."""
        if score > self._score:
            self._score, self._unwritten = score, copy()

    def write(self) -> None:
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            unwritten(self.path)
