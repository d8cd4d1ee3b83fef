"""Dense layers, and the matrix product that every model here uses."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def linear(x: tf.Tensor, kernel: Any) -> tf.Tensor:
    """`[..., F] @ [F, D]` as one two-dimensional product, much faster than a batched one."""
    if x.shape.rank == 2:
        return tf.matmul(x, kernel)
    leading = [-1 if size is None else size for size in x.shape[:-1]]
    product = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), kernel)
    return tf.reshape(product, [*leading, kernel.shape[-1]])


class MLP(keras.layers.Layer):
    """Dense layers of `widths` with an activation each, then a linear one of `outputs` if given."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: str = "tanh",
        outputs: int | None = None,
        output_initializer: str = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.widths, self.outputs = tuple(widths), outputs
        self.activation = keras.activations.get(activation)
        self.output_initializer = output_initializer

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        self.kernels, self.biases = [], []
        size = inputs_shape[-1]
        for i, width in enumerate([*self.widths, self.outputs] if self.outputs else self.widths):
            start = "lecun_uniform" if i < len(self.widths) else self.output_initializer
            self.kernels.append(self.add_weight((size, width), start, name=f"kernel{i}"))
            self.biases.append(self.add_weight((width,), "zeros", name=f"bias{i}"))
            size = width

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = inputs
        for i, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            x = linear(x, kernel) + bias
            x = self.activation(x) if i < len(self.widths) else x
        return x

    def scale_outputs(self, factor: tf.Tensor, shift: tf.Tensor | float = 0.0) -> None:
        self.kernels[-1].assign(self.kernels[-1] * factor)
        self.biases[-1].assign(self.biases[-1] * factor + shift)
