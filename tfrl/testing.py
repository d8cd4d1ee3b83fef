"""The core contract as a check that you can run on your own core."""

import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.base.errors import Error, require_keras
from tfrl.models.core import pack_state, unpack_state
from tfrl.models.layers import build_core, require_own_layer

_STEPS, _ROWS = 9, 3


class ContractError(Error, AssertionError):
    """A core breaks the contract."""


def check_core(core: Any, *, input_size: int = 5, atol: float = 1e-4) -> None:
    """Checks that a core of your own will work in training and in exports.

    The rules are that its state packs into one vector and back, the sequences of a batch are
    independent, `is_first` clears the state, a sequence equals its steps run one by one, every
    weight gets a finite gradient, it compiles with XLA, and it exports.

    Args:
      core: A Keras layer, or a class or function that creates one without arguments.
      input_size: The number of input features to test with.
      atol: The largest difference at which two outputs count as equal.

    Raises:
      AssertionError: The core breaks a rule. The message names the first one.
    """
    require_keras()
    is_made = isinstance(core, keras.layers.Layer) or hasattr(core, "initial_state")
    core = core if is_made and not isinstance(core, type) else core()
    _attempt("train", lambda: require_own_layer(type(core)))
    _require(hasattr(core, "initial_state"), "it has no `initial_state(batch_size)`")
    random = np.random.default_rng(0)

    def noise(*shape: int) -> tf.Tensor:
        return tf.constant(random.normal(size=shape), tf.float32)

    inputs, is_first = noise(_STEPS, _ROWS, input_size), np.zeros((_STEPS, _ROWS), bool)
    is_first[4, 0] = is_first[0, 1] = is_first[7:, 1] = True
    build_core(core, inputs.shape)
    # Start from a state that holds something, as every fragment but the first does.
    unbroken = tf.zeros([_STEPS, _ROWS], tf.bool)
    _, state = core(noise(*inputs.shape), unbroken, core.initial_state(_ROWS))

    def run(inputs: Any, is_first: Any, state: Any) -> tuple[tf.Tensor, Any]:
        return core(tf.convert_to_tensor(inputs), tf.convert_to_tensor(is_first), state)

    def same(a: Any, b: Any) -> bool:
        return np.shape(a) == np.shape(b) and np.allclose(a, b, atol=atol, rtol=0)

    outputs, final = run(inputs, is_first, state)
    _require(
        outputs.shape[:-1] == (_STEPS, _ROWS), f"its outputs are {outputs.shape}, not [T, B, D]"
    )
    _require(np.isfinite(outputs).all(), "its outputs are not finite")
    _check_state(core, final)

    for row in range(_ROWS):
        own = tf.nest.map_structure(lambda leaf, row=row: leaf[row : row + 1], state)
        alone, _ = run(inputs[:, row : row + 1], is_first[:, row : row + 1], own)
        _require(
            same(alone[:, 0], outputs[:, row]), "it mixes rows: one differs alone and in a batch"
        )

    for start, row in [(4, 0), (0, 1)]:
        fresh, _ = run(inputs[start:], is_first[start:], core.initial_state(_ROWS))
        _require(
            same(fresh[:, row], outputs[start:, row]),
            "it leaks across episodes: what follows `is_first` depends on what came before",
        )

    stepwise = state
    for t in range(_STEPS):
        output, stepwise = run(inputs[t : t + 1], is_first[t : t + 1], stepwise)
        _require(same(output[0], outputs[t]), f"step {t} differs in a sequence and on its own")
    states = zip(tf.nest.flatten(stepwise), tf.nest.flatten(final), strict=True)
    _require(
        all(same(*pair) for pair in states), "its state differs after a sequence and after steps"
    )

    _check_gradients(core, lambda x: run(x, is_first, state)[0] * noise(*outputs.shape), inputs)
    empty = core.initial_state(_ROWS)
    _check_gradients(core, lambda x: run(x, is_first, empty)[0], tf.zeros_like(inputs), used=False)

    compiled = tf.function(run, jit_compile=True, autograph=False)
    result = _attempt("compile with XLA", lambda: compiled(inputs, is_first, state)[0])
    _require(same(result, outputs), "its outputs change under XLA")
    result = _attempt("export", lambda: _exported(core, inputs[:1], is_first[:1], state))
    _require(same(result, outputs[:1]), "its outputs change in an export")


def _check_state(core: Any, state: Any) -> None:
    like = core.initial_state(_ROWS)
    shapes = [[tuple(leaf.shape) for leaf in tf.nest.flatten(s)] for s in (like, state)]
    _require(shapes[0] == shapes[1], f"its state starts as {shapes[0]} and becomes {shapes[1]}")
    _require(all(shape[:1] == (_ROWS,) for shape in shapes[0]), "its state is not batch-first")
    if shapes[0]:
        back = tf.nest.flatten(unpack_state(pack_state(state), like))
        exact = all(map(np.array_equal, back, tf.nest.flatten(state)))
        _require(exact, "its state does not survive packing into float32")


def _check_gradients(
    core: Any, fn: Callable[..., Any], inputs: tf.Tensor, used: bool = True
) -> None:
    weights = core.trainable_weights
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(fn(inputs)) + sum(tf.reduce_sum(term) for term in core.losses)
    tracked = {id(weight.value) for weight in core.weights}
    for variable in tape.watched_variables():
        _require(id(variable) in tracked, f"Keras does not track {variable.name}; use `add_weight`")
    gradients = tape.gradient(loss, [weight.value for weight in weights], None, "zero")
    for weight, gradient in zip(weights, gradients, strict=True):
        gradient = tf.convert_to_tensor(gradient)
        _require(np.isfinite(gradient).all(), f"the gradient of {weight.path} is not finite")
        _require(not used or np.any(gradient), f"{weight.path} gets no gradient")


def _exported(core: Any, inputs: tf.Tensor, is_first: Any, state: Any) -> tf.Tensor:
    """One step, through a SavedModel with a free batch size."""
    args = (inputs, tf.constant(is_first), *tf.nest.flatten(state))
    specs = [tf.TensorSpec([1, None, *x.shape[2:]], x.dtype) for x in args[:2]]
    specs += [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in args[2:]]
    module = tf.Module()
    module.step = tf.function(
        lambda x, first, *leaves: core(x, first, tf.nest.pack_sequence_as(state, leaves))[0],
        input_signature=specs,
        autograph=False,
    )
    module.used = list(module.step.get_concrete_function().variables)
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory)
        loaded = tf.saved_model.load(directory)  # Named, since it owns the variables.
        return loaded.step(*args)


def _attempt(what: str, fn: Callable[[], Any]) -> Any:
    try:
        return fn()
    except Exception as error:
        raise ContractError(f"The core breaks the contract: it does not {what}: {error}") from error


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise ContractError(f"The core breaks the contract: {problem}.")
