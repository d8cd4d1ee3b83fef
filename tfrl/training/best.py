"""Which weights a run keeps in `best/`."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import logging
import math
import statistics
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfrl.base import files, registry
from tfrl.base.errors import CheckpointError
from tfrl.configs import plain
from tfrl.configs.common import Config
from tfrl.specs.description import Acts
from tfrl.specs.episode import keeps_limits
from tfrl.specs.stats import RunStats
from tfrl.storage import checkpoint, migrations

ESTIMATED = "estimated_score"  # On held-out episodes.
_EPISODES = 20  # Fewer would be mostly luck, and more would lag behind the weights.
_log = logging.getLogger("tfrl")


def env_print(env: Any) -> str:
    """Tells apart the functions that a stored config cannot name, by the values that they hold."""

    def held(x: Any, depth: int) -> Any:
        if isinstance(x, functools.partial):
            x = x.func, x.args, x.keywords
        elif isinstance(x, types.FunctionType) and not registry.name_of(x):
            closed = inspect.getclosurevars(x).nonlocals
            x = x.__code__.co_consts, x.__code__.co_names, x.__defaults__, closed
        if isinstance(x, tuple | dict) and depth:  # A list is likelier a record than a setting.
            return [held(item, depth - 1) for item in (x.items() if isinstance(x, dict) else x)]
        return x if isinstance(x, int | float | str) else callable(x) and registry.name_of(x)

    return hashlib.sha256(repr(held(env, 8)).encode()).hexdigest()[:16]


def is_same_task(config: Config, saved: checkpoint.Checkpoint, *more: str) -> bool:
    """`more` are further settings that must agree."""
    a, b = migrations.without_types([plain.to_plain(config), saved.config])
    is_named = not plain.is_unsaved(b.get("env"))
    if not is_named and saved.state.get("env_print") not in (None, env_print(config.env)):
        return False
    keys = "env", "env_config", "wrappers", *more
    return all((a.get(key) or None) == (b.get(key) or None) for key in keys)


class Best:
    """Goes by evaluations if the run has them, or else by estimates or training episodes."""

    def __init__(self, path: Path, key: str, config: Config, is_new: bool) -> None:
        """`key` names the score in a checkpoint. A run that `is_new` has no weights in common with
        an earlier best."""
        self.path, self.key = path, key
        self._score, self._episodes = -math.inf, 0
        self._unwritten: Callable[[Path], None] | None = None
        try:
            saved = checkpoint.read(path)
        except CheckpointError:  # None yet.
            return
        judged = ("evaluation_env_config", "evaluation_max_steps") * ("score" in saved.state)
        judged += ("data", "columns", "holdout", "seed") * (ESTIMATED in saved.state)
        judged += ("constraints",)
        if is_new or not is_same_task(config, saved, *judged):
            self._set_aside(saved.state["tally"]["timesteps"])
            return
        score = saved.state.get(self.key)
        # Training returns never displace a checkpoint that was evaluated, or put there by hand.
        unscored = -math.inf if key == "score" else math.inf
        self._score = score if isinstance(score, int | float) else unscored

    def _set_aside(self, step: int) -> None:
        names = (f"{self.path.name}-step-{step}{f'-{i}' * (i > 1)}" for i in itertools.count(1))
        aside = next(x for x in map(self.path.with_name, names) if not x.exists())
        with files.writing(aside):
            self.path.rename(aside)
        _log.info("%s was from another task or an earlier start, and is now %s.", self.path, aside)

    def set_acts(self, acts: Acts) -> None:
        """Weights that no evaluation chose play in the way that the run's last ones do."""
        self.write()
        with contextlib.suppress(CheckpointError):
            state = checkpoint.read(self.path).state
            if "training_score" in state and state.get("acts", "greedy") != acts:
                checkpoint.rewrite(self.path, acts=acts)

    def training_score(self, stats: RunStats) -> float | None:
        """The mean return since the last time, if of enough episodes and within the limits."""
        is_filled = len(stats.recent) >= min(_EPISODES, stats.recent.maxlen or 1)
        if (count := stats.episodes - self._episodes) < _EPISODES or not is_filled:
            return None
        self._episodes = stats.episodes
        newest = list(stats.recent)[-count:]
        return statistics.fmean(x.reward for x in newest) if keeps_limits(newest, 1) else None

    def offer(self, score: float, copy: Callable[[], Callable[[Path], None]]) -> None:
        """`copy()` takes a checkpoint in memory, and gives the function that writes it."""
        # Where a log cannot tell, estimates tie, and more training is the better guess.
        if score > self._score or (score == self._score and self.key == ESTIMATED):
            self._score, self._unwritten = score, copy()

    def write(self) -> None:
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            unwritten(self.path)
