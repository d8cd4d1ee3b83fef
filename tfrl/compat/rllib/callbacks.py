"""RLlib's callbacks. Those of an episode run in a wrapper around each environment."""

import dataclasses
import inspect
import secrets
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import gymnasium

from tfrl.base import registry
from tfrl.base.errors import ConfigError
from tfrl.compat.rllib import lacking
from tfrl.compat.rllib.reading import Keys
from tfrl.envs.games import is_game
from tfrl.envs.making import EnvContext, EnvMaker, close_env, make_env
from tfrl.envs.time_steps import as_reward

METRICS = "custom_metrics"  # The key of the last `info` that carries them.
_OF_EPISODE = ("worker", "base_env", "policies", "episode", "env_index")
HOOKS = {
    "on_episode_start": _OF_EPISODE,
    "on_episode_step": _OF_EPISODE,
    "on_episode_end": _OF_EPISODE,
    "on_train_result": ("algorithm", "trainer", "result"),
}


class DefaultCallbacks:
    """Subclass it, and give the class as `callbacks`. Each environment gets an instance."""

    def on_episode_start(self, **kwargs: Any) -> None:
        """Gets `episode`, `worker`, `base_env`, `policies` (None) and `env_index` (0)."""

    def on_episode_step(self, **kwargs: Any) -> None:
        """Gets the same, after each step."""

    def on_episode_end(self, **kwargs: Any) -> None:
        """Gets the same. Numbers in `episode.custom_metrics` reach the results."""

    def on_train_result(self, **kwargs: Any) -> None:
        """Gets `algorithm` (also as `trainer`) and `result`, which it may change."""


@dataclasses.dataclass
class Episode:
    """What a callback is told of an episode. There is one agent, so its id is not read."""

    observation: Any
    info: Any
    action: Any = None
    reward: float = 0.0
    length: int = 0
    total_reward: float = 0.0
    episode_id: int = dataclasses.field(default_factory=lambda: secrets.randbits(62))
    user_data: dict[str, Any] = dataclasses.field(default_factory=dict)
    hist_data: dict[str, Any] = dataclasses.field(default_factory=dict)
    custom_metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    def last_observation_for(self, agent_id: Any = None) -> Any:
        return self.observation

    last_raw_obs_for = last_observation_for

    def last_info_for(self, agent_id: Any = None) -> Any:
        return self.info

    def last_action_for(self, agent_id: Any = None) -> Any:
        return self.action

    def last_reward_for(self, agent_id: Any = None) -> float:
        return self.reward

    def __getattr__(self, name: str) -> Any:
        raise lacking.attribute("episode", name, dir(self))


class _Functions:
    """RLlib 0.8's form: a dict of functions, each of which takes one dict."""

    functions: ClassVar[Mapping[str, Any]]

    def __getattr__(self, name: str) -> Any:
        function = self.functions.get(name) or (lambda info: None)
        return lambda **info: function({"env": info.get("base_env"), **info})


def find(value: Any, given: Keys) -> type | None:
    """The class that `callbacks` stands for. Hooks that would never be called are reported."""
    if isinstance(value, str):
        if "ray.rllib." in value:  # A saved config names RLlib's own, which do nothing.
            return None
        value = registry.find(value if ":" in value else ":".join(value.rsplit(".", 1)))
    if isinstance(value, Mapping):
        names = [name for name, function in value.items() if function]
        value = type("Callbacks", (_Functions,), {"functions": dict(value)}) if names else None
    elif isinstance(value, type):
        own = (base for base in value.__mro__ if not base.__module__.startswith("ray.rllib."))
        names = sorted({name for base in own for name in vars(base) if name.startswith("on_")})
        for name in HOOKS.keys() & names:
            _check_arguments(value, name)
    elif value is not None:
        given.refuse("callbacks", value, "should be a subclass of DefaultCallbacks")
        return None
    for name in names if value else ():
        if name not in HOOKS:
            given.report(name, f"the callbacks that run are {', '.join(HOOKS)}")
    return value


def _check_arguments(cls: type, name: str) -> None:
    for argument in list(inspect.signature(getattr(cls, name)).parameters.values())[1:]:
        is_named = argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        if is_named and argument.default is argument.empty and argument.name not in HOOKS[name]:
            raise ConfigError(
                f"{cls.__name__}.{name} needs `{argument.name}`, but is given only "
                f"{', '.join(HOOKS[name])}."
            )


def bind(callbacks: Any, name: str, **arguments: Any) -> Any:
    """A hook as a function of its remaining arguments. Signatures differ between versions."""
    hook = getattr(callbacks, name, None) or (lambda **_: None)
    taken = inspect.signature(hook).parameters
    takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in taken.values())
    return lambda **more: hook(
        **{key: value for key, value in (arguments | more).items() if takes_all or key in taken}
    )


class _Watched(gymnasium.Env):
    """Not a `Wrapper`, which would refuse an environment that is not a `gymnasium.Env`."""

    def __init__(self, env: Any, callbacks: Any, worker_index: int) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        envs = SimpleNamespace(get_sub_environments=lambda: [env], get_unwrapped=lambda: [env])
        worker = SimpleNamespace(worker_index=worker_index, env=env)
        self._start, self._step, self._end = (
            bind(callbacks, name, worker=worker, base_env=envs, policies=None, env_index=0)
            for name in ("on_episode_start", "on_episode_step", "on_episode_end")
        )

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self._episode = Episode(obs, info)
        self._start(episode=self._episode)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        episode = self._episode
        episode.observation, episode.info, episode.action = obs, info, action
        episode.reward = as_reward(reward)
        episode.length += 1
        episode.total_reward += episode.reward
        self._step(episode=episode)
        if terminated or truncated:
            self._end(episode=episode)
            info = {**info, METRICS: episode.custom_metrics}
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        close_env(self.env)


def watched(maker: EnvMaker, cls: type) -> EnvMaker:
    def make(context: EnvContext) -> Any:
        if not is_game(env := make_env(maker, context)):
            return _Watched(env, cls(), context.worker_index)
        for name in (f"on_episode_{when}" for when in ("start", "step", "end")):
            if getattr(cls, name, None) not in (None, getattr(DefaultCallbacks, name)):
                raise ConfigError(
                    f"`{name}` is not called with several agents. Put the numbers in an agent's "
                    "last `info`, and name them in `info_metrics`."
                )
        return env

    return make


def unwatched(env: Any) -> Any:
    return env.env if isinstance(env, _Watched) else env
