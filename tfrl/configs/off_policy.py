"""Settings of the algorithms that learn from replay."""

import math
from typing import Annotated, Any, ClassVar, Self

import pydantic

from tfrl.base.errors import ConfigError
from tfrl.base.schedules import value_at
from tfrl.configs.base import (
    Count,
    Float,
    Fraction,
    Int,
    Natural,
    Positive,
    Schedule,
    Settings,
    Weight,
)
from tfrl.configs.common import Config, Constrained, Keys, OnlineConfig, Workers
from tfrl.configs.logs import DataSettings
from tfrl.configs.models import Layers

Rate = Annotated[Float, pydantic.Field(gt=0, le=1)]
NSteps = Annotated[Int, pydantic.Field(ge=1, le=1000)]
Capacity = Annotated[Int, pydantic.Field(ge=1, le=2**40)]


class ReplaySettings(OnlineConfig):
    """DQN, Ape-X and SAC. A batch is what one gradient step draws from replay."""

    grad_clip: Positive | None = 10.0
    n_step: NSteps = 3
    """The number of rewards in an n-step target."""
    burn_in: Annotated[Int, pydantic.Field(ge=0, le=100_000)] | None = None
    """Steps that refresh a stored memory: half a sequence, or all that GTrXL attends to."""
    replay_capacity: Capacity = 100_000
    """The size of the replay buffer, in time steps."""
    stacked_frames: bool = False
    """Says that the first axis stacks frames, so that replay stores each once. Wrappers that stack
    turn it on."""
    prioritized_replay: bool = True
    """Samples steps with a large TD error more often. DQN turns it off, unless you set
    `priority_alpha` or `priority_beta`."""
    priority_alpha: Fraction = 0.6
    """The exponent that turns a TD error into a priority. 0 samples uniformly."""
    priority_beta: Schedule = 0.4
    """The exponent of the weights that correct for priorities, or a schedule."""
    learning_starts: Natural = 1000
    """The number of time steps to collect before the first update."""
    training_intensity: Positive = 8.0
    """Steps replayed for each step collected. DQN chooses 32, and SAC its batch size. For Ape-X, it
    is an upper limit."""
    checkpoint_replay: bool = True
    """Keeps replay in the newest checkpoint."""
    hold_noise: bool = True
    """Holds random actions likewise, and keeps epsilon up until rewards vary. Setting epsilon turns
    it off."""
    timesteps_per_iteration: Natural = 1000

    @property
    def relabels(self) -> bool:
        return False

    @property
    def holds_noise(self) -> bool:
        return self.hold_noise

    @property
    def envs_per_sampler(self) -> int:
        return self.num_envs_per_worker or 16

    @property
    def sequence_length(self) -> int:
        return self.rollout_fragment_length if self.model.has_memory else 1

    @property
    def burn_in_rows(self) -> int:
        return self.sequence_length // 2 if self.burn_in is None else self.burn_in

    @property
    def rows_per_env(self) -> int:
        return self.replay_capacity // (self.envs_per_sampler * self.num_samplers)

    @property
    def window_rows(self) -> int:
        return self.burn_in_rows + self.sequence_length + self.n_step

    @property
    def batch_columns(self) -> int:
        rows = self.train_batch_size or (256 if self.model.has_memory else 128)
        return math.ceil(rows / self.sequence_length)

    @property
    def updates_per_call(self) -> int:
        """Gradient steps in one compiled call: about what one worker's fragment earns."""
        earned = self.training_intensity * self.envs_per_sampler * self.rollout_fragment_length
        return min(max(round(earned / self.batch_rows), 1), 128)

    def notices(self) -> list[str]:
        notes = super().notices()
        if not self.prioritized_replay and (
            key := _changed(self, "priority_alpha", "priority_beta")
        ):
            notes.append(f"`{key}` applies only with prioritized_replay=true.")
        if self.hold_noise and (key := _changed(self, "epsilon", "epsilon_base", "epsilon_alpha")):
            notes.append(f"`hold_noise` may explore more than `{key}` asks; set hold_noise=false.")
        return notes

    @pydantic.model_validator(mode="after")
    def _check_replay(self) -> Self:
        if self.burn_in and not self.model.has_memory:
            raise ConfigError(f"`burn_in` is {self.burn_in}, but the MLP has no memory to refresh.")
        window = self.window_rows
        streams = self.envs_per_sampler * self.num_samplers
        least = streams * (window + 2 * self.rollout_fragment_length)
        if self.replay_capacity < least:
            raise ConfigError(
                f"`replay_capacity` ({self.replay_capacity}) must be at least {least}, to hold a "
                f"window of {window} steps for each of {streams} environments."
            )
        _check_share("priority_beta", self.priority_beta)
        return self


class QSettings(ReplaySettings):
    """DQN and Ape-X."""

    double_q: bool = True
    """Uses double Q-learning."""
    dueling: bool = True
    """Uses a dueling head."""
    tau: Rate | None = None
    """Polyak averaging of the target at each gradient step: 0.01, unless you set
    `target_network_update_freq`."""
    target_network_update_freq: Count = 500
    """If `tau` is null, the number of environment steps between copies to the target network."""

    def notices(self) -> list[str]:
        notes = super().notices()
        if self.tau and (key := _changed(self, "target_network_update_freq")):
            notes.append(f"`{key}` applies only without `tau`; set tau=null.")
        return notes


class StartingData(DataSettings, ReplaySettings):
    """DQN and SAC, whose replay is in the main process, and can start with logged episodes."""

    hindsight: bool = False
    """Replays steps with goals that they reached. It is on for goal environments."""

    @property
    def relabels(self) -> bool:
        return self.hindsight

    @property
    def logs(self) -> DataSettings | None:
        return None if self.data is None else self

    @pydantic.model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data is not None and self.stacked_frames:
            raise ConfigError("`data` is stored in replay as it is; set stacked_frames=false.")
        for key in DataSettings.model_fields:
            if self.data is None and getattr(self, key):
                raise ConfigError(f"`{key}` says how to read `data`, and there is none.")
        return self


class TwinCritics(Settings):
    """SAC and IQL."""

    critic_lr: Schedule | None = None
    """The critics' learning rate. The default is `lr`."""
    critic_hidden: Layers = (128, 128)
    """The critics' layers after the action joins."""
    critic_warmup: Natural = 0
    """Gradient steps before the actor learns: 2,000 after `init_from` another algorithm."""
    tau: Rate = 0.01
    """Polyak averaging of the targets at each gradient step."""

    @property
    def has_critic(self) -> bool:
        return True

    def schedules(self: Any) -> dict[str, Schedule]:
        return {"lr": self.lr, "critic_lr": self.lr if self.critic_lr is None else self.critic_lr}


class SACSettings(TwinCritics, StartingData, Constrained):
    """Soft actor-critic."""

    lr: Schedule = 1e-3
    critic_keys: Keys = ()
    """Keys of a Dict observation that only the critic sees."""
    initial_temperature: Positive | None = None
    """In units of reward. By default, it follows the first rewards."""
    temperature_lr: Weight = 3e-3
    """The largest change of the log temperature in one gradient step. 0 keeps the temperature
    fixed."""
    target_entropy: Float | None = None
    """By default, -1 for each continuous element, plus 0.3 of the discrete choices' most."""
    n_step: NSteps = 1
    replay_capacity: Capacity = 1_000_000
    prioritized_replay: bool = False
    training_intensity: Positive = 128.0

    @property
    def hidden_keys(self) -> tuple[str | int, ...]:
        return self.critic_keys

    @property
    def price_tick(self) -> tuple[int, int]:
        return 2, round(250 * self.batch_rows / self.training_intensity)

    @property
    def envs_per_sampler(self) -> int:
        return self.num_envs_per_worker or 1


class DQNSettings(StartingData, QSettings):
    """Deep Q-learning."""

    has_epsilon: ClassVar[bool] = True

    epsilon: Schedule = ((0, 1.0), (10_000, 0.02))
    """The probability of a random action, or a schedule."""

    def epsilon_at(self, timesteps: int, worker_index: int) -> float:
        return value_at(self.epsilon, timesteps)

    @pydantic.model_validator(mode="after")
    def _check_epsilon(self) -> Self:
        _check_share("epsilon", self.epsilon)
        return self


class ApexSettings(QSettings):
    """Distributed prioritised replay."""

    is_asynchronous: ClassVar[bool] = True

    num_workers: Workers = 2
    num_replay_buffer_shards: Count = 1
    """The number of Ray actors that hold the replay buffer, up to one for each worker."""
    epsilon_base: Fraction = 0.4
    """The first worker's epsilon. Worker i of N, counting from 0, has `epsilon_base ** (1 +
    epsilon_alpha * i / (N - 1))`."""
    epsilon_alpha: Weight = 7.0
    """Controls how much smaller the last worker's epsilon is than the first's."""
    min_training_intensity: Weight = 2.0
    """Workers pause while the replay ratio is below this value. With 0, they never pause."""
    learner_queue_size: Count = 2
    """Batches that may wait for the learner."""

    def epsilon_at(self, timesteps: int, worker_index: int) -> float:
        if self.num_workers < 2:  # One policy must explore and exploit.
            rank = 0.25
        else:
            rank = (worker_index - 1) / (self.num_workers - 1) if worker_index else 0.5
        return self.epsilon_base ** (1 + self.epsilon_alpha * rank)

    def notices(self) -> list[str]:
        notes = super().notices()
        if self.num_replay_buffer_shards > self.num_samplers:
            notes.append(
                f"`num_replay_buffer_shards` {self.num_replay_buffer_shards} is lowered to "
                f"{self.num_samplers}: each worker's steps stay together on one shard."
            )
        return notes

    @pydantic.model_validator(mode="after")
    def _check_intensity(self) -> Self:
        if self.min_training_intensity > self.training_intensity:
            raise ConfigError(
                f"`min_training_intensity` ({self.min_training_intensity}) is more than the cap, "
                f"`training_intensity` ({self.training_intensity}); lower it."
            )
        return self


def replay_of(config: Config) -> ReplaySettings | None:
    """`config`, if it learns from replay."""
    return config if isinstance(config, ReplaySettings) else None


def _changed(config: ReplaySettings, *keys: str) -> str | None:
    """The first of `keys` that is not at its default."""
    fields = type(config).model_fields
    return next((k for k in keys if k in fields and getattr(config, k) != fields[k].default), None)


def _check_share(key: str, schedule: Schedule) -> None:
    largest = schedule if isinstance(schedule, float) else max(value for _, value in schedule)
    if largest > 1:
        raise ConfigError(f"`{key}` reaches {largest}, but should stay between 0 and 1.")
