"""Moves each policy's columns to its learner, whenever they make a batch."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.ops.weights import WeightVector, named_variables
from tfrl.plans.base import Metrics, learner_metrics
from tfrl.plans.league import League
from tfrl.plans.sampling import SamplingPlan
from tfrl.rollout.team_worker import TeamWorker
from tfrl.rollout.worker import Sample
from tfrl.specs.fragment import Fragment, join


class TeamPlan(SamplingPlan):
    """Agents that act together fill a batch exactly. Where they take turns or come and go, the
    columns in flight at an update go into the next one, with the probabilities that they had."""

    worker_class = TeamWorker
    learner: Any
    league: League | None = None

    def open(self, state: Mapping[str, Any]) -> None:
        config, network = self.config, self.learner.network
        trained = config.policies_to_train or network.policies
        self._waiting: dict[str, list[Fragment]] = {name: [] for name in trained}
        self._saved_league = state.get("league")
        if network.opponent:
            (actor,) = network.policies.values()
            self._own, self._past = (
                WeightVector(named_variables(x)) for x in (actor, network.opponent)
            )
            self.league = League(self._own.read(), config.seed)
        super().open(state)

    def step(self) -> Metrics:
        while not (batches := self._batches()):
            for sample in self.gather_round(self.config.envs_per_sampler):
                played: Any = sample.fragment
                for name in played.keys() & self._waiting.keys():
                    self._waiting[name].append(played[name])
        metrics = learner_metrics([self.learner.update(batches, self.stats.timesteps).metrics])
        if self.league:
            self.league.after_update(self.learner.state["updates"], self._own.read())
            metrics |= {"self_play/rating": self.league.rating}
            metrics |= {"self_play/pool_size": len(self.league.copies)}
        self.weights_changed()
        return metrics

    def _batches(self) -> dict[str, Fragment]:
        batches = {}
        for name, waiting in self._waiting.items():
            width = self.learner.learners[name].config.batch_columns
            if sum(fragment.width for fragment in waiting) >= width:
                whole = join(waiting)
                batches[name] = whole.columns(slice(width))
                waiting[:] = [whole.columns(slice(width, None))]
        return batches

    def weights_changed(self) -> None:
        if self.league:
            if not self.learner.state["updates"]:  # They may have come from another run.
                self.league.copies[0] = self._own.read()
            self._past.write(self.league.copies[self.league.opponent])
        super().weights_changed()

    def _hint(self, index: int) -> Any:
        return self.league.matches if self.league else 0

    def _totals(self, sample: Sample) -> tuple[int, float]:
        if self.league:
            self.league.rate(sample.result.outcomes)
        return sample.result.steps, sample.result.reward

    def state(self) -> dict[str, Any]:
        return super().state() | ({"league": self.league.state()} if self.league else {})

    def arrays(self) -> dict[str, np.ndarray]:
        return {"league": np.stack(self.league.copies)} if self.league else {}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        if not (self.league and self._saved_league and "league" in arrays):
            return
        if arrays["league"].shape[1] == len(own := self._own.read()):
            self.league.restore(self._saved_league, arrays["league"])
        else:  # `adaptive_horizon` has changed, and its outputs with it.
            logging.getLogger("tfrl").warning(
                "The past copies do not fit the new settings, so self-play starts a new pool."
            )
            self.league = League(own, self.config.seed)
        self.weights_changed()
