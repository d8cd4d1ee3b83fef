"""A simulator as a policy that was learned from a log sees it."""

import dataclasses
import logging
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError, DataError
from tfrl.envs.making import EnvContext, EnvMaker, close_env, make_env
from tfrl.envs.vector import FirstOfVector
from tfrl.specs.spaces import Field, Layout
from tfrl.specs.task import Task

_log = logging.getLogger("tfrl")


class AsLogged:
    """Has the policy's spaces. Named parts meet a vector in the order of the log's columns."""

    def __init__(self, env: Any, task: Task, own: Task | None = None) -> None:
        """`own` is the task of an `env` that has no spaces."""
        self.env, self._task = env, task
        self._actions = own.action.space if own else env.action_space
        self.observation_space, self.action_space = task.obs.space, task.action.space

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return self._seen(obs), info

    def step(self, action: Any) -> Any:
        layout, space = self._task.action, self._actions
        if _fills_vector(layout, space):
            action = _vector(layout, action).astype(space.dtype)
        obs, *rest = self.env.step(action)
        return self._seen(obs), *rest

    def _seen(self, obs: Any) -> Any:
        return self._task.obs.nest(self._task.obs.flatten(obs))


@dataclasses.dataclass(frozen=True)
class Maker:
    maker: EnvMaker
    task: Task

    def __call__(self, context: EnvContext) -> AsLogged:
        if isinstance(env := make_env(self.maker, context), FirstOfVector):
            close_env(env)
            raise ConfigError(
                "The policy has the spaces of its log, and a vector environment cannot be fitted "
                "to them. Give a single environment, or learn from the log with --env."
            )
        fitted: Any = AsLogged(env, self.task)
        fitted.unwrapped = fitted  # So that a graph environment too is stepped through it.
        return fitted


def needs_fitting(own: Task, env: Task) -> bool:
    """Whether `AsLogged` must and can stand between them. It says how the two will meet."""
    if not own.log:
        return False
    regroups = _is_nested(own.obs) != _is_nested(env.obs)
    if regroups and not _can_read(own.obs, env.obs):
        return False
    is_inferred = own.log["inferred_actions"]
    if joins := is_inferred and _fills_vector(own.action, env.action.space):
        _require_room(own.action, env.action.fields[0])
    seen = Task((own if regroups else env).obs.space, (own if joins else env).action.space)
    own.require_match(seen, "the environment", narrower=is_inferred)
    for mine, theirs in (own.obs, env.obs), (own.action, env.action):
        if theirs.space.shape and mine.names:
            listed = ", ".join(map(str, dict.fromkeys(mine.names)))
            _log.info("The environment's %s is taken for the log's %s.", mine.root, listed)
        for field in (field for field in mine.fields if field.categories):
            listed = ", ".join(f"{i} is {name}" for i, name in enumerate(field.categories))
            _log.warning("The environment must number %s so that %s.", field.label, listed)
    if is_narrower := is_inferred and own.action.space != seen.action.space:
        _log.warning(
            f"The policy keeps to its log's actions, {own.action.space}, though the environment "
            f"allows {env.action.space}. To use them all, learn from the log with --env, and set "
            "actions_in_input_normalized=true if the log's -1 and 1 stand for their bounds."
        )
    return regroups or joins or is_narrower


def _is_nested(layout: Layout) -> bool:
    return bool(layout.fields[0].path)


def _can_read(own: Layout, theirs: Layout) -> bool:
    try:
        own.flatten(theirs.nest([field.starts for field in theirs.fields]))
    except DataError:
        return False
    return True


def _fills_vector(layout: Layout, space: Any) -> bool:
    """Named parts do, and so do whole numbers that the environment takes as quantities."""
    if space.shape != (sum(field.size for field in layout.fields),):
        return False
    if _is_nested(layout):
        return bool(layout.names)
    field = layout.fields[0]
    return field.is_discrete and not field.categories and isinstance(space, spaces.Box)


def _vector(layout: Layout, action: Any) -> np.ndarray:
    return layout.to_vector(action) if _is_nested(layout) else np.ravel(action)


def _require_room(own: Layout, vector: Field) -> None:
    low, high = (_vector(own, own.nest([_ends(f)[i] for f in own.fields])) for i in (0, 1))
    is_whole = all(field.is_discrete for field in own.fields)
    least, most = _ends(vector)
    if (low < least).any() or (high > most).any() or (vector.is_discrete and not is_whole):
        raise ConfigError(
            f"The policy's action space is {own.space}, but the environment has {vector.space}."
        )


def _ends(field: Field) -> tuple[np.ndarray, np.ndarray]:
    if field.is_discrete:
        return field.starts, field.starts + field.counts - 1
    return field.space.low.astype(np.float32), field.space.high.astype(np.float32)
