"""From a game and the settings to its policies, and to what a central critic sees."""

import contextlib
import copy
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError
from tfrl.envs.games import Game, Turn
from tfrl.specs.masks import random_action
from tfrl.specs.roles import AGENT_KEY, CENTRAL_KEY, Role, Team, matches
from tfrl.specs.task import MASK_KEY, Task, require_keys, without_keys

MAX_CENTRAL = 4096  # Numbers. More are usually pictures, which a dense layer should not get.
_PROBED_STEPS = 200


def cast(
    game: Game,
    policies: Mapping[str, Sequence[str]],
    ignore_keys: Collection,
    critic_keys: Collection,
    central_size: int,
    agent_ids: bool,
) -> Team:
    """Without `policies`, agents with equal spaces share one."""
    seen = probe(game)
    agents = game.possible_agents or list(seen)
    own = {x: (game.space("observation", x), game.space("action", x)) for x in agents}
    groups = _given(agents, policies) if policies else _by_spaces(own)
    team: Team = {}
    for name, members in groups.items():
        space, action_space = own[members[0]]
        for other in (x for x in members if own[x] != own[members[0]]):
            raise ConfigError(
                f"The policy {name} cannot play both {members[0]!r}, whose spaces are "
                f"{own[members[0]]}, and {other!r}, whose spaces are {own[other]}. Give each a "
                "policy of its own."
            )
        is_dict = isinstance(space, spaces.Dict)
        keys: Any = space.spaces if isinstance(space, spaces.Dict) else {}
        # An agent that joins late is taken to be like the others.
        turns = [turn for x in seen if x in members for turn in seen[x]]
        turns = turns or [turn for each in seen.values() for turn in each]
        if members[0] in seen and isinstance(turns[0].obs, Mapping) and not is_dict:
            raise ConfigError(
                f"The observation of {members[0]!r} is a dict of {list(turns[0].obs)}, but its "
                f"space is {space}. Make that a Dict with the same keys."
            )
        patterns = policies.get(name) or {re.sub(r"\d+(?!.*\d)", "*", str(x)) for x in members}
        role = Role(
            name,
            tuple(map(str, members)),
            () if game.possible_agents else tuple(sorted(patterns)),
            has_id=agent_ids and len(members) > 1 and bool(game.possible_agents),
            mask_in_info=MASK_KEY not in keys and any(MASK_KEY in x.info for x in turns),
            nests=not is_dict,
        )
        if role.has_id and AGENT_KEY in keys:
            raise ConfigError(
                f"A shared policy is told its agent under the key {AGENT_KEY!r}, which the "
                f"observation of {members[0]!r} has already. Rename it, or set agent_ids=false."
            )
        # Agents may differ, so a key applies to those that have it.
        hidden = {key: keys[key] for key in critic_keys if key in keys}
        space = without_keys(space, {*ignore_keys, *critic_keys} & keys.keys())
        if central_size:
            hidden[CENTRAL_KEY] = spaces.Box(-np.inf, np.inf, (central_size,), np.float32)
        mask_size = int(Task(space, action_space).masked.sum())
        team[role] = Task(role.space(space, mask_size), action_space, hidden)
    every = [space for space, _ in own.values()]
    for setting, named in {"ignore_keys": ignore_keys, "critic_keys": critic_keys}.items():
        for key in named:
            if not any(key in getattr(space, "spaces", ()) for space in every):
                require_keys(every[0], [key], setting)
    return team


def probe(game: Game) -> dict[Any, list[Turn]]:
    """Each agent's turns in one episode of random play, until every agent has had two."""
    seen: dict[Any, list[Turn]] = {}
    turns, is_over = game.reset(seed=0)[0], False
    for step in range(_PROBED_STEPS):
        for turn in turns:
            seen.setdefault(turn.agent, []).append(turn)
        if is_over or all(len(seen.get(x, ())) > 1 for x in game.possible_agents or [None]):
            break
        turns, _, is_over, _, _ = game.step(random_actions(game, turns, step))
    return dict(sorted(seen.items(), key=lambda pair: str(pair[0])))


def random_actions(game: Game, turns: Sequence[Turn], seed: int) -> dict[Any, Any]:
    """A legal one for each agent that acts."""
    actions = {}
    for turn in (turn for turn in turns if not turn.is_last):
        space = copy.deepcopy(game.space("action", turn.agent))
        space.seed(seed)
        actions[turn.agent] = random_action(space, turn.given_mask)
    return actions


def _given(agents: Sequence[Any], policies: Mapping[str, Sequence[str]]) -> dict[str, list[Any]]:
    groups = {name: [x for x in agents if matches(x, each)] for name, each in policies.items()}
    listed = ", ".join(map(str, agents))
    for name in (name for name, members in groups.items() if not members):
        raise ConfigError(
            f"`policies.{name}` is {list(policies[name])}, which matches none of the agents: "
            f"{listed}."
        )
    for agent in agents:
        if len(owners := [name for name, members in groups.items() if agent in members]) != 1:
            raise ConfigError(
                f"`policies` gives the agent {agent!r} to {' and '.join(owners) or 'no policy'}. "
                f"Each of {listed} needs exactly one."
            )
    return groups


def _by_spaces(own: Mapping[Any, Any]) -> dict[str, list[Any]]:
    """A policy is named by what its agents' ids begin with."""
    groups: dict[str, list[Any]] = {}
    for agent, pair in own.items():
        if not any(agent in members for members in groups.values()):
            members = [other for other in own if own[other] == pair]
            stem = os.path.commonprefix([str(x) for x in members])  # noqa: RUF071
            stem = stem if len(members) == 1 else stem.rstrip("0123456789")
            name = re.sub(r"[^\w-]", "_", stem, flags=re.ASCII).strip("_-")[:50]
            name = name if name[:1].isalpha() else f"policy_{name}".rstrip("_")
            groups[name if name not in groups else f"{name}_{len(groups)}"] = members
    return groups


class Central:
    """All that there is to see of a game: its `state()`, or else every agent's observation."""

    def __init__(self, game: Game, ignore_keys: Collection) -> None:
        """`game` has been reset. `size` is 0 if it has neither, or they are too large."""
        self._has_state, self._has_warned, self.size = False, False, 0
        self._spaces = {}
        for agent in game.possible_agents or ():
            space = game.space("observation", agent)
            keys = space.keys() if isinstance(space, spaces.Dict) else ()
            self._spaces[agent] = without_keys(space, {*ignore_keys} & {*keys})
        with contextlib.suppress(Exception):
            state = np.asarray(game.env.state(), np.float32)  # None becomes NaN.
            self.size = state.size
            self._has_state = 0 < self.size <= MAX_CENTRAL and bool(np.isfinite(state).all())
        if not self._has_state:
            self.size = 0
            with contextlib.suppress(NotImplementedError, ValueError):  # Text, say.
                self.size = sum(map(spaces.flatdim, self._spaces.values()))
            self.size *= self.size <= MAX_CENTRAL

    def __call__(self, game: Game, turns: Sequence[Turn]) -> np.ndarray:
        """Zeros where it cannot be read, as many games cannot once an agent has left. A critic
        still has its agent's own observation, and no policy reads this."""
        try:
            seen = game.env.state() if self._has_state else self._observations(game, turns)
            return np.asarray_chkfinite(seen, np.float32).reshape(self.size).copy()
        except Exception as error:
            if game.playing and not self._has_warned:
                self._has_warned = True
                message = "Where this game cannot be read whole, the central critic sees zeros: %r"
                logging.getLogger("tfrl").warning(message, error)
            return np.zeros(self.size, np.float32)

    def _observations(self, game: Game, turns: Sequence[Turn]) -> np.ndarray:
        shown, parts = {turn.agent: turn.obs for turn in turns}, []
        for agent, space in self._spaces.items():
            obs = shown[agent] if agent in shown else game.observe(agent)
            absent = np.zeros(spaces.flatdim(space)) if obs is None else None
            parts.append(spaces.flatten(space, obs) if absent is None else absent)
        return np.concatenate(parts, dtype=np.float32)  # type: ignore[arg-type]
