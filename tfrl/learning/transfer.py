"""What carries over from the weights of a run with another algorithm or another value."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

_VALUE = "critic/", "head/value/", "return_scale/"


def forecasts(named: Mapping[str, Any]) -> set[str]:
    return {name for name in named if name.removeprefix("critic/").startswith("head/forecast/")}


def fitted(given: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A policy may come from a model whose value is shared where `own`'s is separate, or the
    reverse, or whose critic reads other keys. `own`'s value then stays as it is."""
    # SAC's policy alone has a spread that follows its input. At zero, it has no effect.
    spread = {x for x in own.keys() ^ given.keys() if x.startswith("head/spread/")}
    # Only learning reads a forecast, so one may be dropped, or start anew.
    anew = forecasts(own) ^ forecasts(given)
    critics = {name for name in (*own, *given) if name.startswith("critic/")} - anew
    theirs, ours = ({k: xs[k] for k in critics & xs.keys()} for xs in (given, own))
    if {k: np.shape(x) for k, x in theirs.items()} != {k: tuple(x.shape) for k, x in ours.items()}:
        logging.getLogger("tfrl").warning(
            "These weights have a value function of a different shape, so only their policy is set."
        )
        anew |= {name for name in (*own, *given) if name.startswith(_VALUE)}
    return (
        {name: given[name] for name in given.keys() - spread - anew}
        | {name: np.zeros(own[name].shape, np.float32) for name in spread & own.keys()}
        | {name: _first(name, own[name], given) for name in anew & own.keys()}
    )


def _first(name: str, variable: Any, given: Mapping[str, Any]) -> np.ndarray:
    """A new critic's copy of a Keras model starts as the policy's, since it may be frozen."""
    _, model, rest = name.partition("encoder/custom/parts/")
    return given.get(model + rest, variable.numpy())
