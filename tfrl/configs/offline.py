"""Settings of the algorithms that learn from files."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs.base import (
    Count,
    Depth,
    Float,
    Fraction,
    Int,
    Natural,
    Positive,
    Schedule,
    Settings,
    Weight,
    Width,
)
from tfrl.configs.common import Config, Steps
from tfrl.configs.models import Size

BelowOne = Annotated[Float, pydantic.Field(ge=0, lt=1)]
Rows = Annotated[Int, pydantic.Field(ge=1, le=2**24)]
MAX_HORIZON = 100_000
ONE_COLUMN = ("reward", "time", "action_prob", "action_logp")
FLAGS = ("terminated", "truncated", "start")
ROLES = ("obs", "action", *ONE_COLUMN, "episode", *FLAGS, "next_obs", "ignore")
_OPTIONS = ("categories", "time_format", "drop")
_DROPS = ["gaps"], ["skips"], ["gaps", "skips"], ["skips", "gaps"]


def checked_columns(columns: Any) -> dict[str, Any]:
    """The `columns` setting as plain values."""
    if not isinstance(columns, Mapping):
        raise ConfigError(
            f"`columns` is {columns!r}, but should be a mapping such as {{obs: [Stock, Sold], "
            "action: Order, reward: Margin}, with a space after each colon."
        )

    def names(key: str, value: Any, may_nest: bool) -> Any:
        if isinstance(value, Mapping) and value and may_nest:
            return {str(part): names(key, x, False) for part, x in value.items()}
        is_list = not isinstance(value, str | Mapping) and hasattr(value, "__len__")
        found = list(value) if is_list and key not in (*ONE_COLUMN, "time_format") else [value]
        if not all(isinstance(x, str) or type(x) is int for x in found):
            raise ConfigError(
                f"`columns.{key}` is {value!r}, but should be a name"
                f"{'' if key in ONE_COLUMN else ' or a list of names'}. Put a name such as "
                "'on' or '1.5' in quotes."
            )
        if len(set(found)) < len(found) or not (found or key in ("ignore", "drop")):
            raise ConfigError(f"`columns.{key}` is {value!r}. List each name once.")
        return [str(x) for x in found] if is_list else str(value)

    result = {}
    for key, value in columns.items():
        if key not in ROLES + _OPTIONS:
            hint = suggest(key, ROLES + _OPTIONS)
            hint = "Put a space after each colon." if ":" in str(key) else hint
            raise ConfigError(f"`columns` has no key {key!r}. {hint}")
        if value is True and key == "terminated":  # Every row is a whole episode.
            result[key] = value
        elif value is not None:
            result[key] = names(key, value, key in ("obs", "action", "next_obs", "categories"))
    if not isinstance(result.get("categories", {}), dict):
        raise ConfigError("`columns.categories` should look like {Order: [none, small, large]}.")
    if result.get("drop", []) not in ([], "gaps", "skips", *_DROPS):
        raise ConfigError(f"`columns.drop` is {result['drop']!r}; give gaps, skips or both.")
    return result


class DataSettings(Settings):
    """DT and BC learn from logged episodes, and DQN and SAC can start their replay with them."""

    data: Any = None
    """The logged episodes: a file, a folder, a glob, a list of those, or a `tfrl.Episodes`."""
    columns: dict[str, Any] = pydantic.Field(default_factory=dict)
    """What each column of the data is, as in `{obs: [Stock, Sold], action: Order, reward: Margin,
    episode: Site, time: Date}`. A role that you leave out is found by its usual name."""
    episode_length: Count | None = None
    """Splits the log into episodes of this many steps. Use it if the log does not mark where they
    end."""
    actions_in_input_normalized: bool = False
    """Says that the logged actions are scaled to [-1, 1] from the bounds of the action space."""
    clip_actions: bool = False
    """Clips logged actions to the action space. Otherwise, an action outside it is an error."""

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _check_columns(cls, value: Any) -> Any:
        return checked_columns({} if value is None else value)

    @pydantic.field_validator("data")
    @classmethod
    def _paths(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            return tuple(map(os.fspath, paths)) if paths is value else os.fspath(value)
        if not (value is None or hasattr(value, "require_finished")):
            raise ValueError("should be a path, a list of paths or a tfrl.Episodes")
        return value


class OfflineConfig(DataSettings, Config):
    """DT and BC. `env` is optional, and serves only to check the data and to evaluate."""

    holdout: BelowOne | None = None
    """The fraction of episodes that are held out to measure `holdout_loss`. The default is 0.1, or
    0 if there is an `env`."""
    train_batch_size: Rows = 256
    """Time steps of data in each update."""
    updates_per_iteration: Count = 200
    """The number of updates in an iteration, and so between evaluations."""
    evaluation_episodes: Annotated[Int, pydantic.Field(ge=0, le=10_000)] = 10
    """The number of greedy episodes to play in `env` after each iteration."""

    @property
    def sequence_length(self) -> int:
        raise NotImplementedError

    @property
    def batch_columns(self) -> int:
        return -(-self.train_batch_size // self.sequence_length)

    @property
    def plays_episodes(self) -> bool:
        return self.env is not None and self.evaluation_episodes > 0

    def notices(self) -> list[str]:
        notes, fields = [], type(self).model_fields
        rows = self.batch_columns * self.sequence_length
        if self.train_batch_size not in (rows, fields["train_batch_size"].default):
            notes.append(
                f"`train_batch_size` {self.train_batch_size} is rounded up to {rows}: "
                f"{self.batch_columns} whole sequences of {self.sequence_length} steps."
            )
        changed = self.evaluation_episodes not in (0, fields["evaluation_episodes"].default)
        if self.env is None and (changed or self.env_config):
            notes.append("`evaluation_episodes` and `env_config` need an `env`, and there is none.")
        return notes


class BCSettings(OfflineConfig):
    """Behaviour cloning, with a value that PPO can go on from."""

    train_batch_size: Rows = 1024
    rollout_fragment_length: Steps = 16
    """The length of a training sequence in time steps, which is how far back a memory's gradients
    reach."""
    vf_loss_coeff: Weight = 1.0
    """The weight of the value loss."""
    lambda_: Fraction = 0.95
    """The lambda of the value targets. A lower value reduces variance, and relies more on the value
    function."""
    min_action_std: Positive = 0.2
    """The minimum standard deviation of a continuous action, as a fraction of half its range. It
    keeps a cloned policy exploring under PPO."""

    @property
    def sequence_length(self) -> int:
        return self.rollout_fragment_length


class DTSettings(OfflineConfig):
    """The Decision Transformer. `model` sets the layers before and after it."""

    lr: Schedule = ((0, 2e-3), (1_000_000, 1e-4))
    gamma: Fraction = 1.0
    """It must be 1, because returns-to-go are not discounted."""
    normalize_rewards: bool = True
    """Standardises returns-to-go by their mean and standard deviation in the data."""
    grad_clip: Positive | None = 1.0
    max_seq_len: Annotated[Int, pydantic.Field(ge=1, le=4096)] = 8
    """The context length in time steps, including the current one."""
    embed_dim: Width = 64
    """The size of a token embedding, which must be a multiple of `num_heads`."""
    num_layers: Depth = 2
    """The number of transformer blocks."""
    num_heads: Depth = 2
    """The number of attention heads in each block."""
    horizon: Annotated[Int, pydantic.Field(ge=1, le=MAX_HORIZON)] | None = None
    """The number of time-step embeddings. Later steps reuse the last one. The default is the length
    of the longest episode."""
    target_return: Float | None = None
    """The return to ask for when acting. The default is the 90th percentile of the data's
    returns."""
    embed_pdrop: BelowOne = 0.1
    """The dropout rate of the token embeddings."""
    resid_pdrop: BelowOne = 0.1
    """The dropout rate of each block's residual branches."""
    attn_pdrop: BelowOne = 0.1
    """The dropout rate of the attention weights."""
    weight_decay: Weight = 0.1
    """AdamW's weight decay, which applies only to dense kernels."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """AdamW's two beta coefficients."""
    warmup_updates: Natural = 100
    """The learning rate rises from zero over this many updates."""
    loss_coef_actions: Weight = 1.0
    """The weight of the action loss, which is a cross-entropy or a squared error."""
    loss_coef_obs: Weight = 0.0
    """The weight of the squared error in predicting an observation from its return token."""
    loss_coef_returns_to_go: Weight = 0.0
    """The weight of the squared error in predicting the next return-to-go from an action token."""

    @property
    def sequence_length(self) -> int:
        return self.max_seq_len

    @property
    def context_steps(self) -> int:
        return self.max_seq_len

    def core_size(self, inputs: int, length: int) -> Size:
        width, layers, steps = self.embed_dim, self.num_layers, self.max_seq_len
        weights = width * (inputs + (self.horizon or 0) + 12 * width * layers)
        # Three tokens a step, though the last layer may work out only one of them.
        each = (3 * layers - 2) * (10 * width + 3 * steps * self.num_heads)
        return Size(width, weights, steps, each * steps // length)  # Acting runs a whole window.

    @pydantic.model_validator(mode="after")
    def _check_dt(self) -> Self:
        if self.embed_dim % self.num_heads:
            raise ConfigError(
                f"`embed_dim` ({self.embed_dim}) must be a multiple of `num_heads` "
                f"({self.num_heads})."
            )
        if self.model.has_memory:
            raise ConfigError(
                f"`model` is {self.model.name}, but a Decision Transformer is its own memory: set "
                "`max_seq_len`. To clone data with another memory, use --algo=bc."
            )
        if self.gamma != 1:
            raise ConfigError(f"`gamma` is {self.gamma}, but returns-to-go are not discounted.")
        if not (self.loss_coef_actions or self.loss_coef_obs or self.loss_coef_returns_to_go):
            raise ConfigError("Every `loss_coef_*` is 0, so there is nothing to learn.")
        return self
