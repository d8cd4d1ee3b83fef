"""Transformer-XL's attention with relative positions (Dai et al. 2019), and layer norm."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.mlp import linear

# Adam moves a weight by about `lr` a step. With these, one distance stands out after 100 or so.
_CODE_GAIN, _BIAS_GAIN = 4.0, 10.0


class LayerNorm(keras.layers.Layer):
    """Keras's own uses a fused operation that not every runtime has."""

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        self.scale = self.add_weight(inputs_shape[-1:], "ones", name="scale")
        self.shift = self.add_weight(inputs_shape[-1:], "zeros", name="shift")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.rescale(self.standardize(inputs))

    @staticmethod
    def standardize(inputs: tf.Tensor) -> tf.Tensor:
        centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
        return centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + 1e-5)

    def rescale(self, standard: tf.Tensor) -> tf.Tensor:
        return standard * self.scale + self.shift


class RelativeAttention(keras.layers.Layer):
    """The last T of K rows attend to the rows that they are allowed.

    score(i, j) = ((q_i + u) . k_j + (q_i + v) . (R(i - j) W_r + code(i - j))) / sqrt(d)
                  + bias(i - j)

    `code` and `bias` are not in the paper. They start at zero, and give each distance up to `reach`
    weights of its own: a reward is too noisy to teach sinusoids to single one out.
    """

    def __init__(self, num_heads: int, head_dim: int, reach: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads, self.head_dim, self.reach = num_heads, head_dim, reach

    def build(self, rows_shape: Sequence[int | None]) -> None:
        width, inner = rows_shape[-1], self.num_heads * self.head_dim
        self.w_q, self.w_k, self.w_v, self.w_r = (
            self.add_weight((width, inner), "lecun_uniform", name=f"w_{name}") for name in "qkvr"
        )
        self.w_o = self.add_weight((inner, width), "lecun_uniform", name="w_o")
        self.u, self.v = (
            self.add_weight((self.num_heads, self.head_dim), "zeros", name=name) for name in "uv"
        )
        self.code = self.add_weight((self.reach + 1, inner), "zeros", name="code")
        self.bias = self.add_weight((self.reach + 1, self.num_heads), "zeros", name="bias")

    def call(self, rows: tf.Tensor, allowed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps `[B, K, D]` and bool `[B, T, K]` to `[B, T, D]` and weights `[B, H, T, K]`."""
        (length, keys), width = allowed.shape[1:], rows.shape[-1]
        heads, size = self.num_heads, self.head_dim

        def split(x: tf.Tensor) -> tf.Tensor:  # [B, n, H * d] -> [B, H, n, d]
            return tf.transpose(tf.reshape(x, [-1, x.shape[1], heads, size]), [0, 2, 1, 3])

        q = split(linear(rows[:, keys - length :], self.w_q))
        beyond = [(keys - self.reach - 1, 0), (0, 0)]  # Distances run from `keys - 1` down to 0.
        codes = tf.matmul(_sinusoids(keys, width), self.w_r) + _CODE_GAIN * tf.pad(
            self.code, beyond
        )
        codes = tf.reshape(codes * size**-0.5, [keys, heads, size])
        bias = _BIAS_GAIN * tf.transpose(tf.pad(self.bias, beyond))[:, None]
        by_position = _shift(tf.einsum("bhtd,khd->bhtk", q + self.v[:, None], codes) + bias)
        q = (q + self.u[:, None]) * size**-0.5

        def attend(by_content: tf.Tensor) -> tf.Tensor:
            return tf.nn.softmax(tf.where(allowed[:, None], by_content + by_position, -1e30))

        if length == 1:
            # One query: move it into the rows' space instead of projecting K keys and values.
            # That costs what cached keys would, and the state stays the layer's plain inputs.
            w_k, w_v = (tf.reshape(w, [width, heads, size]) for w in (self.w_k, self.w_v))
            probe = tf.einsum("bhd,whd->bhw", q[:, :, 0], w_k)
            weights = attend(tf.matmul(probe, rows, transpose_b=True)[:, :, None])
            mixed = tf.einsum("bhw,whd->bhd", tf.matmul(weights[:, :, 0], rows), w_v)
        else:
            k, v = split(linear(rows, self.w_k)), split(linear(rows, self.w_v))
            weights = attend(tf.matmul(q, k, transpose_b=True))
            mixed = tf.transpose(tf.matmul(weights, v), [0, 2, 1, 3])
        return linear(tf.reshape(mixed, [-1, length, heads * size]), self.w_o), weights


def sharpness(weights: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """The mean KL divergence from even attention to `weights`.

    A head that has fixed on one row passes no gradient to the others, and so stays there even if
    that row is of no use. This one's gradient does not fade, and frees it.
    """
    count = tf.reduce_sum(tf.cast(allowed, tf.float32), -1)[:, None]  # [B, 1, T]
    logs = tf.where(allowed[:, None], tf.math.log(weights + 1e-30), 0.0)
    return -tf.reduce_mean(tf.reduce_sum(logs, -1) / count + tf.math.log(count))


def _sinusoids(count: int, width: int) -> np.ndarray:
    """Encodings of the distances `count - 1` down to 0, `[count, width]`."""
    angles = np.outer(np.arange(count)[::-1], 10_000.0 ** (-np.arange(0, width, 2) / width))
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


def _shift(scores: tf.Tensor) -> tf.Tensor:
    """From `[B, H, T, distance]` to `[B, H, T, key]`: row `i` moves left by `T - 1 - i`.

    What wraps around lands on future keys, which are masked.
    """
    heads, length, keys = scores.shape[1:]
    if length == 1:
        return scores
    padded = tf.pad(scores, [(0, 0), (0, 0), (0, 0), (1, 0)])
    flat = tf.reshape(padded, [-1, heads, length * (keys + 1)])
    return tf.reshape(flat[:, :, length:], [-1, heads, length, keys])
