"""The Decision Transformer (Chen et al. 2021): a causal transformer over a window of steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.attention import LayerNorm
from tfrl.models.mlp import MLP


class Tokens(NamedTuple):
    """A value for each of a step's three tokens, `[B, K, ...]`. In time, the return is first."""

    obs: tf.Tensor
    returns_to_go: tf.Tensor | None
    actions: tf.Tensor | None


class Dropout:
    """Masks that depend on one integer `seed` and the order of the calls. None drops nothing.

    A mask is a hash of positions, which XLA fuses into the operations around it. TensorFlow's
    generators would take much of an update's time on a CPU.
    """

    def __init__(self, seed: tf.Tensor | None) -> None:
        self.seed = None if seed is None else tf.cast(seed, tf.uint32)

    def __call__(self, x: tf.Tensor, rate: float) -> tf.Tensor:
        if self.seed is None or not rate:
            return x
        self.seed = _hash(self.seed + 1)
        positions = tf.reshape(tf.cast(tf.range(math.prod(x.shape)), tf.uint32), x.shape)
        kept = tf.cast(_hash(positions + self.seed), tf.int32) >= int((rate - 0.5) * 2**32)
        return x * tf.where(kept, 1 / (1 - rate), 0.0)


def _hash(x: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser, on uint32."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * factor
    return x


class Block(keras.layers.Layer):
    """Attention, then an MLP, each on normalised inputs and added to the stream."""

    def __init__(self, width: int, num_heads: int, attn_pdrop: float, resid_pdrop: float) -> None:
        super().__init__()
        self.num_heads, self.attn_pdrop, self.resid_pdrop = num_heads, attn_pdrop, resid_pdrop
        self.attention_norm, self.mlp_norm = LayerNorm(), LayerNorm()
        self.query, self.key, self.value, self.join = (MLP([], outputs=width) for _ in range(4))
        self.mlp = MLP([4 * width], "relu", width)

    def build(self, x_shape: Sequence[int | None]) -> None:
        attention = self.query, self.key, self.value, self.join
        for layer in (self.attention_norm, *attention, self.mlp_norm, self.mlp):
            layer.build(x_shape)

    def call(self, x: tf.Tensor, allowed: tf.Tensor, *, drop: Dropout) -> tf.Tensor:
        """The first Q of `[B, N, D]` tokens attend to those that `[B, Q, N]` allows."""
        count, width = allowed.shape[1], x.shape[-1]
        size = width // self.num_heads

        def split(y: tf.Tensor) -> tf.Tensor:  # [B, n, H * d] -> [B, H, n, d]
            return tf.transpose(tf.reshape(y, [-1, y.shape[1], self.num_heads, size]), [0, 2, 1, 3])

        rows = self.attention_norm(x)
        q, k, v = split(self.query(rows[:, :count])), split(self.key(rows)), split(self.value(rows))
        scores = tf.matmul(q, k, transpose_b=True) * size**-0.5
        weights = drop(tf.nn.softmax(tf.where(allowed[:, None], scores, -1e30)), self.attn_pdrop)
        mixed = tf.reshape(tf.transpose(tf.matmul(weights, v), [0, 2, 1, 3]), [-1, count, width])
        x = x[:, :count] + drop(self.join(mixed), self.resid_pdrop)
        return x + drop(self.mlp(self.mlp_norm(x)), self.resid_pdrop)


class DecisionTransformer(keras.layers.Layer):
    """Embeds each token, adds an embedding of its step in the episode, and attends causally."""

    def __init__(
        self,
        *,
        horizon: int,
        embed_dim: int,
        num_layers: int,
        num_heads: int,
        embed_pdrop: float,
        resid_pdrop: float,
        attn_pdrop: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.horizon, self.embed_pdrop = horizon, embed_pdrop
        self.embed = [MLP([], outputs=embed_dim, output_initializer="lecun_uniform") for _ in "ora"]
        # Zero at first, so that a step that the data seldom reaches adds no noise.
        self.steps = self.add_weight((horizon, embed_dim), "zeros", name="steps")
        self.blocks = [
            Block(embed_dim, num_heads, attn_pdrop, resid_pdrop) for _ in range(num_layers)
        ]
        self.norm = LayerNorm()
        self.built = True

    def call(
        self, inputs: Tokens, t: tf.Tensor, seed: tf.Tensor | None = None, *, obs_only: bool = True
    ) -> Tokens:
        """Maps `[B, K, features]` to `[B, K, D]`.

        Args:
          inputs: A window of K steps.
          t: `[B, K]` int32, each step's number in its episode; negative where it is padding.
            Steps past the horizon count as its last.
          seed: Turns dropout on.
          obs_only: Leaves out the other tokens' outputs, and so most of the last layer's work.
        """
        length, drop, real = t.shape[1], Dropout(seed), t >= 0
        step = tf.gather(self.steps, tf.clip_by_value(t, 0, self.horizon - 1))
        # The tokens lie kind after kind, and the mask puts them in order of time.
        embedded = [
            embed(tf.where(real[..., None], tokens, 0.0)) + step
            for embed, tokens in zip(self.embed, inputs, strict=True)
        ]
        time = (3 * np.arange(length) + [[1], [0], [2]]).ravel()
        allowed = tf.tile(real, [1, 3])[:, None] & (time <= time[:, None])  # [B, 3K, 3K]
        x = drop(tf.concat(embedded, 1), self.embed_pdrop)
        for block in self.blocks:
            is_last = block is self.blocks[-1]
            x = block(x, allowed[:, :length] if obs_only and is_last else allowed, drop=drop)
        x = self.norm(x)
        return Tokens(x, None, None) if obs_only else Tokens(*tf.split(x, 3, 1))
