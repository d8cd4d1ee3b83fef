"""A run's policies, each with its learner. An agent that is alone is a team of one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrl.configs.resolve import Resolved
from tfrl.learning.learner import BaseLearner
from tfrl.ops import weights
from tfrl.specs.fragment import part_of
from tfrl.storage import checkpoint, migrations
from tfrl.training import runtime


class Policies:
    """Their variables are named with each policy's `prefix`, which a lone agent's lack."""

    def __init__(self, run: Resolved) -> None:
        online, self._is_team = run.config.online, bool(run.team)
        extras = ["learned_reward"] if online and online.shapes_rewards else []
        tasks = (policy.task.with_extras(extras, run.config.limits) for policy in run.policies)
        self.each = [dataclasses.replace(x, task=next(tasks)) for x in run.policies]
        self.learners = {policy.name: runtime.make_learner(policy) for policy in self.each}
        self.actors = {policy.role: self.learners[policy.name].network for policy in self.each}
        self.weights = self._named(lambda learner: learner.weights)

    @property
    def variables(self) -> dict[str, Any]:
        """What a checkpoint keeps besides the weights: optimizers and target networks."""
        return self._named(lambda learner: learner.variables)

    @property
    def updates(self) -> int:
        return sum(int(learner.state["updates"]) for learner in self.learners.values())

    @property
    def seconds(self) -> float:
        return sum(learner.seconds for learner in self.learners.values())

    def arrays(self) -> dict[str, np.ndarray]:
        """What the learners keep of the episodes in flight; not copies."""
        return self._named(lambda learner: learner.arrays())

    def state(self) -> dict[str, Any]:
        each = {name: dict(learner.state) for name, learner in self.learners.items()}
        return {"updates": self.updates, "policies": each} if self._is_team else each[""]

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        model = migrations.with_statistics(saved.arrays("model"), self.weights)
        others = migrations.with_statistics(saved.arrays("learner"), self.variables)
        state = saved.state["learner"]
        for policy in self.each:
            own = state["policies"][policy.name] if self._is_team else state
            parts = part_of(model, policy.prefix), part_of(others, policy.prefix)
            self.learners[policy.name].restore(*parts, own)

    def set_weights(self, given: Mapping[str, Any]) -> None:
        given = migrations.with_statistics(given, self.weights)
        prefixes = tuple(policy.prefix for policy in self.each)
        values = {name: x for name, x in given.items() if not name.startswith(prefixes)}
        for policy in self.each:
            fitted = self.learners[policy.name].fitted(part_of(given, policy.prefix))
            values |= {policy.prefix + name: x for name, x in fitted.items()}
        weights.set_weights(self.weights, values)

    def _named(self, part: Callable[[BaseLearner], Mapping[str, Any]]) -> dict[str, Any]:
        parts = ((policy.prefix, part(self.learners[policy.name])) for policy in self.each)
        return {prefix + name: x for prefix, named in parts for name, x in named.items()}
