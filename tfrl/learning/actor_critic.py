"""What the policy-gradient learners share: advantages, and the losses beside the policy's."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfrl.configs.on_policy import PolicyGradientSettings
from tfrl.learning.batch import Batch, Scalars, gae, real_steps, successors, unroll
from tfrl.learning.learner import BaseLearner
from tfrl.models.heads import Outputs
from tfrl.ops import losses
from tfrl.ops.compiling import Tensors
from tfrl.specs.fragment import Fragment

P = TypeVar("P", bound=PolicyGradientSettings)
# From `[T + 1, B]` values, their horizon's settings and a lambda, to advantages and value targets.
Estimator = Callable[[tf.Tensor, Scalars, float], tuple[tf.Tensor, tf.Tensor]]
# These three belong to `adaptive_horizon`.
_NEAR = 0.99  # The discount of the second value.
# Of a near return's deviation. Once a task is solved, advantages are mostly the value's own error,
# which standardising must not magnify.
_LEAST_SPREAD = 0.1
# A mean squared error of the value. Beyond it, the noise of long returns would drown the gradient
# of a policy that shares its layers.
_MOST_ERROR = 0.1


class ActorCritic(BaseLearner[P]):
    def with_advantages(
        self, fragment: Fragment, settings: Scalars, lam: float, baseline: bool = True
    ) -> tuple[Batch, Tensors]:
        """The T steps with GAE's standardised advantages and value targets, and their metrics."""
        state = self.model.state_of(self.model.valued, fragment.state)
        outputs = unroll(self.model.valuer, fragment._replace(state=state))[0]
        after = successors(fragment)

        def estimator(values: tf.Tensor, own: Scalars, lam: float) -> tuple[tf.Tensor, tf.Tensor]:
            advantages, targets = gae(fragment, values, own, lam, after)
            return advantages if baseline else targets, targets

        batch, metrics = self.estimated(fragment, outputs, settings, estimator, lam)
        centred = batch.targets["advantage"] - batch.settings["centre"]
        batch = batch.with_targets(advantage=centred / batch.settings["spread"])
        return batch._replace(rows=fragment.map_rows(lambda x: x[:-1])), metrics

    def estimated(
        self, fragment: Fragment, outputs: Outputs, settings: Scalars, by: Estimator, lam: float
    ) -> tuple[Batch, Tensors]:
        """All T + 1 rows with their targets, and the advantages' `centre` and `spread`."""
        config, mask, scale = self.config, real_steps(fragment), settings["reward_scale"]
        advantages, values = by(outputs.value, settings, lam)
        noise = losses.moments(advantages, mask, 0.0)[1]
        explained = losses.explained_variance(outputs.value[:-1], values, mask)
        metrics = {"advantage_std": noise * scale, "explained_variance": explained}
        targets, shift, least = {}, tf.zeros_like(advantages), 0.0
        if config.adaptive_horizon:
            # The value must hear of a late reward before the policy has settled.
            values = by(outputs.value, settings, max(lam, 0.99 if config.has_critic else 0.98))[1]
            own = self.unit(tf.minimum(settings["gamma"], _NEAR), is_main=False)
            near, targets["near"] = by(outputs.near, own, lam)
            near *= own["reward_scale"] / scale
            metrics["gamma"] = tf.convert_to_tensor(settings["gamma"])
            # Late rewards count in full, unless their noise would drown what near ones teach.
            room = losses.moments(near, mask, 0.0)[1]
            metrics["horizon/late"] = share = tf.where(room < noise, room / noise, 1.0)
            shift = (1 - share) * (near - advantages)
            least = _LEAST_SPREAD * own["reward_scale"] / scale * config.normalize_rewards
            if not config.has_critic:
                error = losses.masked_mean(tf.square(outputs.value[:-1] - values), mask)
                damping = tf.sqrt(_MOST_ERROR / tf.maximum(error, _MOST_ERROR))
                settings = {**settings, "damping": tf.stop_gradient(damping)}
        if config.reward_loss_coeff:
            own = self.unit(0.0, is_main=False)
            targets["reward"] = (fragment.learned_reward[1:] - own["level"]) / own["reward_scale"]
        factor, settings = self.rescale(*losses.moments(values, mask, 0.0), settings)
        scaled = {"value": values, "advantage": advantages + shift, "shift": shift}
        targets |= {name: factor * x for name, x in scaled.items()}
        centre, spread = losses.moments(targets["advantage"], mask)
        settings = {**settings, "centre": centre, "spread": tf.maximum(spread, factor * least)}
        return Batch(fragment, mask, targets, settings), metrics

    def rescale(
        self, mean: tf.Tensor, std: tf.Tensor, settings: Scalars
    ) -> tuple[tf.Tensor, Scalars]:
        """Fits a critic's unit to its targets' moments. Gives their factor, and new `settings`."""
        after = settings
        if self.config.has_critic and self.config.normalize_rewards:
            self.model.valuer.head.follow(mean, std, settings["lr"] > 0)
            after = self.with_scale(settings)
        return settings["reward_scale"] / after["reward_scale"], after

    def terms(
        self, policy_loss: tf.Tensor, targets: tf.Tensor, outputs: Outputs, batch: Batch
    ) -> Tensors:
        """The whole loss, from the policy's own and the value's targets."""
        settings, steps = batch.settings, batch.mask.shape[0]
        values, entropy = outputs.value[:steps], outputs.policy.entropy()[:steps]
        terms = losses.actor_critic(
            policy_loss,
            (values - targets) * settings.get("damping", 1.0),
            entropy,
            vf_loss_coeff=self.config.vf_loss_coeff,
            entropy_coeff=settings["entropy_coeff"],
        )
        if "barrier_coeff" in settings:
            terms["loss"] += settings["barrier_coeff"] * outputs.policy.barrier()[:steps]
        return terms | {"value": values * settings["reward_scale"] + settings["level"]}

    def auxiliary(self, outputs: Outputs, batch: Batch) -> Tensors:
        config, steps, terms = self.config, batch.mask.shape[0], {}
        if config.adaptive_horizon:
            error = outputs.near[:steps] - batch.targets["near"]
            error *= batch.settings.get("damping", 1.0)
            terms["near_vf_loss"] = config.vf_loss_coeff * tf.square(error)
        if config.reward_loss_coeff:  # It teaches a memory without a policy gradient's noise.
            error = outputs.reward(batch.rows.action)[:steps] - batch.targets["reward"]
            terms["reward_loss"] = config.reward_loss_coeff * tf.square(error)
        return terms
