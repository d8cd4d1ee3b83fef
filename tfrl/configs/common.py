"""Settings that every algorithm has, and those of all that sample or that learn from files."""

import math
import re
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import pydantic

from tfrl.base import registry
from tfrl.base.errors import ConfigError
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
from tfrl.configs.logs import DataSettings
from tfrl.configs.models import (
    CustomConfig,
    MLPConfig,
    ModelConfig,
    Size,
    parse_model,
    resolve_model,
)
from tfrl.configs.wrappers import Wrappers
from tfrl.specs.roles import NAME

Workers = Annotated[Int, pydantic.Field(ge=0, le=10_000)]
Keys = Annotated[
    tuple[str | Int, ...], pydantic.BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
]
Names = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
]
Trackers = Annotated[
    tuple[Literal["mlflow", "wandb"], ...],
    pydantic.BeforeValidator(lambda x: [x] if isinstance(x, str) else x),
]
Steps = Annotated[Int, pydantic.Field(ge=1, le=100_000)]
BelowOne = Annotated[Float, pydantic.Field(ge=0, lt=1)]
Rows = Annotated[Int, pydantic.Field(ge=1, le=2**24)]
_BONUS = 0.01  # What `exploration_bonus=true` stands for.
Bonus = Annotated[
    Schedule, pydantic.BeforeValidator(lambda x: _BONUS * x if type(x) is bool else x)
]


def _as_texts(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(x) if type(x) is int else x for x in values]


def _as_directory(name: str) -> str:
    if not re.fullmatch(NAME, name, re.ASCII):
        raise ValueError("should be a letter, then up to 63 letters, digits, _ or -")
    return name


Patterns = Annotated[tuple[str, ...], pydantic.BeforeValidator(_as_texts)]
PolicyName = Annotated[str, pydantic.AfterValidator(_as_directory)]
if TYPE_CHECKING:
    Model = ModelConfig  # What `parse_model` makes of whatever is given.
else:
    Model = Any


class Config(Settings):
    """Every algorithm."""

    # These three come from the table in `tfrl.api`. The classes are named as `module:Class`.
    algo: ClassVar[str]
    learner_class: ClassVar[str]
    source_class: ClassVar[str]
    is_asynchronous: ClassVar[bool] = False
    is_policy_gradient: ClassVar[bool] = False  # Its policy may play better sampled than greedy.
    has_epsilon: ClassVar[bool] = False  # One rate of random actions, which results report.
    needs_returns: ClassVar[bool] = False  # It learns only from episodes that were finished.

    env: Any = None
    """A Gymnasium id, a registered name, `module:id`, `module:callable` or a PettingZoo module. In
    Python, also a callable or an instance."""
    env_config: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The environment's arguments."""
    wrappers: Wrappers = ()
    """Innermost first: `atari`, names in `gymnasium.wrappers` or `module:Class`, with arguments as
    in `{FrameStackObservation: {stack_size: 4}}`."""
    ignore_keys: Keys = ()
    """Keys to drop from a Dict observation."""
    imports: tuple[str, ...] = ()
    """Modules to import first, which may register environments and models."""
    model: Model = pydantic.Field(default_factory=MLPConfig)
    """`mlp`, `gru`, `lstm`, `lru`, `gtrxl`, `dnc`, a model config, or your own core."""
    learner: Any = None
    """A subclass of the algorithm's learner with your own loss, or its `module:Class`."""
    seed: Annotated[Int, pydantic.Field(ge=0, lt=2**63)] | None = None
    """By default, tfrl picks one and saves it."""
    gamma: Fraction = 0.99
    """The discount factor. Policy-gradient algorithms choose 0.9999, with `adaptive_horizon`."""
    lr: Schedule = 1e-3
    """Adam's learning rate, or a linear schedule `[[step, value], ...]`. Setting it turns off PPO's
    adaptive rate."""
    grad_clip: Positive | None = 0.5
    """The largest global norm of a gradient, or null."""
    normalize_observations: bool = True
    """Standardises Box observations by running statistics."""
    normalize_rewards: bool = True
    """Scales rewards for learning by the size of a return."""
    compile: bool = True
    """False runs eagerly, for debugging."""
    xla: bool = True
    """Turn it off if your model has operations that XLA lacks."""
    num_learners: Annotated[Int, pydantic.Field(ge=0, le=256)] = 0
    """Local devices that share each minibatch. 0 means one."""
    num_threads: Annotated[Int, pydantic.Field(ge=1, le=1024)] | None = None
    """TensorFlow's threads. By default, one for a small model, and otherwise the cores that workers
    leave free."""
    timesteps_per_iteration: Natural = 0
    """The least time steps in one call of `train()`."""
    min_iter_time_s: Weight = 0.0
    """The least seconds in one."""
    metrics_window: Count = 100
    """Recent episodes in `episode_reward_mean`."""
    checkpoint_every_s: Weight = 300.0
    """Seconds between checkpoints."""
    keep_checkpoints: Count = 3
    """How many are kept."""
    exact_resume: bool = False
    """Makes a resumed run end with the weights of an uninterrupted one."""
    tracking: Trackers = ()
    """`mlflow`, `wandb` or both, configured by their own environment variables."""
    shared_keys: Names = ()
    """Keys of `env_config`, and of wrappers' and layers' arguments, whose text may leave the
    run."""

    @pydantic.field_validator("model", mode="before")
    @classmethod
    def _parse_model(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        model = parse_model(value)
        # A misspelt name can be told at once, unless an import may yet register it.
        plain_name = isinstance(value, str) and ":" not in value
        if isinstance(model, CustomConfig) and plain_name and not info.data.get("imports"):
            registry.find_model(value)
        return model

    @pydantic.field_validator("env", "learner")
    @classmethod
    def _name_or_callable(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, ModuleType) and info.field_name == "env":
            return value.__name__
        is_env = info.field_name == "env" and hasattr(value, "step")
        if not (value is None or isinstance(value, str) or callable(value) or is_env):
            raise ValueError("should be a name, a class or a function")
        return value

    @property
    def online(self) -> "OnlineConfig | None":
        """Itself, if it samples from an environment."""
        return None

    @property
    def offline(self) -> "OfflineConfig | None":
        """Itself, if it learns from files alone."""
        return None

    @property
    def logs(self) -> DataSettings | None:
        """Itself, if it has logged episodes to read."""
        return None

    @property
    def limits(self) -> dict[str, float]:
        """Its `constraints`, if it can have any."""
        return {}

    @property
    def workers(self) -> int:
        return self.online.num_workers if self.online else 0

    @property
    def is_self_play(self) -> bool:
        return bool(self.online and self.online.self_play)

    @property
    def plays_episodes(self) -> bool:
        return True

    @property
    def overlaps(self) -> bool:
        """Whether it samples the next batch during an update."""
        return False

    @property
    def has_critic(self) -> bool:
        """Whether the value has a network of its own."""
        return False

    @property
    def has_near_value(self) -> bool:
        """Whether it learns a second value, with a short horizon."""
        return False

    @property
    def predicts_reward(self) -> bool:
        return False

    @property
    def hidden_keys(self) -> tuple[str | int, ...]:
        """The keys of the observation that only that network reads."""
        return ()

    @property
    def critic_model(self) -> ModelConfig:
        return self.model

    @property
    def sequence_length(self) -> int:
        """Rows that are learned from in each column of a batch."""
        raise NotImplementedError

    @property
    def batch_columns(self) -> int:
        raise NotImplementedError

    @property
    def batch_rows(self) -> int:
        return self.batch_columns * self.sequence_length

    def schedules(self) -> dict[str, Schedule]:
        """The settings that reach a loss as `batch.settings`."""
        return {"lr": self.lr}

    def with_classes(self) -> Self:
        """With classes in place of the names of the user's learner, core and encoder."""
        learner = registry.find(self.learner) if isinstance(self.learner, str) else self.learner
        return self.replace(learner=learner, model=resolve_model(self.model))

    def epsilon_at(self, timesteps: int, worker_index: int) -> float:
        """The share of random actions. Worker 0 is the driver, whose policy is exported."""
        return 0.0

    @property
    def context_steps(self) -> int:
        """How many steps fill the state, where it keeps a fixed number of them."""
        return self.model.context_steps

    def core_size(self, inputs: int, length: int) -> Size:
        return self.model.core_size(inputs, length)

    def notices(self) -> list[str]:
        """Where a setting cannot be taken to the letter, and what is done instead."""
        return []

    @pydantic.model_validator(mode="after")
    def _check_learners(self) -> Self:
        if self.num_learners > 1 and not self.compile:
            raise ConfigError("`compile=False` is for debugging on one device; set num_learners=0.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_exact_resume(self) -> Self:
        if self.exact_resume and self.is_asynchronous:
            raise ConfigError(
                f"`exact_resume` needs a synchronous algorithm, and {self.algo} learns in whatever "
                "order data arrives. Leave it out, or use ppo, a2c, pg, dqn or sac."
            )
        if self.exact_resume and self.overlaps:
            raise ConfigError("`exact_resume` cannot be combined with `sample_async`; drop one.")
        return self


class OnlineConfig(Config):
    """Every algorithm that samples from an environment."""

    default_rows: ClassVar[int] = 1024

    num_workers: Workers = 0
    """Ray actors that collect rollouts. With 0, Ray is not used."""
    num_envs_per_worker: Annotated[Int, pydantic.Field(ge=1, le=1_000_000)] | None = None
    """Copies of the environment in each worker."""
    num_env_processes: Annotated[Int, pydantic.Field(ge=1, le=256)] | None = None
    """Processes that step the environments, without Ray workers. It does not affect results."""
    vector: Literal["envpool"] | None = None
    """`envpool` steps Gymnasium's own tasks in EnvPool, which is faster."""
    rollout_fragment_length: Steps = 16
    """Time steps in a sequence, which is how far back a memory's gradients reach."""
    train_batch_size: Count | None = None
    """Time steps in a batch, rounded up to whole sequences. With replay, in one gradient step."""
    whole_rounds: bool = False
    """Rounds the batch up so that every environment contributes equally."""
    clip_rewards: pydantic.StrictBool | Positive = False
    """For learning, true keeps only a reward's sign, and a number limits its size."""
    exploration_bonus: Bonus = 0.0
    """A bonus for observations that are new in their episode, as a share of the largest reward.
    True means 0.01."""
    info_metrics: tuple[str, ...] = ()
    """Keys of an episode's last `info` to report."""
    evaluation_interval: Count | None = None
    """Iterations between evaluations."""
    evaluation_episodes: Annotated[Int, pydantic.Field(ge=1, le=10_000)] = 10
    """Episodes in each evaluation."""
    evaluation_env_config: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Values that override `env_config` during evaluation."""
    evaluation_max_steps: Count = 10_000
    """Where an evaluation episode is cut off."""
    ignore_worker_failures: bool = False
    """Restarts a worker whose environment raises an exception."""
    max_worker_retries: Natural = 2
    """Training stops once every worker has failed so many retries in a row."""
    worker_timeout_s: Positive = 120.0
    """Seconds without a step after which a worker is replaced, or an environment process ends the
    run."""
    worker_start_timeout_s: Positive = 600.0
    """Seconds that either may take to start."""
    num_cpus_per_worker: Weight = 1.0
    """CPUs that each worker reserves from Ray."""
    ray_address: str | None = None
    """A Ray cluster to join, such as `auto`."""
    policies: dict[PolicyName, Patterns] = pydantic.Field(default_factory=dict)
    """Maps each policy's name to its agents' ids, where `*` is a wildcard."""
    policies_to_train: Patterns = ()
    """The policies to train, if not all."""
    agent_ids: bool = True
    """Tells agents that share a policy which agent they are."""
    central_critic: bool | None = None
    """Lets a team's critic see `state()`, or else every observation. It is on except in
    self-play."""
    self_play: bool = False
    """In a two-player game, trains one policy against itself and its past copies."""

    @pydantic.model_validator(mode="after")
    def _check_processes(self) -> Self:
        if (self.num_env_processes or 1) > 1 and (self.num_workers or self.exact_resume):
            raise ConfigError(
                f"`num_env_processes` is {self.num_env_processes}, which cannot be combined with "
                "`num_workers` or `exact_resume`. Leave it out."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_vector(self) -> Self:
        for key in "exact_resume", "info_metrics", "constraints", "num_env_processes", "hindsight":
            if self.vector and getattr(self, key, None):
                raise ConfigError(f"`{key}` cannot be combined with vector=envpool; drop one.")
        return self

    @property
    def online(self) -> "OnlineConfig":
        return self

    @property
    def num_samplers(self) -> int:
        return max(self.num_workers, 1)

    @property
    def worker_indices(self) -> range:
        """0 is the driver."""
        return range(1, self.num_workers + 1) or range(1)

    def portable(self) -> Self:
        """For another process: without the objects that are large, or are sent in other ways."""
        objects = type(self).model_fields.keys() & {"env", "data", "learner"}
        return self.model_copy(update=dict.fromkeys(objects))

    @property
    def envs_per_sampler(self) -> int:
        if self.num_envs_per_worker:
            return self.num_envs_per_worker
        columns = self.sequences(self.train_batch_size or self.default_rows)
        return min(math.ceil(columns / self.samplers_per_batch), 64)

    @property
    def samplers_per_batch(self) -> int:
        """How many workers contribute to each batch, at the least one sequence."""
        return self.num_samplers

    @property
    def batch_columns(self) -> int:
        """Sequences in a batch."""
        least = self.samplers_per_batch * (1 if self.train_batch_size else self.envs_per_sampler)
        columns = max(self.sequences(self.train_batch_size or self.default_rows), least)
        return math.ceil(columns / self.column_unit) * self.column_unit

    @property
    def column_unit(self) -> int:
        """A worker is asked for a multiple of this many sequences."""
        return self.envs_per_sampler if self.whole_rounds else 1

    @property
    def shapes_rewards(self) -> bool:
        """Whether the reward that is learned from is another than the environment's."""
        return bool(self.clip_rewards or self.exploration_bonus)

    @property
    def holds_noise(self) -> bool:
        return False

    @property
    def staggers(self) -> bool:
        """Whether environments may sit rounds out, to spread over their episodes."""
        return False

    @property
    def sequence_length(self) -> int:
        return self.rollout_fragment_length

    @property
    def gradient_rows(self) -> int:
        """About how many rows one gradient step takes."""
        return self.batch_rows

    def sequences(self, rows: int) -> int:
        return math.ceil(rows / self.rollout_fragment_length)

    def notices(self) -> list[str]:
        notes = []
        if self.train_batch_size not in (None, self.batch_rows):
            notes.append(
                f"`train_batch_size` {self.train_batch_size} is rounded up to {self.batch_rows}: "
                f"{self.batch_columns} whole sequences of {self.rollout_fragment_length} steps."
            )
        fields = type(self).model_fields
        if not self.evaluation_interval:
            notes += [
                f"`{key}` applies to evaluation during training; set `evaluation_interval`."
                for key in ("evaluation_episodes", "evaluation_env_config", "evaluation_max_steps")
                if getattr(self, key) != fields[key].get_default(call_default_factory=True)
            ]
        if not self.num_workers:
            notes += [
                f"`{key}` applies to Ray workers, and `num_workers` is 0."
                for key in ("num_cpus_per_worker", "ray_address")
                if getattr(self, key) != fields[key].default
            ]
        return notes


class Constrained(OnlineConfig):
    """PPO and SAC."""

    constraints: dict[str, Float] = pydantic.Field(default_factory=dict)
    """`{key: limit}`, on the mean episode's sum of a number in `info`."""

    @property
    def limits(self) -> dict[str, float]:
        return self.constraints

    @property
    def price_tick(self) -> tuple[int, int]:
        """The episodes and the steps in which the policy can follow a small change of a price."""
        return 8, self.batch_rows

    @pydantic.model_validator(mode="after")
    def _check_constraints(self) -> Self:
        if self.constraints and self.logs:
            raise ConfigError("`constraints` need each step's costs, which `data` does not have.")
        return self


class OfflineConfig(DataSettings, Config):
    """IQL, DT and BC. `env` is optional, and serves only to check the data and to evaluate."""

    holdout: BelowOne | None = None
    """The share of episodes held out: 0.1, or 0 with an `env`."""
    train_batch_size: Rows = 256
    """Time steps of data in each update."""
    updates_per_iteration: Count = 200
    """Updates between results."""
    evaluation_episodes: Annotated[Int, pydantic.Field(ge=0, le=10_000)] = 10
    """Episodes in each evaluation."""

    @property
    def offline(self) -> "OfflineConfig":
        return self

    @property
    def logs(self) -> DataSettings:
        return self

    @property
    def held_out_share(self) -> float:
        return 0.1 * (self.env is None) if self.holdout is None else self.holdout

    @property
    def estimates_return(self) -> bool:
        """Whether held-out episodes judge its policy, rather than its loss."""
        return False

    @property
    def batch_columns(self) -> int:
        return -(-self.train_batch_size // self.sequence_length)

    @property
    def plays_episodes(self) -> bool:
        return self.env is not None and self.evaluation_episodes > 0

    def notices(self) -> list[str]:
        notes, fields = [], type(self).model_fields
        if self.train_batch_size not in (
            rows := self.batch_rows,
            fields["train_batch_size"].default,
        ):
            notes.append(
                f"`train_batch_size` {self.train_batch_size} is rounded up to {rows}: "
                f"{self.batch_columns} whole sequences of {self.sequence_length} steps."
            )
        changed = self.evaluation_episodes not in (0, fields["evaluation_episodes"].default)
        if self.env is None and (changed or self.env_config):
            notes.append("`evaluation_episodes` and `env_config` need an `env`, and there is none.")
        return notes
