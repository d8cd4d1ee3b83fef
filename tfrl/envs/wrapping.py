"""From the `wrappers` setting to wrapped environments."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium import wrappers as gymnasiums

from tfrl.base import registry
from tfrl.base.errors import ConfigError, Error, suggest
from tfrl.configs.wrappers import ATARI, parts
from tfrl.envs.making import (
    EnvContext,
    EnvMaker,
    FromSpec,
    close_env,
    find_env,
    is_instance,
    make_env,
)
from tfrl.envs.vector import FirstOfVector

_SKIPPED = 4  # Frames for each action.
_REACH_OUTSIDE = gymnasiums.RecordVideo, gymnasiums.HumanRendering


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A maker whose environments pass through wrappers, each with its arguments."""

    maker: EnvMaker
    wrappers: Sequence[tuple[Callable[..., Any], dict[str, Any]]]

    def __call__(self, context: EnvContext) -> Any:
        first, arguments = (wrappers := list(self.wrappers))[0]
        has_own_limit = "max_episode_steps" in context
        if first is atari and is_ale(self.maker):
            # The preset skips frames itself, and reads the screen without the emulator's copy.
            colours = "grayscale" if arguments.get("grayscale_obs", True) else "rgb"
            context = context.with_defaults(frameskip=1, obs_type=colours)
            if (limit := context.get("max_episode_steps")) and limit != -1:  # -1 is no limit.
                context["max_episode_steps"] = -1  # Inside, it would count frames.
                wrappers.insert(1, (gymnasiums.TimeLimit, {"max_episode_steps": limit}))
        env = make_env(self.maker, context)
        try:
            if isinstance(env, FirstOfVector):
                raise ConfigError(
                    "`wrappers` cannot reach into a vector environment. Wrap each of its "
                    "environments where it is made, or give a single one."
                )
            limits = [] if has_own_limit else [x for x in layers(env) if is_gyms(x, "TimeLimit")]
            for wrapper, arguments in wrappers:
                env = _apply(wrapper, env, arguments)
                for replaced in limits if is_gyms(env, "TimeLimit") else ():
                    replaced._max_episode_steps = sys.maxsize  # Or a longer one would do nothing.
        except BaseException:
            close_env(env)
            raise
        return env


def find_wrapped(env: Any, wrappers: Sequence[Any], *, trusted: bool = True) -> EnvMaker:
    """`find_env`, with wrappers. Wrappers' names that are not `trusted` import nothing."""
    maker = find_env(env)
    found = [_find(*parts(entry), trusted) for entry in wrappers]
    return Wrapped(maker, found) if found else maker


def bare(maker: EnvMaker) -> EnvMaker:
    return maker.maker if isinstance(maker, Wrapped) else maker


def layers(env: Any) -> list[Any]:
    """`env`, what it wraps, and so on. A wrapper may hold that under any name."""
    chain = [env]
    while True:
        own = getattr(chain[-1], "__dict__", {})
        held = (x for x in [own.get("env"), *own.values()] if not any(x is y for y in chain))
        inner = next((x for x in held if is_instance(x) and hasattr(x, "action_space")), None)
        if inner is None:
            return chain
        chain.append(inner)


def is_gyms(wrapper: Any, *names: str) -> bool:
    """Whether it is one of these classes of Gymnasium's or old Gym's, or of a subclass."""
    return any(
        cls.__name__ in names and cls.__module__.split(".")[0] in ("gymnasium", "gym")
        for cls in type(wrapper).__mro__
    )


def atari(env: Any, stack_size: int = 4, **preprocessing: Any) -> gymnasium.Env:
    """The usual frames (Machado et al. 2018), of whole games with their own rewards."""
    if (ale := _emulator(env)) is None:
        raise ConfigError(
            f"The wrapper `atari` is for ALE's games, such as ALE/Pong-v5, not {env}."
        )
    if not shows_atari_screen(env):
        raise ConfigError(
            f"The wrapper `atari` needs the game's own screen, but gets {env.observation_space}. "
            "Put it first, or leave it out if the frames are preprocessed already."
        )
    env.reset()
    before = ale.getEpisodeFrameNumber()
    env.step(env.action_space.sample())
    skips_itself = ale.getEpisodeFrameNumber() - before > 1
    if preprocessing.setdefault("frame_skip", 1 if skips_itself else _SKIPPED) > 1 and skips_itself:
        raise ConfigError("The game skips frames already; leave out `frame_skip` of `atari`.")
    frames = gymnasiums.AtariPreprocessing(env, **preprocessing)
    return gymnasiums.FrameStackObservation(frames, stack_size)


def shows_atari_screen(env: Any) -> bool:
    ale = _emulator(env)
    return bool(ale) and (env.observation_space.shape or ())[:2] == tuple(ale.getScreenDims())


def _emulator(env: Any) -> Any:
    return getattr(getattr(env, "unwrapped", None), "ale", None)


def is_ale(maker: EnvMaker) -> bool:
    return isinstance(maker, FromSpec) and str(maker.spec.entry_point).startswith("ale_py.")


def _find(name: Any, arguments: dict[str, Any], trusted: bool) -> tuple[Any, dict[str, Any]]:
    if name == ATARI:
        wrapper: Any = atari
    elif not isinstance(name, str):
        wrapper = name
    elif ":" in name:
        wrapper = registry.find(name, may_import=trusted)
        is_class = isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)
        if not (is_class or (trusted and callable(wrapper))):
            raise ConfigError(f"`wrappers` names {name}, which is not a gymnasium.Wrapper.")
    elif name in (known := [x for x in gymnasiums.__all__ if x[0].isupper()]):
        wrapper = getattr(gymnasiums, name)
    else:
        raise ConfigError(
            f"Unknown wrapper {name!r}. For one of your own, write module:Class. "
            f"{suggest(name, [ATARI, *known], most=0)}".strip()
        )
    if not trusted and wrapper is not atari and issubclass(wrapper, _REACH_OUTSIDE):
        raise ConfigError(
            f"This policy lists the wrapper {name}, which writes files or opens a window. Give "
            "`wrappers` yourself, with it or without."
        )
    if wrapper is atari or getattr(wrapper, "__module__", "").startswith("gymnasium."):
        # Gymnasium insists on tuples for shapes, and YAML and JSON give lists.
        arguments = {k: tuple(x) if isinstance(x, list) else x for k, x in arguments.items()}
    return wrapper, arguments


def _apply(wrapper: Any, env: Any, arguments: dict[str, Any]) -> Any:
    name = getattr(wrapper, "__name__", repr(wrapper))
    try:
        wrapped = wrapper(env, **arguments)
    except Error:
        raise
    except (TypeError, ValueError, AssertionError, gymnasium.error.Error) as error:
        takes = ", ".join(list(inspect.signature(wrapper).parameters)[1:]) or "none"
        raise ConfigError(
            f"The wrapper {name} refused {env} with the arguments {arguments}: "
            f"{str(error) or repr(error)}. Its arguments are: {takes}."
        ) from error
    if not hasattr(wrapped, "step"):
        raise ConfigError(f"The wrapper {name} gave {wrapped!r}, which is not an environment.")
    return wrapped
