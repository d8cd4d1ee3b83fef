"""Proximal policy optimisation (Schulman et al. 2017)."""

import math

import numpy as np
import tensorflow as tf

from tfrl.base.schedules import value_at
from tfrl.configs.on_policy import PPOSettings
from tfrl.learning.actor_critic import ActorCritic
from tfrl.learning.batch import Batch, Scalars, shuffled
from tfrl.learning.learner import Update
from tfrl.models.heads import Outputs
from tfrl.models.network import Network
from tfrl.ops import losses
from tfrl.ops.compiling import Tensors, repeat
from tfrl.specs.fragment import Fragment

_NOISE_GAIN = 3  # Lets the noise narrow as fast as the clipping allows.
_NOISE_WARMUP = 100_000  # Steps. Held noise and an untrained value would both narrow it too soon.
_MOST_GAIN = 30  # Over the adapted rate, or the noise alone could use up the whole divergence.


class PPOLearner(ActorCritic[PPOSettings]):
    def __init__(self, config: PPOSettings, network: Network) -> None:
        super().__init__(config, network)
        self.state |= {"kl_factor": 1.0, "lr_factor": 1.0}  # How far the two have adapted.

    def update(self, fragment: Fragment, timesteps: int) -> Update:
        config, state, settings = self.config, self.state, self.settings(timesteps)
        # A minibatch is whole sequences for a memory, and otherwise any steps.
        steps = fragment.width * config.rollout_fragment_length
        unit = config.rollout_fragment_length if self.network.core else 1
        size = math.ceil(config.minibatch_rows / unit)
        order = shuffled(self.random(), steps // unit, size, config.num_epochs)
        fragment = self.with_critic_state(fragment)
        metrics = self.report(self.compiled_learn(fragment, order, settings), settings, len(order))

        if target := config.kl_target:  # The paper's rule, section 4.
            kl = metrics["kl"]
            change = 2 if kl > 1.5 * target else 0.5 if kl < target / 1.5 else 1
            state["kl_factor"] = min(max(state["kl_factor"] * change, 1e-4), 1e4)
        if config.lr_kl_target is not None and len(order) > 1 and settings["lr"] > 0:
            # The divergence goes with the rate's square, and half of that correction is made.
            ratio = value_at(config.lr_kl_target, timesteps) / max(metrics["final_kl"], 1e-12)
            factor = state["lr_factor"] * min(max(ratio**0.25, 0.7), 1.2)
            state["lr_factor"] = min(max(factor, 0.001), 1.0)
        return Update(metrics)

    def settings(self, timesteps: int) -> Scalars:
        config, state, scheduled = self.config, self.state, super().settings(timesteps)
        adapted = {"kl_coeff": config.kl_coeff * state["kl_factor"]}
        if config.lr_kl_target is not None:
            adapted["lr"] = scheduled["lr"] * state["lr_factor"]
            adapted |= {"critic_lr": scheduled["lr"]} if config.has_critic else {}
            if self.network.actions.continuous_size:  # Narrow noise calls for a slow mean alone.
                # Under a limit the mean must stay free to follow the price, so both slow together.
                most = _NOISE_GAIN if config.limits else _MOST_GAIN
                gain = min(_NOISE_GAIN, most * state["lr_factor"])
                adapted["noise_lr"] = gain * min(timesteps / _NOISE_WARMUP, 1) * scheduled["lr"]
        return {**scheduled, **{name: np.float32(x) for name, x in adapted.items()}}

    def learn(self, fragment: Fragment, order: tf.Tensor, settings: Scalars) -> Tensors:
        """A gradient step for each row of `order`, on the columns that it lists."""
        with self.normalizing(fragment, settings) as settings:
            batch, measured = self.with_advantages(fragment, settings, self.config.lambda_)
            batch = batch if self.network.core else batch.as_single_steps()

            def step(i: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
                metrics, _ = self.step(batch.columns(order[i]))
                return metrics, metrics.pop("final_kl")

            metrics, kls = repeat(step, order.shape[0])
        last = math.ceil(order.shape[0] / max(self.config.num_epochs, 2))
        return metrics | measured | {"final_kl": tf.reduce_mean(kls[-last:])}

    def measure(self, outputs: Outputs, batch: Batch) -> Tensors:
        log_prob = outputs.policy.log_prob(batch.rows.action)
        return {"final_kl": losses.ratio_and_kl(log_prob, batch.rows.log_prob)[1]}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        policy, targets, settings = outputs.policy, batch.targets, batch.settings
        ratio, kl = losses.ratio_and_kl(policy.log_prob(batch.rows.action), batch.rows.log_prob)
        policy_loss, clipped = losses.clipped_surrogate(
            ratio, targets["advantage"], settings["clip_param"]
        )
        terms = self.terms(policy_loss, targets["value"], outputs, batch)
        terms["loss"] += settings["kl_coeff"] * kl
        return terms | {"kl": kl, "clip_fraction": clipped}
