"""Asynchronous advantage actor-critic (Mnih et al. 2016): A2C's update, cut in two."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfrl.algos.a2c import A2CLearner
from tfrl.configs.on_policy import A2CSettings
from tfrl.learning.batch import Scalars
from tfrl.learning.learner import Update
from tfrl.models.network import Network
from tfrl.ops.compiling import Tensors
from tfrl.ops.losses import moments
from tfrl.specs.fragment import Fragment


class A3CLearner(A2CLearner):
    """A worker's copy `evaluate`s a fragment. The driver's batch is that, with the feedback."""

    def __init__(self, config: A2CSettings, network: Network) -> None:
        super().__init__(config, network)
        self._compiled_differentiate = self.compiled(self._differentiate)

    @classmethod
    def make_job(cls, config: A2CSettings, network: Network) -> tuple[Callable[..., Any], Mapping]:
        learner = cls(config, network)
        return lambda *batch: learner.evaluate(*batch).feedback, learner.weights

    def evaluate(self, fragment: Fragment, timesteps: int) -> Update:
        fragment = self.with_critic_state(fragment)
        computed = self._compiled_differentiate(fragment, self.settings(timesteps))
        feedback = tf.nest.map_structure(lambda tensor: tensor.numpy(), computed)
        return Update(feedback[1], feedback)

    def _differentiate(self, fragment: Fragment, settings: Scalars) -> tuple[Any, ...]:
        """The gradient, the metrics, and the targets' moments in the reward's own units."""
        with self.normalizing(fragment, settings) as settings:  # Until the next weights come.
            batch, measured = self.prepare(fragment, settings)
            gradient, metrics, _ = self.gradient(self.model, batch)
        spread = tf.stack(moments(batch.targets["value"], batch.mask, 0.0))
        return gradient, metrics | measured, spread * batch.settings["reward_scale"]

    def update(self, batch: Any, timesteps: int) -> Update:
        settings = self.settings(timesteps)
        return Update(self.report(self.compiled_learn(batch, settings), settings))

    def learn(self, batch: Any, settings: Scalars) -> Tensors:
        fragment, (gradient, metrics, spread) = batch
        with self.normalizing(fragment, settings) as settings:
            mean, std = tf.unstack(spread / settings["reward_scale"])
            self.rescale(mean, std, settings)
            return metrics | self.apply(gradient, settings)
