"""From a core's outputs to a distribution over actions and a value."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.base.errors import ConfigError
from tfrl.models.actions import Actions
from tfrl.models.mlp import MLP
from tfrl.ops.distributions import EpsilonGreedy, Gaussian, Squashed, atanh
from tfrl.specs.task import Task

_FOLLOW = 0.05  # A batch's share in a value's unit, which so spans the last 20 or so.
_LINEAR = 0.9  # Up to here, a squashed policy's output is its greedy action.


@dataclasses.dataclass(frozen=True)
class Outputs:
    policy: Any  # A distribution with batch shape [T, B].
    value: Any  # [T, B], in units of the return scale. SAC's is a function of the action.
    near: Any = dataclasses.field(default=None, kw_only=True)  # A value with a short horizon.
    reward: Any = dataclasses.field(default=None, kw_only=True)  # From raw actions to a forecast.
    # Those of a learner's other networks, by name.
    others: Mapping[str, "Outputs"] = dataclasses.field(default_factory=dict, kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.policy, self.value))


class Head(keras.layers.Layer):
    """One number for each choice or continuous element and, in a branch of its own, a value.

    Both start at zero. The first policy is then uniform whatever its inputs' units, so the batch
    that seeds the normaliser is still exactly on-policy afterwards.
    """

    def __init__(self, task: Task, hidden: Sequence[int], activation: str, has_value: bool) -> None:
        super().__init__()
        self.actions = Actions(task)
        self.action = MLP(hidden, activation, self.actions.feature_size, "zeros")
        self.value = MLP(hidden, activation, 1, "zeros") if has_value else None

    def build(self, features_shape: Sequence[int | None]) -> None:
        self.action.build(features_shape)
        if self.value:
            self.value.build(features_shape)

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        raise NotImplementedError


class PolicyHead(Head):
    """Categoricals for the discrete elements, and Gaussians for the rest."""

    first_log_std = -0.5

    def __init__(
        self,
        task: Task,
        hidden: Sequence[int],
        activation: str,
        has_value: bool,
        forecasts: bool = False,
    ) -> None:
        super().__init__(task, hidden, activation, has_value)
        # The next reward's constant, the near value, and the reward's factor on each of the
        # action's features and on each continuous element's square. Only learning reads them.
        size = 2 + self.actions.feature_size + self.actions.continuous_size
        self.forecast = MLP(hidden, activation, size, "zeros") if forecasts else None

    def build(self, features_shape: Sequence[int | None]) -> None:
        super().build(features_shape)
        if self.forecast:
            self.forecast.build(features_shape)
        if size := self.actions.continuous_size:
            start = keras.initializers.Constant(self.first_log_std)
            self.log_std = self.add_weight((size,), start, name="log_std")

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        actions = self.actions

        def gaussian(mean: tf.Tensor) -> Gaussian:
            return Gaussian(mean, tf.convert_to_tensor(self.log_std), actions.raw_bounds)

        def reward(raw: tf.Tensor) -> tf.Tensor:
            taken = actions.features(actions.apply(raw))
            squares = tf.square(taken[..., actions.feature_size - actions.continuous_size :])
            return more[..., 0] + tf.reduce_sum(more[..., 2:] * tf.concat([taken, squares], -1), -1)

        policy = actions.distribution(self.action(features), legal, gaussian)
        value = self.value(features)[..., 0] if self.value else None
        if not self.forecast:
            return Outputs(policy, value)
        more = self.forecast(features)
        return Outputs(policy, value, near=more[..., 1], reward=reward)


class SquashedHead(PolicyHead):
    """Its Gaussians are squashed into the bounds, and their spread depends on the input.

    Its weights mean what a `PolicyHead`'s do, so either can start from the other.
    """

    first_log_std = 0.0  # Squashed, this is nearly uniform.

    def __init__(self, task: Task, hidden: Sequence[int], activation: str) -> None:
        super().__init__(task, hidden, activation, has_value=False)
        if not self.actions.is_bounded.all():
            raise ConfigError(
                f"SAC squashes its actions between their bounds, and {task.action.space} lacks "
                "some. The wrapper ClipAction hides an environment's own: leave it out, since tfrl "
                "clips actions itself. Otherwise give the Box a finite `low` and `high`, or use "
                "PPO."
            )
        size = self.actions.continuous_size
        self.spread = MLP((), activation, size, "zeros") if size else None

    def build(self, features_shape: Sequence[int | None]) -> None:
        super().build(features_shape)
        if self.spread:
            self.spread.build(features_shape)

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        def squashed(wanted: tf.Tensor) -> Squashed:
            assert self.spread
            inside = tf.clip_by_value(wanted, -_LINEAR, _LINEAR)
            mean = atanh(inside) + (wanted - inside) / (1 - _LINEAR**2)
            log_std = tf.clip_by_value(self.log_std + self.spread(features), -7.0, 2.0)
            return Squashed(Gaussian(mean, log_std))

        return Outputs(self.actions.distribution(self.action(features), legal, squashed), None)


class ValueHead(keras.layers.Layer):
    """A critic's output, which learns in units of its targets' spread (van Hasselt et al. 2016).

    When their mean or spread moves, the last layer is changed to match, so no prediction moves.
    """

    def __init__(self, hidden: Sequence[int], activation: str, has_near: bool = False) -> None:
        super().__init__()
        self.value = MLP(hidden, activation, 1, "zeros")
        self.forecast = MLP(hidden, activation, 1, "zeros") if has_near else None
        self.count, self.mean, self.std = (
            self.add_weight((), start, trainable=False, name=name)
            for name, start in [("count", "zeros"), ("mean", "zeros"), ("std", "ones")]
        )

    def build(self, features_shape: Sequence[int | None]) -> None:
        for part in filter(None, [self.value, self.forecast]):
            part.build(features_shape)

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        near = self.forecast(features)[..., 0] if self.forecast else None
        return Outputs(None, self.value(features)[..., 0] + self.mean / self.std, near=near)

    def follow(self, mean: tf.Tensor, std: tf.Tensor, is_wanted: tf.Tensor) -> None:
        """Moves the unit towards a batch's targets, whose moments are given in the old unit."""
        old_mean, old_std, count = (
            tf.cast(v.value, tf.float64) for v in (self.mean, self.std, self.count)
        )
        mean, std = (tf.cast(x, tf.float64) * old_std for x in (mean, std))
        is_wanted &= tf.math.is_finite(mean + std) & (tf.abs(mean) + std > 0)
        mean, std = tf.where(is_wanted, mean, old_mean), tf.where(is_wanted, std, old_std)
        part = tf.cast(is_wanted, tf.float64) * tf.maximum(1 / (count + 1), _FOLLOW)
        gap = mean - old_mean
        variance = (1 - part) * old_std**2 + part * std**2 + part * (1 - part) * gap**2
        # Targets may all be equal, and the value must still be able to leave them.
        new_std = tf.maximum(tf.sqrt(variance), 0.01 * tf.abs(mean) + 1e-20)
        # Before there were any targets, nothing was predicted that is worth keeping.
        keeps = (count > 0) | ~is_wanted
        ratio, shift = (
            tf.where(keeps, tf.cast(x / new_std, tf.float32), 0.0)
            for x in (old_std, old_mean - mean)
        )
        self.value.scale_outputs(ratio, shift)
        self.count.assign_add(tf.cast(is_wanted, tf.float32))
        self.mean.assign(tf.cast(mean, tf.float32))
        self.std.assign(tf.cast(new_std, tf.float32))


class QHead(Head):
    """Action values. With several discrete elements, an action's value is a sum over them."""

    # Of its outputs, as a share of the size of a return. Actions differ by about a hundredth of
    # one, which Adam's steps would drown in a return's own unit.
    unit = 0.1

    def __init__(self, task: Task, hidden: Sequence[int], activation: str, dueling: bool) -> None:
        if task.continuous:
            raise ConfigError(
                f"DQN and Ape-X need discrete actions, but the action space is "
                f"{task.action.space}. Use PPO or SAC for continuous ones."
            )
        super().__init__(task, hidden, activation, has_value=dueling)
        # Not a Keras weight: it follows a schedule, and each worker may have its own.
        self.epsilon = tf.Variable(0.0, trainable=False)

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        q = self.actions.table(self.action(features), self.actions.task.exists)
        if self.value:  # Dueling (Wang et al. 2016), centred on the legal actions.
            share = tf.cast(legal, tf.float32)
            share /= tf.maximum(tf.reduce_sum(share, -1, keepdims=True), 1.0)
            q -= tf.reduce_sum(share * q, -1, keepdims=True)
            q += self.value(features)[..., None] / self.actions.groups
        policy = EpsilonGreedy(q, legal, self.epsilon)
        return Outputs(policy, policy.value(policy.mode()))

    def scale_outputs(self, factor: tf.Tensor, shift: tf.Tensor) -> None:
        self.action.scale_outputs(factor, 0.0 if self.value else shift / self.actions.groups)
        if self.value:
            self.value.scale_outputs(factor, shift)
