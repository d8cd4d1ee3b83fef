"""Double, dueling, n-step Q-learning, from replayed sequences as in R2D2 (Kapturowski et al. 2019).

DQN and Ape-X share this learner.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfrl.configs.off_policy import QSettings
from tfrl.learning import replay
from tfrl.learning.batch import Batch, Scalars, unroll
from tfrl.learning.learner import Part, Update
from tfrl.models.ensemble import ACTOR
from tfrl.models.heads import Head, Outputs, QHead
from tfrl.models.network import Network
from tfrl.ops import losses
from tfrl.ops.compiling import Compiled, Tensors
from tfrl.ops.weights import named_variables
from tfrl.replay.buffer import ReplayBatch
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task


class DQNLearner(replay.ReplayLearner[QSettings]):
    def __init__(self, config: QSettings, network: Network) -> None:
        super().__init__(config, network)
        self.state |= {"target_updates": 0, "target_timesteps": 0}
        self._copy = Compiled(self.copy_to_targets, xla=False)

    def parts(self) -> dict[str, Part]:
        return {ACTOR: Part(self.make_actor, target="target")}

    @staticmethod
    def make_head(config: QSettings, task: Task) -> Head:
        return QHead(task, config.model.head_hidden, config.model.activation, config.dueling)

    def update(self, batch: ReplayBatch, timesteps: int) -> Update:
        config, state = self.config, self.state
        due = timesteps - state["target_timesteps"] >= config.target_network_update_freq
        if (due and not config.tau) or not state["target_updates"]:
            self._copy()
            state["target_timesteps"] = timesteps
            state["target_updates"] += 1
        metrics, errors = self.replayed(batch, timesteps)
        return Update(metrics | {"target_updates": state["target_updates"]}, errors)

    def prepare(self, fragment: Fragment, settings: Scalars) -> Batch:
        config, has_memory = self.config, bool(self.network.core)
        # With a memory, both networks run over the whole window.
        ahead = fragment if has_memory else replay.bootstrap_row(fragment)
        judge = unroll(self.target, ahead)[0].policy
        chooser = unroll(self.network, ahead)[0].policy if config.double_q else judge
        next_values = judge.value(chooser.mode())[config.burn_in_rows + has_memory :]
        rows = replay.burned_in(self.network, fragment, config.burn_in_rows)
        targets = replay.n_step_targets(config, rows, next_values, settings)
        return replay.learned_part(rows, targets, config.sequence_length, settings)

    def step(self, batch: Batch) -> tuple[Tensors, Tensors]:
        result = super().step(batch)
        if self.config.tau:
            self.average_targets(self.config.tau)
        return result

    def loss(self, outputs: Outputs, batch: Batch) -> Tensors:
        q = outputs.policy.value(batch.rows.action)
        error = tf.abs(q - batch.targets["q"])
        return {
            "loss": batch.targets["importance"] * losses.huber(error),
            "td_error": error,
            "q": q * batch.settings["reward_scale"] + batch.settings["level"],
        }

    def merge(self, fragment: Fragment, settings: Scalars) -> None:
        super().merge(fragment, settings)
        if self.config.tau:
            self.copy_to_targets(only_statistics=True)

    @classmethod
    def make_job(cls, config: QSettings, network: Network) -> tuple[Callable[..., Any], Mapping]:
        """For Ape-X's workers: a fresh fragment's TD errors, `[T, B]`, by their one network."""

        def errors(fragment: Fragment) -> tf.Tensor:
            outputs, _ = unroll(network, fragment)
            settings = replay.unit(network, config.gamma)
            targets = replay.n_step_targets(config, fragment, outputs.value[1:], settings)
            return tf.abs(outputs.policy.value(fragment.action)[:-1] - targets)

        compiled = Compiled(errors, compile=config.compile, xla=config.xla)
        return lambda fragment, timesteps: compiled(fragment).numpy(), named_variables(network)
