"""A linear recurrent unit with a matrix for a state, as in RetNet (Sun et al. 2023).

In each head, S = a * S + key x value, and a step reads query . S. The complex factor a fades the
whole head at one learned rate, and turns each row at a fixed rate of its own. Rows that turn tell
how long ago a value came, and the others count.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.mlp import MLP

HEADS, KEYS = 4, 32  # A key is half as many complex numbers: real parts, then imaginary ones.
_HORIZONS = 32, 2000  # Steps in which the quickest and the slowest head first fade by 1/e.
_PLACES = np.arange(HEADS * KEYS // 2)
# Multiples of the golden ratio spread evenly over any run of rows.
_TURNS = (np.pi * (_PLACES % 8 > 0) * (0.618034 * _PLACES % 1)).reshape(HEADS, 1, -1)
_BIAS_GAIN = 4.0  # Adam then finds a fixed delay, which takes only the biases, sooner.


class LRUState(NamedTuple):
    matrices: tf.Tensor  # [B, H, V, K]
    # [B, F]: the episode's first input. Tasks often say there what is wanted, and in a sum of
    # hundreds of steps one is too faint to be learned from.
    first: tf.Tensor


class LRU(keras.layers.Layer):
    def __init__(self, units: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.values = math.ceil(units / HEADS)
        self.write = MLP([], outputs=HEADS * (2 * KEYS + self.values))
        self.read = MLP([2 * units, units], "relu")

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        self.inputs = inputs_shape[-1] or 0
        rates = keras.initializers.Constant(-np.log(np.geomspace(*_HORIZONS, HEADS)))
        self.log_rate = self.add_weight((HEADS,), rates, name="log_rate")
        small = keras.initializers.RandomNormal(0, 0.1)
        self.bias = self.add_weight((HEADS, 1, 2 * KEYS), small, name="bias")
        self.write.build(inputs_shape)
        self.read.build((None, HEADS * self.values + 2 * self.inputs))

    def initial_state(self, batch_size: int) -> LRUState:
        matrices = tf.zeros([batch_size, HEADS, self.values, KEYS])
        return LRUState(matrices, tf.zeros([batch_size, self.inputs]))

    def call(
        self, inputs: tf.Tensor, is_first: tf.Tensor, state: LRUState
    ) -> tuple[tf.Tensor, LRUState]:
        length = inputs.shape[0]
        written = tf.reshape(self.write(inputs), [length, -1, HEADS, 2 * KEYS + self.values])
        both, value = tf.split(tf.transpose(written, [1, 2, 0, 3]), [2 * KEYS, self.values], -1)
        query, key = tf.split(both + _BIAS_GAIN * self.bias, 2, -1)  # [B, H, T, K]
        rate = tf.exp(self.log_rate)[:, None, None]
        # As they will lie at the last of these steps.
        state = state._replace(matrices=_turned(state.matrices, -length * _TURNS))
        run = _one_step if length == 1 else _sequence
        found, first, matrices = run(query, key, value, rate, inputs, is_first, state)
        found *= tf.sqrt(tf.maximum(rate, 1 / 64) / KEYS)
        found = tf.reshape(tf.transpose(found, [2, 0, 1, 3]), [length, -1, HEADS * self.values])
        # A constant input piles up in a slow head, so large values are compressed.
        found *= tf.math.rsqrt(1 + 0.1 * found * found)
        return self.read(tf.concat([found, first, inputs], -1)), LRUState(matrices, first[-1])

    def inspect(self, inputs: tf.Tensor, is_first: tf.Tensor, state: LRUState) -> tuple[Any, Any]:
        _, state = self(inputs, is_first, state)
        squares = tf.add_n(tf.split(tf.reduce_mean(tf.square(state.matrices), 2), 2, -1))
        with tf.init_scope():  # A title is fixed while the graph is traced.
            horizons = np.exp(-self.log_rate.numpy())
        squares = tf.math.divide_no_nan(squares, tf.reduce_sum(squares, -1, keepdims=True))
        title = "Head {}, which fades in {:,.0f} steps: each row's share of its memory"
        return state, {
            ("cells", title.format(i + 1, horizons[i])): squares[:, i] for i in range(HEADS)
        }


def _turned(x: tf.Tensor, angles: np.ndarray) -> tf.Tensor:
    real, imaginary = tf.split(x, 2, -1)
    cos, sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")
    return tf.concat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


def _one_step(
    query: Any, key: Any, value: Any, rate: Any, inputs: Any, is_first: Any, state: LRUState
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """What is read, `[B, H, T, V]`; each step's first input; and the matrices after the last."""
    kept = tf.where(is_first[0, :, None, None, None], 0.0, state.matrices * tf.exp(-rate))
    matrices = kept + tf.transpose(value, [0, 1, 3, 2]) * key
    first = tf.where(is_first[..., None], inputs, state.first)
    return tf.reduce_sum(matrices * query, -1)[:, :, None], first, matrices


def _sequence(
    query: Any, key: Any, value: Any, rate: Any, inputs: Any, is_first: Any, state: LRUState
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The same for T steps, as products of T by T matrices. It has no loop and no scan."""
    steps = np.arange(inputs.shape[0], dtype="f4")[:, None]
    query, key = (_turned(x, (steps - steps[-1]) * _TURNS) for x in (query, key))
    begins, lag = tf.transpose(tf.cast(is_first, tf.float32)), steps - steps.T
    episode = tf.matmul(begins, (lag <= 0).astype("f4"))  # [B, T]; 0 goes on from `state`.
    same = tf.cast((episode[:, :, None] == episode[:, None]) & (lag >= 0), tf.float32)
    goes_on = tf.cast(episode == 0, tf.float32)[..., None]
    fade = same[:, None] * tf.exp(-rate * np.maximum(lag, 0))  # [B, H, T, T]
    old = goes_on[:, None] * tf.exp(-rate * (steps + 1))  # [B, H, T, 1]

    found = tf.matmul(tf.matmul(query, key, transpose_b=True) * fade, value)
    found += old * tf.matmul(query, state.matrices, transpose_b=True)
    added = tf.matmul(value * fade[:, :, -1, :, None], key, transpose_a=True)
    first = tf.matmul(same * begins[:, None], tf.transpose(inputs, [1, 0, 2]))
    first = tf.transpose(first + goes_on * state.first[:, None], [1, 0, 2])
    return found, first, state.matrices * old[:, :, -1:] + added
