"""What every source of batches is."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import numpy as np

from tfrl.configs.common import Config, Constrained
from tfrl.configs.resolve import Resolved, ResolvedPolicy
from tfrl.datasets.episodes import Episodes
from tfrl.learning.constraints import Prices
from tfrl.learning.learner import BaseLearner
from tfrl.rollout.spec import Piece, Sample
from tfrl.rollout.workers import Workers
from tfrl.specs.fragment import Fragment
from tfrl.specs.stats import RunStats

Metrics = dict[str, float]
Settings = TypeVar("Settings", bound=Config)


class Source(Generic[Settings]):
    """Feeds one policy's learner. A loop calls `gather`, `add` and `take` until it has a batch,
    and then `learn`, which alone may run on another thread."""

    needs_workers = True
    is_threaded = False  # Whether the workers run on while a thread learns.
    has_job = False  # Whether workers run the learner's job on each piece.
    width = 0  # The columns that every piece must have; 0 for any number.
    updates_per_step = 1  # That a step of the loop waits for.
    wait_s = 0.1  # How long the loop may leave it alone.
    workers: Workers

    def __init__(
        self,
        run: Resolved,
        policy: ResolvedPolicy,
        learner: BaseLearner,
        stats: RunStats,
        data: Episodes | None,
    ) -> None:
        # The run's settings, and the policy's own, whose batch counts all of its agents.
        self.config, self.own = cast(Settings, run.config), cast(Settings, policy.config)
        self.run, self.policy, self.learner = run, policy, learner
        self.stats, self.data = stats, data
        self.prices: Prices | None = None
        self._priced = stats.episodes, stats.timesteps  # When the prices last moved.
        self.size_up()

    def size_up(self) -> None:
        """Works out its sizes, and refuses what cannot fit, before any worker starts."""

    def open(self, state: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        """`state` holds what `state()` gave, when resuming."""
        if isinstance(config := self.config, Constrained) and config.limits:
            self.prices = Prices(config.limits, config.price_tick, state.get("prices", {}))
            self._priced = tuple(state.get("priced", self._priced))

    def priced(self, fresh: Fragment) -> Fragment:
        """With its costs taken off its rewards, after the prices have followed the newest ones."""
        if not self.prices:
            return fresh
        stats, before = self.stats, self._priced
        self.prices.observe(fresh)
        if count := stats.episodes - before[0]:
            self.prices.follow(list(stats.recent)[-count:], stats.timesteps - before[1])
            self._priced = stats.episodes, stats.timesteps
        return self.prices.penalised(fresh)

    def begin(self) -> None:
        """Called before the first step, by when `init_from` has set the weights."""

    def gather(self) -> list[Sample]:
        """Asks the workers for more. The run's first source does this for all."""
        return self.workers.gather_round()

    def add(self, piece: Piece) -> None:
        raise NotImplementedError

    def is_full(self) -> bool:
        """Whether the workers should pause for the learner thread."""
        return False

    def take(self) -> Any:
        """What `learn` should be called on next, or None if nothing is due."""
        raise NotImplementedError

    def learn(self, batch: Any, timesteps: int) -> Metrics:
        return self.learner.update(batch, timesteps).metrics

    def status(self) -> Metrics:
        """Further keys of a result, which are summed over the policies."""
        return self.prices.status() if self.prices else {}

    def weights_changed(self) -> None:
        """Called after the weights were set from outside."""

    def state(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        prices = self.prices and copy.deepcopy(self.prices.state)
        return {"prices": prices, "priced": self._priced} if prices else {}

    def arrays(self) -> dict[str, np.ndarray]:
        """Bulk data for a checkpoint."""
        return {}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], is_exact: bool) -> None:
        """Takes back what `arrays()` gave. If `is_exact`, the workers' episodes go on."""

    @property
    def updates(self) -> int:
        return int(self.learner.state["updates"])
