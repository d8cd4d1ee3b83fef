"""From a config or a checkpoint to an Algorithm. What can fail does so before TensorFlow loads."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.base import registry
from tfrl.base.errors import ConfigError
from tfrl.configs import continuing, plain, sharing, sizes
from tfrl.configs.common import Config
from tfrl.configs.off_policy import replay_of
from tfrl.configs.resolve import Facts, Log, resolve, widest
from tfrl.configs.stored_model import StoredModel
from tfrl.datasets import training_data
from tfrl.datasets.episodes import Episodes
from tfrl.envs import named
from tfrl.envs.making import EnvMaker
from tfrl.envs.wrapping import find_wrapped
from tfrl.serving import origin
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import runtime, team_setup
from tfrl.training.best import is_same_task
from tfrl.training.first_env import FirstEnv

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

_log = logging.getLogger("tfrl")


def build(
    config: Config,
    saved: checkpoint.Checkpoint | None = None,
    default_task: Task | None = None,
    wrap: Callable[[EnvMaker], EnvMaker] | None = None,
) -> "Algorithm":
    """`default_task` is that of the weights that will be set. It may stand for an environment.

    `wrap` changes how the environment is made, in a way that the run does not store.
    """
    config, known = _checked(config), saved.task if saved else default_task
    with contextlib.ExitStack() as cleanup:
        first = None
        if config.online or config.env is not None:
            maker = find_wrapped(config.env, config.wrappers)
            first = _first_env(config, wrap(maker) if wrap else maker, saved, known, cleanup)
        team = first.team if first else {}
        if saved and (saved.team or team):
            team_setup.require_same_team(saved, team)
        task, data = (widest(team), None) if team else _task(config, first, known, bool(saved))
        facts = first.facts() if first else Facts()
        if data is not None:
            facts = dataclasses.replace(facts, log=_log_of(data))
        size = saved and facts.vector_size and saved.config.get("num_envs_per_worker")
        if size and config.online and config.online.num_envs_per_worker == size:
            config = config.replace(num_envs_per_worker=None)  # It followed the last vector.
        if facts.is_graph:  # Playing it starts TensorFlow.
            runtime.prepare(config, task.full)

        resolved = resolve(config, team or task, facts)
        config = resolved.config
        processes = first.processes(config.online) if first and config.online else 1
        if summary := resolved.summary(processes):
            _log.info("%s", summary)
        sizes.require_pictures(config.model, task.full)
        for notice in config.notices():
            _log.warning(notice)
        for each in resolved.policies:
            sizes.require_room_to_train(
                config, each.task.full, saved.arrays_file if saved else None
            )
        env = first.hand_over(config) if first else None
        runtime.prepare(config, task.full)

        from tfrl.training.algorithm import Algorithm  # It loads TensorFlow.

        if isinstance(config.model.encoder, StoredModel) and not known:
            from tfrl.models.keras_encoder import read_weights

            read_weights(config.model.encoder)
        return Algorithm(resolved, saved, env=env, env_processes=processes, data=data)


def _checked(config: Config) -> Config:
    """With a seed, after importing what it names."""
    plain.refuse_unsaved(config)
    plain.require_storable(config)
    for key in sharing.unknown_keys(config):
        _log.warning("`shared_keys` names %r, which no argument of the run is called.", key)
    if config.seed is None:
        config = config.replace(seed=secrets.randbelow(2**31))
    for module in config.imports:
        registry.import_module(module)
    if config.model.model_fields_set == {"name"}:  # Those imports may have registered it.
        config = config.replace(model=config.model.name)
    config.with_classes()
    return config


def _first_env(
    config: Config,
    maker: EnvMaker,
    saved: checkpoint.Checkpoint | None,
    known: Task | None,
    cleanup: contextlib.ExitStack,
) -> FirstEnv:
    first = FirstEnv(config, maker, cleanup)
    if first.wrapper_fault:
        if not saved or saved.state.get("has_new_task"):
            raise ConfigError(first.wrapper_fault)
        # A stored run's weights need its wrappers, so it opens with them.
        _log.warning("%s That takes a new run.", first.wrapper_fault)
    if known and not first.game and named.needs_fitting(known, first.task):
        cleanup.close()
        return FirstEnv(config, named.Maker(maker, known), cleanup)
    return first


def _task(
    config: Config, first: FirstEnv | None, known: Task | None, is_resumed: bool
) -> tuple[Task, Episodes | None]:
    """A lone agent's task, and its logged episodes."""
    task: Any = first.task if first else known
    if known:  # An encoder follows the type and the bounds that it was trained with.
        known.require_match(task, "the environment")
        actions = (known if is_resumed or known.log else task).action.space
        task = Task(known.obs.space, actions, task.critic_spaces, known.log)
    data = None
    if config.logs:
        data, logged = training_data.load(config, task and task.full)
        task = task if task and task.critic_spaces else logged
    task.behind = first.wrapper_names if first else known.behind if known else ()
    return task, data


def _log_of(data: Episodes) -> Log:
    lengths = (data.ends - data.starts)[data.finished].tolist()
    return Log(data.source, lengths, data.returns, lambda x: training_data.replay_rows(data, x))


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


def resume_from(
    saved: checkpoint.Checkpoint,
    config: Config,
    wrap: Callable[[EnvMaker], EnvMaker] | None = None,
) -> "Algorithm":
    require_same_algo(saved, config)
    config = continuing.resumed(config, saved.config)
    if not is_same_task(config, saved, "constraints"):  # Its episodes and scores were of another.
        saved.state["tally"]["recent"] = []
        saved.state.update(confirming={}, has_new_task=True, least_costs={})
    if not is_same_task(config, saved):  # And so is its replay.
        saved.state["plan"] |= {"in_flight": False, "stages": {}}
        saved = dataclasses.replace(saved, skips_replay=True)
    if (replay := replay_of(config)) and config.logs and saved.config.get("data") is None:
        if not (replay.checkpoint_replay or replay.exact_resume):
            saved = dataclasses.replace(saved, skips_replay=True)
        if not saved.skips_replay and checkpoint.holds_replay(saved.path):
            raise ConfigError(
                f"{saved.path} holds its replay, and `data` can only start one. To give that "
                "replay up, set checkpoint_replay=false, or start a new run with `init_from`."
            )
    if config.seed != saved.config["seed"]:  # Whoever changes it wants other random numbers.
        saved.state["plan"] |= {"generators": {}, "in_flight": False}
    return build(config, saved, wrap=wrap)


def with_model_of(saved: checkpoint.Checkpoint, config: Config) -> Config:
    """`config` with a checkpoint's model and wrappers, unless it gives its own."""
    for module in config.imports:
        registry.import_module(module)
    new = continuing.started_from(config, saved.config, bool(saved.team))
    if new.wrappers and not config.wrappers and config.env is not None:
        find_wrapped(config.env, new.wrappers, trusted=False)
    return new


def start_from(path: str | Path, config: Config) -> "Algorithm":
    """A new run with a checkpoint's weights and normalisers, and its model unless one is given."""
    parts = origin.read_start(path)
    saved = parts[0]
    config = with_model_of(saved, config)
    if missing := sharing.withheld(
        plain.as_plain({"model": config.model, "wrappers": config.wrappers})
    ):
        raise ConfigError(
            f"{path} withholds {', '.join(missing)}. Give them, or start from its run."
        )
    with contextlib.ExitStack() as cleanup:
        algorithm = cleanup.enter_context(build(config, default_task=saved.task))
        team_setup.require_same_team(saved, algorithm.team)
        saved.task.require_match(algorithm.network.task, "the environment")
        arrays = {name: x for part in parts for name, x in part.arrays("model").items()}
        if continuing.keeps_own_temperature(config):
            own = algorithm.get_weights()
            arrays |= {k: own[k] for k in arrays if k.endswith("/log_temperature")}
        with saved.fitting(plain.to_plain(config)):
            algorithm.set_weights(arrays)
        cleanup.pop_all()
    return algorithm
