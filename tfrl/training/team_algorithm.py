"""An `Algorithm` with a policy for each group of agents."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfrl.algos.team import TeamLearner
from tfrl.configs.common import Config
from tfrl.models.team import TeamActors
from tfrl.ops.weights import prefixed
from tfrl.plans.base import part_of
from tfrl.plans.team import TeamPlan
from tfrl.serving.export import export_team
from tfrl.serving.live import live_policy
from tfrl.serving.team import TeamPolicy
from tfrl.specs.roles import Team
from tfrl.storage import checkpoint
from tfrl.training import runtime
from tfrl.training.algorithm import Algorithm
from tfrl.training.evaluator import TeamEvaluator
from tfrl.training.team_setup import own_config


def _make_actors(config: Any, team: Team) -> TeamActors:
    actors = {
        role: runtime.make_actor(own_config(config, role, i, False), task)
        for i, (role, task) in enumerate(team.items())
    }
    first = next(iter(team.values()))
    return TeamActors(actors, runtime.make_actor(config, first) if config.self_play else None)


class TeamAlgorithm(Algorithm):
    """Its weights are named `policies/<name>/...`, and `policy[agent]` is an agent's `Policy`."""

    _evaluator_class = TeamEvaluator
    _step_cost = 4  # Its agents act one call at a time.

    def __init__(
        self,
        config: Config,
        resolved: Any,
        team: Team,
        takes_turns: bool,
        saved: checkpoint.Checkpoint | None,
    ) -> None:
        self.team, self._acts_together = team, not (takes_turns or resolved.self_play)
        super().__init__(config, resolved, next(iter(team.values())), saved)

    def _parts(self, config: Any, task: Any, learner: type) -> tuple[Callable[[], Any], Any, type]:
        make_actors = functools.partial(_make_actors, config, self.team)
        network, learners = make_actors(), {}
        for i, role in enumerate(self.team):
            own = own_config(config, role, i, self._acts_together)
            learners[role.name] = learner(own, network.policies[role.name])
        return make_actors, TeamLearner(network, learners), TeamPlan

    def _with_fitting_value(self, given: Mapping[str, Any], own: Mapping[str, Any]) -> Any:
        fitted = dict(given)
        for owner in (f"policies/{role.name}" for role in self.team):
            part = super()._with_fitting_value(part_of(given, owner), part_of(own, owner))
            fitted = {k: x for k, x in fitted.items() if not k.startswith(f"{owner}/")}
            fitted |= prefixed(owner, part)
        return fitted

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
