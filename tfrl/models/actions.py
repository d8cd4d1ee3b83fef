"""Between a distribution's samples, an environment's actions, and a memory's inputs."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfrl.models.encoder import one_hots
from tfrl.ops.distributions import Categorical, Distribution, Joint
from tfrl.specs.task import Task, action_range


class Actions:
    """Converts among three forms of an action.

    A *raw* action is what a distribution gives: its continuous elements are unclipped, with -1 and
    1 at the bounds. An *applied* one is the same vector in the environment's units, clipped and
    rounded. *Tensors* are that, split into the space's fields.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.groups = task, len(task.counts)
        zeros = np.zeros(self.groups)
        indices = np.stack([zeros, task.counts - 1, zeros, zeros + 1, zeros, zeros + 1])
        ranges = [indices, *map(action_range, task.continuous)]
        *limits, whole, bounded = np.concatenate(ranges, 1, dtype="f4")
        self.low, self.high, self.centre, self.scale = limits
        self.is_whole, self.is_bounded = whole > 0, bounded > 0
        self.continuous_size = task.action_size - self.groups
        with np.errstate(over="ignore"):  # Of the continuous elements.
            self.raw_bounds = [((x - self.centre) / self.scale)[self.groups :] for x in limits[:2]]
        self.feature_size = int(task.counts.sum()) + self.continuous_size

    def apply(self, raw: tf.Tensor) -> tf.Tensor:
        if not self.continuous_size:
            return raw
        applied = self.centre + self.scale * raw
        if self.is_whole.any():
            applied = tf.where(self.is_whole, tf.round(applied), applied)
        return tf.minimum(tf.maximum(applied, self.low), self.high)

    def to_raw(self, applied: tf.Tensor) -> tf.Tensor:
        if not self.continuous_size:
            return applied
        raw = (applied - self.centre) / self.scale
        if not self.groups:
            return raw
        # Some processors' vector division is not exact even by 1, and an index must stay whole.
        return tf.concat([applied[..., : self.groups], raw[..., self.groups :]], -1)

    def features(self, applied: tf.Tensor) -> tf.Tensor:
        """`[..., feature_size]`: one-hot choices, then continuous elements near unit size."""
        return self.raw_features(self.to_raw(applied))

    def raw_features(self, raw: tf.Tensor) -> tf.Tensor:
        parts = [one_hots(raw[..., : self.groups], self.task.counts)] if self.groups else []
        if self.continuous_size:
            parts.append(tf.clip_by_value(raw[..., self.groups :], -10.0, 10.0))
        return tf.concat(parts, -1)

    def to_tensors(self, applied: tf.Tensor) -> list[tf.Tensor]:
        """`[B, action_size]` to one `[B, ...]` tensor for each field of the action space."""
        order = self.task.discrete + self.task.continuous
        parts = dict(zip(order, tf.split(applied, [f.size for f in order], 1), strict=True))
        tensors = []
        for field in self.task.action.fields:
            tensor = tf.cast(tf.reshape(parts[field], [-1, *field.shape]), field.dtype)
            if not field.is_discrete and field.space.dtype.name in ("int32", "int64"):
                # float32 may have no value between large bounds.
                tensor = tf.minimum(tf.maximum(tensor, field.space.low), field.space.high)
            tensors.append(tensor + field.starts if field.starts.any() else tensor)
        return tensors

    def from_tensors(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """The inverse of `to_tensors`."""
        by_field = dict(zip(self.task.action.fields, tensors, strict=True))
        parts = []
        for field in self.task.discrete + self.task.continuous:
            tensor = by_field[field] - field.starts if field.starts.any() else by_field[field]
            parts.append(tf.reshape(tf.cast(tensor, tf.float32), [-1, field.size]))
        return tf.concat(parts, 1)

    def distribution(
        self, flat: tf.Tensor, legal: tf.Tensor, continuous: Callable[[tf.Tensor], Distribution]
    ) -> Distribution:
        """From `[T, B, feature_size]`: logits for the choices, then what `continuous` takes."""
        choices = self.feature_size - self.continuous_size
        parts: list[Distribution] = []
        if choices:
            parts.append(Categorical(self.table(flat[..., :choices], self.task.exists), legal))
        if self.continuous_size:
            parts.append(continuous(flat[..., choices:]))
        return parts[0] if len(parts) == 1 else Joint(parts)

    def table(self, flat: tf.Tensor, present: np.ndarray) -> tf.Tensor:
        """Spreads `[..., present.sum()]` over the `[..., G, N]` table; the rest is arbitrary."""
        if not present.all():
            flat = tf.gather(flat, np.maximum(np.cumsum(present) - 1, 0), axis=-1)
        return tf.reshape(flat, [*(size or -1 for size in flat.shape[:-1]), *present.shape])

    def legal(self, obs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Which choices `[T, B, ...]` observations allow; broadcasts to `[T, B, G, N]`."""
        task = self.task
        if not task.mask_fields:
            return tf.constant(task.exists)
        length = obs[0].shape[0]
        masks = [
            tf.reshape(tf.cast(obs[i], tf.float32), [length, -1, task.obs.fields[i].size])
            for i in task.mask_fields
        ]
        allowed = tf.not_equal(self.table(tf.concat(masks, -1), task.masked), 0.0)
        legal = (allowed | ~task.masked) & task.exists
        # An agent that waits has no choice, and PettingZoo has it send the first.
        is_first = np.arange(task.exists.shape[1]) == 0
        return legal | (~tf.reduce_any(legal, -1, keepdims=True) & is_first)
