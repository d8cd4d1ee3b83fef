"""From a raw picture to what a convolution reads: float32, with its channels last."""

import math

import keras
import numpy as np
import tensorflow as tf

from tfrl.models.mlp import linear
from tfrl.models.normalizer import Moments, Range
from tfrl.specs.pictures import FRAME_SIDE, Picture, symbols

_LARGEST_SIDE = 128  # A larger frame is averaged down, or its dense layer would be huge.
_SAMPLED = 64  # Pictures of a batch that enter the statistics.
_EMBEDDING, _COMMON = 16, 32


def channels_last(inputs: tf.Tensor, picture: Picture) -> tf.Tensor:
    others = (axis for axis in range(len(picture.field.shape)) if axis not in picture.axes)
    x = tf.transpose(inputs, [0, *(axis + 1 for axis in (*picture.axes, *others))])
    return tf.reshape(x, [-1, *picture.shape])


def picture_input(picture: Picture, normalize: bool) -> keras.layers.Layer:
    values = symbols(picture.field)
    if values and (not picture.is_frame or values[1] <= 2):
        return Symbols(picture, *values)
    return Pixels(picture, normalize)


class Pixels(keras.layers.Layer):
    """Takes off each pixel's mean, which leaves what moves, and scales each channel."""

    def __init__(self, picture: Picture, normalize: bool) -> None:
        super().__init__()
        self.picture, self.is_bytes = picture, picture.field.dtype == np.uint8
        sides = picture.shape[:2]
        self.shrink = max(min(math.ceil(max(sides) / _LARGEST_SIDE), min(sides) // FRAME_SIDE), 1)
        shape = *(side // self.shrink for side in sides), picture.shape[2]
        self.normalizer = Moments(shape) if normalize else None
        # Bytes have a natural step, which is the floor of their scale.
        self.range = Range(shape[2:]) if normalize and not self.is_bytes else None
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = self._floats(inputs)
        if not self.normalizer:
            return x / 255 if self.is_bytes else x
        mean, std = self.normalizer.mean, self.normalizer.std
        floor = 1.0 if self.is_bytes else 1e-6 * tf.reduce_max(tf.abs(mean), [0, 1]) + 1e-12
        scale = tf.maximum(tf.sqrt(tf.reduce_mean(tf.square(std), [0, 1])), floor)
        if self.range:  # A whole channel may stand for one number, such as a set-point.
            centre, spread = tf.nn.moments(mean.value, [0, 1])
            x = self.range.held(x, centre, tf.sqrt(spread + tf.square(scale)))
        return tf.clip_by_value((x - mean) * (1 / scale), -10.0, 10.0)

    def update(self, inputs: tf.Tensor, weights: tf.Tensor) -> None:
        if self.normalizer:
            some = np.linspace(0, weights.shape[0] - 1, min(weights.shape[0], _SAMPLED), dtype=int)
            self.normalizer.update(self._floats(tf.gather(inputs, some)), tf.gather(weights, some))
        if self.range:  # Of every row, since a channel may light up only rarely.
            self.range.update(self._floats(inputs), weights)

    def _floats(self, inputs: tf.Tensor) -> tf.Tensor:
        x = tf.cast(channels_last(inputs, self.picture), tf.float32)
        return tf.nn.avg_pool2d(x, self.shrink, self.shrink, "VALID") if self.shrink > 1 else x


class Symbols(keras.layers.Layer):
    """Embeds each cell of a grid of whole numbers. Zeros and ones stay as they are.

    A space of bytes may hold symbols, which are small numbers, or colours. So only its lowest
    values have embeddings of their own, and the value itself is an input too. That also keeps
    apart values beyond the space's bounds.
    """

    normalizer = None

    def __init__(self, picture: Picture, low: int, count: int) -> None:
        super().__init__()
        self.picture, self.low, self.count = picture, low, count
        self.embedded = _COMMON if count == 256 and not picture.field.is_discrete else count
        if count > 2:
            channels = picture.shape[2]
            start = keras.initializers.RandomNormal(stddev=channels**-0.5)
            self.table = self.add_weight((channels, self.embedded, _EMBEDDING), start, name="table")
            self.slope = self.add_weight((channels, _EMBEDDING), start, name="slope")
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = channels_last(tf.cast(inputs, tf.int32), self.picture) - self.low
        if self.count <= 2:
            return tf.cast(x, tf.float32)
        rows = tf.clip_by_value(x, 0, self.embedded - 1) + self.embedded * tf.range(x.shape[-1])
        embedded = tf.reduce_sum(tf.gather(tf.reshape(self.table, [-1, _EMBEDDING]), rows), -2)
        return embedded + linear(tf.cast(x, tf.float32) * (4 / self.count), self.slope)

    def update(self, inputs: tf.Tensor, weights: tf.Tensor) -> None:
        """Symbols have no statistics."""
