"""Gradients computed on several local devices with `tf.distribute`."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfrl.base.errors import ConfigError
from tfrl.models.ensemble import Ensemble
from tfrl.ops.compiling import has_op, trace


class Replicas:
    """Splits each minibatch's columns over mirrored copies of a network.

    The network itself stays an ordinary one on the first device, where it is updated, saved and
    exported exactly as with one learner.
    """

    def __init__(self, count: int, xla: bool) -> None:
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        self._count, self._xla = count, xla
        if len(devices) < self._count:
            raise ConfigError(
                f"`num_learners` is {self._count}, but TensorFlow has {len(devices)} "
                f"{devices[0].device_type} device(s). Lower it."
            )
        self._strategy = tf.distribute.MirroredStrategy([d.name for d in devices[: self._count]])

    def mirror(self, model: Ensemble, make_copy: Callable[[], Ensemble]) -> None:
        with self._strategy.scope():
            self._copy = make_copy()
        pairs = zip(self._copy.variables.values(), model.variables.values(), strict=True)
        self._pairs = [(copy.value, own.value) for copy, own in pairs]

    def gradient(self, gradient: Callable[..., Any], batch: Any) -> tuple[Any, Any, Any]:
        """What `gradient(network, batch)` would give on one device."""
        for copy, own in self._pairs:
            copy.assign(own)
        width = batch.mask.shape[1]
        each = math.ceil(width / self._count)
        total = tf.maximum(tf.reduce_sum(batch.mask), 1.0)

        def part(context: Any) -> Any:
            columns = tf.range(each) + each * context.replica_id_in_sync_group
            return batch.columns(tf.where(columns < width, columns, -1))

        def share(part: Any, total: tf.Tensor) -> Any:
            *means, terms = gradient(self._copy, part)
            weight = tf.reduce_sum(part.mask) / total  # Parts differ in their real rows.
            rows = {name: tf.broadcast_to(term, part.mask.shape) for name, term in terms.items()}
            return tf.nest.map_structure(lambda x: x * weight, means), rows

        def compiled_share(*args: Any) -> Any:
            """XLA cannot span devices, so it compiles each one's share. It cannot call Python."""
            concrete = trace(share, args, self._xla)
            return (trace(share, args, False) if has_op(concrete, "PyFunc") else concrete)(*args)

        parts = self._strategy.experimental_distribute_values_from_function(part)
        results = self._strategy.run(compiled_share, (parts, total))
        # Plain sums, not collectives, whose keys collide when a process builds a second strategy.
        means, terms = zip(*self._strategy.experimental_local_results(results), strict=True)
        vector, metrics = tf.nest.map_structure(lambda *xs: tf.add_n(xs), *means)
        return (
            vector,
            metrics,
            tf.nest.map_structure(lambda *xs: tf.concat(xs, 1)[:, :width], *terms),
        )
