"""Adam over all of a model's weights as one vector."""

from typing import Any

import keras
import tensorflow as tf

from tfrl.ops.weights import named_variables, unflatten


class FlatAdam:
    """Clips by global norm, skips a gradient that is not finite, and takes an Adam step.

    One vector compiles to a few kernels; a model's dozens of variables would each need their own.
    """

    def __init__(
        self, model: keras.layers.Layer, lr: float, clip: float | None, **adam: Any
    ) -> None:
        self.weights = self.trained(model)
        self._clip, noise = clip, named_variables(model).get("head/log_std")
        self._noise = None if noise is None else noise.value
        self.size = sum(weight.shape.num_elements() for weight in self.weights)
        self._step = keras.Variable(
            tf.zeros([self.size]), name="step"
        )  # Adam moves this from zero.
        self.keras = keras.optimizers.Adam(lr, name="adam", **{"epsilon": 1e-7, **adam})
        self.keras.build([self._step])
        count, _, momentum, velocity = self.keras.variables
        self.variables = {"count": count, "momentum": momentum, "velocity": velocity}

    @staticmethod
    def trained(model: keras.layers.Layer) -> list[tf.Variable]:
        """The variables that a gradient vector covers, in its order."""
        return [v.value for v in named_variables(model).values() if v.trainable]

    def apply(self, gradient: tf.Tensor, lr: tf.Tensor, noise_lr: Any = None) -> dict[str, Any]:
        """`noise_lr` is the rate of a policy's `log_std`, if it has one of its own."""
        norm = tf.norm(gradient)
        finite = tf.math.is_finite(norm)
        if self._clip:
            gradient *= self._clip / tf.maximum(norm, self._clip)
        self.keras.learning_rate = lr
        self._step.assign(tf.zeros_like(gradient))
        self.keras.apply([tf.where(finite, gradient, 0.0)], [self._step])
        steps = unflatten(tf.where(finite, self._step.value, 0.0), self.weights)
        for weight, step in zip(self.weights, steps, strict=True):
            if noise_lr is not None and weight is self._noise:
                step *= tf.math.divide_no_nan(noise_lr, lr)
            weight.assign_add(step)
        return {"grad_norm": norm, "skipped": 1 - tf.cast(finite, tf.float32)}
