"""Proximal policy optimisation (Schulman et al. 2017)."""

import math

import numpy as np
import tensorflow as tf

from tfrl.base.schedules import value_at
from tfrl.configs.on_policy import PPOSettings
from tfrl.learning import horizon
from tfrl.learning.batch import Batch, Scalars, real_steps, shuffled
from tfrl.learning.learner import BaseLearner, Update
from tfrl.models.heads import ForecastHead, Head, Outputs
from tfrl.models.network import Network
from tfrl.ops import losses
from tfrl.ops.compiling import Tensors, repeat
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task


class PPOLearner(BaseLearner[PPOSettings]):
    def __init__(self, config: PPOSettings, network: Network) -> None:
        super().__init__(config, network)
        self.state["kl_factor"] = 1.0  # How far `kl_coeff` has adapted.
        self.state |= {"lr_factor": 1.0, "has_terminated": False}
        self.state |= horizon.first_state() if config.adaptive_horizon else {}

    @staticmethod
    def make_head(config: PPOSettings, task: Task) -> Head:
        if not config.adaptive_horizon:
            return BaseLearner.make_head(config, task)
        return ForecastHead(task, config.model.head_hidden, config.model.activation)

    def update(self, fragment: Fragment, timesteps: int) -> Update:
        config, state, settings = self.config, self.state, self.settings(timesteps)
        state["has_terminated"] = state["has_terminated"] or bool(fragment.terminated.any())
        may_damp = np.float32(config.lr_kl_target is not None and state["has_terminated"])

        # A minibatch is whole sequences for a memory, and otherwise any steps.
        steps = fragment.width * config.rollout_fragment_length
        unit = config.rollout_fragment_length if self.network.core else 1
        size = math.ceil(config.minibatch_rows / unit)
        order = shuffled(self.random(), steps // unit, size, config.num_epochs)
        fragment = self.with_critic_state(fragment)
        learned, evidence = self.compiled_learn(fragment, order, may_damp, settings)
        if evidence:
            horizon.adapt(state, **{name: x.numpy() for name, x in evidence.items()})
        metrics = self.report(learned, settings, len(order))
        metrics |= {key: x for key, x in state.items() if key.startswith("signal/")}

        if target := config.kl_target:  # The paper's rule, section 4.
            kl = metrics["kl"]
            change = 2 if kl > 1.5 * target else 0.5 if kl < target / 1.5 else 1
            state["kl_factor"] = min(max(state["kl_factor"] * change, 1e-4), 1e4)
        if config.lr_kl_target is not None and len(order) > 1 and settings["lr"] > 0:
            # The divergence goes with the rate's square, and half of that correction is made.
            target = value_at(config.lr_kl_target, timesteps) * metrics["lr_share"]
            ratio = target / max(metrics["final_kl"], 1e-12)
            factor = state["lr_factor"] * min(max(ratio**0.25, 0.7), 1.2)
            state["lr_factor"] = min(max(factor, 0.01), 1.0)
        return Update(metrics)

    def settings(self, timesteps: int) -> Scalars:
        config, state, scheduled = self.config, self.state, super().settings(timesteps)
        adapted = {"kl_coeff": config.kl_coeff * state["kl_factor"]}
        if config.lr_kl_target is not None:
            adapted["lr"] = scheduled["lr"] * state["lr_factor"]
            adapted |= {"critic_lr": scheduled["lr"]} if config.has_critic else {}
        if config.adaptive_horizon:
            adapted |= horizon.settings(state, timesteps)
        return {**scheduled, **{name: np.float32(x) for name, x in adapted.items()}}

    def learn(
        self, fragment: Fragment, order: tf.Tensor, may_damp: tf.Tensor, settings: Scalars
    ) -> tuple[Tensors, Tensors]:
        """A gradient step for each row of `order`, on the columns that it lists."""
        config = self.config
        evidence: Tensors = {}
        with self.normalizing(fragment, settings) as settings:
            if config.adaptive_horizon:
                batch, measured, evidence = horizon.with_advantages(
                    self.model, fragment, settings, config.gamma, config.lambda_
                )
            else:
                batch, measured = self.with_advantages(fragment, settings, config.lambda_)
            share = tf.where(may_damp > 0, _share(fragment, measured["advantage_std"]), 1.0)
            batch = batch.with_settings(lr=settings["lr"] * share)
            batch = batch if self.network.core else batch.as_single_steps()

            def step(i: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
                metrics, _ = self.step(batch.columns(order[i]))
                return metrics, metrics.pop("final_kl")

            metrics, kls = repeat(step, order.shape[0])
        last = math.ceil(order.shape[0] / max(config.num_epochs, 2))
        measured |= {"lr_share": share, "final_kl": tf.reduce_mean(kls[-last:])}
        return metrics | measured, evidence

    def measure(self, outputs: Outputs, batch: Batch) -> Tensors:
        log_prob = outputs.policy.log_prob(batch.rows.action)
        return {"final_kl": losses.ratio_and_kl(log_prob, batch.rows.log_prob)[1]}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        policy, targets, settings = outputs.policy, batch.targets, batch.settings
        ratio, kl = losses.ratio_and_kl(policy.log_prob(batch.rows.action), batch.rows.log_prob)
        policy_loss, clipped = losses.clipped_surrogate(
            ratio, targets["advantage"], settings["clip_param"]
        )
        terms = losses.actor_critic(
            policy_loss,
            outputs.value - targets["value"],
            policy.entropy(),
            vf_loss_coeff=self.config.vf_loss_coeff,
            entropy_coeff=settings["entropy_coeff"],
        )
        if self.config.adaptive_horizon:
            terms |= horizon.terms(outputs, batch, self.network.actions, self.config.vf_loss_coeff)
            terms["loss"] += policy_loss - settings["entropy_coeff"] * terms["entropy"]
        terms["loss"] += settings["kl_coeff"] * kl
        value = outputs.value * settings["reward_scale"]
        return terms | {"value": value, "kl": kl, "clip_fraction": clipped}


def _share(fragment: Fragment, advantage_std: tf.Tensor) -> tf.Tensor:
    """How much of the learning rate a batch deserves, from 0.05 to 1.

    Once a task that pays for surviving is solved, advantages are tiny beside the reward, and mostly
    the critic's own error. Standardised, they would move the policy as far as a failure does. Where
    nothing terminates, a reward's level means nothing, so this is not used.
    """
    level = 0.5 * tf.abs(losses.masked_mean(fragment.learned_reward[1:], real_steps(fragment)))
    return tf.where(advantage_std < level, tf.maximum(tf.square(advantage_std / level), 0.05), 1.0)
