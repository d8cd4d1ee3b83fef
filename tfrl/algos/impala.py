"""IMPALA (Espeholt et al. 2018): actor-critic on slightly old data, corrected by V-trace."""

import tensorflow as tf

from tfrl.configs.on_policy import IMPALASettings
from tfrl.learning.batch import Batch, Scalars, real_steps, shuffled, transitions
from tfrl.learning.learner import BaseLearner, Update
from tfrl.models.heads import Outputs
from tfrl.ops import losses, returns
from tfrl.ops.compiling import Tensors, repeat
from tfrl.specs.fragment import Fragment


class IMPALALearner(BaseLearner[IMPALASettings]):
    """V-trace runs inside the loss, on all T + 1 rows, so every pass has current targets."""

    def update(self, fragment: Fragment, timesteps: int) -> Update:
        config, settings = self.config, self.settings(timesteps)
        size = config.sequences(config.minibatch_size) if config.minibatch_size else fragment.width
        fragment = self.with_critic_state(fragment)
        order = shuffled(self.random(), fragment.width, size, config.num_epochs)
        return Update(
            self.report(self.compiled_learn(fragment, order, settings), settings, len(order))
        )

    def learn(self, fragment: Fragment, order: tf.Tensor, settings: Scalars) -> Tensors:
        with self.normalizing(fragment, settings) as settings:
            # The size of the advantages, from the whole batch so that it is the same on any split.
            batch = Batch(fragment, real_steps(fragment), {}, settings)
            outputs = self.forward(self.model, batch)
            targets, advantages, _ = self._vtrace(outputs, batch)
            explained = losses.explained_variance(outputs.value[:-1], targets, batch.mask)
            factor, settings = self.rescale(*losses.moments(targets, batch.mask, 0.0), settings)
            centre, spread = losses.moments(advantages * factor, batch.mask)
            batch = batch.with_settings(**settings, centre=centre, spread=spread)
            metrics, _ = repeat(
                lambda i: (self.step(batch.columns(order[i]))[0], ()), order.shape[0]
            )
        return metrics | {"explained_variance": explained}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        settings, values = batch.settings, outputs.value[:-1]
        targets, advantages, log_prob = self._vtrace(outputs, batch)
        # Off-policy, only a weighted baseline leaves the expected gradient as it is.
        ratio = tf.exp(tf.stop_gradient(log_prob) - batch.rows.log_prob[:-1])
        centre = settings["centre"] * tf.minimum(ratio, self.config.clip_pg_rho)
        terms = losses.actor_critic(
            -log_prob * ((advantages - centre) / settings["spread"]),
            values - targets,
            outputs.policy.entropy()[:-1],
            vf_loss_coeff=self.config.vf_loss_coeff,
            entropy_coeff=settings["entropy_coeff"],
        )
        return terms | {"value": values * settings["reward_scale"]}

    def _vtrace(self, outputs: Outputs, batch: Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        config, rows, values = self.config, batch.rows, outputs.value
        log_prob = outputs.policy.log_prob(rows.action)[:-1]
        rewards, terminated, ended = transitions(rows, batch.settings)
        targets, advantages = returns.vtrace(
            rewards,
            values[:-1],
            values[1:],
            terminated,
            ended,
            log_prob - rows.log_prob[:-1],
            gamma=config.gamma,
            lam=config.lambda_,
            clip_rho=config.clip_rho,
            clip_c=config.clip_c,
            clip_pg_rho=config.clip_pg_rho,
        )
        return targets, advantages, log_prob
