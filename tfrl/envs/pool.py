"""Training's environments in EnvPool (Weng et al. 2022), which has Gymnasium's tasks in C++.

Everything else, the final score included, plays in Gymnasium itself.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.base.errors import ConfigError
from tfrl.envs.batch import EnvBatch
from tfrl.envs.making import EnvMaker, FromSpec
from tfrl.specs.task import Task

_MUJOCO = "Ant", "HalfCheetah", "Hopper", "InvertedDoublePendulum", "InvertedPendulum", "Reacher"
# A test compares each with Gymnasium's. The two humanoids of v4 lack their contact forces.
IDS = (
    *("Acrobot-v1", "CartPole-v0", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *("Pendulum-v1", "BipedalWalker-v3", "BipedalWalkerHardcore-v3"),
    *("LunarLander-v3", "LunarLanderContinuous-v3", "Humanoid-v5", "HumanoidStandup-v5"),
    *(f"{name}-v{version}" for name in (*_MUJOCO, "Swimmer", "Walker2d") for version in (4, 5)),
    "Pusher-v5",
)
_FIX = "Leave out vector=envpool."
# EnvPool's own, which would be taken for arguments of the task.
_POOL_KEYS = {"num_envs", "batch_size", "num_threads", "seed", "frame_stack"}


def arguments(maker: EnvMaker, env_config: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """For `PoolBatch`. Raises unless EnvPool has the same task."""
    try:
        import envpool
    except ImportError:
        raise ConfigError("vector=envpool needs EnvPool. Install tfrl[envpool].") from None
    spec = maker.spec if isinstance(maker, FromSpec) else None
    is_gyms = spec and str(spec.entry_point).startswith("gymnasium.envs.")
    if not (spec and is_gyms and spec.id in IDS):
        raise ConfigError(
            f"EnvPool does not have {spec.id if spec else 'this environment'} as Gymnasium has it. "
            f"It is for these, without `wrappers`: {', '.join(IDS)}. {_FIX}"
        )
    known = set(envpool.make_spec(spec.id).config._fields) - _POOL_KEYS
    for key, value in env_config.items():
        if key not in known or not isinstance(value, int | float):
            raise ConfigError(f"EnvPool's {spec.id} cannot take env_config.{key}={value!r}. {_FIX}")
    given = {"max_episode_steps": spec.max_episode_steps or -1, **env_config}
    with _quietly():
        shape = envpool.make_spec(spec.id, **given).gymnasium_observation_space.shape
    if shape != task.obs.space.shape:
        raise ConfigError(
            f"EnvPool's {spec.id} has observations of shape {shape}, and Gymnasium's are "
            f"{task.obs.space}. {_FIX}"
        )
    return given | {"task_id": spec.id}


def _quietly() -> Any:
    """Gymnasium warns about the precision of EnvPool's bounds, which are not used."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


class PoolBatch(EnvBatch):
    """It keeps the time limit itself: EnvPool calls a termination at the limit a truncation."""

    def __init__(
        self, given: Mapping[str, Any], task: Task, size: int, seed: int, threads: int
    ) -> None:
        import envpool

        super().__init__(task, size, ())
        never = np.iinfo(np.int32).max
        self._limit = given["max_episode_steps"] if given["max_episode_steps"] > 0 else never
        # Copy i gets the seed plus i. EnvPool would ignore one that is given to `reset`.
        own = {"max_episode_steps": never, "num_envs": size, "seed": seed, "num_threads": threads}
        self._pool = envpool.make_gymnasium(**{**given, **own})
        with _quietly():
            self.obs[0][...] = self._pool.reset()[0]
        task.check(self.obs)

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        which = np.array(active, np.int32)
        reward, terminated = np.zeros(len(which)), np.zeros(len(which), bool)
        resets = self.is_last[which]
        # One that has terminated resets by itself, in place of its next step.
        is_cut = resets & ~self.terminated[which]
        self.calls += 1
        self.stepping = True
        if len(cut := which[is_cut]):
            self.obs[0][cut] = self._pool.reset(cut)[0]
        if len(going := which[~is_cut]):
            chosen = self.task.action.fields[0].own(actions[0][going])
            self.obs[0][going], reward[~is_cut], *ends, _ = self._pool.step(chosen, going)
            terminated[~is_cut] = ends[0] | ends[1]
        self.stepping = False
        reward[resets] = 0
        is_last = terminated | (self._lengths[which] + ~resets >= self._limit)
        self.record(which, reward, terminated, is_last, {})

    def restart_first(self, seed: int) -> None:
        """Whoever borrowed an environment had Gymnasium's."""

    def close(self) -> None:
        self._pool.close()
