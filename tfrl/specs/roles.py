"""Which agents a policy plays, and what is added to their observations for it. NumPy only."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import DataError
from tfrl.specs.task import MASK_KEY, OWN_KEY, Task

AGENT_KEY = "agent"  # Which of a shared policy's agents this is.
CENTRAL_KEY = "<central>"  # What a central critic sees of the whole environment.
NAME = r"[A-Za-z_][\w-]{0,63}"  # Of a policy.
MAX_UNNAMED = 128  # Agents of one policy at a time, where there is no `possible_agents`.


@dataclasses.dataclass(frozen=True)
class Role:
    """Agents go by the text of their ids."""

    name: str
    agents: tuple[str, ...]  # All of them, or those seen so far if there are `patterns`.
    patterns: tuple[str, ...] = ()  # Only where the environment has no `possible_agents`.
    has_id: bool = False  # Whether it observes its agent's place in `agents`.
    mask_in_info: bool = False
    nests: bool = False  # Whether the agent's own observation is put under `OWN_KEY`.

    @property
    def seats(self) -> int:
        """The most of its agents that one environment can hold."""
        return MAX_UNNAMED if self.patterns else len(self.agents)

    def space(self, own: Any, mask_size: int) -> spaces.Space:
        """The policy's observation space, from its agents' own."""
        added: dict[str, Any] = {}
        if self.has_id:
            added[AGENT_KEY] = spaces.Discrete(len(self.agents))
        if self.mask_in_info:
            added[MASK_KEY] = spaces.Box(0, 1, (mask_size,), np.int8)
        if not added:
            return own
        return spaces.Dict([*({OWN_KEY: own} if self.nests else own).items(), *added.items()])

    def observation(self, agent: Any, own: Any, mask: Any = None) -> Any:
        """A member of `space`. An observation that is nested already stays as it is."""
        if not (self.has_id or self.mask_in_info):
            return own
        obs = dict(own) if isinstance(own, Mapping) else {OWN_KEY: own}
        if self.has_id:
            obs[AGENT_KEY] = self.agents.index(str(agent))
        return obs if mask is None or not self.mask_in_info else obs | {MASK_KEY: mask}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Role":
        if not re.fullmatch(NAME, value["name"], re.ASCII):  # It names a directory.
            raise ValueError(f"a policy is named {value['name']!r}")
        agents, patterns = (tuple(map(str, value[key])) for key in ("agents", "patterns"))
        flags = (bool(value[key]) for key in ("has_id", "mask_in_info", "nests"))
        return cls(str(value["name"]), agents, patterns, *flags)


Team = dict[Role, Task]


def matches(agent: Any, patterns: Iterable[str]) -> bool:
    return any(str(agent) == x or fnmatch.fnmatchcase(str(agent), x) for x in patterns)


def who_plays_whom(roles: Iterable[Role]) -> str:
    return "; ".join(f"{x.name} plays {', '.join(x.patterns or x.agents)}" for x in roles)


def role_of(agent: Any, roles: Iterable[Role]) -> Role:
    roles = list(roles)
    found = [role for role in roles if str(agent) in role.agents]
    found = found or [role for role in roles if matches(agent, role.patterns)]
    if len(found) != 1:
        raise DataError(
            f"{'Several policies play' if found else 'No policy plays'} the agent {agent!r}: "
            f"{who_plays_whom(roles)}. The setting `policies` says which plays which."
        )
    return found[0]
