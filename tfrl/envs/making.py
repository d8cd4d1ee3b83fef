"""From what `env=` takes to environments."""

import contextlib
import contextvars
import copy
import dataclasses
import importlib.machinery
import inspect
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator

from tfrl.base import global_random, reaper, registry
from tfrl.base.errors import ConfigError, suggest
from tfrl.base.global_random import Stream
from tfrl.envs import games, old_gym, suites
from tfrl.envs.vector import FirstOfVector


class EnvContext(dict):
    """The `env_config` dict, with attributes that say which copy of the environment this is.

    Attributes:
      worker_index (int): 0 in the main process, and 1 to `num_workers` on Ray workers.
      vector_index (int): The index of this copy within its worker.
      num_workers (int): The number of Ray workers.
      recreated_worker (bool): Whether this worker replaces one that failed.
    """

    remote = False  # An environment is never an actor of its own.

    def __init__(
        self,
        env_config: Mapping[str, Any] | None = None,
        worker_index: int = 0,
        vector_index: int = 0,
        *,
        num_workers: int = 0,
        recreated_worker: bool = False,
    ) -> None:
        super().__init__(env_config or {})
        self.worker_index, self.vector_index = worker_index, vector_index
        self.num_workers, self.recreated_worker = num_workers, recreated_worker

    def with_defaults(self, **values: Any) -> "EnvContext":
        changed = copy.copy(self)
        changed.update(values | self)
        return changed


# Names of an argument that takes the whole context.
_CONTEXT_NAME = re.compile(r"(\w*_)?(config|conf|cfg|context|ctx|params|options|settings|args)?")
EnvMaker = Callable[[EnvContext], Any]
_borrowed: Any = weakref.WeakValueDictionary()  # Users' own instances by id, for them to close.
# While an environment is being made, what seeds the processes that it forks.
_forks = contextvars.ContextVar[np.random.Generator | None]("forks", default=None)


def is_instance(env: Any) -> bool:
    return not isinstance(env, type) and hasattr(env, "reset") and hasattr(env, "step")


def find_env(env: Any, *, trusted: bool = True) -> EnvMaker:
    """A function that makes `env`, and that works in another process without any registry.

    A name that is not `trusted` is taken for a module only if it is one of PettingZoo's own.
    """
    if env is None:
        raise ConfigError("No environment is set: give `env`, such as --env=CartPole-v1.")
    if is_instance(env):
        _borrowed[id(innermost(env))] = innermost(env)
        return _Instance(env)
    if not isinstance(env, str):
        return env
    if env in registry.ENVS:
        return registry.ENVS[env]
    module, colon, name = env.rpartition(":")
    if colon:
        imported = registry.import_module(module)
        if name in registry.ENVS:
            return registry.ENVS[name]
        if _spec(name) is None and (hasattr(imported, name.split(".")[0]) or name.isidentifier()):
            found = registry.find(env)
            if not callable(found):
                raise ConfigError(f"{env} is not a class or a function that makes an environment.")
            return found
    if _spec(name) is None:
        suites.register(name)
    if spec := _spec(name):
        return FromSpec(spec, names_module=bool(colon))
    if maker := old_gym.find_registered(name) or suites.find_game(name):
        return maker
    if games.KNOWN_MODULES.fullmatch(env):
        suites.require_games(env)
        return games.FromModule(env)
    if _is_module(env):
        if not trusted:
            raise ConfigError(f"This policy names the module {env}. If you trust it, give --env.")
        return games.FromModule(env)
    raise ConfigError(
        f"Unknown environment {name!r}. For one that a module registers, write module:id. "
        f"{suggest(name, [*registry.ENVS, *gymnasium.registry], most=0)}".strip()
    )


def _is_module(name: str) -> bool:
    """Without importing anything."""
    root, finder = name.partition(".")[0], importlib.machinery.PathFinder
    is_name = all(part.isidentifier() for part in name.split("."))
    return is_name and (root in sys.modules or bool(finder.find_spec(root, [*sys.path, "."])))


def _spec(name: str) -> EnvSpec | None:
    if name not in gymnasium.registry:  # Gymnasium takes an id with no version as the newest.
        namespace, _, stem = name.rpartition("/")
        name = f"{name}-v{find_highest_version(namespace or None, stem)}"
    return gymnasium.registry.get(name)


@dataclasses.dataclass(frozen=True)
class _Instance:
    env: Any

    def __call__(self, context: EnvContext) -> Any:
        if context:
            raise ConfigError(
                f"`env` is an instance, so `env_config` ({dict(context)}) cannot reach it. Give "
                "its class or a function that makes it, or leave `env_config` out."
            )
        return self.env


class StartingWith:
    """A maker whose first environment has been made already."""

    def __init__(self, first: Any, maker: EnvMaker) -> None:
        self.unused, self._maker = [first], maker

    def __call__(self, context: EnvContext) -> Any:
        return self.unused.pop() if self.unused else _call(self._maker, context)


@dataclasses.dataclass(frozen=True)
class FromSpec:
    spec: EnvSpec
    names_module: bool = False  # As `module:id` does.

    def __call__(self, context: EnvContext) -> gymnasium.Env:
        entry: Any = self.spec.entry_point
        try:
            with Stream(0):  # Only a process's first copy imports, which may draw or seed.
                maker = load_env_creator(entry) if isinstance(entry, str) else entry
            # tfrl checks every observation itself.
            return gymnasium.make(self.spec, **{"disable_env_checker": True, **context})
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"Cannot make {self.spec.id}: {error}") from None
        except TypeError as error:
            unknown = [key for key in context if f"keyword argument {key!r}" in str(error)]
            if not unknown:
                raise
            known = {*inspect.signature(maker).parameters, "max_episode_steps"} - {"kwargs"}
            raise ConfigError(
                f"{self.spec.id} takes no `env_config` key {unknown[0]!r}. "
                f"{suggest(unknown[0], known)}"
            ) from None


def make_env(maker: EnvMaker, context: EnvContext, seed: int | None = None) -> Any:
    """Calls `maker` in the way that it expects, and checks what comes back.

    What it draws from the global generators follows from `seed` and from which copy it is.
    """
    if _forks.get():  # One maker calls another.
        return _make(maker, context)
    key = context.worker_index, context.vector_index, 0 if seed is None else seed + 1
    token = _forks.set(np.random.default_rng(key))
    try:
        with Stream(*key), reaper.watching_children():
            return _make(maker, context)
    finally:
        _forks.reset(token)


def _before_fork() -> None:
    if forks := _forks.get():
        forks.random()


def _in_fork() -> None:
    """Or the processes of an `AsyncVectorEnv` would all draw the same from `np.random`."""
    if forks := _forks.get():
        _forks.set(None)
        global_random.install(Stream(int(forks.integers(2**63))).state)


os.register_at_fork(before=_before_fork, after_in_child=_in_fork)


def _make(maker: EnvMaker, context: EnvContext) -> Any:
    env = _call(maker, context)
    if games.is_game(env):
        return env
    for name in ("observation_space", "action_space", "reset", "step"):
        if not hasattr(env, name):
            raise ConfigError(f"{env!r} is not a Gymnasium environment: it has no `{name}`.")
    if isinstance(env, gymnasium.vector.VectorEnv):
        require_distinct(getattr(env.unwrapped, "envs", ()))
        return FirstOfVector(env)
    return old_gym.OldGym(env) if old_gym.is_old(env) else env


def make_envs(
    maker: EnvMaker, contexts: Sequence[EnvContext], imports: Sequence[str], seed: int | None = None
) -> list[Any]:
    for module in imports:
        registry.import_module(module)
    return [make_env(maker, context, seed) for context in contexts]


def _call(maker: Any, context: EnvContext) -> Any:
    try:
        parameters = dict(inspect.signature(maker).parameters)
    except ValueError:  # Written in C.
        return maker(context)
    first = next(iter(parameters.values()), None)
    if isinstance(maker, type) and maker.__init__ is object.__init__:  # type: ignore[misc]
        first, parameters = None, {}  # Its signature is that of `Generic.__new__`.
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    unknown = [] if takes_any else [key for key in context if key not in parameters]
    if first and first.default is first.empty:
        if len(required) < 2 and first.kind is not first.KEYWORD_ONLY:
            return _call_with_one(maker, context, required, fits=not unknown)
    # Gymnasium's own style, such as (render_mode=None, size=5), has no place for a context.
    elif (
        first
        and first.name not in ("render_mode", *context)
        and isinstance(first.default, dict | None)
    ):
        return maker(context)
    for key in unknown:
        hint = suggest(key, parameters) if parameters else "It takes none."
        raise ConfigError(f"{maker!r} takes no `env_config` key {key!r}. {hint}")
    if missing := [name for name in required if name not in context]:
        raise ConfigError(f"{maker!r} needs {missing[0]!r}: set env_config.{missing[0]}.")
    return maker(**context)


def _call_with_one(maker: Any, context: EnvContext, required: list[str], fits: bool) -> Any:
    """One required argument is the context, as in (config), or one of its keys, as in (game)."""
    if not required or _CONTEXT_NAME.fullmatch(name := required[0]):
        return maker(context)
    if name in context and fits:
        try:
            return maker(**context)
        except Exception as error:  # It may read that key from the context instead.
            with contextlib.suppress(Exception):
                return maker(context)
            raise error from None
    given = f"{maker!r} is given all of `env_config` as its argument {name!r}"
    fix = f"To give that argument a value, set env_config.{name}, and only keys that it takes."
    try:
        env = maker(context)
    except (TypeError, ValueError, AttributeError, ImportError) as error:
        if len(name) == 1 and not isinstance(maker, type):  # As in `lambda c: ...`.
            raise
        raise ConfigError(f"{given}, and raised {error!r}. {fix}") from error
    if (
        isinstance(maker, type)
        and len(name) > 1
        and not (context.vector_index or context.worker_index)
    ):
        logging.getLogger("tfrl").warning("%s. %s", given, fix)
    return env


def innermost(env: Any) -> Any:
    """What is left without any wrapper. Two environments that share it are one."""
    seen: list[Any] = []
    while not any(env is outer for outer in seen):
        seen.append(env)
        # A wrapper that is not Gymnasium's holds its environment under any name.
        held = (
            x
            for x in getattr(env, "__dict__", {}).values()
            if is_instance(x) and hasattr(x, "action_space")
        )
        inner = getattr(env, "unwrapped", env)
        env = next(held, env) if inner is env else inner
    return env


def require_distinct(envs: Sequence[Any]) -> None:
    if len({id(innermost(env)) for env in envs}) < len(envs):
        raise ConfigError(
            f"{len(envs)} copies of the environment are wanted, but they are one object, whose "
            "episodes they would all step at once. Make a new environment in each call, or use "
            "one copy: num_envs_per_worker=1."
        )


def close_env(env: Any) -> None:
    if hasattr(env, "close") and id(innermost(env)) not in _borrowed:
        with Stream(0):
            env.close()
