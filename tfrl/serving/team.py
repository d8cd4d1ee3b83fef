"""The policies of several agents: one agent's, and all of them together. NumPy only."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from tfrl.base.errors import ConfigError, DataError
from tfrl.envs.games import Turn
from tfrl.serving.policy import Decided, Policy
from tfrl.specs.roles import AGENT_KEY, Role, role_of
from tfrl.specs.task import OWN_KEY, without_keys


class AgentPolicy(Policy):
    """A shared policy as one of its agents sees it: `act` takes that agent's own observation."""

    def __init__(self, shared: Policy, role: Role, agent: Any) -> None:
        vars(self).update(vars(shared))
        self._shared, self._role, self._agent = shared, role, agent
        own: Any = without_keys(shared.observation_space, [AGENT_KEY])
        is_bare = role.nests and isinstance(own, spaces.Dict) and not role.mask_in_info
        self.observation_space = own[OWN_KEY] if is_bare else own

    def seed(self, seed: int | None) -> None:
        self._shared.seed(seed)

    def as_keras(self) -> Any:
        raise ConfigError("`as_keras` needs a policy that does not read which agent it plays.")

    def _observed(self, obs: Any) -> Any:
        return self._role.observation(self._agent, obs)

    def _decide(self, *arguments: Any) -> list[Decided]:
        return self._shared._decide(*arguments)

    def _owner(self, state: Any) -> Policy:
        return self._shared._owner(state)


class TeamPolicy:
    """Every policy of a run. `team[agent]` is that agent's `Policy`."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self.roles = {x.description.role: x for x in policies if x.description.role}
        self.policies = {role.name: policy for role, policy in self.roles.items()}
        self.description, self.trained_in = policies[0].description, policies[0].trained_in

    def __getitem__(self, agent: Any) -> Policy:
        try:
            role = role_of(agent, self.roles)
        except DataError as error:
            raise ConfigError(str(error)) from None
        return AgentPolicy(self.roles[role], role, agent) if role.has_id else self.roles[role]

    def seed(self, seed: int | None) -> None:
        for i, policy in enumerate(self.policies.values()):
            policy.seed(seed if seed is None else seed + (i << 32))

    def act(
        self, turns: Sequence[Turn], states: Any, *, reward: Any = None, **options: Any
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Plays a `Game` as a `Policy` plays an environment. `states` has one for each agent."""
        actions, states = {}, dict(states or {})
        for turn in turns:
            if turn.is_last:
                states.pop(turn.agent, None)
                continue
            role = role_of(turn.agent, self.roles)
            policy = self.roles[role]
            mask = turn.mask(policy.description.task.masked.sum())
            obs = role.observation(turn.agent, turn.obs, mask)
            actions[turn.agent], states[turn.agent] = policy.act(
                obs, states.get(turn.agent), reward=turn.reward, **options
            )
        return actions, states
