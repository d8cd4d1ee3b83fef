"""Brings what earlier releases stored into today's form, as it is read.

No other code knows an old format. Version 1 is that of 0.1.0 and 0.2.0.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.configs import plain, text
from tfrl.configs.base import RETIRED

# 0.1.0 quoted the texts `no`, `No` and `NO`, but not `nO`.
_MIXED_CASE = r"(?![a-z]+$|[A-Z]+$|[A-Z][a-z]+$)[A-Za-z]+"
# Settings that describe weights and are newer than some of them, with what those weights are.
_ABSENT: dict[str, Any] = {"separate_critic": False, "adaptive_horizon": False}
_ABSENT |= {"critic_width": None, "critic_activation": None}
_ABSENT_IN_MEMORY = {"shortcut": False, "use_episode_step": False}
_BARRIER = [[0, 0.003], [1_500_000, 0.003], [1_600_000, 0.0005]]
_JOINED = "tfrl.compat.rllib.learners:Joined"  # These only did what every learner now does.
_CURSORS = re.compile(r"plan/\d+/(written|pending)")
_MOMENTS = re.compile(r"(.*critic/)return_scale/(count|mean|std)")
_Q_LAYER = re.compile(r"((?:model|learner/target)/head/(?:action|value))/(?:kernel|bias)(\d+)")


def values(read: Callable[..., Any]) -> Any:
    """What `text.read` or `text.parse` gives, by the rules of the version that wrote it."""
    found = read()
    is_old = isinstance(found, dict) and [*found.items()][:1] == [("format_version", 1)]
    return read(texts=_MIXED_CASE) if is_old else found


def read_config(path: str | Path) -> dict[str, Any]:
    return config(values(lambda **rules: text.read(path, **rules)))


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Plain settings. The user's own, which leave most of them out, stay as they are."""
    if "metrics_window" in stored and stored.get("algo") in ("dqn", "sac"):
        stored = {"hindsight": False, **stored}
    if stored.get("format_version") != 1 or "metrics_window" not in stored:
        return dict(stored)
    found: dict[str, Any] = without_retired(stored) | {"format_version": text.FORMAT_VERSION}
    if cls := plain.CONFIGS.get(str(found.get("algo", "ppo")).lower()):
        found |= {k: x for k, x in _ABSENT.items() if k in cls.model_fields and k not in found}
        if "reward_loss_coeff" in cls.model_fields:  # These were parts of the adaptive horizon.
            found.setdefault("reward_loss_coeff", float(found["adaptive_horizon"]))
            found.setdefault("barrier_coeff", _BARRIER if found["adaptive_horizon"] else 0.0)
    # The user may also have put a short model in the place of the stored one.
    if isinstance(model := found.get("model"), Mapping) and "encoder_kwargs" in model:
        absent = _ABSENT_IN_MEMORY if "use_prev_action" in model else {}
        found["model"] = {**absent, "image_encoder": "halving", **model}
        if model.get("encoder"):
            found["model"]["image_encoder"] = "auto"
    return found


def given(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a search or several seeds were started with: a few, or a whole config."""
    return without_retired(config(stored))


def without_retired(stored: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in stored.items() if key not in RETIRED}
    return found | ({"learner": None} if str(found.get("learner")).startswith(_JOINED) else {})


def without_types(value: Any) -> Any:
    """0.1.0 stored an argument such as a path without its type, so two compare only like this."""
    if type(value) is dict:
        typed = value.get(plain.TYPED)
        return without_types(typed[1]) if typed else {k: without_types(x) for k, x in value.items()}
    return type(value)(map(without_types, value)) if type(value) in (list, tuple) else value


def arrays(named: dict[str, np.ndarray], stored: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Some of a checkpoint's arrays, by their whole names. `stored` is its config as written."""
    if stored.get("format_version") != 1:
        return named
    if "dueling" in stored and stored.get("normalize_rewards") and not stored.get("rescale_values"):
        named = _in_tenths(named)
    for name in filter(_CURSORS.fullmatch, named):  # Replay had one for all of a worker's streams.
        streams = len(named[f"{name.rpartition('/')[0]}/reward"])
        named[name] = np.repeat(named[name], streams // len(named[name]))
    return named


def _in_tenths(named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Q was in units of a return, and is now in tenths of one. Gradients grow by at most the
    square of that, and so do Adam's moments, so that no step is larger than before."""
    factors = {"learner/optimizer/momentum": 1e2, "learner/optimizer/velocity": 1e4}
    layers = {x[0]: (x[1], int(x[2])) for x in map(_Q_LAYER.fullmatch, named) if x}
    factors |= {
        k: 10 for k, (branch, i) in layers.items() if (branch, i + 1) not in layers.values()
    }
    return {name: x * factors[name] if name in factors else x for name, x in named.items()}


def _unseen(name: str, variable: Any) -> np.ndarray | None:
    """A statistic that 0.2.0 did not keep, as it is before any data. None for other weights."""
    if name.endswith("range/seen"):  # Its low end is above its high end, so it holds nothing back.
        return np.stack([np.ones(variable.shape[1:], "f4"), np.zeros(variable.shape[1:], "f4")])
    return np.zeros((), "f4") if name.endswith(("_scale/cuts", "_scale/offset")) else None


def with_statistics(weights: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """Weights from 0.2.0 and before lack the ranges of their inputs, the rate of truncations and
    the rewards' offset, and a critic's lack the moments of its rewards."""
    found = {name: _unseen(name, x) for name, x in variables.items()}
    for match in filter(None, map(_MOMENTS.fullmatch, variables)):
        if f"{match[1]}head/std" in weights:
            found[match[0]] = np.full(variables[match[0]].shape, match[2] == "std", "f4")
    return {name: x for name, x in found.items() if x is not None} | dict(weights)


def vectors_with_statistics(vectors: np.ndarray, variables: Mapping[str, Any]) -> np.ndarray:
    """The same for `[N, size]` flat copies of `variables`, such as self-play's opponents."""
    new = with_statistics({}, variables)
    parts = [new.get(k, np.full(tuple(x.shape), np.nan)).ravel() for k, x in variables.items()]
    whole = np.tile(np.concatenate(parts, dtype=np.float32), (len(vectors), 1))
    if (stored := np.isnan(whole[0])).sum() != vectors.shape[1]:
        return vectors
    whole[:, stored] = vectors
    return whole
