"""From a config or a checkpoint to an Algorithm. What can fail does so before TensorFlow loads."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.base import registry
from tfrl.base.errors import ConfigError
from tfrl.configs import plain, sharing, sizes
from tfrl.configs.common import Config, OnlineConfig
from tfrl.configs.models import CustomConfig, resolve_model
from tfrl.configs.off_policy import QSettings, ReplaySettings, SACSettings
from tfrl.configs.offline import DTSettings, OfflineConfig
from tfrl.configs.on_policy import PolicyGradientSettings
from tfrl.datasets import training_data
from tfrl.envs import named
from tfrl.envs.wrapping import find_wrapped
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import defaults, runtime, team_setup
from tfrl.training.best import is_same_task
from tfrl.training.first_env import FirstEnv

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

_log = logging.getLogger("tfrl")


def build(
    config: Config, saved: checkpoint.Checkpoint | None = None, default_task: Task | None = None
) -> "Algorithm":
    """`default_task` is that of the weights that will be set. It may stand for an environment."""
    plain.refuse_unsaved(config)
    plain.require_storable(config)
    for key in sharing.unknown_keys(config):
        _log.warning("`shared_keys` names %r, which no argument of the run is called.", key)
    if config.seed is None:
        config = config.replace(seed=secrets.randbelow(2**31))
    for module in config.imports:
        registry.import_module(module)
    if config.model.name in registry.NEWER_MODELS and config.model.model_fields_set == {"name"}:
        config = config.replace(model=config.model.name)  # Those imports may have registered it.
    learner = registry.find(config.learner) if isinstance(config.learner, str) else config.learner
    has_no_env = isinstance(config, OfflineConfig) and config.env is None
    env = None if has_no_env else find_wrapped(config.env, config.wrappers)
    resolved = config.replace(env=env, model=resolve_model(config.model), learner=learner)
    with contextlib.ExitStack() as cleanup:
        known = saved.task if saved else default_task
        task: Any = known
        behind = known.behind if known else ()
        if env is not None:
            first = FirstEnv(resolved, cleanup)
            if first.wrapper_fault:
                if not saved or saved.state.get("has_new_task"):
                    raise ConfigError(first.wrapper_fault)
                # A stored run's weights need its wrappers, so it opens with them.
                _log.warning("%s That takes a new run.", first.wrapper_fault)
            if known and not first.game and named.needs_fitting(known, first.task):
                cleanup.close()
                resolved = resolved.replace(env=named.Maker(env, known))
                first = FirstEnv(resolved, cleanup)
            task, (config, resolved) = first.task, _fitted(config, resolved, first)
            behind = first.wrapper_names
            if first.game:
                return _build_team(config, resolved, first, saved)
        if saved and saved.team:
            raise ConfigError(f"{saved.path} has several agents, and this environment has one.")
        if known:  # An encoder follows the type and the bounds that it was trained with.
            known.require_match(task, "the environment")
            actions = (known if saved or known.log else task).action.space
            task = Task(known.obs.space, actions, task.critic_spaces, known.log)
        if isinstance(config, OfflineConfig):
            data, task = training_data.load(config, task)
            found = training_data.settings_from(data, config, saved.config if saved else {})
            config, resolved = config.replace(**found), resolved.replace(data=data, **found)
            if not isinstance(config, DTSettings):
                layers = defaults.behind_pictures(config, task)
                config, resolved = (defaults.applied(x, layers) for x in (config, resolved))
        elif isinstance(config, ReplaySettings) and getattr(config, "data", None) is not None:
            data, logged = training_data.load(config, task.full)
            task = task if task.critic_spaces else logged
            found = {"replay_capacity": training_data.replay_capacity(data, resolved)}  # type: ignore[arg-type]
            config, resolved = config.replace(**found), resolved.replace(data=data, **found)
        task.behind = behind
        sizes.require_pictures(config.model, task.full)
        for notice in resolved.notices():
            _log.warning(notice)
        sizes.require_room_to_train(resolved, task.full, saved.arrays_file if saved else None)
        runtime.prepare(resolved, task.full)

        from tfrl.training.algorithm import Algorithm  # It loads TensorFlow.

        return Algorithm(config, resolved, task, saved)


def _build_team(
    config: Config, resolved: Config, first: FirstEnv, saved: checkpoint.Checkpoint | None
) -> "Algorithm":
    assert first.game
    if saved:
        team_setup.require_same_team(saved, first.team)
    for notice in resolved.notices():
        _log.warning(notice)
    for task in first.team.values():
        sizes.require_room_to_train(resolved, task.full, saved.arrays_file if saved else None)
    sizes.require_pictures(config.model, first.task.full)
    runtime.prepare(resolved, first.task.full)

    from tfrl.training.team_algorithm import TeamAlgorithm  # It loads TensorFlow.

    return TeamAlgorithm(config, resolved, first.team, first.game.takes_turns, saved)


def _fitted(config: Config, resolved: Any, first: FirstEnv) -> tuple[Config, Config]:
    """Both configs, with the settings that follow from the environment."""
    if isinstance(config, OnlineConfig):
        resolved = resolved.replace(**first.vector_settings())
        for_team = {}
        if first.team:
            for_team = team_setup.chosen_settings(config, first.team)
            fixed = team_setup.fixed_settings(config, first.team) | for_team
            config, resolved = config.replace(**fixed), resolved.replace(**fixed)
        is_given = "num_envs_per_worker" in resolved.model_fields_set
        most = None if is_given else first.most_copies()
        if first.is_graph:  # Playing it starts TensorFlow.
            runtime.prepare(resolved, first.task.full)
        chosen = defaults.choose(resolved, first.task, most, first.is_graph, first.episode_lengths)
        config, resolved = (defaults.applied(x, chosen) for x in (config, resolved))
        resolved = resolved.replace(num_env_processes=first.processes(resolved))
        _log.info("%s", defaults.summary(resolved, for_team | chosen))
    return config, resolved.replace(env=first.hand_over(resolved))


def restore(path: str | Path, **overrides: Any) -> "Algorithm":
    """Loads an algorithm from a checkpoint, so that you can continue to train it.

    This imports the environment and classes that the stored config names: trust it like a script.

    Args:
      path: A checkpoint, or a run directory, whose newest checkpoint is used.
      **overrides: Settings to change, such as `num_workers=0`.

    Returns:
      The algorithm. Use it in a `with` block.

    Raises:
      CheckpointError: There is no readable checkpoint at `path`.
      ConfigError: An override is invalid.
    """
    saved = checkpoint.read(path)
    values = saved.config
    for key, value in overrides.items():
        values = plain.override(values, key, value)
    if (config := plain.from_plain(values)).tracking:
        _log.warning("Only `tfrl.train` sends results to a tracker, so these are not sent.")
    return resume_from(saved, config)


def require_same_algo(saved: checkpoint.Checkpoint, config: Config) -> None:
    if config.algo != saved.config["algo"]:
        raise ConfigError(
            f"{saved.path} is a {saved.config['algo']} run, and cannot go on as {config.algo}. To "
            "start a new run from its weights, use `init_from`."
        )


def resume_from(saved: checkpoint.Checkpoint, config: Config) -> "Algorithm":
    require_same_algo(saved, config)
    config = _keeping(config, saved, [*defaults.CHOSEN, *config.if_absent])
    now, before = plain.without_types([plain.to_plain(config), saved.config])
    if now["lr"] != before["lr"] and now.get("lr_kl_target") == before.get("lr_kl_target", False):
        config = config.replace(lr_kl_target=None)  # A learning rate that is given does not adapt.
    is_adaptive = now.get("adaptive_horizon") and before.get("adaptive_horizon")
    if is_adaptive and any(now[key] != before[key] for key in ("gamma", "lambda_")):
        _log.warning("With a new `gamma` or `lambda_`, the run goes on without `adaptive_horizon`.")
        config = config.replace(adaptive_horizon=False)
    if not is_same_task(config, saved):
        # Its returns and its replay say nothing of this environment.
        saved.state["tally"]["recent"] = []
        saved.state.update(confirming={}, has_new_task=True)
        saved.state["plan"] |= {"in_flight": False, "stages": {}}
        saved = dataclasses.replace(saved, skips_replay=True)
    if now.get("data") is not None and before.get("data") is None:
        if not (now.get("checkpoint_replay") or now["exact_resume"]):
            saved = dataclasses.replace(saved, skips_replay=True)
        if not saved.skips_replay and checkpoint.holds_replay(saved.path):
            raise ConfigError(
                f"{saved.path} holds its replay, and `data` can only start one. To give that "
                "replay up, set checkpoint_replay=false, or start a new run with `init_from`."
            )
    if config.seed is None:
        config = config.replace(seed=saved.config["seed"])
    if config.seed != saved.config["seed"]:  # Whoever changes it wants other random numbers.
        saved.state["plan"] |= {"generators": {}, "in_flight": False}
    return build(config, saved)


def _keeping(config: Config, saved: checkpoint.Checkpoint, keys: Iterable[str]) -> Config:
    """`config` with the stored run's layers and values of `keys`, wherever it sets none."""

    def unset(new: Any, old: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        open_keys = type(new).model_fields.keys() - new.model_fields_set
        return {key: old[key] for key in keys if key in open_keys and key in old}

    model, stored = config.model, plain.with_absent(saved.config, type(config))
    if isinstance(model, CustomConfig) or model.name == stored["model"]["name"]:
        model = model.replace(**unset(model, stored["model"], defaults.CHOSEN_IN_MODEL))
    return config.replace(**plain.with_types(unset(config, stored, keys)), model=model)


def with_model_of(saved: checkpoint.Checkpoint, config: Config) -> Config:
    """`config` with a checkpoint's model, unless it gives its own."""
    stored = plain.from_plain(saved.config)
    given = {key for key in config.model_fields_set if getattr(config, key) is not None}
    if isinstance(config, DTSettings) and isinstance(stored, DTSettings):
        config = config.replace(**{k: getattr(stored, k) for k in sizes.DT_SIZES if k not in given})
    if "model" not in given:
        for module in config.imports:
            registry.import_module(module)
        config = config.replace(model=resolve_model(stored.model, may_import=False))
    if "hold_noise" in type(config).model_fields.keys() - given:
        config = config.replace(hold_noise=False)  # A trained policy has its own way to the goal.
    if (
        isinstance(config, PolicyGradientSettings)
        and not {"separate_critic", "critic_keys"} & given
    ):
        config = config.replace(separate_critic=stored.has_critic)  # The value is carried over too.
    if isinstance(config, SACSettings) and "critic_warmup" not in given:
        # An untrained critic would undo the policy.
        config = config.replace(critic_warmup=0 if isinstance(stored, SACSettings) else 2000)
    critics = ["critic_keys", "critic_width", "critic_hidden"] * config.has_critic
    unit = ["rescale_values"] * isinstance(stored, QSettings)
    if "wrappers" not in given and stored.wrappers and config.env is not None:
        for module in config.imports:
            registry.import_module(module)
        find_wrapped(config.env, stored.wrappers, trusted=False)
    team = ["policies", "agent_ids", "central_critic"] * bool(saved.team)
    return _keeping(config, saved, ["ignore_keys", "wrappers", *unit, *critics, *team])


def start_from(path: str | Path, config: Config) -> "Algorithm":
    """A new run with a checkpoint's weights and normalisers, and its model unless one is given."""
    saved = checkpoint.read(path)
    config = with_model_of(saved, config)
    with contextlib.ExitStack() as cleanup:
        algorithm = cleanup.enter_context(build(config, default_task=saved.task))
        team_setup.require_same_team(saved, algorithm.team)
        saved.task.require_match(algorithm.network.task, "the environment")
        arrays = saved.arrays("model")
        if getattr(config, "initial_temperature", None):
            own = algorithm.get_weights()
            arrays |= {k: own[k] for k in arrays if k.endswith("/log_temperature")}
        with saved.fitting(plain.to_plain(config)):
            algorithm.set_weights(arrays)
        cleanup.pop_all()
    return algorithm
