"""An ordinary learner for each policy of a team, behind the protocol of one."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.learning.learner import Update
from tfrl.models.team import TeamActors
from tfrl.ops.weights import prefixed
from tfrl.specs.fragment import Fragment


def _own(named: Any, name: str) -> dict[str, Any]:
    prefix = f"policies/{name}/"
    return {k.removeprefix(prefix): x for k, x in named.items() if k.startswith(prefix)}


class TeamLearner:
    def __init__(self, network: TeamActors, learners: Mapping[str, Any]) -> None:
        self.network, self.learners = network, learners

    def update(self, batches: Mapping[str, Fragment], timesteps: int) -> Update:
        """Metrics are means over the policies, and with several also each one's own."""
        each = {name: self.learners[name].update(x, timesteps)[0] for name, x in batches.items()}
        keys = next(iter(each.values()))
        metrics = {key: statistics.fmean(x[key] for x in each.values()) for key in keys}
        for name in each if len(self.learners) > 1 else ():
            metrics |= prefixed(name, each[name])
        return Update(metrics)

    def settings(self, timesteps: int) -> Mapping[str, Any]:
        return next(iter(self.learners.values())).settings(timesteps)

    @property
    def seconds(self) -> float:
        return sum(learner.seconds for learner in self.learners.values())

    @property
    def state(self) -> dict[str, Any]:
        each = {name: dict(learner.state) for name, learner in self.learners.items()}
        return {"updates": sum(x["updates"] for x in each.values()), "policies": each}

    def restore(self, weights: Any, variables: Any, state: Any) -> None:
        for name, learner in self.learners.items():
            learner.restore(_own(weights, name), _own(variables, name), state["policies"][name])

    def fitted(self, weights: Any) -> dict[str, Any]:
        found = dict(weights)
        for name, learner in self.learners.items():
            found = {k: x for k, x in found.items() if not k.startswith(f"policies/{name}/")}
            found |= prefixed(f"policies/{name}", learner.fitted(_own(weights, name)))
        return found

    @property
    def weights(self) -> dict[str, Any]:
        return self._of_each("weights")

    @property
    def variables(self) -> dict[str, Any]:
        return self._of_each("variables")

    def arrays(self) -> dict[str, np.ndarray]:
        return {}

    def _of_each(self, kind: str) -> dict[str, Any]:
        parts = (prefixed(f"policies/{k}", getattr(x, kind)) for k, x in self.learners.items())
        return {name: variable for part in parts for name, variable in part.items()}
