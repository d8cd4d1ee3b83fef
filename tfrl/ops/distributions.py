"""Distributions over actions.

An action is a float32 vector `[..., size]`: a categorical's elements are indices. Randomness
comes in as `noise`, uniform in (0, 1), so that a sample depends on its own row of inputs alone.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfrl.ops.losses import huber

_ILLEGAL = -1e9  # Not -inf: zero probability times this is still zero.
_EDGE = 1e-7  # Keeps noise of exactly 0 or 1 finite.
_STIFFNESS = 30.0  # Of a Gaussian's barrier, so that one coefficient suits a categorical's too.


class Distribution(Protocol):
    size: int
    noise_size: int

    def mode(self) -> tf.Tensor: ...
    def sample(self, noise: tf.Tensor) -> tf.Tensor: ...
    def log_prob(self, action: tf.Tensor) -> tf.Tensor: ...
    def entropy(self) -> tf.Tensor: ...


class Categorical:
    """G independent choices among N. `logits` and `legal` are `[..., G, N]`."""

    def __init__(self, logits: tf.Tensor, legal: tf.Tensor | None = None) -> None:
        self.logits = logits if legal is None else tf.where(legal, logits, _ILLEGAL)
        self.size, self.choices = logits.shape[-2:]
        self.noise_size = self.size * self.choices

    def mode(self) -> tf.Tensor:
        return _argmax(self.logits)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        noise = tf.reshape(tf.clip_by_value(noise, _EDGE, 1 - _EDGE), tf.shape(self.logits))
        return _argmax(self.logits - tf.math.log(-tf.math.log(noise)))  # Gumbel-max.

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        return _pick(tf.nn.log_softmax(self.logits), action)

    def entropy(self) -> tf.Tensor:
        log_p = tf.nn.log_softmax(self.logits)
        return -tf.reduce_sum(tf.exp(log_p) * log_p, (-2, -1))

    def barrier(self) -> tf.Tensor:
        """The mean of -log p over the legal choices. Unlike the entropy's, its gradient does not
        vanish as a choice dies out."""
        legal = tf.cast(self.logits > _ILLEGAL, tf.float32)
        shares = legal / tf.maximum(tf.reduce_sum(legal, -1, keepdims=True), 1.0)
        return -tf.reduce_sum(shares * tf.nn.log_softmax(self.logits), (-2, -1))


class EpsilonGreedy(Categorical):
    """Acts on action values `q`, `[..., G, N]`. An action's value is the sum over its G parts."""

    def __init__(self, q: tf.Tensor, legal: tf.Tensor, epsilon: tf.Tensor) -> None:
        self.q = q
        allowed = tf.where(legal, q, tf.float32.min)
        self._best = _argmax(allowed)
        uniform = tf.nn.softmax(tf.where(legal, tf.zeros_like(q), _ILLEGAL))
        # Every value is zero until the first reward, so a tie must not go to the first action.
        ties = tf.cast(allowed >= tf.reduce_max(allowed, -1, keepdims=True), tf.float32)
        greedy = ties / tf.reduce_sum(ties, -1, keepdims=True)
        p = epsilon * uniform + (1 - epsilon) * greedy
        super().__init__(tf.math.log(tf.maximum(p, 1e-30)), legal)

    def mode(self) -> tf.Tensor:
        return self._best

    def value(self, action: tf.Tensor) -> tf.Tensor:
        return _pick(self.q, action)


class Gaussian:
    """Independent normals. `mean` is `[..., C]`, and `log_std` is that or `[C]`."""

    def __init__(
        self, mean: tf.Tensor, log_std: tf.Tensor, bounds: Any = (-np.inf, np.inf)
    ) -> None:
        self.mean, self.log_std, self.bounds = mean, log_std, bounds
        self.size = mean.shape[-1]
        self.noise_size = 2 * self.size

    def mode(self) -> tf.Tensor:
        return self.mean

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        # Box-Muller, since every runtime has a logarithm and a cosine.
        u, v = tf.split(tf.clip_by_value(noise, _EDGE, 1 - _EDGE), 2, -1)
        normal = tf.sqrt(-2 * tf.math.log(u)) * tf.cos(2 * math.pi * v)
        return self.mean + tf.exp(self.log_std) * normal

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        z = (action - self.mean) * tf.exp(-self.log_std)
        return tf.reduce_sum(-0.5 * z * z - self.log_std - 0.5 * math.log(2 * math.pi), -1)

    def entropy(self) -> tf.Tensor:
        each = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return tf.reduce_sum(tf.zeros_like(self.mean) + each, -1)

    def barrier(self) -> tf.Tensor:
        """Grows once the deviation is above 1, or the mean is over a deviation beyond a bound,
        where nearly every sample is clipped to the same action and teaches nothing."""
        beyond = self.mean - tf.clip_by_value(self.mean, *self.bounds)
        excess = tf.nn.relu(tf.abs(beyond) * tf.exp(-tf.stop_gradient(self.log_std)) - 1)
        return _STIFFNESS * tf.reduce_sum(huber(excess) + tf.nn.relu(self.log_std), -1)


class Squashed:
    """The tanh of a `Gaussian`: every element is between -1 and 1."""

    def __init__(self, inner: Gaussian) -> None:
        self.inner, self.size, self.noise_size = inner, inner.size, inner.noise_size

    def mode(self) -> tf.Tensor:
        return tf.tanh(self.inner.mean)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self.inner.sample(noise))

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        return self._log_prob(atanh(tf.clip_by_value(action, _EDGE - 1, 1 - _EDGE)))

    def sample_with_log_prob(self, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Exact, and with a gradient, even where the sample rounds to a bound."""
        unsquashed = self.inner.sample(noise)
        return tf.tanh(unsquashed), self._log_prob(unsquashed)

    def entropy(self) -> tf.Tensor:
        """There is no closed form, so this is Gauss-Hermite quadrature."""
        points, weights = (x.astype("f4") for x in np.polynomial.hermite_e.hermegauss(32))
        unsquashed = self.inner.mean[..., None] + tf.exp(self.inner.log_std)[..., None] * points
        slopes = _log_slope(unsquashed) * (weights / weights.sum())
        return self.inner.entropy() + tf.reduce_sum(slopes, (-2, -1))

    def _log_prob(self, unsquashed: tf.Tensor) -> tf.Tensor:
        return self.inner.log_prob(unsquashed) - tf.reduce_sum(_log_slope(unsquashed), -1)


def atanh(x: tf.Tensor) -> tf.Tensor:
    return 0.5 * (tf.math.log(1 + x) - tf.math.log(1 - x))  # Not every runtime has its own.


def _log_slope(x: tf.Tensor) -> tf.Tensor:
    """log(1 - tanh(x)^2), in a form that does not round to log(0)."""
    return 2 * (math.log(2) - tf.abs(x) - tf.math.log(1 + tf.exp(-2 * tf.abs(x))))


class Point:
    """No spread: a sample is `mean`, and `log_prob` is minus the squared error."""

    def __init__(self, mean: tf.Tensor) -> None:
        self.mean, self.size = mean, mean.shape[-1]
        self.noise_size = self.size  # Unused, but not every runtime takes an empty tensor.

    def mode(self) -> tf.Tensor:
        return self.mean

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return self.mean

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.square(action - self.mean), -1)

    def entropy(self) -> tf.Tensor:
        return tf.zeros_like(self.mean[..., 0])


class Joint:
    """Independent distributions side by side."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.size = sum(part.size for part in parts)
        self.noise_size = sum(part.noise_size for part in parts)

    def mode(self) -> tf.Tensor:
        return tf.concat([part.mode() for part in self.parts], -1)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        shares = tf.split(noise, [part.noise_size for part in self.parts], -1)
        return tf.concat([p.sample(x) for p, x in zip(self.parts, shares, strict=True)], -1)

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        shares = tf.split(action, [part.size for part in self.parts], -1)
        return tf.add_n([p.log_prob(x) for p, x in zip(self.parts, shares, strict=True)])

    def entropy(self) -> tf.Tensor:
        return tf.add_n([part.entropy() for part in self.parts])

    def barrier(self) -> tf.Tensor:
        return tf.add_n([part.barrier() for part in self.parts])


def _argmax(scores: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.argmax(scores, -1, tf.int32), tf.float32)


def _pick(table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """The sum of the entries of `[..., G, N]` that `[..., G]` chooses."""
    chosen = tf.one_hot(tf.cast(action, tf.int32), table.shape[-1])
    return tf.reduce_sum(chosen * table, (-2, -1))
