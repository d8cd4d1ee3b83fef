"""Environments written for the `gym` package, or in its style, behind Gymnasium's interface."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator


def is_old(env: Any) -> bool:
    """Told without running it: a part of it is the `gym` package's, or `reset` takes no seed."""
    parts = env, env.observation_space, env.action_space
    return any(map(_gym_kind, parts)) or not takes(env.reset, "seed")


def takes(function: Any, argument: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{argument: None})
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    return True


def _gym_kind(thing: Any) -> str | None:
    """The name of the nearest class of `thing` that the `gym` package defines."""
    own = (cls for cls in type(thing).__mro__ if cls.__module__.split(".")[0] == "gym")
    return next((cls.__name__ for cls in own), None)


def convert_space(space: Any) -> Any:
    """Gymnasium's version of a `gym` space. Any other comes back as it is."""
    match _gym_kind(space):
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec, space.dtype)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple([convert_space(part) for part in space.spaces])
        case "Dict":
            return spaces.Dict([(key, convert_space(part)) for key, part in space.spaces.items()])
    return space


class OldGym(gymnasium.Env):
    """Takes either form of `reset` and of `step`, since `gym` changed them over several versions.

    Other attributes are read from the environment, which is also `unwrapped`.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        self.metadata = getattr(env, "metadata", {})
        # A wrapper takes any argument, and hands it to an environment that may not.
        self._reset_seeds = takes(env.reset, "seed") and takes(self.unwrapped.reset, "seed")

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # Not yet set, while unpickling.
            raise AttributeError(name)
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None and self._reset_seeds:
            result = self.env.reset(seed=seed)
        else:
            if seed is not None and callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            result = self.env.reset()
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 4:
            return result
        obs, reward, done, info = result
        info = info or {}
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if not hasattr(self.env, "render"):
            return None
        has_mode = "mode" in inspect.signature(self.unwrapped.render).parameters
        return self.env.render(mode="rgb_array") if has_mode else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        space = self.observation_space  # An observation may itself be a pair that ends in a dict.
        last = space[-1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return not (isinstance(last, spaces.Dict) and set(last) <= set(result[1]))


@dataclasses.dataclass(frozen=True)
class _FromGymSpec:
    """Not `gym.make`, whose last version wraps in checks that fail on old environments."""

    spec: Any

    def __call__(self, context: Mapping[str, Any]) -> gymnasium.Env:
        entry, arguments = self.spec.entry_point, {**self.spec.kwargs, **context}
        limit = arguments.pop("max_episode_steps", self.spec.max_episode_steps)
        env = OldGym((load_env_creator(entry) if isinstance(entry, str) else entry)(**arguments))
        return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def find_registered(name: str) -> _FromGymSpec | None:
    """A maker for an id given to `gym.register`. Whoever did that has imported `gym` already."""
    known: Any = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    spec = getattr(known, "env_specs", known).get(name)
    return spec and _FromGymSpec(spec)
