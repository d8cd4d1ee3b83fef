"""LSTM and GRU cores. The inputs' share of every gate is computed once, outside the loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.models.mlp import linear


class LSTMState(NamedTuple):
    hidden: tf.Tensor  # [B, U]
    cell: tf.Tensor  # [B, U]


def lstm_step(gates: tf.Tensor, cell: tf.Tensor) -> LSTMState:
    """`gates` is `[B, 4U]`: input, forget, candidate, output. Forgetting starts low."""
    write, keep, candidate, show = tf.split(gates, 4, -1)
    cell = tf.sigmoid(keep + 1.0) * cell + tf.sigmoid(write) * tf.tanh(candidate)
    return LSTMState(tf.sigmoid(show) * tf.tanh(cell), cell)


class _Recurrent(keras.layers.Layer):
    """A state's first tensor is its output, and the only one that is multiplied by a weight."""

    gates: int

    def __init__(self, units: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        size = self.gates * self.units
        self.kernel = self.add_weight((inputs_shape[-1], size), "lecun_uniform", name="kernel")
        self.recurrent = self.add_weight((self.units, size), "orthogonal", name="recurrent")
        self.bias = self.add_weight((size,), "zeros", name="bias")

    def cell(self, driven: tf.Tensor, recurred: tf.Tensor, *state: tf.Tensor) -> Sequence[Any]:
        """The next state, from the inputs' and the last output's shares of the gates."""
        raise NotImplementedError

    def call(self, inputs: tf.Tensor, is_first: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        driven, recurrent = linear(inputs, self.kernel) + self.bias, self.recurrent.value
        first, parts = is_first[..., None], tf.nest.flatten(state)

        def step(recurrent: tf.Tensor, state: Any, driven: Any, first: Any) -> list[tf.Tensor]:
            state = [tf.where(first, 0.0, part) for part in state]
            return list(self.cell(driven, state[0] @ recurrent, *state))

        @tf.custom_gradient
        def unroll(driven: tf.Tensor, recurrent: tf.Tensor, *start: tf.Tensor) -> Any:
            states = tf.scan(lambda s, row: step(recurrent, s, *row), (driven, first), list(start))
            before = [tf.concat([a[None], b[:-1]], 0) for a, b in zip(start, states, strict=True)]
            return states, lambda *given: self._backward(driven, recurrent, first, before, given)

        if inputs.shape[0] == 1:  # Acting has no loop: faster, and it converts to every runtime.
            states = [part[None] for part in step(recurrent, parts, driven[0], first[0])]
        else:
            states = unroll(driven, tf.convert_to_tensor(recurrent), *parts)
        return states[0], tf.nest.pack_sequence_as(state, [part[-1] for part in states])

    def _backward(
        self, driven: tf.Tensor, recurrent: tf.Tensor, first: tf.Tensor, before: Any, given: Any
    ) -> list[tf.Tensor]:
        """Gradients of `driven`, `recurrent` and the first state, from those of every state.

        A loop's own gradient stores every intermediate value and multiplies out the weight's
        gradient at each step. With only the state's gradient in it, it is twice as fast.
        """
        before = [tf.where(first, 0.0, part) for part in before]
        recurred, back = linear(before[0], recurrent), tf.transpose(recurrent)

        def pull(wanted: Any, *arguments: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(arguments)
                state = list(self.cell(*arguments))
            return tape.gradient(state, list(arguments), wanted, "zero")

        def step(later: Any, row: Any) -> Any:
            (given, first, *arguments), (_, carried) = row, later
            total = [a + b for a, b in zip(given, carried, strict=True)]
            _, of_recurred, *of_state = pull(total, *arguments)
            of_state[0] += of_recurred @ back
            return total, [tf.where(first, 0.0, part) for part in of_state]

        zeros = [tf.zeros_like(part[0]) for part in before]
        rows = (list(given), first, driven, recurred, *before)
        totals, carried = tf.scan(step, rows, (zeros, zeros), reverse=True)
        of_driven, of_recurred, *_ = pull(totals, driven, recurred, *before)
        flat = [tf.reshape(x, [-1, x.shape[-1]]) for x in (before[0], of_recurred)]
        return [of_driven, tf.matmul(*flat, transpose_a=True), *(part[0] for part in carried)]


class LSTM(_Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber 1997)."""

    gates = 4

    def initial_state(self, batch_size: int) -> LSTMState:
        return LSTMState(*(tf.zeros([batch_size, self.units]) for _ in range(2)))

    def cell(self, driven: tf.Tensor, recurred: tf.Tensor, *state: tf.Tensor) -> Sequence[Any]:
        return lstm_step(driven + recurred, state[1])


class GRU(_Recurrent):
    """Gated recurrent unit (Cho et al. 2014), with the reset applied after the product."""

    gates = 3

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, self.units])

    def cell(self, driven: tf.Tensor, recurred: tf.Tensor, *state: tf.Tensor) -> Sequence[Any]:
        keep_x, reset_x, new_x = tf.split(driven, 3, -1)
        keep_h, reset_h, new_h = tf.split(recurred, 3, -1)
        new = tf.tanh(new_x + tf.sigmoid(reset_x + reset_h) * new_h)
        return [new + tf.sigmoid(keep_x + keep_h) * (state[0] - new)]
