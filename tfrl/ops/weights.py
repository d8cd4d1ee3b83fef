"""A model's variables by stable names, and as one vector."""

import contextlib
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.base.errors import ConfigError, suggest
from tfrl.ops.compiling import Compiled


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Makes the layers built inside repeatable. Keras draws their seeds from `random`."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


def named_variables(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Variables by the attributes that lead to them, such as `core/blocks/0/attention/w_q`.

    Keras's own paths hold counters that depend on what else the process has built.
    """
    names: dict[int, str] = {}
    seen: set[int] = set()

    def visit(value: Any, path: str) -> None:
        if isinstance(value, keras.layers.Layer) and id(value) not in seen:
            seen.add(id(value))
            # Keras's own lists of sublayers come last: they name only what nothing else has.
            own = ("_layers", "_self_tracked_trackables", "_self_unconditional_dependency_names")
            for key, item in sorted(vars(value).items(), key=lambda pair: pair[0] in own):
                visit(item, f"{path}{key.lstrip('_')}/")
            counts: dict[str, int] = {}
            for variable in value.weights:
                if id(variable) not in names:
                    stem = re.sub(r"_\d+$", "", variable.name)
                    counts[stem] = counts.get(stem, 0) + 1
                    names[id(variable)] = path + stem + f"_{counts[stem]}" * (counts[stem] > 1)
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(item, f"{path}{key}/")

    visit(model, "")
    return dict(sorted(((names[id(v)], v) for v in model.weights), key=lambda pair: pair[0]))


def prefixed(owner: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{owner}/{name}": value for name, value in named.items()}


def get_weights(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def set_weights(variables: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Sets every variable, or none if `weights` does not fit."""
    require_fit(variables, weights)
    for name, variable in variables.items():
        variable.assign(weights[name])


def require_fit(variables: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    for name in weights:
        if name not in variables:
            raise ConfigError(f"This model has no weight {name!r}. {suggest(name, variables)}")
    for name, variable in variables.items():
        if name not in weights:
            raise ConfigError(f"The weights lack {name!r}, which this model has.")
        if np.shape(weights[name]) != tuple(variable.shape):
            raise ConfigError(
                f"The weight {name!r} has shape {np.shape(weights[name])}, but this model's has "
                f"shape {tuple(variable.shape)}."
            )


def flatten(tensors: Sequence[Any]) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1]) for x in tensors], 0)


def unflatten(vector: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    parts = tf.split(vector, [math.prod(x.shape) for x in like])
    return [tf.cast(tf.reshape(p, x.shape), x.dtype) for p, x in zip(parts, like, strict=True)]


def _in_this_thread() -> Any:
    """Waking a pool of threads takes longer than these copies."""
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


class WeightVector:
    """Reads or writes many variables in one call, for sending them often."""

    def __init__(self, named: Mapping[str, keras.Variable]) -> None:
        variables = [variable.value for variable in named.values()]

        def write(vector: tf.Tensor) -> None:
            for variable, value in zip(variables, unflatten(vector, variables), strict=True):
                variable.assign(value)

        self._read = Compiled(lambda: flatten(variables), xla=False)
        self._write = Compiled(write, xla=False)

    def read(self) -> np.ndarray:
        with _in_this_thread():
            return self._read().numpy()

    def write(self, vector: np.ndarray) -> None:
        with _in_this_thread():
            self._write(vector)
