"""Advantage actor-critic (Mnih et al. 2016): one gradient step on each batch."""

from tfrl.configs.on_policy import A2CSettings
from tfrl.learning.actor_critic import ActorCritic
from tfrl.learning.batch import Batch, Scalars
from tfrl.models.heads import Outputs
from tfrl.ops.compiling import Tensors
from tfrl.specs.fragment import Fragment


class A2CLearner(ActorCritic[A2CSettings]):
    def learn(self, fragment: Fragment, settings: Scalars) -> Tensors:
        with self.normalizing(fragment, settings) as settings:
            batch, measured = self.prepare(fragment, settings)
            return self.step(batch)[0] | measured

    def prepare(self, fragment: Fragment, settings: Scalars) -> tuple[Batch, Tensors]:
        return self.with_advantages(fragment, settings, self.config.lambda_)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        policy_loss = -outputs.policy.log_prob(batch.rows.action) * batch.targets["advantage"]
        return self.terms(policy_loss, batch.targets["value"], outputs, batch)
