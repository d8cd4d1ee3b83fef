"""An environment that has the global random generators to itself."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from tfrl.base import random_state, reaper
from tfrl.base.global_random import Stream

_STRIDE = 0x4F1BBCDD  # 2**31 over the golden ratio, so that neighbouring seeds stay apart.
# Code that draws only from `self.np_random`. Its steps can be so cheap that a stream would show.
_WITHOUT_GLOBALS = "gymnasium.envs.", "gymnasium.wrappers.common", "tfrl.envs.tasks"


class Isolated:
    """What it draws from `np.random` and `random` follows from the seed of its reset alone.

    It stands in for an environment or a game only where tfrl plays it, so users never see it.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.stream = env, Stream()
        self.may_draw = _may_draw(env)
        # One that calls `np.random.seed(seed)` or `default_rng(seed)` with None too is then seeded
        # by the operating system. So it gets a seed for every episode.
        self.next_seed: int | None = None
        self.untried: int | None = None  # The last seed, until there has been a reset without.

    def reset(self, **options: Any) -> Any:
        if (seed := options.get("seed")) is not None:
            self.stream, self.next_seed, self.untried = Stream(seed), None, seed
            with self.stream, reaper.watching_children():
                return self.env.reset(**options)
        if (seed := self.untried) is not None:
            self.untried, before, outcomes = None, dict(generators(self.env)), []
            seeds = self.stream.seeds(lambda: outcomes.append(self.env.reset(**options)))
            if not seeds and all(before.get(path, x) is x for path, x in generators(self.env)):
                return outcomes[0]
            self.next_seed = _after(seed)  # That episode would not repeat, so it is not played.
            self.stream = Stream(self.next_seed)
        if self.next_seed is not None:
            options["seed"], self.next_seed = self.next_seed, _after(self.next_seed)
        with self.stream:
            return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        with self.stream:
            return self.env.step(action)

    def call(self, fn: Callable[[Any], Any]) -> Any:
        self.may_draw = True  # `fn` may change its code.
        with self.stream:
            return fn(self.env)


def generators(holder: Any, path: str = "") -> Iterator[tuple[str, random_state.Generator]]:
    """Those among the attributes of an environment, of what it wraps, and of their spaces."""
    if isinstance(holder, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts: Any = holder.spaces
        for key, space in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from generators(space, f"{path}/{key}")
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, random_state.Generator):
            yield f"{path}/{name}", value
        elif name in ("env", "aec_env") or isinstance(value, gymnasium.Space):
            yield from generators(value, f"{path}/{name}")


def _may_draw(env: Any) -> bool:
    if not type(env).__module__.startswith(_WITHOUT_GLOBALS):
        return True
    return any(map(callable, vars(env).values())) or (hasattr(env, "env") and _may_draw(env.env))


def _after(seed: int) -> int:
    return (seed + _STRIDE) % 2**31
