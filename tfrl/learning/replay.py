"""What the learners from replay share. A window from replay has three parts:

| burn-in: refreshes the stored memory | learned from | n more rows, for the targets |
"""

from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfrl.configs.off_policy import ReplaySettings
from tfrl.learning.batch import Batch, Scalars, real_steps, transitions, unroll
from tfrl.learning.learner import BaseLearner, Update
from tfrl.models.ensemble import Ensemble
from tfrl.models.network import Network
from tfrl.ops import returns
from tfrl.ops.compiling import Tensors, repeat
from tfrl.ops.losses import explained_variance
from tfrl.replay.buffer import ReplayBatch
from tfrl.specs.fragment import Fragment

R = TypeVar("R", bound=ReplaySettings)


class ReplayLearner(BaseLearner[R]):
    """Learns Q towards a slow copy's values. A subclass supplies `prepare` and `loss`."""

    def __init__(self, config: R, network: Network) -> None:
        super().__init__(config, network)
        self.q, self.target = self.model.valuer, self.targets[self.model.valued]
        self.state["trained_rows"] = 0
        self._compiled_merge = self.compiled(self.merge)

    def update(self, batch: ReplayBatch, timesteps: int) -> Update:
        return self.replayed(batch, timesteps)

    def replayed(self, batch: ReplayBatch, timesteps: int, **overrides: np.float32) -> Update:
        """One gradient step for each `batch_columns` of the N windows.

        The feedback is the absolute TD errors, `[sequence_length, N]`, for new priorities.
        """
        drawn, settings = batch.windows, self.settings(timesteps)
        metrics, errors = self.compiled_learn(drawn, batch.importance, {**settings, **overrides})
        self.state["trained_rows"] += drawn.width * self.config.sequence_length
        numbers = self.report(metrics, settings, len(errors))
        numbers["trained_rows"] = self.state["trained_rows"]
        return Update(numbers, np.concatenate(errors.numpy(), 1))

    def learn(
        self, drawn: Fragment, importance: tf.Tensor, settings: Scalars
    ) -> tuple[Tensors, tf.Tensor]:
        size, settings = self.config.batch_columns, self.with_scale(settings)

        def body(i: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
            which = i * size + tf.range(size)
            batch = self.prepare(drawn.columns(which, tf.gather), settings)
            weights = tf.gather(importance, which) + tf.zeros_like(batch.mask)
            metrics, terms = self.step(batch.with_targets(importance=weights))
            q = (terms["q"] - settings["level"]) / settings["reward_scale"]
            explained = explained_variance(q, batch.targets["q"], batch.mask)
            return metrics | {"explained_variance": explained}, terms["td_error"]

        return repeat(body, drawn.width // size)

    def unit(self, gamma: Any, is_main: bool = True) -> Scalars:
        return unit(self.q, gamma)

    def prepare(self, fragment: Fragment, settings: Scalars) -> Batch:
        """The part of some windows that is learned from, with its target `q`."""
        raise NotImplementedError

    def observe(self, fragment: Fragment, timesteps: int) -> None:
        """Takes statistics from fresh data: replay's are skewed by the priorities."""
        has_learned = {"has_learned": np.float32(self.state["updates"] > 0)}
        self._compiled_merge(fragment, {**self.settings(timesteps), **has_learned})

    def merge(self, fragment: Fragment, settings: Scalars) -> None:
        """As Q's unit moves, both last layers are changed to match, so that no value does (van
        Hasselt et al. 2016)."""
        scale, gamma = self.q.return_scale, self.config.gamma
        old, was_known = self.unit(gamma), scale.is_known() if scale else None
        with self.normalizing(fragment, settings):
            pass
        if scale:
            paid = fragment.learned_reward[1:] - scale.offset
            scale.cover(paid * real_steps(fragment) * tf.sign(settings["lr"]), gamma)
            new = self.unit(gamma)
            factor = tf.where(was_known, old["reward_scale"] / new["reward_scale"], 1.0)
            shift = settings["has_learned"] * (old["level"] - new["level"]) / new["reward_scale"]
            for network in self.q, self.target:
                network.head.scale_outputs(factor, shift)


def unit(q: Network, gamma: float) -> Scalars:
    """Q is learned without the rewards' offset, which would drown the actions' differences."""
    offset = tf.identity(q.return_scale.offset.value) if q.return_scale else 0.0
    found = {"mean_reward": offset, "level": offset / max(1 - gamma, 1e-3), "termination_rate": 0.0}
    return found | {"gamma": gamma, "reward_scale": q.reward_scale(gamma)}


def burned_in(network: Network | Ensemble, windows: Fragment, burn_in: int) -> Fragment:
    """The rows after the burn-in, and the state that `network` reaches them with."""
    state = windows.state
    if burn_in:
        _, state = unroll(network, windows.map_rows(lambda x: x[:burn_in]))
    return windows.map_rows(lambda x: x[burn_in:], state)


def bootstrap_row(windows: Fragment) -> Fragment:
    """`[1, N]`: row n, or an earlier final observation. Without a memory, Q needs no other."""
    ends = tf.concat([windows.is_last[1:-1], tf.ones_like(windows.is_last[:1])], 0)
    rows = 1 + tf.argmax(tf.cast(ends, tf.int32), 0, tf.int32)
    places = tf.stack([rows, tf.range(windows.width)], 1)
    return windows.map_rows(lambda x: tf.gather_nd(x, places)[None])


def n_step_targets(
    config: ReplaySettings,
    rows: Fragment,
    next_values: tf.Tensor,
    settings: Scalars,
    bonuses: Any = None,
) -> tf.Tensor:
    """`[T, N]`. `next_values` has a row for each step, or only the `bootstrap_row`.

    `bonuses` are earned on arriving at a row, unless it is terminal.
    """
    rewards, terminated, ended = transitions(rows, settings)
    if bonuses is not None:
        rewards += config.gamma * tf.where(terminated, 0.0, bonuses)
    next_values = tf.broadcast_to(next_values, rewards.shape)
    return returns.n_step(
        rewards, next_values, terminated, ended, gamma=config.gamma, n=config.n_step
    )


def learned_part(rows: Fragment, targets: tf.Tensor, length: int, settings: Scalars) -> Batch:
    mask = real_steps(rows)[:length]
    return Batch(rows.map_rows(lambda x: x[:length]), mask, {"q": targets[:length]}, settings)
