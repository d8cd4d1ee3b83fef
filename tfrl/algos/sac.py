"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018).

The actor and the critics have separate memories (Ni et al. 2022). Discrete choices are summed over
instead of sampled (Christodoulou 2019).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.configs.off_policy import SACSettings
from tfrl.learning import replay
from tfrl.learning.batch import Batch, Scalars, unroll
from tfrl.learning.learner import Part, Update
from tfrl.models.ensemble import ACTOR, CRITIC, Ensemble
from tfrl.models.heads import Head, Outputs, SquashedHead
from tfrl.models.network import Network
from tfrl.models.normalizer import ReturnScale
from tfrl.models.twin_q import TwinQ, critic_around
from tfrl.ops.compiling import Tensors
from tfrl.ops.distributions import Categorical, Joint
from tfrl.ops.weights import named_variables, set_weights
from tfrl.replay.buffer import ReplayBatch
from tfrl.specs.fragment import Fragment, part_of
from tfrl.specs.task import Task

_FIRST_TEMPERATURE = 0.002  # Of the size of a return.
_CHOICE_ENTROPY = 0.3  # Of the most that the legal choices allow.
_BOX_ENTROPY = -1.0  # Of each continuous element.


class SACLearner(replay.ReplayLearner[SACSettings]):
    def __init__(self, config: SACSettings, network: Network) -> None:
        super().__init__(config, network)
        self.log_temperature = self.q.head.log_temperature
        self.log_temperature.assign(math.log(config.initial_temperature or _FIRST_TEMPERATURE))

    def parts(self) -> dict[str, Part]:
        return {ACTOR: Part(self.make_actor), CRITIC: Part(self.make_critic, target="target")}

    @staticmethod
    def make_head(config: SACSettings, task: Task) -> Head:
        return SquashedHead(task, config.model.head_hidden, config.model.activation)

    @staticmethod
    def make_critic(config: SACSettings, task: Task) -> Network:
        return critic_around(TwinQ(task, config.critic_hidden), config, task)

    def fitted(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """IQL's critics carry over too, since they know the log's other actions. They are in
        another unit, and come with a value and without a temperature."""
        head, moments = "critic/head/", part_of(weights, "critic/return_scale/")
        if not (
            moments and f"{head}value/kernel0" in weights and f"{head}log_temperature" in weights
        ):
            return super().fitted(weights)
        weights = {k: x for k, x in weights.items() if not k.startswith(f"{head}value/")}
        set_weights(named_variables(scale := ReturnScale()), moments)
        theirs, unit = scale.centred(self.config.gamma), scale.scale(self.config.gamma).numpy()
        factor, level = (theirs[key].numpy() / unit for key in ("reward_scale", "level"))
        last, groups = len(self.config.critic_hidden), max(self.network.actions.groups, 1)
        for name in weights:
            if name.startswith(f"{head}twins/") and name.endswith(
                (f"/kernel{last}", f"/bias{last}")
            ):
                weights[name] = weights[name] * factor + ("bias" in name) * level / groups
        weights[f"{head}log_temperature"] = np.log(np.float32(_FIRST_TEMPERATURE * unit))
        return super().fitted(weights)

    def update(self, batch: ReplayBatch, timesteps: int) -> Update:
        config, state, drawn = self.config, self.state, batch.windows
        if not state["updates"]:
            self.copy_to_targets()
        noise = self.random().random((*drawn.reward.shape, self.network.noise_size), np.float32)
        batch = batch._replace(windows=drawn._replace(extras=drawn.extras | {"noise": noise}))
        if state["trained_rows"] < config.critic_warmup * config.batch_rows:
            return self.replayed(batch, timesteps, lr=np.float32(0))
        return self.replayed(batch, timesteps)

    def prepare(self, fragment: Fragment, settings: Scalars) -> Batch:
        """The soft target: r + gamma * (the smaller target value + temperature * entropy)."""
        config, has_memory = self.config, bool(self.network.core)
        temperature = tf.exp(self.log_temperature) / settings["reward_scale"]
        rows = replay.burned_in(self.model, fragment, config.burn_in_rows)
        ahead = rows if has_memory else rows.map_rows(lambda x: x[1:])
        (policy, q), _ = unroll(Ensemble(self.model.networks | self.targets), ahead)
        action, entropy = self.draw(policy, ahead.extras["noise"])
        values, bonuses = (
            x[int(has_memory) :] for x in (tf.minimum(*q(action)), temperature * entropy)
        )
        targets = replay.n_step_targets(config, rows, values, settings, bonuses)
        batch = replay.learned_part(rows, targets, config.sequence_length, settings)
        return batch.with_settings(temperature=temperature)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        (policy, q), targets, settings = outputs, batch.targets, batch.settings
        values = q(self.network.actions.raw_features(batch.rows.action))
        first, second = (tf.abs(value - targets["q"]) for value in values)
        critic_loss = 0.5 * targets["importance"] * (first * first + second * second)
        action, entropy = self.draw(policy, batch.rows.extras["noise"])
        policy_loss = -tf.minimum(*q(action, frozen=True)) - settings["temperature"] * entropy
        return {
            "loss": critic_loss + policy_loss,
            "critic_loss": critic_loss,
            "policy_loss": policy_loss,
            "entropy": entropy,
            "target_entropy": self.target_entropy(batch) + tf.zeros_like(entropy),
            "td_error": (first + second) / 2,
            "q": values[0] * settings["reward_scale"] + settings["level"],
        }

    def step(self, batch: Batch) -> tuple[Tensors, Tensors]:
        config, (metrics, terms) = self.config, super().step(batch)
        self.average_targets(config.tau)
        # The temperature rises while the entropy is too low. It waits whenever the actor does.
        gap = (metrics["target_entropy"] - metrics["entropy"]) / self.network.task.action_size
        moves = (batch.settings["lr"] > 0) & tf.math.is_finite(gap)
        change = tf.where(moves, config.temperature_lr * tf.clip_by_value(gap, -1.0, 1.0), 0.0)
        self.log_temperature.assign_add(change)
        return metrics | {"temperature": tf.exp(self.log_temperature)}, terms

    def draw(self, policy: Any, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """An action as the critics take it, and an estimate of the entropy. Both have gradients."""
        features, entropies = [], []
        parts: Any = policy.parts if isinstance(policy, Joint) else [policy]
        for part in parts:
            if isinstance(part, Categorical):
                flat = tf.reshape(tf.nn.softmax(part.logits), [*noise.shape[:2], -1])
                features.append(tf.gather(flat, np.flatnonzero(self.network.task.exists), axis=-1))
                entropies.append(part.entropy())
            else:
                sample, log_prob = part.sample_with_log_prob(noise[..., -part.noise_size :])
                features.append(sample)
                entropies.append(-log_prob)
        return tf.concat(features, -1), tf.add_n(entropies)

    def target_entropy(self, batch: Batch) -> Any:
        if self.config.target_entropy is not None:
            return self.config.target_entropy
        actions = self.network.actions
        legal = tf.cast(actions.legal(self.network.task.actor_fields(batch.rows.obs)), tf.float32)
        most = tf.reduce_sum(tf.math.log(tf.maximum(tf.reduce_sum(legal, -1), 1.0)), -1)
        return _CHOICE_ENTROPY * most + _BOX_ENTROPY * actions.continuous_size

    def merge(self, fragment: Fragment, settings: Scalars) -> None:
        scale, gamma = self.q.return_scale, self.config.gamma
        before, was_known = self.q.reward_scale(gamma), scale.is_known() if scale else None
        super().merge(fragment, settings)
        self.copy_to_targets(only_statistics=True)
        if scale and self.config.initial_temperature is None:  # The first rewards give it a unit.
            is_set = was_known & (settings["has_learned"] > 0)
            factor = tf.where(is_set, 1.0, self.q.reward_scale(gamma) / before)
            self.log_temperature.assign_add(tf.math.log(factor))
