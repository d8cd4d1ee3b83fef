"""Environments whose reward follows from a goal, as in Gymnasium-Robotics."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from tfrl.base.errors import ConfigError
from tfrl.envs.isolated import Isolated
from tfrl.envs.wrapping import layers
from tfrl.specs.masks import mask_in, random_action

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_TRIED = 8  # Steps.


def _owner(env: Any, method: str) -> Any:
    """The outermost layer that has it, if any."""
    return next((layer for layer in layers(env) if method in dir(layer)), None)


def has_goals(env: Any, space: gymnasium.Space) -> bool:
    """`space` is the part of its observation that is read."""
    return has_keys(space) and _owner(env, "compute_reward") is not None


def has_keys(space: gymnasium.Space) -> bool:
    return isinstance(space, gymnasium.spaces.Dict) and set(space) >= {ACHIEVED, DESIRED}


def require_fit(env: Any) -> None:
    """Plays a few steps, and raises unless the environment's functions of goals explain them."""
    shapes = {env.observation_space[key].shape for key in (ACHIEVED, DESIRED)}
    if None in shapes or len(shapes) > 1:
        raise ConfigError(f"`{ACHIEVED}` and `{DESIRED}` are not arrays of one shape")
    # Trial steps seldom reach a goal, so they might not show what such a wrapper does.
    for layer in itertools.takewhile(lambda x: "compute_reward" not in dir(x), layers(env)):
        if isinstance(layer, gymnasium.RewardWrapper):
            raise ConfigError(f"{type(layer).__name__} changes the rewards of `compute_reward`")
    achieved, desired, paid = _played(env)
    try:
        goals = Goals(env)
        computed = goals.rewards(achieved, desired)
        if goals.has_ends:
            goals.ends(achieved, desired)
    except Exception as error:
        message = f"with an empty `info`, its functions of goals raise {error!r}"
        raise ConfigError(message) from None
    if not np.allclose(computed, paid, 1e-4, 1e-6):
        raise ConfigError("its rewards are not those that its `compute_reward` gives")


class Goals:
    """An environment's functions of goals, on `[N, ...]` arrays. They get an empty `info`."""

    def __init__(self, env: Any) -> None:
        space = copy.deepcopy(env.observation_space[ACHIEVED])
        space.seed(0)
        some = np.array([space.sample() for _ in range(_TRIED)])
        # Goals that are reached and others that are not, so that the rows' results differ.
        pairs = np.concatenate([some, some]), np.concatenate([some, some[::-1]])
        self.rewards = _on_rows(env, "compute_reward", pairs)
        self.has_ends = _owner(env, "compute_terminated") is not None
        if self.has_ends:
            self._ends = _on_rows(env, "compute_terminated", pairs)

    def ends(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Only if it `has_ends`."""
        return self._ends(achieved, desired) != 0

    def is_reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self.rewards(achieved, desired) >= self.rewards(achieved, achieved)


def _played(env: Any) -> tuple[np.ndarray, ...]:
    actions, env, rows = copy.deepcopy(env.action_space), Isolated(env), []
    actions.seed(0)
    obs = env.reset(seed=0)[0]
    for _ in range(_TRIED):
        obs, reward, *ends, _ = env.step(random_action(actions, mask_in(obs)))
        rows.append(copy.deepcopy((obs[ACHIEVED], obs[DESIRED], reward)))
        obs = env.reset()[0] if any(ends) else obs
    return tuple(map(np.array, zip(*rows, strict=True)))


def _on_rows(env: Any, name: str, pairs: tuple[np.ndarray, ...]) -> Callable[..., np.ndarray]:
    """One call for all rows if that gives on `pairs` what a call for each does."""
    owner = _owner(env, name)

    def detached() -> Any:
        """The method of a shallow copy, since some draw a new goal."""
        vars(twin := object.__new__(type(owner))).update(vars(owner))
        return getattr(twin, name)

    def each(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        method = detached()
        results = [method(a, b, {}) for a, b in zip(achieved, desired, strict=True)]
        return np.array(results, np.float32).reshape(len(achieved))

    def together(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if not len(achieved):
            return np.zeros(0, np.float32)
        results = detached()(achieved, desired, np.array([{}] * len(achieved)))
        return np.array(results, np.float32).reshape(len(achieved))

    expected = each(*pairs)
    try:
        return together if np.allclose(together(*pairs), expected) else each
    except Exception:
        return each
