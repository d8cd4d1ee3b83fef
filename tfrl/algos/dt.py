"""The Decision Transformer (Chen et al. 2021): predict an action from the return after it."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.configs.offline import DTSettings
from tfrl.datasets.sampling import Steps, Windows
from tfrl.learning.batch import Batch, Scalars
from tfrl.learning.learner import BaseLearner, Part, Update
from tfrl.models.decision_network import UNBOUNDED, DecisionNetwork
from tfrl.models.ensemble import ACTOR, Ensemble
from tfrl.ops import losses
from tfrl.ops.compiling import Tensors
from tfrl.ops.weights import named_variables, seeded
from tfrl.specs.task import Task


class DTLearner(BaseLearner[DTSettings]):
    """Takes `Windows` where other learners take a fragment."""

    def __init__(self, config: DTSettings, network: Any) -> None:
        super().__init__(config, network)
        self.decayed = {
            name: variable.value
            for name, variable in named_variables(network).items()
            if variable.trainable and variable.ndim == 2 and "kernel" in variable.name
        }
        self._compiled_measure = self.compiled(self._measure)

    def parts(self) -> dict[str, Part]:
        return {ACTOR: Part(self.make_actor, betas=self.config.betas)}

    @classmethod
    def make_actor(cls, config: DTSettings, task: Task) -> DecisionNetwork:
        with seeded(config.seed):
            return DecisionNetwork(config, task)

    def prepare(self, windows: Any, settings: Scalars) -> Batch:
        rows = windows.rows._replace(action=self.network.actions.to_raw(windows.rows.action))
        targets = {"returns_to_go": windows.returns_to_go, "t": windows.t}
        targets["next_returns_to_go"] = self.network.scaled(windows.returns_to_go - rows.reward)
        return Batch(rows, tf.cast(windows.t >= 0, tf.float32), targets, settings)

    def forward(self, model: Ensemble, batch: Batch) -> Any:
        rows, to_go, t = batch.rows, batch.targets["returns_to_go"], batch.targets["t"]
        return model.actor(rows.obs, to_go, rows.action, t, batch.settings.get("dropout_seed"))

    def loss(self, outputs: Any, batch: Batch) -> Tensors:
        config = self.config
        terms = {"action_loss": -outputs.policy.log_prob(batch.rows.action)}
        loss = config.loss_coef_actions * terms["action_loss"]
        if config.loss_coef_obs:
            terms["obs_loss"] = outputs.obs_error
            loss += config.loss_coef_obs * terms["obs_loss"]
        if config.loss_coef_returns_to_go:
            target = batch.targets["next_returns_to_go"]
            terms["returns_to_go_loss"] = tf.square(outputs.next_returns_to_go - target)
            loss += config.loss_coef_returns_to_go * terms["returns_to_go_loss"]
        return terms | {"loss": loss}

    def settings(self, timesteps: int) -> Scalars:
        warm = min(1, (self.state["updates"] + 1) / max(self.config.warmup_updates, 1))
        settings = super().settings(timesteps)
        return {**settings, "lr": np.float32(settings["lr"] * warm)}

    def update(self, windows: Windows, timesteps: int) -> Update:
        settings = self.settings(timesteps)
        with_seed = {**settings, "dropout_seed": self.random().integers(2**31, dtype=np.int32)}
        return Update(self.report(self.compiled_learn(windows, with_seed), settings))

    def evaluate(self, windows: Windows, timesteps: int) -> Update:
        """The loss without dropout."""
        return Update({"loss": float(self._compiled_measure(windows))})

    def observe(self, steps: Steps, timesteps: int) -> None:
        """The first data sets the normalisers. Later data only widens the ranges of returns."""
        network, data = self.network, steps.episodes
        known = np.repeat(data.finished, data.ends - data.starts)
        is_new = network.return_range.numpy()[1] == UNBOUNDED
        for rows in steps.blocks() if is_new else ():
            weights = tf.constant(known[rows], tf.float32)
            network.encoder.update([tf.constant(leaf[rows]) for leaf in steps.obs], weights)
            if network.return_normalizer:
                network.return_normalizer.update(tf.constant(steps.returns_to_go[rows]), weights)
        to_go = np.append(steps.returns_to_go[known], 0)  # 0 ends each episode.
        for variable, values in (network.to_go_range, to_go), (network.return_range, data.returns):
            values = values if is_new else np.append(values, variable.numpy())
            variable.assign([values.min(), values.max()])

    def learn(self, windows: Windows, settings: Scalars) -> Tensors:
        metrics, _ = self.step(self.prepare(windows, settings))
        if self.config.weight_decay:  # Apart from the gradient, as in AdamW.
            for kernel in self.decayed.values():
                kernel.assign(kernel * (1 - settings["lr"] * self.config.weight_decay))
        return metrics

    def _measure(self, windows: Windows) -> tf.Tensor:
        batch = self.prepare(windows, {})
        terms = self.loss(self.forward(self.model, batch), batch)
        return losses.masked_mean(terms["loss"], batch.mask)
