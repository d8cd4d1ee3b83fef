"""A Gymnasium `VectorEnv` as `env=`."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, utils

from tfrl.base.errors import ConfigError
from tfrl.specs.masks import mask_in, random_action


class FirstOfVector(gymnasium.Env):
    """The first environment of a vector, for playing single episodes. Workers use `vector`."""

    def __init__(self, vector: Any) -> None:
        self.vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self._space = copy.deepcopy(self.action_space)  # Draws the other environments' actions.
        self._masks: list[Any] = []  # Theirs.
        mode = _autoreset_mode(vector)
        if mode is None:
            logging.getLogger("tfrl").warning(
                "%s does not state its `autoreset_mode`; next-step is assumed.", vector
            )
        elif mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value):
            vector.close()
            raise ConfigError(
                f"This vector environment's `autoreset_mode` is {mode}, and tfrl needs each final "
                "observation as a step of its own. Make it with "
                "autoreset_mode=gymnasium.vector.AutoresetMode.NEXT_STEP."
            )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        obs, info = self.vector.reset(seed=seed, options=options)
        self._space.seed(0)
        return self._first(obs), info_of(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict]:
        others = [action if x is None else random_action(self._space, x) for x in self._masks]
        empty: Any = utils.create_empty_array(self.action_space, self.vector.num_envs)
        actions = utils.concatenate(self.action_space, [action, *others], empty)
        obs, reward, terminated, truncated, info = self.vector.step(actions)
        return self._first(obs), reward[0], terminated[0], truncated[0], info_of(info, 0)

    def close(self) -> None:
        self.vector.close()

    def _first(self, obs: Any) -> Any:
        first, *others = utils.iterate(self.vector.observation_space, obs)
        self._masks = [mask_in(each) for each in others]
        return first


def _autoreset_mode(vector: Any) -> Any:
    """Vectors may share one `metadata`, in which the newest writes its mode, as ALE's do."""
    inner = vector.unwrapped
    if vector.metadata is inner.metadata and hasattr(inner, "autoreset_mode"):
        return inner.autoreset_mode
    is_its_own = vector.metadata is not gymnasium.vector.VectorEnv.metadata
    return vector.metadata.get("autoreset_mode") if is_its_own else None


def info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a vector's `info`, where `_key` marks who has a `key`."""
    own = {}
    for key, values in info.items():
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][index]):
            if isinstance(values, Mapping):
                own[key] = info_of(values, index)
            else:
                own[key] = values[index] if hasattr(values, "__len__") else values
    return own
