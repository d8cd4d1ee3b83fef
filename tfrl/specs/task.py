"""What a policy knows of its environment: two spaces, and the mask that ties them. NumPy only."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from tfrl.base.errors import ConfigError, DataError, suggest
from tfrl.specs import spaces

MASK_KEY = "action_mask"
_OF_LOGS = "columns", "inferred_actions", "ignored_keys", "trained_on"
COST = "cost/"  # Before a constraint's key, among a fragment's extras.
_HUGE = 1e9  # A bound this far out stands for "none", as finfo.max often does.
OWN_KEY = "observation"  # Holds an observation that is no Dict, where other keys join it.


class Task:
    """The layouts of observations and actions.

    Inside a policy an action is one float32 vector of `action_size`: the indices of its G discrete
    elements, then its continuous ones. Discrete choices sit in a `[G, N]` table, padded to the
    largest.
    """

    behind: tuple[str, ...] = ()  # The wrappers that its observations and actions pass through.

    def __init__(
        self,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        critic_spaces: Mapping[Any, gymnasium.Space] | None = None,
        log: Mapping[str, Any] | None = None,
        extras: Sequence[str] = (),
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """`critic_spaces` are further keys of the observation, which the actor does not read.

        `log` is for a policy that began on logged data: its `columns`, `inferred_actions` and
        `ignored_keys`, and the checksums of what it was `trained_on`.
        `extras` name further numbers of each step, which fragments and replay then keep.
        `limits` are the constraints, whose costs are read from each step's `info`.
        """
        self.critic_spaces, self.log = dict(critic_spaces or {}), dict(log or {})
        self.extras, self.limits = tuple(extras), dict(limits or {})
        self.obs = spaces.Layout(observation_space, "obs")
        self.action = spaces.Layout(action_space, "action")
        self.discrete = [field for field in self.action.fields if field.is_discrete]
        self.continuous = [field for field in self.action.fields if not field.is_discrete]
        self.action_size = sum(field.size for field in self.action.fields)
        self.counts = np.array([n for field in self.discrete for n in field.counts.ravel()], int)
        self.exists = np.arange(self.counts.max(initial=0)) < self.counts[:, None]  # [G, N]

        # A mask has an entry for each choice, but one for a MultiBinary's bit: 0 is always legal.
        self.masked = self.exists.copy()
        self.masked[[field.is_binary for field in self.discrete for _ in range(field.size)], :1] = 0
        self.mask_fields = [i for i, f in enumerate(self.obs.fields) if f.path[:1] == (MASK_KEY,)]
        entries = sum(self.obs.fields[i].size for i in self.mask_fields)
        if self.mask_fields and entries != self.masked.sum():
            raise ConfigError(
                f"obs[{MASK_KEY!r}] has {entries} entries, but the action space {action_space} has "
                f"{self.masked.sum()} discrete choices. Give one entry for each, or rename the key."
            )

    @classmethod
    def of(cls, env: Any, ignore_keys: Collection = (), critic_keys: Collection = ()) -> "Task":
        space = env.observation_space
        for setting, keys in {"ignore_keys": ignore_keys, "critic_keys": critic_keys}.items():
            require_keys(space, keys, setting)
        hidden = {key: space[key] for key in critic_keys}
        return cls(without_keys(space, {*ignore_keys, *critic_keys}), env.action_space, hidden)

    @functools.cached_property
    def full(self) -> "Task":
        """With the critic's keys too: what environments are read by, and fragments hold."""
        if not self.critic_spaces:
            return self
        own: Any = self.obs.space
        own = own if isinstance(own, gymnasium.spaces.Dict) else {OWN_KEY: own}
        space = gymnasium.spaces.Dict([*own.items(), *self.critic_spaces.items()])
        return Task(space, self.action.space, extras=self.extras, limits=self.limits)

    def with_extras(self, names: Sequence[str], limits: Mapping[str, float] = {}) -> "Task":
        parts = self.obs.space, self.action.space, self.critic_spaces, self.log
        task = Task(*parts, (*self.extras, *names, *(COST + key for key in limits)), limits)
        task.behind = self.behind
        return task

    def actor_fields(self, obs: Sequence[Any]) -> Sequence[Any]:
        """From one array for each field of `full`, those that the actor reads."""
        pairs = zip(self.full.obs.fields, obs, strict=True)
        return [x for field, x in pairs if not self.critic_spaces.keys() & field.path[:1]]

    def as_seen_in(self, env: Any) -> "Task":
        """The task of `env`, less the keys of its observation that this one does not read."""
        own, theirs = self.obs.space, env.observation_space
        if isinstance(own, gymnasium.spaces.Dict) and isinstance(theirs, gymnasium.spaces.Dict):
            shared = set(own) & set(theirs)
            theirs = without_keys(theirs, set(theirs) - shared if shared else ())
        return Task(theirs, env.action_space)

    def check(
        self,
        obs: Sequence[np.ndarray],
        live: np.ndarray | slice = slice(None),
        *,
        may_wait: bool = False,
    ) -> None:
        """Raises unless every `live` row of `[B, ...]` observations can be acted on.

        One of several agents `may_wait`: if its mask allows nothing, it takes the first choice.
        """
        for field, leaf in zip(self.obs.fields, obs, strict=True):
            # A final observation may be out of range, but must not be NaN: gradients pass it.
            field.check(leaf[live] if field.is_discrete else leaf)
        if self.mask_fields and not may_wait:
            mask = np.concatenate([obs[i].reshape(len(obs[i]), -1) for i in self.mask_fields], 1)
            legal = np.repeat(self.exists[None], len(mask), 0)
            legal[:, self.masked] = mask != 0
            if not legal[live].any(-1).all():
                raise DataError(
                    f"obs[{MASK_KEY!r}] leaves no legal action, and the episode has not ended. "
                    "Allow at least one, such as a pass, or end the episode."
                )

    def allows(self, obs: Sequence[np.ndarray], actions: Sequence[np.ndarray]) -> np.ndarray:
        """`[N]`, false where a row's mask forbids its action."""
        size = len(obs[0])
        if not self.mask_fields:
            return np.ones(size, bool)
        legal = np.repeat(self.exists[None], size, 0)
        legal[:, self.masked] = np.hstack([obs[i].reshape(size, -1) for i in self.mask_fields])
        taken = self.action_vector(actions)[:, : len(self.counts), None].astype(int)
        return np.take_along_axis(legal, taken, 2)[..., 0].min(1)

    def action_vector(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        """`[N, ...]` fields of actions, in the environment's units, as `[N, action_size]`."""
        by_field = dict(zip(self.action.fields, leaves, strict=True))
        parts = [
            (by_field[f] - f.starts).reshape(-1, f.size) for f in self.discrete + self.continuous
        ]
        return np.concatenate(parts, 1).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.obs.space),
            "action_space": spaces.to_json(self.action.space),
            **self.log,
            **({"behind": self.behind} if self.behind else {}),
            **({"constraints": self.limits} if self.limits else {}),
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Task":
        obs, action = (spaces.from_json(value[f"{x}_space"]) for x in ("observation", "action"))
        log = {key: value[key] for key in _OF_LOGS if key in value}
        limits = {str(key): float(x) for key, x in value.get("constraints", {}).items()}
        task = cls(obs, action, log=log, limits=limits)
        task.behind = tuple(map(str, value.get("behind", ())))
        return task

    def require_match(self, other: "Task", name: str, *, narrower: bool = False) -> None:
        """Raises unless a policy made for this task can act in `other`.

        With `narrower`, it is enough that `other` allows all of its actions.
        """

        def form(layout: spaces.Layout) -> list[Any]:  # Bounds of observations do not matter.
            return [
                (f.path, f.shape, f.is_discrete and (f.counts.tolist(), f.starts.tolist()))
                for f in layout.fields
            ]

        def bounds(task: Task) -> list[Any]:
            return [(f.space.low.tolist(), f.space.high.tolist()) for f in task.continuous]

        def within(a: spaces.Field, b: spaces.Field) -> bool:
            if (a.path, a.shape, a.is_discrete) != (b.path, b.shape, b.is_discrete):
                return False
            if a.is_discrete:
                return not (b.invalid(a.starts) | b.invalid(a.starts + a.counts - 1)).any()
            with np.errstate(over="ignore"):  # In float32, pi is a little more than in float64.
                own, allowed = (np.array([f.space.low, f.space.high], np.float32) for f in (a, b))
            return bool(((own[0] >= allowed[0]) & (own[1] <= allowed[1])).all())

        mine, yours = self.action.fields, other.action.fields
        fits = narrower and len(mine) == len(yours) and all(map(within, mine, yours))
        if fits and form(self.obs) == form(other.obs):
            return
        for kind, own, theirs in [
            ("observation", self.obs, other.obs),
            ("action", self.action, other.action),
        ]:
            if form(own) != form(theirs) or (kind == "action" and bounds(self) != bounds(other)):
                raise ConfigError(
                    f"The policy's {kind} space is {own.space}, but {name} has {theirs.space}."
                )


def action_range(field: spaces.Field) -> np.ndarray:
    """Rows of low, high, centre, scale, whether whole and whether bounded, for a Box's elements."""
    low, high = (x.ravel().astype(np.float64) for x in (field.space.low, field.space.high))
    whole = field.space.dtype.kind != "f"
    narrow = high / 2 - low / 2 < _HUGE / 2
    has_low, has_high = narrow | (low > -_HUGE), narrow | (high < _HUGE)
    both = has_low & has_high
    with np.errstate(invalid="ignore", over="ignore"):
        one_sided = np.where(has_low, low + 1, np.where(has_high, high - 1, 0))
        centre = np.where(both, low / 2 + high / 2, one_sided)
        scale = np.where(both & (high > low), (high - low + whole) / 2, 1)
    # Inwards to float32, so that a clipped action is a member of the space.
    limit = 2.0**62 if whole else float(min(np.finfo(t).max for t in (field.space.dtype, "f4")))
    low, high = np.clip(low, -limit, limit), np.clip(high, -limit, limit)
    low32, high32 = low.astype(np.float32), high.astype(np.float32)
    low32 = np.where(low32 < low, np.nextafter(low32, np.float32(limit)), low32)
    high32 = np.where(high32 > high, np.nextafter(high32, np.float32(-limit)), high32)
    return np.stack([low32, high32, centre, scale, np.full(field.size, whole), both])


def with_critics(obs: Any, critics: Mapping[Any, Any]) -> Any:
    """An observation of `Task.full`, from the actor's and the values of the critic's keys."""
    if not critics:
        return obs
    return {**(obs if isinstance(obs, Mapping) else {OWN_KEY: obs}), **critics}


def require_keys(space: gymnasium.Space, keys: Collection, setting: str) -> None:
    if keys and not isinstance(space, gymnasium.spaces.Dict):
        raise ConfigError(
            f"`{setting}` names keys of a Dict observation, but the observation space is {space}."
        )
    known: Any = space
    for key in keys:
        if key not in known.spaces:
            raise ConfigError(
                f"`{setting}` names {key!r}, which the observation lacks. "
                f"{suggest(key, map(str, known))}"
            )


def without_keys(space: Any, keys: Collection) -> gymnasium.Space:
    if not keys:
        return space
    if not (kept := [(key, part) for key, part in space.items() if key not in keys]):
        raise ConfigError(
            f"Without the keys {list(space)}, the policy would observe nothing. Keep one."
        )
    return gymnasium.spaces.Dict(kept)
