"""Running statistics that live among the weights, so that they ship with them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.specs.fragment import Fragment

_CLIP = 10.0
_STEADY = 0.01  # An input whose deviation is below this share of its mean is nearly constant...
_ROUNDING = 1e-6  # ...as is one that stays this close to it.
_JITTER = 0.001  # As a share of the mean.
_LEAST_WINDOW = 20_000.0  # Steps.


class Moments(keras.layers.Layer):
    """The mean and deviation of the trailing `shape` of some inputs. Only `update` changes them."""

    def __init__(self, shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.mean = self.add_weight(tuple(shape), "zeros", trainable=False, name="mean")
        self.std = self.add_weight(tuple(shape), "ones", trainable=False, name="std")
        self.built = True

    def update(self, inputs: tf.Tensor, weights: tf.Tensor) -> None:
        """Merges in a batch. `weights` covers its leading axes; all zero changes nothing."""
        # float64: the square of a large float32 would overflow.
        x, weights = tf.cast(inputs, tf.float64), tf.cast(weights, tf.float64)
        count, mean, std = (tf.cast(v.value, tf.float64) for v in (self.count, self.mean, self.std))
        axes = list(range(x.shape.rank - len(self.mean.shape)))
        weights = weights[(..., *[None] * (x.shape.rank - weights.shape.rank))]
        added = tf.reduce_sum(weights)
        # Images share their statistics over pixels, hence the mean and not `added` alone.
        shares = weights / tf.maximum(tf.reduce_mean(weights), 1e-30)
        new_mean = tf.reduce_mean(shares * x, axes)
        new_variance = tf.reduce_mean(shares * tf.square(x - new_mean), axes)
        part = added / tf.maximum(count + added, 1e-30)
        gap = new_mean - mean
        variance = (1 - part) * std * std + part * new_variance + part * (1 - part) * gap * gap
        self.count.assign(tf.cast(count + added, tf.float32))
        self.mean.assign(tf.cast(mean + part * gap, tf.float32))
        self.std.assign(tf.cast(tf.sqrt(variance), tf.float32))


class Range(keras.layers.Layer):
    """The least and greatest values seen. It is empty while the first is above the second.

    A nearly constant input is held within it. Standardising would otherwise turn the smallest
    move into many deviations, for weights that never learned what to do with them.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        empty = keras.initializers.Constant(np.stack([np.ones(shape), np.zeros(shape)]))
        self.seen = self.add_weight((2, *shape), empty, trainable=False, name="seen")
        self.built = True

    def update(self, inputs: tf.Tensor, weights: tf.Tensor) -> None:
        low, high = tf.unstack(self.seen.value)
        axes = list(range(inputs.shape.rank - low.shape.rank))
        counts = weights[(..., *[None] * (inputs.shape.rank - weights.shape.rank))] > 0
        least = tf.reduce_min(tf.where(counts, inputs, np.inf), axes)
        most = tf.reduce_max(tf.where(counts, inputs, -np.inf), axes)
        wider = tf.stack([tf.minimum(least, low), tf.maximum(most, high)])
        new = tf.where(low <= high, wider, tf.stack([least, most]))
        self.seen.assign(tf.where(tf.reduce_any(counts), new, self.seen.value))

    def is_steady(self, mean: tf.Tensor, std: tf.Tensor) -> tf.Tensor:
        return (self.seen[0] <= self.seen[1]) & (std < _STEADY * tf.abs(mean) + _ROUNDING)

    def held(self, inputs: tf.Tensor, mean: tf.Tensor, std: tf.Tensor) -> tf.Tensor:
        bounded = tf.minimum(tf.maximum(inputs, self.seen[0]), self.seen[1])
        return tf.where(self.is_steady(mean, std), bounded, inputs)

    def scale(self, mean: tf.Tensor, std: tf.Tensor) -> tf.Tensor:
        """The deviation, unless that would magnify mere jitter. Each bound keeps the other from
        flattening a real signal that has a large offset."""
        width = self.seen[1] - self.seen[0]
        # A rare glitch widens the range far beyond the deviation.
        least = tf.where(self.is_steady(mean, std), width / _CLIP, 0.0)
        return tf.maximum(tf.maximum(std, least), tf.minimum(2 * width, _JITTER * tf.abs(mean)))


class Normalizer(Moments):
    """Standardises its inputs."""

    def __init__(self, shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        self.range = Range(shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        # Below the floor, a feature's variation is float32's rounding.
        scale = tf.maximum(self.range.scale(self.mean, self.std), 1e-6 * tf.abs(self.mean) + 1e-12)
        return tf.clip_by_value((self.held(inputs) - self.mean) / scale, -_CLIP, _CLIP)

    def held(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.range.held(inputs, self.mean, self.std)

    def is_steady(self) -> tf.Tensor:
        return self.range.is_steady(self.mean, self.std)

    def update(self, inputs: tf.Tensor, weights: tf.Tensor) -> None:
        super().update(inputs, weights)
        self.range.update(tf.cast(inputs, tf.float32), tf.convert_to_tensor(weights))


class ReturnScale(Moments):
    """The size of a discounted return, from the moments of rewards and of terminations.

    It is the root mean square that returns would have if rewards were independent and episodes
    ended at random. Unlike a deviation, that is not zero when every reward is the same.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__([2], **kwargs)
        # Truncations a step, and what every step has paid at the least, or cost if it is negative.
        self.cuts, self.offset = (
            self.add_weight((), "zeros", trainable=False, name=name) for name in ("cuts", "offset")
        )

    def observe(self, rewards: tf.Tensor, terminated: tf.Tensor, weights: tf.Tensor) -> None:
        self.update(tf.stack([rewards, tf.cast(terminated, tf.float32)], -1), weights)

    def follow(self, rows: Fragment, weights: tf.Tensor) -> None:
        """Observes a policy that changes, so about the last quarter of a long run counts."""
        before, terminated = tf.identity(self.count.value), rows.terminated[1:]
        self.observe(rows.learned_reward[1:], terminated, weights)
        cuts = tf.cast(rows.is_last[1:] & ~terminated, tf.float32) - self.cuts
        # The count may have come with another run's weights, which knew of no time limit.
        steps = tf.minimum(self.count.value, 2 * _LEAST_WINDOW + tf.reduce_sum(weights))
        self.cuts.assign_add(tf.math.divide_no_nan(tf.reduce_sum(weights * cuts), steps))
        slower = tf.maximum(before + (self.count - before) / 4, _LEAST_WINDOW)
        self.count.assign(tf.minimum(self.count.value, slower))

    def keep(self, rows: Fragment, weights: tf.Tensor) -> None:
        """Observes steps that stay in replay. After a termination, every step pays 0."""
        rewards, terminated = rows.learned_reward[1:], rows.terminated[1:]
        paid = tf.concat(
            [tf.reshape(tf.where(terminated, 0.0, rewards), [-1]), [self.offset.value]], 0
        )
        is_seen = tf.concat([tf.reshape(weights, [-1]), [self.count.value]], 0) > 0
        low, high = (x * tf.reduce_min(tf.where(is_seen, x * paid, np.inf)) for x in (1.0, -1.0))
        self.offset.assign(tf.where(low <= high, tf.clip_by_value(0.0, low, high), 0.0))
        self.observe(rewards, terminated, weights)

    def centred(self, discount: Any) -> dict[str, tf.Tensor]:
        """The mean of such returns, which is their `level`, and their deviation.

        A value that is learned relative to these does not depend on an offset of the rewards, and
        stays small however long its horizon is (Naik et al. 2024).
        """
        paid, ends = tf.unstack(tf.cast(self.mean.value, tf.float64))
        std, gamma = (tf.cast(x, tf.float64) for x in (self.std.value, discount))
        level = paid / tf.maximum(1 - gamma * (1 - ends), 1e-4)
        size = tf.sqrt((std[0] ** 2 + (gamma * level * std[1]) ** 2) / self._decay(gamma * gamma))
        size = tf.where((size > 1e-30) & (self.count.value > 0), size, 1.0)
        found = {
            "level": level,
            "reward_scale": size,
            "mean_reward": paid,
            "termination_rate": ends,
        }
        return {k: tf.cast(tf.clip_by_value(x, -1e38, 1e38), tf.float32) for k, x in found.items()}

    def cover(self, rewards: tf.Tensor, gamma: float) -> None:
        """Raises the scale to the largest of `rewards`: a rare one may be hundreds of times it."""
        least = tf.reduce_max(tf.abs(rewards)) * tf.cast(tf.sqrt(self._decay(gamma**2)), tf.float32)
        self.std.assign(tf.maximum(self.std, tf.stack([least, 0.0])))

    def is_known(self) -> tf.Tensor:
        """Whether any reward but the offset has been seen, apart from rounding."""
        seen = tf.abs(self.mean[0] - self.offset) + self.std[0]
        return (self.count.value > 0) & (seen > 1e-30 + 1e-6 * tf.abs(self.offset))

    def scale(self, gamma: float) -> tf.Tensor:
        mean, std = tf.cast(self.mean.value, tf.float64), tf.cast(self.std.value, tf.float64)
        drift = (mean[0] - tf.cast(self.offset.value, tf.float64)) / self._decay(gamma)
        spread = tf.square(std[0]) / self._decay(gamma * gamma)
        size = tf.cast(tf.minimum(tf.sqrt(drift * drift + spread), 1e38), tf.float32)
        return tf.where(self.is_known(), size, 1.0)

    def _decay(self, discount: float) -> tf.Tensor:
        survives = 1 - tf.cast(self.mean[1], tf.float64)
        # The floor bounds the horizon where gamma is 1 and nothing terminates.
        return tf.maximum(1 - discount * survives, 1e-3)
