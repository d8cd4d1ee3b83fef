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
        self._clip = clip
        self._names = [name for name, v in named_variables(model).items() if v.trainable]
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

    def apply(self, gradient: tf.Tensor, lr: tf.Tensor, factors: Any = ()) -> dict[str, Any]:
        """`factors` are pairs: what some weights' names begin with, and a factor on their rate."""
        norm = tf.norm(gradient)
        finite = tf.math.is_finite(norm)
        if self._clip:
            gradient *= self._clip / tf.maximum(norm, self._clip)
        self.keras.learning_rate = lr
        self._step.assign(tf.zeros_like(gradient))
        self.keras.apply([tf.where(finite, gradient, 0.0)], [self._step])
        steps = unflatten(tf.where(finite, self._step.value, 0.0), self.weights)
        for name, weight, step in zip(self._names, self.weights, steps, strict=True):
            for factor in (x for start, x in factors if name.startswith(start)):
                step *= factor
            weight.assign_add(step)
        return {"grad_norm": norm, "skipped": 1 - tf.cast(finite, tf.float32)}
