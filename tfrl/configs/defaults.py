"""Settings that follow from the task, wherever the user gave none. The run stores each choice."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from tfrl.configs import plain, wrappers
from tfrl.configs.common import Config, OnlineConfig
from tfrl.configs.models import MemoryConfig
from tfrl.configs.off_policy import DQNSettings, QSettings, ReplaySettings, SACSettings, TwinCritics
from tfrl.configs.offline import IQLSettings
from tfrl.configs.on_policy import PolicyGradientSettings, PPOSettings
from tfrl.specs.pictures import Picture, can_stack
from tfrl.specs.roles import CENTRAL_KEY, Team
from tfrl.specs.task import Task

C = TypeVar("C", bound=Config)
_BATCH = "rollout_fragment_length", "train_batch_size", "minibatch_size"


def choose(
    config: OnlineConfig,
    task: Task,
    most_envs: int | None,
    is_graph: bool,
    episode_lengths: Callable[[], list[int]],
) -> dict[str, Any]:
    """`most_envs` is 1 if no second copy of the environment can be made, and otherwise None."""
    chosen: dict[str, Any] = {}
    if isinstance(config, PolicyGradientSettings):
        chosen = _unset(config, _networks(config, task) | _objective(config, task))
    memory = config.model.memory_settings
    reach = _unset(config, _reach(config, memory, task, episode_lengths)) if memory else {}
    if isinstance(config, ReplaySettings):
        chosen = _unset(config, _replay(config, applied(config, reach), task))
    chosen |= reach | _unset(config, _pictures(config, task))
    if wrappers.has_atari(config.wrappers):
        chosen |= _unset(config, {"clip_rewards": True})
    if isinstance(config, PPOSettings):
        is_long = "rollout_fragment_length" in chosen
        is_long &= not any(config.model.pictures_in(task.obs))  # Their rows are costly.
        chosen |= _updates(applied(config, chosen), most_envs, is_graph, is_long)
    elif most_envs:
        envs = min(applied(config, chosen).envs_per_sampler, most_envs)
        chosen |= _unset(config, {"num_envs_per_worker": envs})
    return chosen


def for_goals(config: OnlineConfig) -> dict[str, Any]:
    """Steps after the first were taken for another goal, and would bias a longer target.

    Relabelled steps pay, so DQN need not act at random until a real one does.
    """
    values = {"hold_noise": False} if isinstance(config, QSettings) else {}
    return _unset(config, {"hindsight": True, "n_step": 1, **values})


def for_iql(config: IQLSettings, task: Task, lengths: list[int]) -> dict[str, Any]:
    values = _twin_layers(config, task) | behind_pictures(config, task)
    if memory := config.model.memory_settings:
        values |= _reach(config, memory, task, lambda: lengths)
        values |= {"train_batch_size": 1024, "updates_per_iteration": 200}
    return _unset(config, values)


def _twin_layers(config: Config, task: Task) -> dict[str, Any]:
    """For the algorithms that learn action values."""
    width, model = min(2 * _width(task), 256), config.model
    values: dict[str, Any] = {}
    if not model.is_custom:
        values |= {"model.hidden": (width,) * len(model.hidden), "model.activation": "relu"}
    if isinstance(config, TwinCritics):
        values["critic_hidden"] = (width, width)
        if model.has_memory:
            values["model.head_hidden"] = (width,)
    return values


def for_team(config: OnlineConfig, team: Team) -> dict[str, Any]:
    """These come before the others."""
    is_central = any(CENTRAL_KEY in task.critic_spaces for task in team.values())
    values: dict[str, Any] = {"hold_noise": False, "stagger_envs": False}
    if not (_is_given(config, "stagger_envs") and config.staggers):
        values["whole_rounds"] = True
    if is_central:
        values["separate_critic"] = True
    if config.self_play:
        values["entropy_coeff"] = 0.2  # Or both sides settle on a few lines of play.
    values = _unset(config, {k: x for k, x in values.items() if k in type(config).model_fields})
    return values | ({"central_critic": is_central} if config.central_critic is None else {})


def _width(task: Task) -> int:
    inputs = sum(f.width for f in task.full.obs.fields if f.is_discrete or len(f.shape) < 2)
    return 64 if inputs <= 32 else 128 if inputs <= 128 else 256


def behind_pictures(config: Config, task: Task) -> dict[str, Any]:
    """The encoder has most of the weights and of the cost, so little else is needed behind it."""
    model, found = config.model, _pictures_in(config, task)
    width = 256 if any(picture.is_frame for picture in found) else 128
    if not found or model.is_custom:
        return {}
    joins = len(task.obs.fields) > 1 and not model.has_memory  # A memory joins fields by itself.
    values = {"model.hidden": (width,) * joins, "model.activation": "relu"}
    return _unset(config, values | ({"model.units": width} if hasattr(model, "units") else {}))


def _pictures_in(config: Config, task: Task) -> list[Picture]:
    model = config.model
    return [] if model.takes_plain_pictures else list(filter(None, model.pictures_in(task.obs)))


def _pictures(config: OnlineConfig, task: Task) -> dict[str, Any]:
    if not (found := _pictures_in(config, task)):
        return {}
    has_frames, model = any(picture.is_frame for picture in found), config.model
    values = behind_pictures(config, task)
    if isinstance(config, PolicyGradientSettings):
        if not task.continuous:
            values |= {"entropy_coeff": 0.01 if has_frames else 0.02, "hold_noise": False}
        if has_frames:
            values["lr"] = 5e-4
    elif has_frames:
        values |= {"lr": 2e-4, "replay_capacity": 100_000}
        if not model.has_memory:
            values["train_batch_size"] = 32
        if not config.is_asynchronous:
            values["training_intensity"] = 8
    return values


def _replay(config: ReplaySettings, long: ReplaySettings, task: Task) -> dict[str, Any]:
    """`long` is `config` with its sequences chosen."""
    values = _twin_layers(config, task)
    if wrappers.ends_in_a_stack(config.wrappers) and not config.logs:
        values["stacked_frames"] = can_stack(task.full)
    if isinstance(config, SACSettings):
        values["training_intensity"] = config.batch_rows / (2 if config.model.has_memory else 1)
    elif isinstance(config, QSettings):
        if not _is_given(config, "target_network_update_freq"):
            values["tau"] = 0.01
        if {"epsilon", "epsilon_base", "epsilon_alpha"} & config.model_fields_set:
            values["hold_noise"] = False  # It would raise epsilon.
    if isinstance(config, DQNSettings):
        values |= {"num_envs_per_worker": 4, "training_intensity": 32}
        values["prioritized_replay"] = any(
            _is_given(config, f"priority_{x}") for x in ("alpha", "beta")
        )
    # Every row that attention reaches was stored by older weights, so all of them are refreshed.
    spare = config.rows_per_env - long.window_rows - 2 * long.rollout_fragment_length
    if (rows := min(long.model.reach, long.burn_in_rows + spare // 2)) > long.burn_in_rows:
        values["burn_in"] = rows
    return values


def _networks(config: PolicyGradientSettings, task: Task) -> dict[str, Any]:
    width, model = _width(task), config.model
    values: dict[str, Any] = {}
    if not model.is_custom:
        values["model.hidden"] = (width,) * len(model.hidden)
    if model.has_memory and task.continuous:
        values["model.head_hidden"] = (width,)
        # Whoever gives the layers after the memory gets exactly the network that they describe.
        is_own = model.encoder or model.is_custom
        is_flat = all(len(f.shape) < 2 for f in task.full.obs.fields)
        if is_flat and not is_own and not _is_given(config, "model.head_hidden"):
            values |= {"model.head_hidden": (width, width), "model.shortcut": True}
    # With discrete actions, the value's gradient is much of what teaches a memory.
    is_cheap = not any(model.pictures_in(task.obs))
    is_separate = bool(
        config.critic_keys or (is_cheap and (task.continuous or not model.has_memory))
    )
    if config.separate_critic if "separate_critic" in config.model_fields_set else is_separate:
        if not model.is_custom and not _is_given(config, "model.activation"):
            values["critic_activation"] = "relu"
        return values | {"separate_critic": True, "critic_width": min(2 * width, 256)}
    return values | {"separate_critic": False}


def _objective(config: PolicyGradientSettings, task: Task) -> dict[str, Any]:
    values: dict[str, Any] = {"entropy_coeff": _fading(0.01, 1_000_000)}
    values["barrier_coeff"] = _fading(0.003, 1_000_000)  # It sets how often a trained policy slips.
    if config.model.has_memory:
        values["reward_loss_coeff"] = 1.0
    is_fixed = any(_is_given(config, key) for key in ("gamma", "adaptive_horizon"))
    # From pictures, a distant goal is found and kept only if the discount urges haste.
    is_fixed = is_fixed or any(config.model.pictures_in(task.obs))
    if config.adaptive_horizon or (config.normalize_rewards and not is_fixed):
        values |= {"adaptive_horizon": True, "gamma": 0.9999}
    return values


def _fading(first: float, halved_at: int) -> tuple[tuple[int, float], ...]:
    """It halves again whenever the steps grow fivefold, so it suits any budget."""
    return ((0, first), *((halved_at * 5**i, first / 2 ** (i + 1)) for i in range(4)))


def _reach(
    config: Config, model: MemoryConfig, task: Task, episode_lengths: Callable[[], list[int]]
) -> dict[str, Any]:
    """Gradients and attention reach over an episode, as far as the core can afford."""
    own = {} if _pictures_in(config, task) else model.for_recall(_width(task))
    values = {f"model.{key}": value for key, value in own.items()}
    is_cut = any(_is_given(config, key) for key in _BATCH)
    has_window = model.window and not _is_given(config, f"model.{model.window}")
    if (is_cut and not has_window) or not (lengths := sorted(episode_lengths())):
        return values
    # Where random play fails early, as in balancing, the shorter episodes tell what it takes.
    span = 2 ** math.ceil(math.log2(lengths[len(lengths) // 4]))
    if span > 16 and has_window:
        values[f"model.{model.window}"] = min(span, 128)
    if is_cut or span <= model.short_episode:
        return values
    if span > 16:
        values["model.use_episode_step"] = model.gains_from_clock and lengths[0] == lengths[-1]
    length = min(max(span, 32), model.longest_sequence)
    if isinstance(config, ReplaySettings):  # A small buffer may have room for less.
        room = (config.rows_per_env - config.window_rows) // 4
        length = max(min(length, room), config.rollout_fragment_length)
    return values | {"rollout_fragment_length": length}


def _updates(
    config: PPOSettings, most_envs: int | None, is_graph: bool, is_long: bool
) -> dict[str, Any]:
    # A shared value keeps the policy's features moving, and does best with small, brief updates.
    rows, epochs, envs, lr = (
        (2048, 10, 16, 1e-3) if config.separate_critic else (1024, 4, 32, 1.5e-3)
    )
    own: dict[str, Any] = {"lr_kl_target": _fading(0.04, 200_000)}
    if is_long:
        rows = max(2048, envs * config.rollout_fragment_length)
        if not config.separate_critic:  # Exact recall needs sharp logits, and so larger updates.
            own = {"lr_kl_target": _fading(0.1, 1_000_000), "minibatch_size": 512}
    rows = max(rows // 4 if most_envs else rows, config.minibatch_size or 0)
    columns = math.ceil(config.sequences(config.train_batch_size or rows) / config.num_samplers)
    envs = min(columns, most_envs or (64 if is_graph else envs))
    values = _unset(config, {"num_envs_per_worker": envs, "num_epochs": epochs, "lr": lr})
    if "lr" not in values:  # A rate that is given does not adapt.
        del own["lr_kl_target"]
    values |= _unset(config, own)

    envs = config.num_envs_per_worker or envs
    one_round = config.num_samplers * envs * config.rollout_fragment_length
    rounds = math.ceil(rows / one_round)  # Whole ones, so that no notice speaks of rounding.
    return values | _unset(config, {"train_batch_size": rounds * one_round})


def _is_given(config: Config, key: str) -> bool:
    return not _unset(config, {key: None})


def _unset(config: Config, values: dict[str, Any]) -> dict[str, Any]:
    given = {*config.model_fields_set, *(f"model.{key}" for key in config.model.model_fields_set)}
    own = type(config).model_fields  # A user's subclass may have defaults of its own.
    given |= {
        k for k, x in plain.CONFIGS[config.algo].model_fields.items() if x.default != own[k].default
    }
    return {key: value for key, value in values.items() if key not in given}


def applied(config: C, chosen: dict[str, Any]) -> C:
    layers = {key[6:]: value for key, value in chosen.items() if key.startswith("model.")}
    own = {key: value for key, value in chosen.items() if "." not in key}
    return config.replace(**own, model=config.model.replace(**layers))
