"""RLlib's names for several agents, and its `multi_agent` keys as tfrl's `policies`."""

import dataclasses
import glob
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError
from tfrl.compat.rllib.reading import Keys
from tfrl.compat.rllib.results import POLICY
from tfrl.envs.casting import probe
from tfrl.envs.games import EVERYONE, Turn, is_game, open_game
from tfrl.envs.making import EnvContext, close_env, find_env, make_env

_ASKED = 20  # Times for each agent, which shows up a mapping that draws lots.


class MultiAgentEnv:
    """Subclass it as RLlib's: `reset` and `step` give dicts by agent, and `__all__` ends it."""

    metadata: dict[str, Any] = {}  # noqa: RUF012
    np_random: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None or self.np_random is None:
            self.np_random = np.random.default_rng(seed)

    def step(self, action_dict: Mapping[Any, Any]) -> Any:
        raise NotImplementedError

    def get_agent_ids(self) -> set[Any]:
        return set(open_game(self).possible_agents or ())

    def get_observation_space(self, agent_id: Any) -> Any:
        return open_game(self).space("observation", agent_id)

    def get_action_space(self, agent_id: Any) -> Any:
        return open_game(self).space("action", agent_id)

    def close(self) -> None:
        """Does nothing unless a subclass has something to close."""


class PettingZooEnv(MultiAgentEnv):
    """A Parallel or an AEC environment, with RLlib's dicts."""

    def __init__(self, env: Any) -> None:
        self.env = self.par_env = env
        if type(self).step is PettingZooEnv.step and type(self).reset is PettingZooEnv.reset:
            self.as_pettingzoo = env
        self._game = game = open_game(env)
        self.possible_agents = agents = game.possible_agents or list(probe(game))
        self.observation_spaces = {x: game.space("observation", x) for x in agents}
        self.action_spaces = {x: game.space("action", x) for x in agents}
        self.observation_space = spaces.Dict(self.observation_spaces)
        self.action_space = spaces.Dict(self.action_spaces)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, *_, infos = self._dicts(self._game.reset(seed)[0])
        return obs, infos

    def step(self, action_dict: Mapping[Any, Any]) -> Any:
        turns, _, is_over, _, _ = self._game.step(action_dict)
        obs, rewards, terminated, truncated, infos = self._dicts(turns)
        is_cut = is_over and any(truncated.values())
        terminated[EVERYONE], truncated[EVERYONE] = is_over and not is_cut, is_cut
        return obs, rewards, terminated, truncated, infos

    def _dicts(self, turns: list[Turn]) -> list[dict[Any, Any]]:
        rows = {
            x.agent: (x.obs, x.reward, x.terminated, x.is_last and not x.terminated, x.info)
            for x in turns
        }
        return [{agent: row[i] for agent, row in rows.items()} for i in range(5)]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        close_env(self.env)


ParallelPettingZooEnv = PettingZooEnv


@dataclasses.dataclass
class PolicySpec:
    """Spaces are read from the environment, and every policy has the run's settings."""

    policy_class: Any = None
    observation_space: Any = None
    action_space: Any = None
    config: Mapping[str, Any] | None = None


def translate_agents(given: Keys, values: dict[str, Any]) -> None:
    policies, mapping = given.take("policies") or {POLICY}, given.take("policy_mapping_fn")
    trained = given.take("policies_to_train")
    if callable(trained):
        trained = [name for name in policies if trained(name, None)]
    if trained is not None and not trained and values["algo"] not in ("dt", "bc"):
        given.refuse("policies_to_train", trained, "some policy must learn")
    if set(policies) == {POLICY}:
        return
    if values["algo"] in ("dt", "bc"):
        given.refuse("policies", policies, "DT and BC train only one policy")
        return
    values["policies_to_train"] = sorted(trained or ())
    with given.refusals.gathered():
        if _are_patterns(policies) and not mapping:  # As in tfrl's own settings.
            values["policies"] = policies
            return
        _refuse_own_settings(policies)
        env_config = given.left.get("env_config") or {}
        values["policies"] = _mapped(list(policies), mapping, values.get("env"), env_config)
        for name in set(policies) - set(values["policies"]):
            given.report(f"policies.{name}", "`policy_mapping_fn` gives it no agent")


def _are_patterns(policies: Any) -> bool:
    each = policies.values() if isinstance(policies, Mapping) else [None]
    return all(isinstance(x, list | tuple) and all(isinstance(y, str) for y in x) for x in each)


def _refuse_own_settings(policies: Any) -> None:
    for name, spec in policies.items() if isinstance(policies, Mapping) else ():
        spec = PolicySpec(*spec) if isinstance(spec, list | tuple) else spec
        if getattr(spec, "policy_class", None) or getattr(spec, "config", None):
            raise ConfigError(
                f"`policies.{name}` has a class or a config of its own, which is not supported: "
                "every policy has the run's algorithm and settings."
            )


def _mapped(names: list[Any], mapping: Any, env: Any, env_config: Any) -> dict[str, list[str]]:
    """Asks `mapping` of each agent now, since a stored run can hold no function."""
    if len(names) == 1:
        return {names[0]: ["*"]}
    if not callable(mapping):
        raise ConfigError(f"`policies` names {names}, so `policy_mapping_fn` must be a function.")
    instance = make_env(find_env(env), EnvContext(env_config))
    try:
        if not is_game(instance):
            raise ConfigError("`policies` is for several agents, and this environment has one.")
        game = open_game(instance)
        agents = game.possible_agents or list(probe(game))
    finally:
        close_env(instance)
    found: dict[str, list[str]] = {}
    for agent in agents:
        try:
            chosen = {_ask(mapping, agent) for _ in range(_ASKED)}
        except (AttributeError, TypeError) as error:
            chosen = {repr(error)}
        if len(chosen) > 1 or not chosen <= set(names):
            raise ConfigError(
                f"For {agent!r}, `policy_mapping_fn` gives {sorted(chosen, key=str)}. It must give "
                f"one of {names}, from the agent's id alone. For a league, set self_play=true."
            )
        found.setdefault(chosen.pop(), []).append(glob.escape(str(agent)))
    return found


def _ask(mapping: Any, agent: Any) -> Any:
    """Over RLlib's versions, it has taken the id, then also an episode, then also a worker."""
    parameters = inspect.signature(mapping).parameters.values()
    required = [x for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
    return mapping(agent, *[None] * (len(required) - 1))
