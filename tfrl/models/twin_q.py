"""The head of the critic of SAC and IQL: two estimates of an action's value, over one memory."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfrl.configs.common import Config
from tfrl.models.actions import Actions
from tfrl.models.heads import Outputs
from tfrl.models.mlp import MLP, linear
from tfrl.models.network import Network
from tfrl.ops.weights import seeded
from tfrl.specs.task import Task


class TwinQ(keras.layers.Layer):
    """The action joins after the memory, so another one can be valued without a new unroll.

    Continuous elements are inputs. Each discrete choice has an output, and an action's value is the
    sum over its choices, so the expected value under a policy is exact.
    """

    reads_obs = True

    def __init__(self, task: Task, hidden: Sequence[int]) -> None:
        super().__init__()
        self.actions = actions = Actions(task)
        self.choices = actions.feature_size - actions.continuous_size
        self.twins = [MLP(hidden, "relu", max(self.choices, 1), "zeros") for _ in range(2)]
        # The entropy's weight, in the environment's units of reward.
        self.log_temperature = self.add_weight((), "zeros", trainable=False, name="log_temperature")

    def build(self, features_shape: Sequence[int]) -> None:
        for twin in self.twins:
            twin.build((None, features_shape[-1] + self.actions.continuous_size))

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        return Outputs(None, functools.partial(self.values, features))

    def values(
        self, features: tf.Tensor, action: tf.Tensor, frozen: bool = False
    ) -> list[tf.Tensor]:
        """Two `[T, B]`. `action` is as in `Actions.features`, or has probabilities for one-hots.

        With `frozen`, a gradient reaches the action alone.
        """
        read = tf.stop_gradient if frozen else tf.convert_to_tensor
        inputs = tf.concat([read(features), action[..., self.choices :]], -1)
        shares = action[..., : self.choices] if self.choices else 1.0
        values = []
        for twin in self.twins:
            x = tf.reshape(inputs, [-1, inputs.shape[-1]])
            for i, (kernel, bias) in enumerate(zip(twin.kernels, twin.biases, strict=True)):
                x = linear(tf.nn.relu(layer_norm(x)) if i else x, read(kernel)) + read(bias)
            values.append(tf.reduce_sum(tf.reshape(x, [*inputs.shape[:-1], -1]) * shares, -1))
        return values

    def scale_outputs(self, factor: tf.Tensor, shift: tf.Tensor) -> None:
        for twin in self.twins:
            twin.scale_outputs(factor, shift / max(self.actions.groups, 1))


def critic_around(head: TwinQ, config: Config, task: Task) -> Network:
    """The actor's memory again. Without one, the head reads the observation itself."""
    model = config.model
    with seeded((config.seed or 0) + 2**63):
        return Network(
            task.full,
            model if model.has_memory else model.replace(hidden=()),
            head,
            normalize_observations=config.normalize_observations,
            normalize_rewards=config.normalize_rewards,
        )


def layer_norm(x: tf.Tensor) -> tf.Tensor:
    """Bounds the value of an action that was never tried (Ball et al. 2023)."""
    x -= tf.reduce_mean(x, -1, keepdims=True)
    return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5)
