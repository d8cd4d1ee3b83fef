"""Environments with several agents, all behind one interface. PettingZoo is never imported."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfrl.base import registry
from tfrl.base.errors import ConfigError, DataError
from tfrl.envs.time_steps import as_reward
from tfrl.specs.masks import flat_mask, mask_in
from tfrl.specs.roles import MAX_UNNAMED

EVERYONE = "__all__"  # RLlib's key for the end of the whole episode.
_MOST_IDLE = 10_000
# Modules that an export may name, since importing them runs nobody else's code.
KNOWN_MODULES = re.compile(r"(mpe2|pettingzoo\.[a-z]+)\.\w+_v\d+")


class Turn(NamedTuple):
    """What an agent is told before it acts, or as its episode ends."""

    agent: Any
    obs: Any
    reward: float  # All since its last action; 0 before its first.
    info: Mapping[str, Any]
    is_first: bool
    is_last: bool
    terminated: bool

    @property
    def given_mask(self) -> Any:
        """The observation's own, or else the `info`'s, or None."""
        own = mask_in(self.obs)
        return mask_in(self.info) if own is None else own

    def mask(self, size: int) -> Any:
        """The one in `info`, or one that allows everything."""
        mask = mask_in(self.info)
        return np.ones(size, np.int8) if mask is None else flat_mask(mask)


class GameInfo(dict):
    """At an episode's end, the agents' last infos together."""

    returns: dict[str, float]  # Of each agent, so far.


@dataclasses.dataclass(frozen=True)
class FromModule:
    """A maker for a PettingZoo module. Its simultaneous form is the faster one."""

    name: str

    def __call__(self, context: Mapping[str, Any]) -> Any:
        try:
            return self._make(**context)
        except TypeError as error:
            for key in (key for key in context if f"keyword argument {key!r}" in str(error)):
                raise ConfigError(f"{self.name} takes no `env_config` key {key!r}.") from None
            raise

    def _make(self, /, **arguments: Any) -> Any:
        module = registry.import_module(self.name)
        make = getattr(module, "parallel_env", None) or getattr(module, "env", None)
        if not callable(make):
            raise ConfigError(
                f"The module {self.name} has no function `parallel_env` or `env`, as PettingZoo's "
                f"have. Name your class or function, as in {self.name}:YourClass."
            )
        return make(**arguments)


@dataclasses.dataclass(frozen=True)
class FromRegistry(FromModule):
    """A maker for an id in PettingZoo's registry."""

    spec: Any

    def _make(self, /, **arguments: Any) -> Any:
        try:
            return self.spec.make(**arguments)
        except ImportError as error:
            if not str(self.spec.entry_point).startswith("pettingzoo."):
                raise
            extra = f"pettingzoo[{self.spec.namespace}]"
            raise ConfigError(f"{self.name}: {error}. Run `pip install '{extra}'`.") from None


def is_game(env: Any) -> bool:
    libraries = {cls.__module__.split(".")[0] for cls in type(env).__mro__}
    has_methods = callable(getattr(type(env), "observation_space", None))
    return has_methods or "pettingzoo" in libraries or _is_rllibs(env)


def _is_rllibs(env: Any) -> bool:
    bases = (cls for cls in type(env).__mro__ if ".rllib." in cls.__module__)
    return any(cls.__name__ == "MultiAgentEnv" for cls in bases)


def open_game(env: Any) -> "Game":
    env = getattr(env, "as_pettingzoo", env)  # RLlib's wrapper would hide its `state()`.
    return _TakingTurns(env) if hasattr(type(env), "agent_iter") else _Simultaneous(env)


class Game:
    """Steps like one environment whose observation is a list of turns, and whose reward is a sum.

    An action is a dict with an entry for each turn that is not a last one. An agent that leaves
    may come back or be paid later, so its last turn waits for the end of the game.
    """

    takes_turns: bool

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agent_returns: dict[Any, float] = {}  # Of this episode so far.
        self.playing: dict[Any, Any] = {}  # The newest observation of each agent that is in play.
        self.away: dict[Any, Turn] = {}  # The last turn of each that has left, the earliest first.
        self.infos: dict[Any, Any] = {}  # Of each agent that has left, as it did so.
        self._owed: dict[Any, float] = {}  # What each has earned since its turn.
        self._named: set[Any] = set()

    @property
    def possible_agents(self) -> list[Any] | None:
        named = getattr(self.env, "possible_agents", None)
        return list(named or sorted(getattr(self.env, "_agent_ids", None) or (), key=str)) or None

    def space(self, kind: str, agent: Any) -> spaces.Space:
        """`kind` is observation or action. RLlib has one space for all, or a dict of them."""
        shared = getattr(self.env, f"{kind}_space", None)
        if callable(shared):
            return shared(agent)
        each = getattr(self.env, f"{kind}_spaces", None) or shared
        found = each[agent] if isinstance(each, Mapping) and agent in each.keys() else each  # noqa: SIM118
        if not isinstance(found, spaces.Space):
            raise ConfigError(f"{self.env!r} has no {kind} space for the agent {agent!r}.")
        return found

    def observe(self, agent: Any) -> Any:
        """What an agent sees now, whoever's turn it is; None if it is not playing."""
        return self.playing.get(agent)

    def reset(self, seed: int | None = None) -> tuple[list[Turn], dict[str, Any]]:
        self.agent_returns, self.playing, self.away, self.infos, self._owed = {}, {}, {}, {}, {}
        turns = self._reset(seed)
        self._named = set(self.possible_agents or ())
        if not self.playing:
            raise DataError("After `reset`, no agent has an observation to act on.")
        return turns, {}

    def step(self, actions: Mapping[Any, Any]) -> tuple[list[Turn], float, bool, bool, Any]:
        before = sum(self.agent_returns.values())
        turns, is_over = self._step(actions)
        turns = self._last_turns(is_over) + turns
        info = GameInfo(x for each in self.infos.values() if is_over for x in each.items())
        info.returns = {str(agent): total for agent, total in self.agent_returns.items()}
        return turns, sum(self.agent_returns.values()) - before, is_over, False, info

    def cut_short(self) -> list[Turn]:
        """Every agent's last turn, as at a time limit."""
        for agent in list(self.playing):
            self._leave(agent, None, None, False)
        return self._last_turns(True)

    def render(self) -> Any:
        return self.env.render()

    @property
    def metadata(self) -> Any:
        return getattr(self.env, "metadata", None)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def _reset(self, seed: int | None) -> list[Turn]:
        raise NotImplementedError

    def _step(self, actions: Mapping[Any, Any]) -> tuple[list[Turn], bool]:
        raise NotImplementedError

    def _knows(self, agent: Any) -> bool:
        """An environment's dicts may have keys that are no agents."""
        return agent in self.playing or agent in self.infos or agent in self._named

    def _pay(self, agent: Any, reward: Any) -> None:
        reward = reward if type(reward) is float else as_reward(reward)
        if not abs(reward) < 3.4e38:
            raise DataError(f"The reward of {agent!r} is {reward}, which is not a finite float32.")
        self.agent_returns[agent] = self.agent_returns.get(agent, 0.0) + reward
        self._owed[agent] = self._owed.get(agent, 0.0) + reward

    def _turn(self, agent: Any, obs: Any, info: Any) -> Turn:
        """One that comes back goes on with its episode, as if it had only waited."""
        is_first = self.away.pop(agent, None) is None and agent not in self.playing
        self.playing[agent], reward = obs, self._owed.pop(agent, 0.0)
        return Turn(agent, obs, 0.0 if is_first else reward, info or {}, is_first, False, False)

    def _leave(self, agent: Any, obs: Any, info: Any, terminated: bool) -> None:
        self.infos[agent] = info = dict(info or {})
        if agent in self.playing:  # One that never acted has no episode.
            before = self.playing.pop(agent)
            obs = copy.deepcopy(before if obs is None else obs)  # The array may be reused.
            self.away[agent] = Turn(agent, obs, 0.0, info, False, True, terminated)

    def _last_turns(self, is_over: bool) -> list[Turn]:
        """Unnamed agents may come without end, so those longest away make room for them."""
        room = 0 if is_over else len(self.away) if self._named else MAX_UNNAMED - len(self.playing)
        ended = list(self.away)[: len(self.away) - room] if len(self.away) > room else []
        return [self.away.pop(x)._replace(reward=self._owed.pop(x, 0.0)) for x in ended]


class _TakingTurns(Game):
    """PettingZoo's AEC. `last()` gives all that an agent has earned since it moved."""

    takes_turns = True

    def observe(self, agent: Any) -> Any:
        return self.env.observe(agent) if agent in self.env.agents else None

    def _reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(seed=seed)
        return self._until_a_move()

    def _step(self, actions: Mapping[Any, Any]) -> tuple[list[Turn], bool]:
        (action,) = actions.values()
        self.env.step(action)
        self._settle_with_the_absent(getattr(self.env, "rewards", {}))
        return self._until_a_move(), not self.env.agents

    def _until_a_move(self) -> list[Turn]:
        env = self.env
        for _ in range(_MOST_IDLE):
            if not env.agents:
                return []
            agent, (obs, reward, terminated, truncated, info) = env.agent_selection, env.last()
            self._pay(agent, reward)
            if not (terminated or truncated):
                # A central critic observes the others too, perhaps into the same array.
                return [self._turn(agent, copy.deepcopy(obs), info)]
            self._leave(agent, obs, info, bool(terminated))
            env._cumulative_rewards[agent] = 0
            env.step(None)
            self._settle_with_the_absent({})
        raise DataError(f"{agent!r} has finished, but `step(None)` left it in `agents`.")

    def _settle_with_the_absent(self, of_the_move: Mapping[Any, Any]) -> None:
        """`last()` never speaks of those that are not in `agents`."""
        env, present = self.env, set(self.env.agents)
        earned = env._cumulative_rewards
        for agent, reward in {**of_the_move, **earned}.items():
            if agent not in present and self._knows(agent):
                self._pay(agent, reward)
                if agent in earned:
                    earned[agent] = 0  # Or it would be paid again.
        for agent in [x for x in self.playing if x not in present]:  # Dropped with no last turn.
            self._leave(agent, None, None, not env.truncations.get(agent))


class _Simultaneous(Game):
    """PettingZoo's Parallel, and RLlib's `MultiAgentEnv`, where whoever is shown something acts."""

    takes_turns = False

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_rllibs = _is_rllibs(env)
        self._idle = 0

    def _reset(self, seed: int | None) -> list[Turn]:
        given = self.env.reset(seed=seed)
        if not (isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], Mapping)):
            raise DataError("With several agents, `reset` must return (observations, infos).")
        return self._turns(given[0], given[1], {}, {}, False)

    def _step(self, actions: Mapping[Any, Any]) -> tuple[list[Turn], bool]:
        given = self.env.step(actions)
        if len(given) != 5:
            raise DataError(
                "With several agents, `step` must return five dicts: observations, rewards, "
                f"terminations, truncations and infos. It returned {len(given)} values."
            )
        obs, rewards, terminated, truncated, infos = given
        for agent, reward in rewards.items():
            if self._is_rllibs or self._knows(agent) or agent in self.env.agents:
                self._pay(agent, reward)
        if self._is_rllibs:
            is_over = bool(terminated.get(EVERYONE) or truncated.get(EVERYONE))
        else:
            is_over = not self.env.agents
        turns = self._turns(obs, infos, terminated, truncated, is_over)
        is_over = is_over or not (self.playing or self._is_rllibs or self._remaining())
        self._idle = 0 if is_over or turns else self._idle + 1
        if self._idle > _MOST_IDLE:
            raise DataError(
                f"For {_MOST_IDLE:,} steps no agent has been shown anything, and the episode has "
                f"not ended. End it by emptying `agents`, or in RLlib's way with {EVERYONE!r}."
            )
        return turns, is_over

    def _remaining(self) -> bool:
        """Some environments leave their finished agents in `agents`."""
        return any(agent not in self.infos for agent in self.env.agents)

    def _turns(
        self, obs: Any, infos: Any, terminated: Any, truncated: Any, is_over: bool
    ) -> list[Turn]:
        present = None if self._is_rllibs else set(self.env.agents)
        turns = []
        for agent in dict.fromkeys([*self.playing, *obs]):
            has_left = is_over or (present is not None and agent not in present)
            is_cut, is_done = truncated.get(agent), terminated.get(agent)
            if not (has_left or is_cut or is_done):
                if agent in obs:
                    turns.append(self._turn(agent, obs[agent], infos.get(agent)))
            # Otherwise it is no agent at all, or one that has left and is still shown.
            elif agent in self.playing or not (has_left or agent in self.infos):
                is_done = is_done or (terminated.get(EVERYONE) and not is_cut)
                self._leave(agent, obs.get(agent), infos.get(agent), bool(is_done))
        return turns
