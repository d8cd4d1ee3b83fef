"""What a config takes from a stored one, to resume its run or to start from its weights."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from tfrl.configs import plain, sizes
from tfrl.configs.base import Settings
from tfrl.configs.common import Config
from tfrl.configs.logs import DataSettings
from tfrl.configs.models import resolve_model
from tfrl.configs.off_policy import SACSettings, TwinCritics
from tfrl.configs.on_policy import PolicyGradientSettings

_CRITIC = {"critic_keys", "critic_width", "critic_activation", "critic_hidden"}
_TEAM = {"policies", "agent_ids", "central_critic"}
_INPUTS = {"ignore_keys", "wrappers"}
# All that `started_from` reads of a stored config, and so all that an export keeps of it.
SHAPING = {"format_version", "algo", "model", "separate_critic", *sizes.DT_SIZES}
SHAPING |= _CRITIC | _TEAM | _INPUTS
_SENDING = {"tracking", "shared_keys"}  # Only the caller may ask for anything to leave the run.
_NULL_MEANS_STORED = "seed", "horizon", "target_return"
# A new environment or new data comes with its own.
_COMPANIONS = {
    "env": {"env_config", "evaluation_env_config", "wrappers", "info_metrics"},
    "data": set(DataSettings.model_fields),
}


def resumed(config: Config, stored: Mapping[str, Any]) -> Config:
    """`config` with the stored value of each setting that it leaves out."""
    keys, now = stored.keys() - _SENDING, plain.to_plain(config)
    for key in _COMPANIONS.keys() & config.model_fields_set:
        if now[key] != stored.get(key):
            keys -= _COMPANIONS[key]
    nulls = {key: stored.get(key) for key in _NULL_MEANS_STORED if now.get(key, 0) is None}
    config = _keeping(config, stored, keys, stored["model"].keys()).replace(**nulls)

    now = plain.to_plain(config)
    changed = {key for key in now.keys() & stored.keys() if now[key] != stored[key]}
    if "lr" in changed and "lr_kl_target" in stored.keys() - changed:
        config = config.replace(lr_kl_target=None)  # A learning rate that is given does not adapt.
    if "stagger_envs" in changed and "whole_rounds" not in changed and now["stagger_envs"]:
        config = config.replace(whole_rounds=False)  # It was chosen because nothing staggered.
    is_adaptive = now.get("adaptive_horizon") and "adaptive_horizon" not in changed
    if is_adaptive and "gamma" in changed:
        message = "With a new `gamma`, the run goes on without `adaptive_horizon`."
        logging.getLogger("tfrl").warning(message)
        config = config.replace(adaptive_horizon=False)
    elif stored.get("adaptive_horizon") and not is_adaptive and "gamma" not in changed:
        message = "Without `adaptive_horizon`, the run keeps gamma=%s. The usual value is 0.99."
        logging.getLogger("tfrl").warning(message, now["gamma"])
    return config


def started_from(config: Config, stored: Mapping[str, Any], is_team: bool) -> Config:
    """`config` with what the stored weights need, unless it gives its own. It imports nothing."""
    old, fields = plain.from_plain(stored), set(type(config).model_fields)
    values: dict[str, Any] = {"hold_noise": False}  # A trained policy has its own way to the goal.
    given = {key for key in config.model_fields_set if getattr(config, key) is not None}
    if "model" not in given:
        values["model"] = resolve_model(old.model, may_import=False)
    if config.needs_returns and old.needs_returns:
        values |= {key: stored[key] for key in sizes.DT_SIZES}
    # A clone's value has a fixed discount. Learning another in shared layers can undo the policy.
    is_relearned = old.offline and not old.has_critic and "gamma" not in given
    if isinstance(config, PolicyGradientSettings) and not (is_relearned or "critic_keys" in given):
        values["separate_critic"] = old.has_critic  # The value is carried over too.
    if isinstance(config, TwinCritics):  # An untrained critic would undo the policy.
        values["critic_warmup"] = 0 if old.algo == config.algo else 2000
    config = config.replace(**{key: values[key] for key in values.keys() & fields - given})

    keys = _INPUTS | (_CRITIC if config.has_critic else set()) | (_TEAM if is_team else set())
    layers = stored["model"].keys() - {"encoder", "encoder_kwargs", "kwargs"}
    return _keeping(config, stored, keys, layers)


def keeps_own_temperature(config: Config) -> bool:
    """Rather than that of the weights which it starts from."""
    return isinstance(config, SACSettings) and config.initial_temperature is not None


def _keeping(
    config: Config, stored: Mapping[str, Any], keys: Collection[str], layers: Collection[str]
) -> Config:
    """`config` with the stored values of `keys`, and of its model's `layers`, where it has none."""

    def left_out(new: Settings, old: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
        open_keys = type(new).model_fields.keys() - new.model_fields_set
        return {key: plain.with_types(old[key]) for key in open_keys if key in keys and key in old}

    model = config.model
    if model.is_custom or model.name == stored["model"]["name"]:
        model = model.replace(**left_out(model, stored["model"], layers))
    return config.replace(**{"model": model} | left_out(config, stored, keys))
