"""What to say when a script asks for something that RLlib has and tfrl lacks."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from tfrl.compat.rllib.defaulted import Defaulted

REFERENCE = "docs/reference-rllib.md"
# Attributes of RLlib's objects, and keys of its results -> what takes their place.
_INSTEAD = {
    "workers evaluation_workers env_runner env_runner_group eval_env_runner eval_env_runner_group "
    "env env_creator": "Reach the environments with `algo.foreach_env(fn)`",
    "get_module module learner_group model q_model dist_class": "Act with "
    "`algo.compute_single_action(obs)`. The Keras layers are `algo.network`",
    "export_policy_model export_model": "`algo.export(directory)` writes a SavedModel, and takes "
    "`format=` for the others",
    "export_policy_checkpoint export_checkpoint get_state save_to_object": "Use `algo.save(path)`, "
    "or `get_weights()`",
    "set_state from_state restore_from_object import_model import_policy_model_from_h5 "
    "import_model_from_h5": "Use `algo.restore(path)`, or `set_weights(weights)`",
    "add_policy remove_policy add_module remove_module": "See `policies` and `self_play`",
    "training_step learn_on_batch compute_gradients apply_gradients loss postprocess_trajectory": (
        "Change the update with a `learner` class"
    ),
    "compute_actions_from_input_dict": "Use `compute_actions(observations)`",
    "compute_log_likelihoods action_dist_inputs action_prob action_logp vf_preds q_values": (
        "A policy gives only its action and its state. The Keras layers are `algo.network`"
    ),
    "logdir trial_id trial_name": "Give `algo.save` a path. Tune, or `tfrl.train` with a "
    "`run_dir`, keeps logs",
    "local_replay_buffer": "Replay is in `algo.source`; `store_buffer_in_checkpoints` saves it",
    "metrics": "Use the result that `train()` gives",
    "timers perf sampler_perf": "See `time_env_s`, `time_act_s`, `time_learn_s` and `steps_per_s`",
    "evaluation": "Only every `evaluation_interval`-th result has one; or call `algo.evaluate()`",
    "serialize": "Use `to_dict()`",
}
INSTEAD = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}


def _message(owner: str, name: Any, known: Iterable[Any]) -> str:
    public = [str(option) for option in known if not str(option).startswith("_")]
    nearest = ", ".join(difflib.get_close_matches(str(name), public, cutoff=0))
    advice = INSTEAD.get(name) or (f"The nearest are {nearest}" if nearest else "It is empty")
    return f"tfrl's {owner} has no `{name}`. {advice}. See {REFERENCE}."


def attribute(owner: str, name: str, known: Iterable[str]) -> AttributeError:
    return AttributeError(_message(owner, name, known))


def explained(owner: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy whose `KeyError`, at any depth, says what to use instead."""
    known = list(values)

    def refuse(key: str) -> Any:
        raise KeyError(_message(owner, key, known))

    inner = {key: explained(f"{owner}[{key!r}]", x) for key, x in values.items() if type(x) is dict}
    return Defaulted({**values, **inner}, refuse)
