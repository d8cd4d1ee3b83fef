"""From a fragment to what a loss sees."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.models.ensemble import Ensemble
from tfrl.models.heads import Outputs
from tfrl.models.network import Network
from tfrl.ops import returns
from tfrl.specs.fragment import Fragment

# Numbers that change between updates, such as `entropy_coeff`. A change makes a new mapping.
Scalars = Mapping[str, Any]


class Batch(NamedTuple):
    rows: Fragment
    mask: tf.Tensor  # [T, B]: 1 on real steps.
    targets: Mapping[str, tf.Tensor]  # Worked out once for the whole fragment, each [T, B].
    settings: Scalars

    def with_targets(self, **targets: tf.Tensor) -> "Batch":
        return self._replace(targets={**self.targets, **targets})

    def with_settings(self, **settings: Any) -> "Batch":
        return self._replace(settings={**self.settings, **settings})

    def columns(self, which: tf.Tensor) -> "Batch":
        """The columns with these indices. -1 is padding, and is masked."""
        real, which = which >= 0, tf.maximum(which, 0)
        return Batch(
            self.rows.columns(which, tf.gather),
            tf.gather(self.mask, which, axis=1) * tf.cast(real, tf.float32),
            {name: tf.gather(rows, which, axis=1) for name, rows in self.targets.items()},
            self.settings,
        )

    def as_single_steps(self) -> "Batch":
        """`[T, B]` as `[1, T * B]`: without a memory, any steps may share a minibatch."""

        def flat(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [1, -1, *rows.shape[2:]])

        length, rows = self.mask.shape[0], self.rows
        rows = rows.map_rows(flat, tf.tile(rows.state, [length, 1]))
        rows = rows._replace(env_id=tf.tile(rows.env_id, [length]))
        targets = {name: flat(rows) for name, rows in self.targets.items()}
        return Batch(rows, flat(self.mask), targets, self.settings)


def unroll(network: Network | Ensemble, rows: Fragment) -> tuple[Outputs, tf.Tensor]:
    return network.unroll(rows.obs, rows.reward, rows.is_first, rows.action, rows.state)


def transitions(fragment: Fragment, settings: Scalars) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each of the T steps: its scaled reward, whether it terminated, and whether it ended."""
    rewards, terminated = fragment.learned_reward[1:], fragment.terminated[1:]
    # These are the rewards whose values are the true ones less the level.
    surprise = tf.cast(terminated, tf.float32) - settings["termination_rate"]
    rewards = rewards - settings["mean_reward"] - settings["gamma"] * settings["level"] * surprise
    return rewards / settings["reward_scale"], terminated, fragment.is_last[1:]


def real_steps(fragment: Fragment) -> tf.Tensor:
    """`[T, B]`: 1 where a row's action was applied."""
    return tf.cast(fragment.mask[:-1], tf.float32)


def successors(fragment: Fragment) -> tf.Tensor:
    """For each column, the one that continues its episode, or -1."""
    width, ids = fragment.width, fragment.env_id
    order = tf.argsort(ids, stable=True)  # Each environment's columns together, in order of time.
    following = tf.roll(order, -1, 0)
    is_same = (tf.gather(ids, following) == tf.gather(ids, order)) & (tf.range(width) < width - 1)
    # A replaced worker starts new episodes, so this also keeps its columns from the lost one's.
    goes_on = is_same & ~tf.gather(fragment.is_first[0], following)
    return tf.scatter_nd(order[:, None], tf.where(goes_on, following, -1), [width])


def gae(
    fragment: Fragment, values: tf.Tensor, settings: Scalars, lam: float, after: Any = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Advantages and value targets, from `[T + 1, B]` values. Sums run on through the column that
    comes `after` each."""
    rewards, terminated, ended = transitions(fragment, settings)
    options = {"gamma": settings["gamma"], "lam": lam, "successors": after}
    return returns.gae(rewards, values[:-1], values[1:], terminated, ended, **options)


def shuffled(random: np.random.Generator, count: int, size: int, epochs: int) -> np.ndarray:
    """`epochs` passes over `count` columns in groups of `size`, the last padded with -1."""
    order = np.full((epochs, math.ceil(count / size) * size), -1, np.int32)
    order[:, :count] = random.permuted(np.tile(np.arange(count), (epochs, 1)), axis=1)
    return order.reshape(-1, size)
