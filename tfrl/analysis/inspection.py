"""Playing one episode, and drawing what the policy remembered."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.analysis import figures, heatmaps
from tfrl.analysis.evaluation import open_policy, trusted_config
from tfrl.analysis.heatmaps import Heatmap
from tfrl.base.errors import ConfigError, require_at_least
from tfrl.configs.common import Config
from tfrl.configs.models import MODELS
from tfrl.envs.making import close_env, find_env
from tfrl.envs.playing import Recorder, play_one
from tfrl.serving import address, layout
from tfrl.serving.controller import find_controller
from tfrl.serving.loading import load_network
from tfrl.specs.spaces import Layout
from tfrl.storage import checkpoint

MAX_STEPS = 2000
_MAX_FIELDS, _MAX_ROWS = 4, 64  # Of observations, and of actions. More would not be read.
_log = logging.getLogger("tfrl")


def inspect(
    policy: str | Path,
    out: str | Path,
    *,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    seed: int | None = None,
    max_steps: int = MAX_STEPS,
    **options: Any,
) -> list[Heatmap]:
    """Plays an episode as `evaluate` does, draws it in `out`, and gives the memory's heatmaps."""
    require_at_least(max_steps=(max_steps, 1), seed=(seed or 0, 0))
    out, saved = figures.check_path(out), _read(policy)
    _require_core(trusted_config(saved), policy)
    if env is not None:
        find_env(env)  # A misspelt name should not wait for TensorFlow.
    network, config = load_network(saved)
    from tfrl.analysis import memory_plots
    from tfrl.serving.live import live_policy

    actor, instance = open_policy(live_policy(network, config), env, env_config, wrappers)
    task, recorder = network.task, Recorder(instance, network.task)
    try:
        actor.seed(seed)
        play_one(actor, recorder, seed, max_steps, **options)
    finally:
        close_env(instance)
    if not recorder.ended:
        _log.warning("The episode was cut off at %d steps; raise --max_steps for more.", max_steps)

    obs, actions = _columns(recorder.obs[:-1]), _columns(recorder.actions)
    rewards = np.array(recorder.rewards)
    applied = task.action_vector(actions)
    memory = memory_plots.heatmaps(network, obs, rewards, applied, compile=config.compile)
    context = [*_strips(task.obs, obs), *_strips(task.action, actions)]
    context.append(Heatmap("reward", "", rewards[:, None]))
    title = f"{policy}: an episode of length {len(rewards):,} and return {math.fsum(rewards):.4g}"
    heatmaps.draw(out, title, context, memory)
    return memory


def _read(source: str | Path) -> checkpoint.Checkpoint:
    path = Path(source).expanduser()
    if address.is_address(source) or (layout.find(path) and not checkpoint.candidates(path)):
        raise ConfigError(
            f"{source} is an export or a server, whose memory is opaque. Give the run directory "
            "or the checkpoint that it came from."
        )
    if find_controller(source):
        raise ConfigError(f"{source} is a controller. Give a run directory or a checkpoint.")
    return checkpoint.read(path)


def _require_core(config: Config, source: str | Path) -> None:
    if config.needs_returns:
        raise ConfigError(
            f"{source} is a Decision Transformer, whose memory is just its last `max_seq_len` "
            "steps. Only a core can be drawn."
        )
    if not config.model.has_memory:
        raise ConfigError(
            f"{source} is an MLP, which has no memory to draw. Train with a --model that has "
            f"one: {', '.join(name for name, cls in MODELS.items() if cls.has_memory)}."
        )


def _columns(rows: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _strips(space: Layout, columns: Sequence[np.ndarray]) -> list[Heatmap]:
    """The first few fields that are small enough to read. One choice is a row for each value."""
    strips = []
    for field, column in zip(space.fields, columns, strict=True):
        values = column.reshape(len(column), -1)
        if field.is_discrete and field.size == 1 and field.counts.item() <= _MAX_ROWS:
            values = values - field.starts.item() == np.arange(field.counts.item())
        if values.shape[1] <= _MAX_ROWS:
            strips.append(Heatmap(field.label, "", values.astype(np.float32)))
    return strips[:_MAX_FIELDS]
