"""Behaviour cloning: the likelihood of the data's actions, and the value of acting as it did."""

import tensorflow as tf

from tfrl.configs.offline import BCSettings
from tfrl.datasets.sampling import Steps
from tfrl.learning import logged
from tfrl.learning.batch import Batch, Scalars, gae, real_steps, unroll
from tfrl.learning.learner import BaseLearner, Update
from tfrl.models.heads import Outputs
from tfrl.models.network import Network
from tfrl.ops import losses
from tfrl.ops.compiling import Tensors
from tfrl.specs.fragment import Fragment


class BCLearner(BaseLearner[BCSettings]):
    """A fragment's actions are as applied. The feedback is the state after its T steps."""

    def __init__(self, config: BCSettings, network: Network) -> None:
        super().__init__(config, network)
        self._compiled_measure = self.compiled(self._measure)

    def update(self, fragment: Fragment, timesteps: int) -> Update:
        settings = self.settings(timesteps)
        metrics, state = self.compiled_learn(fragment, settings)
        return Update(self.report(metrics, settings), state.numpy())

    def learn(self, fragment: Fragment, settings: Scalars) -> tuple[Tensors, tf.Tensor]:
        config, fragment = self.config, self._with_raw_actions(fragment)
        values, settings = unroll(self.network, fragment)[0].value, self.with_scale(settings)
        targets = {"value": gae(fragment, values, settings, config.lambda_)[1]}
        batch = Batch(fragment.map_rows(lambda x: x[:-1]), real_steps(fragment), targets, settings)
        state = unroll(self.network, batch.rows)[1]
        metrics, _ = self.step(batch)
        metrics["explained_variance"] = losses.explained_variance(
            values[:-1], batch.targets["value"], batch.mask
        )
        logged.keep_noise(self.network, config.min_action_std)
        return metrics, state

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        action_loss = -outputs.policy.log_prob(batch.rows.action)
        vf_loss = tf.square(outputs.value - batch.targets["value"])
        return {
            "loss": action_loss + self.config.vf_loss_coeff * vf_loss,
            "action_loss": action_loss,
            "vf_loss": vf_loss,
            "value": outputs.value * batch.settings["reward_scale"] + batch.settings["level"],
        }

    def evaluate(self, fragment: Fragment, timesteps: int) -> Update:
        """Its `loss` is the actions' alone."""
        loss, state = self._compiled_measure(fragment)
        return Update({"loss": float(loss)}, state.numpy())

    def observe(self, steps: Steps, timesteps: int) -> None:
        logged.observe(self.model, steps)

    def _measure(self, fragment: Fragment) -> tuple[tf.Tensor, tf.Tensor]:
        rows = self._with_raw_actions(fragment).map_rows(lambda rows: rows[:-1])
        outputs, state = unroll(self.network, rows)
        return losses.masked_mean(
            -outputs.policy.log_prob(rows.action), real_steps(fragment)
        ), state

    def _with_raw_actions(self, fragment: Fragment) -> Fragment:
        return fragment._replace(action=self.network.actions.to_raw(fragment.action))
