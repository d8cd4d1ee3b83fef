"""The shortcuts through TensorFlow's private names, each beside the public way."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

# The versions that have passed the tests with these shortcuts. Any other is just slower.
IS_TESTED_VERSION = tf.__version__.startswith(("2.21.", "2.22."))


def unchecked(concrete: Any) -> Callable[[Sequence[Any]], Any]:
    """Calls `concrete` on flat arrays. The public call matches each argument to its spec again,
    and its layers of Python take twice the time of a small policy's step."""

    def public(leaves: Sequence[Any]) -> Any:
        return concrete(*map(tf.convert_to_tensor, leaves))

    if not IS_TESTED_VERSION:
        return public
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework.ops import EagerTensor

    runtime, kind, captured = context.context(), concrete.function_type, concrete.captured_inputs
    name, count = concrete.name.decode(), len(kind.flat_outputs)
    options = sum(runtime.function_call_options.as_attrs().items(), ())

    def call(leaves: Sequence[Any]) -> Any:
        if not runtime.executing_eagerly():
            return public(leaves)
        device = runtime.device_name
        inputs = [x if type(x) is EagerTensor else EagerTensor(x, device) for x in leaves]
        return kind.pack_output(
            execute.quick_execute(name, count, inputs + captured, options, runtime)
        )

    return call


def has_started() -> bool:
    """Whether it is too late for TensorFlow's flags, as far as can be told."""
    if not IS_TESTED_VERSION:
        return False
    from tensorflow.python.eager import context

    return context.context()._initialized


def session_callable(session: Any, feeds: list[str], fetches: list[str]) -> Callable[..., Any]:
    """The public `make_callable` falls back to `run`, which looks every name up at each call."""
    if not IS_TESTED_VERSION:
        return session.make_callable(fetches, feeds)
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    return session._make_callable_from_options(options)
