"""Adam (Kingma and Ba 2015) over all of a model's weights as one vector."""

from typing import Any

import keras
import tensorflow as tf

from tfrl.ops.weights import named_variables, unflatten

BETAS, _EPSILON = (0.9, 0.999), 1e-7


class FlatAdam:
    """Clips by global norm, skips a gradient that is not finite, and takes an Adam step.

    One vector compiles to a few kernels; a model's dozens of variables would each need their own.
    """

    def __init__(
        self, model: keras.layers.Layer, clip: float | None, betas: tuple[float, float] = BETAS
    ) -> None:
        self.weights = self.trained(model)
        self._clip, self._betas, noise = clip, betas, named_variables(model).get("head/log_std")
        self._noise = None if noise is None else noise.value
        self.size = sum(weight.shape.num_elements() for weight in self.weights)
        self.variables = {"count": tf.Variable(0, False, dtype=tf.int64)} | {
            name: tf.Variable(tf.zeros([self.size]), False) for name in ("momentum", "velocity")
        }

    @staticmethod
    def trained(model: keras.layers.Layer) -> list[tf.Variable]:
        """The variables that a gradient vector covers, in its order."""
        return [v.value for v in named_variables(model).values() if v.trainable]

    def apply(self, gradient: tf.Tensor, lr: tf.Tensor, noise_lr: Any = None) -> dict[str, Any]:
        """`noise_lr` is the rate of a policy's `log_std`, if it has one of its own."""
        norm, (first, second) = tf.norm(gradient), self._betas
        finite = tf.math.is_finite(norm)
        if self._clip:
            gradient *= self._clip / tf.maximum(norm, self._clip)
        gradient = tf.where(finite, gradient, 0.0)
        count, momentum, velocity = self.variables.values()
        steps = tf.cast(count.assign_add(1), tf.float32)
        mean = momentum.assign_add((gradient - momentum) * (1 - first))
        square = velocity.assign_add((tf.square(gradient) - velocity) * (1 - second))
        unbiasing = tf.where(finite, tf.sqrt(1 - second**steps) / (1 - first**steps), 0.0)
        moves = unflatten(mean * unbiasing / (tf.sqrt(square) + _EPSILON), self.weights)
        for weight, move in zip(self.weights, moves, strict=True):
            has_own = noise_lr is not None and weight is self._noise
            weight.assign_sub(
                move * tf.cast(noise_lr if has_own else lr, move.dtype), read_value=False
            )
        return {"grad_norm": norm, "skipped": 1 - tf.cast(finite, tf.float32)}
