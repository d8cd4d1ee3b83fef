"""Refuses a model or a batch that is too large, from its settings alone. No TensorFlow.

Every figure is a lower bound, so nothing that would fit is refused. A core or an encoder of the
user's own counts as nothing.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

from tfrl.base import machine
from tfrl.base.errors import ConfigError
from tfrl.configs.common import Config, OnlineConfig
from tfrl.configs.models import ModelConfig, Size
from tfrl.configs.off_policy import ReplaySettings
from tfrl.specs.pictures import FRAME_SIDE
from tfrl.specs.task import Task

MAX_STATE = 1 << 26  # Numbers in one row of a policy's `state`.
MAX_WEIGHTS = 500_000_000  # At 2 GB, one protocol buffer or flat buffer can hold no more.
DT_SIZES = "horizon", "max_seq_len", "embed_dim", "num_layers", "num_heads"
_COPIES = 6  # Of a weight in training: itself, its gradient twice, its step and Adam's moments.
_ALWAYS_BUILT = 10**6  # Weights: so few that a misfit may as well be found by name.


def require_room_to_act(config: Config, task: Task, saved: Path | None = None) -> None:
    """`saved` is the file of arrays that the weights will be loaded from."""
    size, name = measure(config, task, 1), _name(config)
    if size.weights > MAX_WEIGHTS:
        raise ConfigError(
            f"{name} has at least {size.weights:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Make it narrower or shallower, or shrink the spaces."
        )
    if size.state > MAX_STATE:
        raise ConfigError(
            f"{name} has a state of {size.state:,} numbers, and the limit is {MAX_STATE:,}. Give "
            "it a smaller memory."
        )
    if saved and size.weights > max(saved.stat().st_size, _ALWAYS_BUILT):
        raise ConfigError(
            f"{name} has at least {size.weights:,} weights, far more than {saved.parent} holds. A "
            "checkpoint fits only the model that it was saved with."
        )
    _require_memory(4 * (size.weights + size.state + size.activations), name, "Make it smaller.")


def require_room_to_train(config: Config, task: Task, saved: Path | None = None) -> None:
    require_room_to_act(config, task, saved)
    length = config.sequence_length
    size, columns = measure(config, task, length), config.batch_columns
    model = 4 * _COPIES * size.weights * (1 + config.has_critic)
    _require_memory(model, f"With its optimizer, {_name(config).lower()}", "Make it smaller.")

    row = sum(f.size * f.dtype.itemsize for f in task.obs.fields) + 4 * task.action_size + 10
    rows = learned = columns * length
    if isinstance(config, ReplaySettings):
        rows = config.updates_per_call * columns * config.window_rows
    elif hasattr(config, "minibatch_size"):
        learned = config.minibatch_size or rows // 8
    order = getattr(config, "num_epochs", 1) * (columns if config.model.has_memory else rows)
    batch = rows * row + 4 * (columns * size.state + learned * size.activations + order)
    keys = "train_batch_size", "minibatch_size", "rollout_fragment_length", "max_seq_len", "n_step"
    settings = ", ".join(f"`{key}`" for key in keys if hasattr(config, key))
    _require_memory(
        model + batch,
        f"Learning from a batch of {columns * length:,} rows",
        f"Lower one of {settings}, or make the model smaller.",
    )
    if isinstance(config, OnlineConfig):
        envs, steps = config.envs_per_sampler, config.rollout_fragment_length
        _require_memory(
            envs * (steps * row + 4 * size.state),
            f"Sampling {steps:,} steps from each of {envs:,} environments",
            "Lower `num_envs_per_worker` or `rollout_fragment_length`.",
        )


def require_pictures(model: ModelConfig, task: Task) -> None:
    """Raises unless the model's settings for pictures have a picture that they fit."""
    found = [picture for picture in model.pictures_in(task.obs) if picture]
    if model.channels_first is not None and all(len(x.field.shape) < 3 for x in found):
        raise ConfigError(
            f"`model.channels_first` is set, but {task.obs.space} has no picture with channels."
        )
    if model.image_encoder not in ("auto", "halving") and not found:
        raise ConfigError(
            f"`model.image_encoder` is set, but {task.obs.space} has no picture. If an array with "
            "three axes is one, set `model.channels_first`."
        )
    for picture in found:
        if model.image_encoder == "nature" and min(picture.shape[:2]) < FRAME_SIDE:
            raise ConfigError(
                f"The Nature network needs {FRAME_SIDE} pixels a side, but {picture.field.label} "
                f"is {picture.shape[0]} by {picture.shape[1]}. Set model.image_encoder=auto."
            )


def measure(config: Config, task: Task, length: int) -> Size:
    """The size of the model, run over sequences of `length` steps."""
    model = config.model
    # Convolutions or a user's encoder may shrink any observation that has several axes.
    fields = zip(task.obs.fields, model.pictures_in(task.obs), strict=True)
    flat = [f.width for f, picture in fields if len(f.shape) < 2 or (f.is_discrete and not picture)]
    torso = [0 if model.encoder else sum(flat), *model.hidden]
    core = config.core_size(torso[-1], length)
    head = [core.outputs, *model.head_hidden, task.action.width]
    return Size(*map(sum, zip(_dense(torso), core, _dense(head), strict=True)))


def _dense(widths: Sequence[int]) -> Size:
    return Size(0, sum(a * b for a, b in itertools.pairwise(widths)), 0, sum(widths[1:]))


def _name(config: Config) -> str:
    """The model, with the settings that were changed from their defaults."""
    model, sizes = config.model, {}
    for group in model, config:
        for key, value in group:
            is_size = isinstance(value, int | tuple) and not isinstance(value, bool)
            is_models = group is model or key in DT_SIZES
            if is_size and is_models and value != type(group).model_fields[key].default:
                sizes[key] = value
    shown = ", ".join(f"{key}={str(value)[:60]}" for key, value in sizes.items())
    return f"The model ({shown})" if shown else "The model"


def _require_memory(needed: int, what: str, fix: str) -> None:
    if needed > (memory := machine.memory()):
        raise ConfigError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, and the limit is the "
            f"{memory / 1e9:,.1f} GB of memory that this process may have. {fix}"
        )
