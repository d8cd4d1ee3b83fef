"""Functions of fixed-shape arrays that are traced once and are cheap to call."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrl.base import compile_cache, machine
from tfrl.base.errors import Error
from tfrl.ops.tf_private import unchecked

Tensors = dict[str, tf.Tensor]


class Compiled:
    """Calls `fn`, whose arguments and results are nests of arrays, through one traced graph.

    Most of a small `tf.function` call is Python matching its arguments to a trace. Shapes never
    change here, so this keeps the concrete function and passes it flat arrays.
    """

    def __init__(self, fn: Callable[..., Any], *, compile: bool = True, xla: bool = True) -> None:
        self._fn, self._compile, self._xla = fn, compile, xla
        self._concrete: Any = None
        self._call: Callable[[list[Any]], Any]
        self._shapes: list[Any] | None = None  # Of the first call that succeeded.

    def __call__(self, *args: Any) -> Any:
        leaves = tf.nest.flatten(args)
        shapes = [getattr(x, "shape", None) for x in leaves]
        if shapes == self._shapes:
            return self._call(leaves)
        flat = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in leaves]
        if not self._compile:
            return self._fn(*tf.nest.pack_sequence_as(args, flat))
        if self._shapes is not None:
            return self._concrete(*flat)  # Says what does not fit, if anything.
        result = self._first_call(tf.nest.map_structure(lambda _: 0, args), flat)
        self._shapes, self._call = shapes, unchecked(self._concrete)
        return result

    def _first_call(self, structure: Any, flat: list[tf.Tensor]) -> Any:
        def of_leaves(*leaves: tf.Tensor) -> Any:
            return self._fn(*tf.nest.pack_sequence_as(structure, leaves))

        self._concrete = trace(of_leaves, flat, self._xla)
        try:
            return self._concrete(*flat)
        except tf.errors.OpError as error:
            is_unreadable = isinstance(error, tf.errors.DataLossError | tf.errors.OutOfRangeError)
            cache = compile_cache.in_use()
            if not (cache and (is_unreadable or "cache" in error.message.lower())):
                raise
        # A new trace has a name that the cache has not seen. An error of `fn`'s own comes again.
        self._concrete = trace(of_leaves, flat, self._xla)
        try:
            result = self._concrete(*flat)
        except tf.errors.OpError as error:
            if str(cache) not in error.message:
                raise
            fix = f"To run without it, set {compile_cache.VARIABLE} to nothing."
            raise Error(f"The compile cache {cache} cannot be written. {fix}") from error
        logging.getLogger("tfrl").info("The compile cache was damaged, and starts anew.")
        compile_cache.clear(cache)
        return result


def trace(fn: Callable[..., Any], args: Sequence[Any], xla: bool) -> Any:
    """The concrete function of `fn`, under XLA if that is allowed and is not slower."""
    with machine.without_collecting():
        concrete = tf.function(fn, jit_compile=xla, autograph=False).get_concrete_function(*args)
    return trace(fn, args, False) if xla and _is_slow_under_xla(concrete) else concrete


def _is_slow_under_xla(concrete: Any) -> bool:
    """On a CPU, XLA's gradient of a convolution takes 3 times a plain graph's, and in a loop 80."""
    return not tf.config.list_logical_devices("GPU") and has_op(concrete, "BackpropFilter")


def has_op(concrete: Any, part_of_name: str) -> bool:
    graph = concrete.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return any(part_of_name in node.op for body in bodies for node in body)


def repeat(body: Callable[[tf.Tensor], tuple[Tensors, Any]], count: int) -> tuple[Tensors, Any]:
    """Runs `body(i) -> (metrics, kept)` in a loop that is traced once.

    Gives the mean of each metric, and the tensors of `kept` stacked.
    """
    names: list[str] = []

    def step(i: tf.Tensor) -> tuple[tf.Tensor, Any]:
        metrics, kept = body(i)
        names[:] = metrics
        numbers = [tf.cast(x, tf.float32) for x in metrics.values()]
        # As one vector, since each output is a kernel to compile.
        return tf.stack([tf.reduce_mean(x) if x.shape.rank else x for x in numbers]), kept

    steps: Any
    if count == 1 or tf.executing_eagerly():
        results = [step(tf.constant(i)) for i in range(count)]
        steps = tf.nest.map_structure(lambda *parts: tf.stack(parts), *results)
    else:
        # Traced first on its own, since a loop must know beforehand what it will carry.
        traced = tf.function(step, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )
        types = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
        steps = tf.map_fn(traced, tf.range(count), fn_output_signature=types, parallel_iterations=1)
    return dict(zip(names, tf.unstack(tf.reduce_mean(steps[0], 0)), strict=True)), steps[1]
