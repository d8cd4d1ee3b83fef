"""What the first copy of an environment shows: its spaces, and what more of them would cost.

Times and sizes are measured, and vary from run to run. So they choose only the number of processes,
which changes no result. Otherwise they lead to a note, or to an error.
"""

import contextlib
import logging
import os
import sys
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tfrl.base import machine, random_state, reaper
from tfrl.base.errors import ConfigError, DataError
from tfrl.base.global_random import Stream
from tfrl.configs.common import Config, OnlineConfig
from tfrl.configs.off_policy import StartingData
from tfrl.configs.resolve import Facts, widest
from tfrl.envs import goals, pool, probe
from tfrl.envs.games import is_game, open_game
from tfrl.envs.making import EnvContext, EnvMaker, FromSpec, StartingWith, close_env, make_env
from tfrl.envs.time_steps import costs_in
from tfrl.envs.vector import FirstOfVector
from tfrl.envs.vetting import wrapper_fault, wrapper_names
from tfrl.envs.wrapping import Wrapped, atari, shows_atari_screen
from tfrl.specs.task import Task
from tfrl.training import team_setup

_LONG_S = 30.0  # A wait from which the user is told how to shorten it.
_WORTH_A_PROCESS_S = 6e-5  # A step. Below it, waking another process takes most of the gain.
_FIXED = (str, int, float, tuple, type(None), PurePath, np.generic)
_log = logging.getLogger("tfrl")


class FirstEnv:
    """`cleanup` closes the copy, unless the run takes it."""

    def __init__(self, config: Config, maker: EnvMaker, cleanup: contextlib.ExitStack) -> None:
        self._config, self._given = config, maker
        self._env = self._make(0)
        self._copy = probe.Copy()
        self._step_seconds: float | None = None
        self._maker = StartingWith(self._env, maker)
        cleanup.callback(self._close)
        self.game = open_game(self._env) if is_game(self._env) else None
        with Stream(0), reaper.watching_children():  # These may play in it.
            self.wrapper_fault = wrapper_fault(self._env)
            self.team = team_setup.find_team(config, self.game) if self.game else {}
        self.wrapper_names = wrapper_names(self._env)
        keys = config.ignore_keys, config.hidden_keys
        self.task = widest(self.team) if self.team else Task.of(self._env, *keys)
        if shows_atari_screen(self._env):
            _log.warning("These are Atari's raw frames. To preprocess them, set wrappers=[atari].")
        # One that is written in TensorFlow stands for any number of copies.
        graph = sys.modules.get("tfrl.envs.graph")  # Importing it would load TensorFlow.
        self.is_graph = bool(
            graph and isinstance(getattr(self._env, "unwrapped", None), graph.GraphEnv)
        )

    def _require_costs(self) -> None:
        if not (limits := self._config.limits):
            return
        if self.game or self.is_graph:
            kind = "several agents" if self.game else "a graph environment, which has no `info`"
            raise ConfigError(f"`constraints` cannot be used with {kind}.")
        try:
            costs_in(probe.first_info(self._env), limits)
        except DataError as error:
            raise ConfigError(str(error)) from None

    def _has_goals(self) -> bool:
        """Whether the run should use hindsight replay."""
        config = self._config
        if not isinstance(config, StartingData):
            return False
        if not (is_asked := config.hindsight) and "hindsight" in config.model_fields_set:
            return False
        try:
            if not self.game and goals.has_goals(self._env, self.task.full.obs.space):
                goals.require_fit(self._env)
                _log.info("The environment has goals, so replay relabels them in hindsight.")
                return True
            is_vector = isinstance(self._env, FirstOfVector)
            if is_asked or (is_vector and goals.has_keys(self.task.full.obs.space)):
                raise ConfigError(
                    f"it needs one agent, `{goals.ACHIEVED}` and `{goals.DESIRED}` in the "
                    "observation, and an environment with `compute_reward` that is no vector"
                )
        except ConfigError as error:
            if is_asked:
                raise ConfigError(f"`hindsight` cannot be used here: {error}.") from None
            _log.warning("The environment has goals, but hindsight replay is off: %s.", error)
        return False

    def facts(self) -> Facts:
        self._require_costs()
        online = self._config.online
        if online and online.vector:
            pool.arguments(self._given, online.env_config, self.task.full)
            return Facts(episode_lengths=lambda: probe.episode_lengths(self._env))
        size = self._env.vector.num_envs if isinstance(self._env, FirstOfVector) else None
        is_open = online and not size and "num_envs_per_worker" not in online.model_fields_set
        return Facts(
            most_envs=self._most_copies() if is_open else None,
            vector_size=size,
            is_graph=self.is_graph,
            has_goals=self._has_goals(),
            takes_turns=bool(self.game and self.game.takes_turns),
            episode_lengths=lambda: probe.episode_lengths(self.game or self._env),
        )

    def _most_copies(self) -> int | None:
        """1 if there can be no second copy, and otherwise None."""
        if self.is_graph:
            return None
        self._copy = probe.second_copy(self._env, lambda: self._make(1))
        if problem := self._copy.problem:
            _log.warning("A worker gets one copy of the environment, since %s.", problem)
            return 1
        if (seconds := self._step()) * probe.ENOUGH_STEPS >= _LONG_S:
            _log.warning(
                "A step of the environment takes %.2g s, so the first result may take minutes. For "
                "earlier ones, lower `train_batch_size` and `num_envs_per_worker`.",
                seconds,
            )
        return None

    def _require_room(self, config: OnlineConfig) -> None:
        """For the number of copies that was chosen. The user's own number is not measured."""
        each, count = self._copy, config.envs_per_sampler
        is_local = not (config.ray_address or os.environ.get("RAY_ADDRESS"))
        here = count * (config.num_samplers if is_local else 1)
        room = machine.memory() / 2**20 / 2  # Evaluation may make as many again.
        if count > 1 and here * each.megabytes > room:
            fitting = max(int(room / each.megabytes * count / here), 1)
            raise ConfigError(
                f"A copy of the environment takes {each.megabytes:,.0f} MB, so the run's {here} "
                f"copies would need over half of the machine's {2 * room:,.0f} MB. Set "
                f"num_envs_per_worker={fitting}, or another number that fits."
            )
        if count > 1 and count * each.seconds >= _LONG_S:
            _log.warning(
                "A copy of the environment takes %.2g s to make, and %d are wanted. To start "
                "sooner, lower `num_envs_per_worker`.",
                each.seconds,
                count,
            )

    def processes(self, config: OnlineConfig) -> int:
        """Among how many the driver's environments are shared."""
        if config.vector:
            return 1
        self._require_room(config)
        can_share = not (self.is_graph or isinstance(self._env, FirstOfVector))
        if config.num_env_processes:
            if config.num_env_processes > 1 and not can_share:
                raise ConfigError(
                    "`num_env_processes` does not apply to a vector or a graph environment. "
                    "Leave it out."
                )
            return config.num_env_processes
        is_id = _can_move(self._given, config.env_config)
        count = min(machine.cores(), config.envs_per_sampler // 2)
        if not (can_share and is_id and count > 1) or config.num_workers or config.exact_resume:
            return 1
        if machine.has_loaded_cuda():  # The environment may need a GPU, which the others lack.
            return 1
        return count if self._step() >= _WORTH_A_PROCESS_S else 1

    def hand_over(self, config: Config) -> Any:
        """The maker for the run. Where the driver has a single copy, this is it: a second one may
        be impossible."""
        if config.online and (
            config.workers or config.online.vector or config.online.envs_per_sampler > 1
        ):
            self._close()
            return self._given
        return self._maker

    def _step(self) -> float:
        if self._step_seconds is None:
            self._step_seconds = (
                0.0 if self.game or self.is_graph else probe.step_seconds(self._env)
            )
        return self._step_seconds

    def _make(self, index: int) -> Any:
        config = self._config
        context = EnvContext(config.env_config, 0, index, num_workers=config.workers)
        return make_env(self._given, context, config.seed)

    def _close(self) -> None:
        while self._maker.unused:
            close_env(self._maker.unused.pop())


def _can_move(maker: Any, env_config: dict[str, Any]) -> bool:
    """Whether a new interpreter would make the same environment. It would not see what a script
    has set in a module of its own, an argument that the script changes later, or the draws that
    other copies make from a generator of their module or class."""
    if isinstance(maker, Wrapped):
        own = all(_is_portable(wrapper, arguments, False) for wrapper, arguments in maker.wrappers)
        return own and _can_move(maker.maker, env_config)
    return isinstance(maker, FromSpec) and _is_portable(
        maker.spec.entry_point, maker.spec.kwargs | env_config, maker.names_module
    )


def _is_portable(entry: Any, arguments: dict[str, Any], names_module: bool) -> bool:
    name = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    module = sys.modules.get(name)
    file = Path(getattr(module, "__file__", None) or "")
    maker = getattr(module, entry.partition(":")[2], None) if isinstance(entry, str) else entry
    shared = (x for holder in (module, maker) for x in getattr(holder, "__dict__", {}).values())
    is_installed = entry is atari or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    has_no_script = "tfrl.bin.train" in sys.modules
    return (
        name != "__main__"
        and (is_installed or has_no_script or names_module)
        and not any(isinstance(x, random_state.Generator) for x in shared)
        and all(isinstance(x, _FIXED) for x in arguments.values())
    )
