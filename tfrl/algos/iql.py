"""Implicit Q-learning (Kostrikov et al. 2021), which values only the actions that were logged.

Advantages are measured by their own size, so that no setting depends on the rewards' scale.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from tfrl.configs.offline import IQLSettings
from tfrl.datasets.sampling import UNKNOWN, Steps
from tfrl.learning import logged
from tfrl.learning.batch import Batch, Scalars, real_steps, transitions, unroll
from tfrl.learning.learner import BaseLearner, Part, Update
from tfrl.models.ensemble import ACTOR, CRITIC, Ensemble
from tfrl.models.heads import Outputs
from tfrl.models.mlp import MLP
from tfrl.models.network import Network
from tfrl.models.twin_q import TwinQ, critic_around
from tfrl.ops import losses
from tfrl.ops.compiling import Tensors, repeat
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

_MOST_WEIGHT, _DOUBT = 100.0, 6.0


class ValueAndTwinQ(TwinQ):
    """Its outputs are the features, which `values` and `value` take."""

    def __init__(self, task: Task, hidden: Sequence[int]) -> None:
        super().__init__(task, hidden)
        self.value = MLP(hidden, "relu", 1, "zeros")

    def build(self, features_shape: Sequence[int]) -> None:
        super().build(features_shape)
        self.value.build(features_shape)

    def outputs(self, features: tf.Tensor, legal: tf.Tensor) -> Outputs:
        return Outputs(None, features)


class IQLLearner(BaseLearner[IQLSettings]):
    """Takes several batches side by side. With a memory, each goes on where the last one ended."""

    def __init__(self, config: IQLSettings, network: Network) -> None:
        super().__init__(config, network)
        self.critic = self.model.valuer
        self.memory = tf.Variable(tf.zeros([config.batch_columns, self.state_size]))

    def parts(self) -> dict[str, Part]:
        return {ACTOR: Part(self.make_actor), CRITIC: Part(self.make_critic, target="target")}

    @staticmethod
    def make_critic(config: IQLSettings, task: Task) -> Network:
        return critic_around(ValueAndTwinQ(task, config.critic_hidden), config, task)

    def observe(self, steps: Steps, timesteps: int) -> None:
        logged.observe(self.model, steps)

    def update(self, fragment: Fragment, timesteps: int) -> Update:
        config, settings = self.config, self.settings(timesteps)
        if not self.state["updates"]:
            self.copy_to_targets()
        waits = self.state["updates"] < config.critic_warmup
        metrics = self.compiled_learn(fragment, {**settings, "lr": settings["lr"] * (not waits)})
        count = fragment.width // config.batch_columns
        numbers = self.report(metrics, settings, count)
        self.state["updates"] += count - 1
        return Update(numbers)

    def learn(self, fragment: Fragment, settings: Scalars) -> Tensors:
        size, settings = self.config.batch_columns, self.with_scale(settings)
        fragment = fragment._replace(action=self.network.actions.to_raw(fragment.action))

        def body(i: tf.Tensor) -> tuple[Tensors, tuple[()]]:
            rows = fragment.columns(i * size + tf.range(size), tf.gather)
            metrics, _ = self.step(self.prepare(rows._replace(state=self.memory.value()), settings))
            self.average_targets(self.config.tau)
            logged.keep_noise(self.network, self.config.min_action_std)
            return metrics, ()

        return repeat(body, fragment.width // size)[0]

    def prepare(self, rows: Fragment, settings: Scalars) -> Batch:
        """All T + 1 rows, with the slow critics' value of each logged action."""
        taken, slow = rows.map_rows(lambda x: x[:-1]), Ensemble(self.model.networks | self.targets)
        outputs, state = unroll(slow, taken)
        if self.network.core:
            self.memory.assign(state)
        action = self.network.actions.raw_features(taken.action)
        slow_q = tf.minimum(*slow.valuer.head.values(outputs.value, action))
        return Batch(rows, real_steps(rows), {"slow_q": slow_q}, settings)

    def forward(self, model: Ensemble, batch: Batch) -> Outputs:
        """The policy and both Qs of the T steps, and the value of all T + 1 rows."""
        rows, critic = batch.rows, model.valuer
        taken = rows.map_rows(lambda x: x[:-1], model.state_of(ACTOR, rows.state))
        features = unroll(critic, rows._replace(state=model.state_of(CRITIC, rows.state)))[0].value
        q = critic.head.values(features[:-1], critic.actions.raw_features(taken.action))
        # Apart, so that no gradient is worked out for the last row.
        values = [critic.head.value(x)[..., 0] for x in (features[:-1], features[-1:])]
        value = tf.concat([values[0], tf.stop_gradient(values[1])], 0)
        return Outputs(unroll(model.actor, taken)[0].policy, value, others={"q": Outputs(None, q)})

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        config, rows, settings = self.config, batch.rows, batch.settings
        rewards, terminated, _ = transitions(rows, settings)
        usual = losses.masked_mean(outputs.value[:-1], batch.mask)  # For what the log lacks.
        later = tf.where(
            terminated, 0.0, tf.where(rows.extras[UNKNOWN][1:], usual, outputs.value[1:])
        )
        target = tf.stop_gradient(rewards + settings["gamma"] * later)
        first, second = outputs.others["q"].value
        critic_loss = 0.5 * (tf.square(first - target) + tf.square(second - target))

        advantage = batch.targets["slow_q"] - outputs.value[:-1]
        share = tf.where(advantage > 0, config.expectile, 1 - config.expectile)
        vf_loss = share * tf.square(advantage)

        # The more the critics disagree, the more of an advantage is noise, and the less it counts.
        size = losses.moments(advantage, batch.mask, 1e-12)[1]
        doubt = _DOUBT * losses.masked_mean(tf.abs(first - second), batch.mask)
        exponent = tf.stop_gradient(config.advantage_weight * advantage / (size + doubt))
        weights = tf.exp(tf.minimum(exponent, math.log(_MOST_WEIGHT)))
        weights /= losses.masked_mean(weights, batch.mask) + 1e-12
        policy_loss = -weights * outputs.policy.log_prob(rows.action[:-1])
        return {
            "loss": critic_loss + vf_loss + policy_loss,
            "critic_loss": critic_loss,
            "vf_loss": vf_loss,
            "policy_loss": policy_loss,
            "advantage_std": size * settings["reward_scale"] + tf.zeros_like(advantage),
            "value": outputs.value[:-1] * settings["reward_scale"] + settings["level"],
        }
