"""What an exported graph does with its inputs before the network sees them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf

from tfrl.ops.compiling import Tensors

Specs = Mapping[str, tf.TensorSpec]


def function(run: Callable[[Tensors], Tensors], specs: Specs) -> Any:
    """A signature as a `tf.function`, for batches of any size."""

    def call(*tensors: tf.Tensor) -> Tensors:
        return run(checked(dict(zip(specs, tensors, strict=True)), specs))

    return tf.function(call, list(specs.values()), autograph=False)


def checked(inputs: Tensors, specs: Specs, optional: Collection[str] = ()) -> Tensors:
    """The inputs, once each has its spec's shape and as many rows as the first.

    TF Serving checks neither, and a network would reshape or broadcast them into a wrong answer.
    An `optional` input may also have no rows, which stands for its absence.
    """
    # The raw operation, because `tf.shape` would trust the specs.
    shapes = {name: tf.raw_ops.Shape(input=inputs[name]) for name in specs}
    first, checks, expected = next(iter(specs)), [], {}
    batch_size = tf.reduce_sum(shapes[first][:1])  # A sum, so that a scalar has 0 rows.
    for name, shape in shapes.items():
        sizes = specs[name].shape[1:].as_list()
        rows = batch_size * tf.sign(tf.reduce_sum(shape[:1])) if name in optional else batch_size
        expected[name] = tf.stack([rows, *sizes])
        length = len(sizes) + 2  # A shape of any rank is padded or cut to one more than is right.
        found = tf.concat([shape, [-1] * length], 0)[:length]
        fits = tf.reduce_all(found == tf.stack([rows, *sizes, -1]))
        wanted = ", ".join(map(str, ["batch", *sizes]))
        message = f"`{name}` must have shape [{wanted}]. Its shape, and that of `{first}`:"
        checks.append(tf.debugging.Assert(fits, [message, shape, shapes[first]], summarize=8))
    # LiteRT and ONNX drop assertions, so there the reshape fails instead. The broadcast changes
    # nothing, but keeps LiteRT from merging that reshape with the network's own.
    with tf.control_dependencies(checks):
        return {
            name: tf.broadcast_to(tf.reshape(inputs[name], shape), shape)
            for name, shape in expected.items()
        }


def blanks(specs: Specs, rows: int | tf.Tensor) -> Tensors:
    """Zeros for inputs that a policy does not read."""
    return {name: tf.zeros([rows, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
