"""RLlib's files as `--config`: an experiment (`run`, `env`, `stop`, `config`), or a config dict."""

import logging
import math
import numbers
from collections.abc import Mapping
from typing import Any

from tfrl.base.errors import ConfigError, suggest
from tfrl.compat.rllib import results, unused_keys
from tfrl.compat.rllib.builder import BUILDERS
from tfrl.compat.rllib.reading import GUIDE, Refusals
from tfrl.compat.rllib.translate import KNOWN, find_algorithm
from tfrl.configs import plain
from tfrl.configs.models import MODELS
from tfrl.configs.off_policy import replay_of
from tfrl.envs.time_steps import EpisodeStats
from tfrl.specs.stats import RunStats
from tfrl.training.evaluator import scores

_TUNE_ONLY = "it needs Ray Tune: give the file's dict to `tune.run_experiments`"
_PYTHON_ONLY = f"the Python interface, `tfrl.compat.rllib`: see {GUIDE}"
# Why an experiment's other keys have no effect -> the keys.
_WHY = {
    "see `checkpoint_every_s`; there is always a checkpoint at the end": "checkpoint_freq "
    "checkpoint_at_end checkpoint_config",
    "the newest checkpoints stay, and the best that was evaluated": "checkpoint_score_attr",
    "the run goes to --run_dir": "local_dir storage_path storage_filesystem name upload_dir "
    "sync_config sync_to_cloud sync_to_driver sync_on_checkpoint sync_function trial_name_creator "
    "trial_dirname_creator chdir_to_trial_dir _experiment_checkpoint_dir",
    "tfrl keeps its own logs": "log_to_file loggers callbacks verbose progress_reporter",
    "see --export_dir": "export_formats",
    "tfrl always runs TensorFlow": "frameworks",
    "--resume continues a run": "max_failures resume resume_config",
    "the run has this machine to itself": "resources_per_trial trial_resources",
    "there is one trial": "metric mode fail_fast raise_on_failed_trial reuse_actors queue_trials "
    "max_concurrent_trials",
    "only RLlib's own tests read it": "pass_criteria",
}
_NO_EFFECT = {key: why for why, names in _WHY.items() for key in names.split()}
_REFUSED = dict.fromkeys(("num_samples", "repeat", "search_alg", "scheduler"), _TUNE_ONLY) | {
    "restore": "use --resume or --init_from, on tfrl's own runs"
}
# Results that come only from training, beside those that `RunStats` always gives.
_OTHER_RESULTS = ("num_healthy_workers", "num_worker_restarts", "epsilon")
# With the algorithm and the model, the settings that the translation works others out from.
_INPUTS = ("env", "num_workers", "num_envs_per_worker", "train_batch_size")
_log = logging.getLogger("tfrl")


def read(
    values: dict[str, Any], source: object, flags: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, float]]:
    """A file's contents as tfrl's settings, and the result keys to stop at.

    One of tfrl's own files comes back as it is. `flags` are the settings that the caller will
    override, so that sizes are derived from those and not from the file's.
    """
    own = {key for cls in plain.CONFIGS.values() for key in cls.model_fields}
    named = {
        name: part
        for name, part in values.items()
        if name not in own and isinstance(part, Mapping) and "run" in part
    }
    if named and len(values) > 1:
        raise ConfigError(
            f"{source} holds {', '.join(values)}, and one run trains one experiment. Put each in a "
            "file of its own, or give them all to `tune.run_experiments`."
        )
    if named or "run" in values:
        experiment = dict(next(iter(named.values()), values))
        _log.info("%s is in RLlib's form, so what it leaves out takes RLlib's defaults.", source)
    elif key := _rllib_key(values, own):
        _log.warning(
            "%s has RLlib's key `%s`, so it is read as RLlib's, and what it leaves out takes "
            "RLlib's defaults. If it is meant for tfrl, add a line such as `algo: ppo`.",
            source,
            key,
        )
        experiment = {"run": "PPO", "config": values}
    else:
        return values, {}
    return _experiment(experiment, source, flags or {})


def _experiment(
    experiment: dict[str, Any], source: object, flags: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, float]]:
    refusals, notices, translation = Refusals(), [], None
    run = experiment.pop("run")
    config, stop = (_part(experiment, key, source, refusals) for key in ("config", "stop"))
    if "env" in experiment:
        config["env"] = experiment.pop("env")
    if "keep_checkpoints_num" in experiment:
        config["keep_checkpoints"] = experiment.pop("keep_checkpoints_num")
    if isinstance(saving := experiment.get("checkpoint_config"), Mapping):
        config |= {"keep_checkpoints": saving["num_to_keep"]} if "num_to_keep" in saving else {}
        experiment["checkpoint_config"] = saving.keys() - {"num_to_keep"} or None
    criteria = [*stop.items(), ("time_total_s", experiment.pop("time_budget_s", None))]
    for key, value in experiment.items():
        with refusals.gathered():
            notices += _other_key(key, value)
    with refusals.gathered():
        algo, model = find_algorithm(flags.get("algo") or run), flags.get("model")
        builder = BUILDERS[algo].from_dict(config)
        builder.update_from_dict({key: flags[key] for key in _INPUTS if flags.get(key) is not None})
        translation = builder.translate(
            algo, model.get("name") if isinstance(model, Mapping) else model
        )
        notices += translation.notices
        if translation.evaluation.get("explore"):
            notices.append(
                "No effect here: `evaluation_config.explore` (a run evaluates greedily)."
            )
        if translation.callbacks:
            refusals.append(f"`callbacks` need {_PYTHON_ONLY}.")
        if "env" in translation.evaluation:
            refusals.append(f"`evaluation_config.env` needs {_PYTHON_ONLY}.")
    limits: dict[str, float] = {}
    for name, limit in criteria:
        if limit is not None and name != "done":  # A run is never done by itself.
            with refusals.gathered():
                key, limit = _limit(str(name), limit, translation and translation.values)
                limits[key] = min(limit, limits.get(key, math.inf))
    if refusals and translation:
        with refusals.gathered():
            translation.config()
    refusals.raise_any()
    assert translation
    for notice in notices:
        _log.warning(notice)
    return translation.values, limits


def _rllib_key(values: Mapping[str, Any], own: set[str]) -> str | None:
    """The first key that only RLlib has, unless something shows that the file is tfrl's."""
    model = values.get("model")
    inner = model if isinstance(model, Mapping) else {}
    if {"algo", "format_version"} & set(values) or isinstance(model, str) or "name" in inner:
        return None
    # A model's setting, such as `memory`, may only have lost its indent.
    own = own.union(*(cls.model_fields for cls in MODELS.values()))
    names = [key for key in map(str, values) if key not in own] + [f"model.{key}" for key in inner]
    return next((key for key in names if key in KNOWN or unused_keys.why_no_effect(key)), None)


def _part(experiment: dict[str, Any], key: str, source: object, refusals: Refusals) -> dict:
    part = experiment.pop(key, None) or {}
    if not isinstance(part, Mapping):
        refusals.append(f"In {source}, `{key}` should hold `key: value` lines, not {part!r}.")
        return {}
    return dict(part)


def _other_key(key: str, value: Any) -> list[str]:
    if key in _NO_EFFECT:
        return [] if value is None else [f"No effect here: `{key}` ({_NO_EFFECT[key]})."]
    if value is None or (key in ("num_samples", "repeat") and value == 1):
        return []
    if key in _REFUSED:
        raise ConfigError(f"`{key}` is {value!r}, which is not supported: {_REFUSED[key]}.")
    known = ["run", "env", "stop", "config", "time_budget_s", *_NO_EFFECT, *_REFUSED]
    raise ConfigError(f"An experiment has no key `{key}`. {suggest(key, known)}")


def _limit(name: str, limit: Any, values: Any) -> tuple[str, float]:
    """A criterion as a key of tfrl's result. `values` are the settings, if they could be read."""
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise ConfigError(f"`stop.{name}` is {limit!r}, but should be a number.")
    key, algo = results.flat_key(name), values and values["algo"]
    if key in results.TRAINED:
        if config := values and replay_of(plain.from_plain(values)):  # The steps that earn so many.
            limit = config.learning_starts + float(limit) / config.training_intensity
        key = "timesteps_total"
    known = [*RunStats(1).result(0.0), *_OTHER_RESULTS]
    if key.startswith("evaluation/"):
        known = list(scores([EpisodeStats(0.0, 1, {})]))
        if values and algo not in ("dt", "bc") and not values.get("evaluation_interval"):
            raise ConfigError(f"Stopping at `{name}` needs an `evaluation_interval`.")
    if (metric := key.partition("custom_metrics/")[2]) and values:
        if metric not in values.get("info_metrics", ()):
            raise ConfigError(f"Stopping at `{name}` needs `info_metrics: [{metric}]` in `config`.")
    elif key not in known and not (metric or key.startswith("learner/")):
        raise ConfigError(f"Cannot stop at `{name}`. {suggest(key, known)}")
    return key, float(limit)
