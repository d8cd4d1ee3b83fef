"""IMPALA (Espeholt et al. 2018): actor-critic on slightly old data, corrected by V-trace."""

import functools

import tensorflow as tf

from tfrl.configs.on_policy import IMPALASettings
from tfrl.learning.actor_critic import ActorCritic
from tfrl.learning.batch import Batch, Scalars, shuffled, transitions, unroll
from tfrl.learning.learner import Update
from tfrl.models.heads import Outputs
from tfrl.ops import returns
from tfrl.ops.compiling import Tensors, repeat
from tfrl.ops.distributions import Distribution
from tfrl.specs.fragment import Fragment


class IMPALALearner(ActorCritic[IMPALASettings]):
    """V-trace runs inside the loss, on all T + 1 rows, so it follows the policy in every pass.
    The adaptive horizon's corrections and value targets are worked out once for a batch."""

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
            outputs = unroll(self.model, fragment)[0]
            estimator = functools.partial(self._vtrace, fragment, outputs.policy)
            batch, measured = self.estimated(
                fragment, outputs, settings, estimator, self.config.lambda_
            )
            metrics, _ = repeat(
                lambda i: (self.step(batch.columns(order[i]))[0], ()), order.shape[0]
            )
        return metrics | measured

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        settings, rows = batch.settings, batch.rows
        lam = self.config.lambda_
        advantages, targets = self._vtrace(rows, outputs.policy, outputs.value, settings, lam)
        if self.config.adaptive_horizon:
            advantages, targets = advantages + batch.targets["shift"], batch.targets["value"]
        log_prob = outputs.policy.log_prob(rows.action)[:-1]
        # Off-policy, only a weighted baseline leaves the expected gradient as it is.
        ratio = tf.exp(tf.stop_gradient(log_prob) - rows.log_prob[:-1])
        centre = settings["centre"] * tf.minimum(ratio, self.config.clip_pg_rho)
        policy_loss = -log_prob * ((advantages - centre) / settings["spread"])
        return self.terms(policy_loss, targets, outputs, batch)

    def _vtrace(
        self, rows: Fragment, policy: Distribution, values: tf.Tensor, settings: Scalars, lam: float
    ) -> tuple[tf.Tensor, tf.Tensor]:
        config, (rewards, terminated, ended) = self.config, transitions(rows, settings)
        targets, advantages = returns.vtrace(
            rewards,
            values[:-1],
            values[1:],
            terminated,
            ended,
            (policy.log_prob(rows.action) - rows.log_prob)[:-1],
            gamma=settings["gamma"],
            lam=lam,
            clip_rho=config.clip_rho,
            clip_c=config.clip_c,
            clip_pg_rho=config.clip_pg_rho,
        )
        return advantages, targets
