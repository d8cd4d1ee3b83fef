"""Settings of the algorithms that learn from files."""

from typing import Annotated, ClassVar, Self

import pydantic

from tfrl.base.errors import ConfigError
from tfrl.configs.base import (
    Count,
    Depth,
    Float,
    Fraction,
    Int,
    Natural,
    Positive,
    Schedule,
    Weight,
    Width,
)
from tfrl.configs.common import BelowOne, OfflineConfig, Rows, Steps
from tfrl.configs.models import Size
from tfrl.configs.off_policy import TwinCritics

MAX_HORIZON = 100_000


class _Fitted(OfflineConfig):
    """BC and IQL, which fit any model to the logged actions."""

    rollout_fragment_length: Steps = 16
    """Time steps in a sequence, which is how far back a memory's gradients reach."""
    min_action_std: Positive = 0.2
    """The least deviation of a continuous action, as a share of half its range, for going on
    online."""

    @property
    def sequence_length(self) -> int:
        return self.rollout_fragment_length


class BCSettings(_Fitted):
    """Behaviour cloning, with a value that PPO can go on from."""

    train_batch_size: Rows = 1024
    vf_loss_coeff: Weight = 1.0
    """The weight of the value loss."""
    lambda_: Fraction = 0.95
    """The lambda of the value targets."""


class IQLSettings(TwinCritics, _Fitted):
    """Implicit Q-learning."""

    grad_clip: Positive | None = 10.0
    expectile: Annotated[Float, pydantic.Field(ge=0.5, lt=1)] = 0.8
    """0.5 gives the value of the logging policy, and nearly 1 that of its best actions."""
    advantage_weight: Weight = 3.0
    """Imitates with the weight `exp(advantage_weight * advantage)`, in standard deviations. 0
    clones the log."""
    updates_per_iteration: Count = 1000

    @property
    def estimates_return(self) -> bool:
        return True

    @property
    def sequence_length(self) -> int:
        return self.rollout_fragment_length if self.model.has_memory else 1

    def notices(self) -> list[str]:
        is_idle = self.rollout_fragment_length != 16 and not self.model.has_memory
        notes = ["`rollout_fragment_length` is for a memory, and the MLP has none."] * is_idle
        return super().notices() + notes


class DTSettings(OfflineConfig):
    """The Decision Transformer. `model` sets the layers before and after it."""

    needs_returns: ClassVar[bool] = True

    lr: Schedule = ((0, 2e-3), (1_000_000, 1e-4))
    gamma: Fraction = 1.0
    """It must be 1, because returns-to-go are not discounted."""
    normalize_rewards: bool = True
    """Standardises returns-to-go."""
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
    """Time-step embeddings, by default for the longest episode. Later steps reuse the last."""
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
