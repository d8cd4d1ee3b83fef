"""The flags that say what to train and for how long, for `train` and `tune`."""

from typing import Any

from absl import flags

from tfrl.base import registry
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.compat.rllib import files as rllib_files
from tfrl.configs import plain, text
from tfrl.configs.common import Config
from tfrl.configs.models import MODELS, resolve_model
from tfrl.envs.wrapping import find_wrapped
from tfrl.storage import migrations, tracking
from tfrl.training.limits import Limits

_NAMED = ("algo", "env", "data", "model", "num_workers", "seed")
_LIMITS = {
    "stop_return": "episode_reward_mean",
    "stop_steps": "timesteps_total",
    "stop_seconds": "time_total_s",
}


def define_flags() -> None:
    flags.DEFINE_string("algo", None, f"The algorithm: {', '.join(plain.CONFIGS)}. Default: ppo.")
    flags.DEFINE_string(
        "env",
        None,
        "The environment: a Gymnasium id, module:id, module:callable or PettingZoo module.",
    )
    flags.DEFINE_string(
        "data", None, "Logged episodes for dt, bc, dqn or sac: a file, folder or glob."
    )
    flags.DEFINE_string("columns", None, "What each column of the data is, as {obs: [a, b], ...}.")
    flags.DEFINE_string(
        "model", None, f"The network: {', '.join(MODELS)}, or module:Class. Default: mlp."
    )
    flags.DEFINE_integer(
        "num_workers", None, "The number of Ray actors that collect rollouts. 0 does not use Ray."
    )
    flags.DEFINE_integer("seed", None, "The random seed. It makes a synchronous run reproducible.")
    flags.DEFINE_string(
        "config", None, "A YAML file of settings, such as a run's config.yaml or an RLlib config."
    )
    common.define_set_flag("Changes any setting, as in --set=model.memory=64.")
    flags.DEFINE_float("stop_return", None, "Stops at this mean return of the last 100 episodes.")
    flags.DEFINE_float("stop_steps", None, "Stops at this total number of time steps.")
    flags.DEFINE_float("stop_seconds", None, "Stops at this total training time, in seconds.")


def from_flags(stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `stored` settings as the flags change them, and the limits that are given."""
    stop: dict[str, float] = {}  # The result keys that an RLlib experiment stops at.
    values = dict(stored)
    if FLAGS.config:
        read = migrations.read_config(FLAGS.config)
        settings, stop = rllib_files.read(read, FLAGS.config, _with_flags({}))
        values |= settings
    values = _with_flags(values)
    if FLAGS["import"].value:
        imports = values.get("imports") or []
        imports = [imports] if isinstance(imports, str) else imports
        values["imports"] = list(dict.fromkeys([*imports, *FLAGS["import"].value]))
    limits: dict[str, Any] = {name: stop.pop(key, None) for name, key in _LIMITS.items()}
    limits |= {name: FLAGS[name].value for name in _LIMITS if FLAGS[name].value is not None}
    return values, Limits(**limits, stop_at=stop).given()


def check(config: Config) -> None:
    """Raises now what would stop every one of many runs."""
    for module in config.imports:
        registry.import_module(module)
    if config.env is not None or config.online:
        find_wrapped(config.env, config.wrappers)
    resolve_model(config.model)
    tracking.require_installed(config.tracking)


def _with_flags(values: dict[str, Any]) -> dict[str, Any]:
    for name in _NAMED:
        if FLAGS[name].value is not None:
            values = plain.override(values, name, FLAGS[name].value)
    if FLAGS.columns is not None:
        values = plain.override(values, "columns", text.parse(FLAGS.columns, "--columns"))
    return common.with_set_flags(values)
