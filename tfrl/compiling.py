"""Functions of fixed-shape arrays that are traced once and are cheap to call."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Compiled:
    """Calls `fn`, whose arguments and results are nests of arrays, through one traced graph.

    Most of a small `tf.function` call is Python matching its arguments to a trace. Shapes never
    change here, so this keeps the concrete function and passes it flat tensors.
    """

    def __init__(self, fn: Callable[..., Any], *, graph: bool = True, xla: bool = True) -> None:
        self._fn, self._graph, self._xla = fn, graph, xla
        self._concrete: Any = None
        self._shapes: list[Any] = []

    def __call__(self, *args: Any) -> Any:
        leaves = tf.nest.flatten(args)
        flat = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in leaves]
        shapes = [getattr(x, "shape", None) for x in leaves]
        if not self._graph:
            return self._fn(*tf.nest.pack_sequence_as(args, flat))
        if self._concrete is None:
            structure = tf.nest.map_structure(lambda _: 0, args)
            function = tf.function(
                lambda *leaves: self._fn(*tf.nest.pack_sequence_as(structure, leaves)),
                jit_compile=self._xla,
                autograph=False,
            )
            self._concrete, self._shapes = function.get_concrete_function(*flat), shapes
        if shapes != self._shapes:
            return self._concrete(*flat)  # Says what does not fit.
        # The public call would match every argument to its spec again: half of a small step's time.
        return self._concrete._call_flat(flat, self._concrete.captured_inputs)
