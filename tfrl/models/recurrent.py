"""LSTM and GRU cores. The inputs' share of every gate is computed once, outside the loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.models.core import scan
from tfrl.models.mlp import linear


class LSTMState(NamedTuple):
    hidden: tf.Tensor  # [B, U]
    cell: tf.Tensor  # [B, U]


def lstm_step(gates: tf.Tensor, cell: tf.Tensor) -> LSTMState:
    """`gates` is `[B, 4U]`: input, forget, candidate, output. Forgetting starts low."""
    write, keep, candidate, show = tf.split(gates, 4, 1)
    cell = tf.sigmoid(keep + 1.0) * cell + tf.sigmoid(write) * tf.tanh(candidate)
    return LSTMState(tf.sigmoid(show) * tf.tanh(cell), cell)


class _Recurrent(keras.layers.Layer):
    gates: int

    def __init__(self, units: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        size = self.gates * self.units
        self.kernel = self.add_weight((inputs_shape[-1], size), "lecun_uniform", name="kernel")
        self.recurrent = self.add_weight((self.units, size), "orthogonal", name="recurrent")
        self.bias = self.add_weight((size,), "zeros", name="bias")


class LSTM(_Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber 1997)."""

    gates = 4

    def initial_state(self, batch_size: int) -> LSTMState:
        return LSTMState(*(tf.zeros([batch_size, self.units]) for _ in range(2)))

    def call(
        self, inputs: tf.Tensor, is_first: tf.Tensor, state: LSTMState
    ) -> tuple[tf.Tensor, LSTMState]:
        recurrent = tf.convert_to_tensor(self.recurrent)

        def step(driven: tf.Tensor, state: LSTMState) -> tuple[tf.Tensor, LSTMState]:
            state = lstm_step(driven + state.hidden @ recurrent, state.cell)
            return state.hidden, state

        return scan(step, linear(inputs, self.kernel) + self.bias, is_first, state)


class GRU(_Recurrent):
    """Gated recurrent unit (Cho et al. 2014), with the reset applied after the product."""

    gates = 3

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, self.units])

    def call(
        self, inputs: tf.Tensor, is_first: tf.Tensor, state: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        recurrent = tf.convert_to_tensor(self.recurrent)

        def step(driven: tf.Tensor, hidden: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            keep_x, reset_x, new_x = tf.split(driven, 3, 1)
            keep_h, reset_h, new_h = tf.split(hidden @ recurrent, 3, 1)
            new = tf.tanh(new_x + tf.sigmoid(reset_x + reset_h) * new_h)
            hidden = new + tf.sigmoid(keep_x + keep_h) * (hidden - new)
            return hidden, hidden

        return scan(step, linear(inputs, self.kernel) + self.bias, is_first, state)
