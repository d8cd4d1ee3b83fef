"""An `Algorithm` with a policy for each group of agents."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfrl.algos.team import TeamLearner
from tfrl.configs.common import Config
from tfrl.models.team import TeamActors
from tfrl.plans.team import TeamPlan
from tfrl.serving.export import export_team
from tfrl.serving.live import live_policy
from tfrl.serving.team import TeamPolicy
from tfrl.training import runtime
from tfrl.training.algorithm import Algorithm
from tfrl.training.evaluator import TeamEvaluator


def _make_actors(policies: Any, actors: Any = None) -> TeamActors:
    actors = actors or [runtime.make_actor(x) for x in policies]
    opponent = runtime.make_actor(policies[0]) if policies[0].config.self_play else None
    return TeamActors({x.role: actor for x, actor in zip(policies, actors, strict=True)}, opponent)


class TeamAlgorithm(Algorithm):
    """Its weights are named `policies/<name>/...`, and `policy[agent]` is an agent's `Policy`."""

    _evaluator_class = TeamEvaluator
    _step_cost = 4  # Its agents act one call at a time.

    def _parts(self, whole: Any) -> tuple[Callable[[], Any], Any, type]:
        learners = {x.name: runtime.make_learner(x) for x in whole.policies}
        network = _make_actors(whole.policies, [x.network for x in learners.values()])
        return (
            functools.partial(_make_actors, whole.policies),
            TeamLearner(network, learners),
            TeamPlan,
        )

    def _return_measures_skill(self) -> bool:
        """Rivals' returns sum to zero, however well they play."""
        return any(abs(episode.reward) > 1e-6 for episode in self.stats.recent)

    def keep_best(self, path: Path) -> None:
        """In self-play, returns say nothing of strength, so no checkpoint is the best."""
        if not self.plan.config.self_play:
            super().keep_best(path)

    def _policy(self, config: Config) -> Any:
        return TeamPolicy([live_policy(x, config, role) for role, x in self._actors().items()])

    def export(
        self, export_dir: str | Path, format: str = "saved_model", *, force: bool = False
    ) -> Path:
        """Writes the next version in `export_dir/<policy>` for each policy."""
        return export_team(self._actors(), self.config, export_dir, format, force)

    def _actors(self) -> dict[Any, Any]:
        return {role: self.network.policies[role.name] for role in self.team}
