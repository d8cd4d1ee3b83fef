"""Settings of the policy-gradient algorithms."""

from typing import Annotated, Any, ClassVar, Self

import pydantic

from tfrl.base.errors import ConfigError
from tfrl.configs.base import Count, Fraction, Int, Positive, Schedule, Weight, Width
from tfrl.configs.common import Constrained, Keys, OnlineConfig, Steps, Workers
from tfrl.configs.models import Activation, ModelConfig
from tfrl.specs.task import MASK_KEY

Epochs = Annotated[Int, pydantic.Field(ge=1, le=10_000)]


class PolicyGradientSettings(OnlineConfig):
    """PG, A2C, A3C, PPO and IMPALA."""

    is_policy_gradient: ClassVar[bool] = True

    entropy_coeff: Schedule = 0.0
    """The weight of the entropy bonus, or a schedule."""
    barrier_coeff: Schedule = 0.003
    """The weight of a penalty that keeps every choice possible, and continuous actions near their
    bounds."""
    vf_loss_coeff: Weight = 1.0
    """The weight of the value loss. With `adaptive_horizon`, a shared network scales a large one
    down."""
    stagger_envs: bool = True
    """Offsets environments whose episodes would all end together. Not with `whole_rounds`."""

    separate_critic: bool = True
    """Gives the value function its own network and memory."""
    critic_width: Width | None = None
    """The minimum width of a separate critic's dense layers."""
    critic_activation: Activation | None = None
    """Their activation: `relu`, unless you set `model.activation`, which null stands for."""
    critic_keys: Keys = ()
    """Keys of a Dict observation that only the critic sees."""
    hold_noise: bool = True
    """Holds exploration noise for several steps, early in a run or while every step pays the
    same."""
    adaptive_horizon: bool = False
    """Leans on a second value, with a discount of 0.99, as far as late rewards are noisy. It is on
    unless there are images, you set `gamma`, or `normalize_rewards` is off."""
    reward_loss_coeff: Weight = 0.0
    """The weight of a loss that predicts the next reward. With a memory, the default is 1."""

    @pydantic.model_validator(mode="after")
    def _check_critic(self) -> Self:
        if self.critic_keys and not self.separate_critic:
            raise ConfigError("`critic_keys` needs a critic of its own: set separate_critic=true.")
        for key in self.critic_keys:
            if key in self.ignore_keys or key == MASK_KEY:
                reason = "`ignore_keys` names too" if key in self.ignore_keys else "acting needs"
                raise ConfigError(f"`critic_keys` names {key!r}, which {reason}. Leave it out.")
        return self

    def notices(self) -> list[str]:
        given = {"critic_width": self.critic_width, "critic_activation": self.critic_activation}
        unused = [key for key, value in given.items() if value and not self.separate_critic]
        return super().notices() + [f"`{key}` applies to a `separate_critic`." for key in unused]

    @property
    def has_critic(self) -> bool:
        return self.separate_critic

    @property
    def hidden_keys(self) -> tuple[str | int, ...]:
        return self.critic_keys

    @property
    def critic_model(self) -> ModelConfig:
        model, least = self.model, self.critic_width or 1
        own: dict[str, Any] = {"head_hidden": [max(x, least) for x in model.head_hidden]}
        if not model.is_custom:
            own["hidden"] = [max(x, least) for x in model.hidden]
        return model.replace(**own, activation=self.critic_activation or model.activation)

    def schedules(self) -> dict[str, Schedule]:
        barrier = {"barrier_coeff": self.barrier_coeff} if self.barrier_coeff else {}
        return super().schedules() | {"entropy_coeff": self.entropy_coeff} | barrier

    @property
    def has_near_value(self) -> bool:
        return self.adaptive_horizon

    @property
    def predicts_reward(self) -> bool:
        return self.reward_loss_coeff > 0

    @property
    def holds_noise(self) -> bool:
        return self.hold_noise

    @property
    def staggers(self) -> bool:
        return self.stagger_envs and not self.whole_rounds


class SyncSettings(PolicyGradientSettings):
    """PG, A2C and PPO."""

    sample_async: bool = False
    """Collects the next batch during the update, so that data is one update old."""

    @property
    def overlaps(self) -> bool:
        return self.sample_async


class PGSettings(SyncSettings):
    """The plain policy gradient."""

    lr: Schedule = 3e-3
    rollout_fragment_length: Steps = 64


class A2CSettings(SyncSettings):
    """Advantage actor-critic."""

    default_rows: ClassVar[int] = 256

    lr: Schedule = 3e-3
    lambda_: Fraction = 0.9
    """The lambda of GAE or V-trace. A lower one relies more on the value function."""


class A3CSettings(PolicyGradientSettings):
    """Asynchronous advantage actor-critic. A batch is what one worker turns into one gradient."""

    is_asynchronous: ClassVar[bool] = True
    default_rows: ClassVar[int] = 256

    num_workers: Workers = 2
    lambda_: Fraction = 0.9
    """The lambda of GAE or V-trace. A lower one relies more on the value function."""
    grads_per_step: Count = 8
    """The number of gradients that are applied in each iteration."""

    @property
    def samplers_per_batch(self) -> int:
        return 1

    @pydantic.model_validator(mode="after")
    def _check_a3c(self) -> Self:
        if self.num_learners > 1:
            raise ConfigError(
                f"`num_learners` is {self.num_learners}, but A3C's workers compute its gradients; "
                "raise `num_workers` instead."
            )
        return self


class PPOSettings(SyncSettings, Constrained):
    """Proximal policy optimisation."""

    lr: Schedule = 1e-3
    lambda_: Fraction = 0.9
    """The lambda of GAE or V-trace. A lower one relies more on the value function."""
    minibatch_size: Count | None = None
    """Time steps in each gradient step."""
    num_epochs: Epochs = 10
    """Passes over each batch."""
    clip_param: Schedule = 0.2
    """PPO's clipping range for the probability ratio, or a schedule."""
    lr_kl_target: Schedule | None = None
    """The KL divergence of an update, or a schedule, to which the rate adapts, up to `lr`."""
    kl_coeff: Weight = 0.0
    """The weight of a penalty on the KL divergence."""
    kl_target: Positive | None = None
    """If set, `kl_coeff` adapts to keep the KL divergence near this value."""

    @property
    def minibatch_rows(self) -> float:
        parts = 8 if self.separate_critic and self.batch_rows >= 2048 else 4
        return self.minibatch_size or self.batch_rows / parts

    @property
    def gradient_rows(self) -> int:
        return self.minibatch_size or self.batch_rows // (8 if self.has_critic else 1)

    def schedules(self) -> dict[str, Schedule]:
        return super().schedules() | {"clip_param": self.clip_param}

    def notices(self) -> list[str]:
        notes, size = super().notices(), self.minibatch_size
        if size and self.model.has_memory and size % self.rollout_fragment_length:
            rows = self.sequences(size) * self.rollout_fragment_length
            notes.append(
                f"`minibatch_size` {size} is rounded up to {rows}: a memory learns from whole "
                f"sequences of {self.rollout_fragment_length} steps."
            )
        return notes

    @pydantic.model_validator(mode="after")
    def _check_ppo(self) -> Self:
        _check_fits(self, self.minibatch_size)
        if self.kl_target and not self.kl_coeff:
            raise ConfigError("`kl_target` adapts `kl_coeff`, which is 0; start it at, say, 0.2.")
        return self


class IMPALASettings(PolicyGradientSettings):
    """The importance-weighted actor-learner architecture."""

    is_asynchronous: ClassVar[bool] = True
    default_rows: ClassVar[int] = 512

    num_workers: Workers = 2
    lambda_: Fraction = 0.9
    """The lambda of GAE or V-trace. A lower one relies more on the value function."""
    minibatch_size: Count | None = None
    """Time steps in each gradient step, in whole sequences. By default, the batch."""
    num_epochs: Epochs = 1
    """Passes over each batch."""
    clip_rho: Positive = 1.0
    """V-trace's upper limit on the importance weight of a TD error."""
    clip_c: Positive = 1.0
    """V-trace's upper limit on the importance weight of a trace."""
    clip_pg_rho: Positive = 1.0
    """V-trace's upper limit on the importance weight of an advantage."""
    learner_queue_size: Count = 2
    """Batches that may wait for the learner."""

    @property
    def samplers_per_batch(self) -> int:
        return 1

    @pydantic.model_validator(mode="after")
    def _check_impala(self) -> Self:
        if self.minibatch_size and self.minibatch_size % self.rollout_fragment_length:
            raise ConfigError(
                f"`minibatch_size` ({self.minibatch_size}) must either be None or a multiple of "
                f"`rollout_fragment_length` ({self.rollout_fragment_length})."
            )
        _check_fits(self, self.minibatch_size)
        return self


def _check_fits(config: OnlineConfig, minibatch_size: int | None) -> None:
    rows = config.batch_rows
    if minibatch_size and minibatch_size > rows:
        raise ConfigError(
            f"`minibatch_size` ({minibatch_size}) is more than the batch of {rows} steps; lower "
            "it, or raise `train_batch_size`."
        )
