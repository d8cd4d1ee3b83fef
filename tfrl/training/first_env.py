"""What the first copy of an environment shows: its spaces, and how many more a run can afford."""

import contextlib
import logging
import math
import sys
import time
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tfrl.base import machine
from tfrl.base.errors import ConfigError
from tfrl.configs.common import Config, OnlineConfig
from tfrl.envs import probe
from tfrl.envs.games import is_game, open_game
from tfrl.envs.making import EnvContext, FromSpec, StartingWith, close_env, make_env
from tfrl.envs.vector import FirstOfVector
from tfrl.envs.wrapping import Wrapped, atari, shows_atari_screen
from tfrl.specs.task import Task
from tfrl.training import team_setup

# A copy's (seconds to make, megabytes, seconds a step) from which a worker has only so many. The
# steps are coarse, so that the same environment gets the same number on a busier machine.
_COSTLY = {1: (10, 512, 0.5), 4: (0.5, 32, 0.005)}
_WORTH_A_PROCESS_S = 6e-5  # A step. Below it, waking another process takes most of the gain.
_FIXED = (str, int, float, tuple, type(None), PurePath, np.generic)
_log = logging.getLogger("tfrl")


class FirstEnv:
    """`config` holds objects, not names. `cleanup` closes the copy, unless the run takes it."""

    def __init__(self, config: Config, cleanup: contextlib.ExitStack) -> None:
        self._config, began = config, time.monotonic()
        self._env = self._make(0)
        self._seconds = time.monotonic() - began
        self._step_seconds: float | None = None
        self._maker = StartingWith(self._env, config.env)
        cleanup.callback(self._close)
        self.game = open_game(self._env) if is_game(self._env) else None
        self.team = team_setup.find_team(config, self.game) if self.game else {}
        if self.team:  # Defaults follow the policy with the most to read.
            self.task = max(self.team.values(), key=lambda task: task.full.obs.width)
        else:
            team_setup.refuse_team_settings(config)
            self.task = Task.of(self._env, config.ignore_keys, getattr(config, "critic_keys", ()))
        if shows_atari_screen(self._env):
            _log.warning("These are Atari's raw frames. To preprocess them, set wrappers=[atari].")
        # One that is written in TensorFlow stands for any number of copies.
        graph = sys.modules.get("tfrl.envs.graph")  # Importing it would load TensorFlow.
        self.is_graph = bool(
            graph and isinstance(getattr(self._env, "unwrapped", None), graph.GraphEnv)
        )

    def vector_settings(self) -> dict[str, Any]:
        """What a `VectorEnv` decides."""
        config = self._config
        if not (isinstance(self._env, FirstOfVector) and isinstance(config, OnlineConfig)):
            return {}
        size = self._env.vector.num_envs
        if config.exact_resume:
            raise ConfigError(
                "`exact_resume` replays each environment alone, which a `VectorEnv` cannot do. "
                "Give a single environment with `num_envs_per_worker`, or leave the setting out."
            )
        if config.num_envs_per_worker not in (None, size):
            raise ConfigError(
                f"`num_envs_per_worker` is {config.num_envs_per_worker}, but the vector "
                f"environment has {size}. Leave the setting out."
            )
        return {"num_envs_per_worker": size, "whole_rounds": True}

    def most_copies(self) -> int | None:
        """How many a worker should have at the most, or None if they are cheap."""
        if self.is_graph:
            return None
        too_slow = self._seconds > 3 * _COSTLY[1][0]  # Even if much of that was importing.
        copy = (
            probe.Copy(self._seconds)
            if too_slow
            else probe.second_copy(self._env, lambda: self._make(1))
        )
        if copy.problem:
            _log.warning("A worker gets one copy of the environment, since %s.", copy.problem)
            return 1
        costs = copy.seconds, copy.megabytes, self._step()
        for count, limits in _COSTLY.items():
            if any(cost >= limit for cost, limit in zip(costs, limits, strict=True)):
                message = (
                    "A copy of the environment takes %.2g s to make, %.0f MB, and %.2g s a step."
                )
                _log.info(message, *costs)
                return count
        return None

    def episode_lengths(self) -> list[int]:
        """Of random play; empty where that would be slow."""
        limit = math.inf if self.is_graph else _COSTLY[4][2]
        return [] if self.game else probe.episode_lengths(self._env, limit)

    def processes(self, config: OnlineConfig) -> int:
        """Among how many the driver's environments are shared."""
        can_share = not (self.is_graph or isinstance(self._env, FirstOfVector))
        if config.num_env_processes:
            if config.num_env_processes > 1 and not can_share:
                raise ConfigError(
                    "`num_env_processes` does not apply to a vector or a graph environment. "
                    "Leave it out."
                )
            return config.num_env_processes
        is_id = _can_move(config.env, config.env_config)
        count = min(machine.cores(), config.envs_per_sampler // 2)
        if not (can_share and is_id and count > 1) or config.num_workers or config.exact_resume:
            return 1
        return count if self._step() >= _WORTH_A_PROCESS_S else 1

    def hand_over(self, config: Config) -> Any:
        """The maker for the run. Where the driver has a single copy, this is it: a second one may
        be impossible."""
        if isinstance(config, OnlineConfig) and (config.num_workers or config.envs_per_sampler > 1):
            self._close()
            return self._config.env
        return self._maker

    def _step(self) -> float:
        if self._step_seconds is None:
            self._step_seconds = (
                0.0 if self.game or self.is_graph else probe.step_seconds(self._env)
            )
        return self._step_seconds

    def _make(self, index: int) -> Any:
        config = self._config
        workers = getattr(config, "num_workers", 0)
        return make_env(config.env, EnvContext(config.env_config, 0, index, num_workers=workers))

    def _close(self) -> None:
        while self._maker.unused:
            close_env(self._maker.unused.pop())


def _can_move(maker: Any, env_config: dict[str, Any]) -> bool:
    """Whether a new interpreter would make the same environment. It would not see what a script
    has set in a module of its own, or an argument that the script changes later."""
    if isinstance(maker, Wrapped):
        own = all(_is_portable(wrapper, arguments, False) for wrapper, arguments in maker.wrappers)
        return own and _can_move(maker.maker, env_config)
    return isinstance(maker, FromSpec) and _is_portable(
        maker.spec.entry_point, maker.spec.kwargs | env_config, maker.names_module
    )


def _is_portable(entry: Any, arguments: dict[str, Any], names_module: bool) -> bool:
    name = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    is_installed = entry is atari or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    has_no_script = "tfrl.bin.train" in sys.modules
    return (
        name != "__main__"
        and (is_installed or has_no_script or names_module)
        and all(isinstance(x, _FIXED) for x in arguments.values())
    )
