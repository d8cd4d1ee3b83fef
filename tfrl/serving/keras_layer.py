"""A policy's greedy signature as a Keras layer, whether it came from a network or a SavedModel."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.base.errors import DataError
from tfrl.specs.description import Description


class Graph(NamedTuple):
    definition: Any  # A GraphDef.
    inputs: Mapping[str, str]  # The signature's names, each with its tensor's.
    outputs: Mapping[str, str]
    variables: Mapping[str, np.ndarray]  # By the tensor that is its handle.
    constants: Mapping[str, np.ndarray]  # Other tensors that must be fed.


def graph_of(concrete: Any) -> Graph:
    """From a traced function whose arguments are named as the signature's inputs."""
    graph = concrete.graph
    values = {id(variable.handle): variable.numpy() for variable in concrete.variables}
    captured = {inner.name: outer for outer, inner in graph.captures}
    names = [spec.name for spec in concrete.structured_input_signature[0]]
    return Graph(
        graph.as_graph_def(),
        {name: tensor.name for name, tensor in zip(names, graph.inputs, strict=False)},
        {
            key: x.name
            for key, x in zip(sorted(graph.structured_outputs), graph.outputs, strict=True)
        },
        {name: values[id(x)] for name, x in captured.items() if x.dtype == tf.resource},
        {name: x.numpy() for name, x in captured.items() if x.dtype != tf.resource},
    )


def _add_functions(definition: Any) -> None:
    """To the process's one table of them, in which a stored name may be taken."""
    suffix, functions = f"_{secrets.token_hex(6)}", definition.library.function
    for function in functions:
        function.signature.name += suffix
    for node in [*definition.node, *(x for function in functions for x in function.node_def)]:
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name += suffix
    with tf.init_scope():
        tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=definition.library))


class PolicyLayer(keras.layers.Layer):
    def __init__(self, about: Description, graph: Graph) -> None:
        super().__init__(trainable=False, autocast=False, dtype="float32")
        _add_functions(graph.definition)
        self.state_size, self._parts = (
            about.state_size,
            lambda: (about, graph),
        )  # Not to be tracked.
        self.copies = [
            self.add_weight(x.shape, "zeros", x.dtype.name, trainable=False, autocast=False)
            for x in graph.variables.values()
        ]
        self.set_weights(list(graph.variables.values()))
        specs = {x.name: tf.TensorSpec([None, *x.shape], x.dtype) for x in about.task.obs.fields}
        specs |= {name: tf.TensorSpec([None]) for name in ("reward", *about.extra_inputs)}
        specs["is_first"] = tf.TensorSpec([None], tf.bool)
        specs["state"] = tf.TensorSpec([None, about.state_size])
        self._step = tf.function(self._imported, [specs], autograph=False)
        self.built = True

    def call(
        self,
        obs: Any,
        state: Any = None,
        reward: Any = None,
        is_first: Any = None,
        target_return: Any = None,
    ) -> tuple[Any, tf.Tensor]:
        about, _ = self._parts()
        layout, actions = about.task.obs, about.task.action
        if isinstance(obs, Mapping) and layout.names and layout.space.shape:
            obs = tf.stack([tf.cast(obs[name], tf.float32) for name in layout.names], -1)
        inputs = {f.name: tf.cast(layout.pick(obs, f.path), f.dtype) for f in layout.fields}
        rows = tf.shape(inputs[layout.fields[0].name])[0]
        if about.reads_reward and state is not None and reward is None:
            raise DataError("This policy reads the last reward: pass `reward=` with a state.")
        if target_return is not None and not about.extra_inputs:
            raise DataError(f"`target_return` is for a Decision Transformer, not {about.algo}.")

        def column(given: Any, otherwise: Any, dtype: Any = tf.float32) -> tf.Tensor:
            flat = tf.reshape(tf.cast(otherwise if given is None else given, dtype), [-1])
            return tf.broadcast_to(flat, [rows])

        inputs["is_first"] = column(True if state is None else is_first, False, tf.bool)
        inputs["reward"] = column(reward, 0.0)
        inputs["state"] = (
            tf.zeros([rows, self.state_size]) if state is None else tf.cast(state, tf.float32)
        )
        inputs |= {name: column(target_return, x) for name, x in about.extra_inputs.items()}
        outputs = self._step(inputs)
        leaves = [tf.ensure_shape(outputs[f.name], [None, *f.shape]) for f in actions.fields]
        return actions.nest(leaves), tf.ensure_shape(outputs["next_state"], [None, self.state_size])

    def _imported(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        _, graph = self._parts()
        fed = {tensor: inputs[name] for name, tensor in graph.inputs.items()}
        fed |= {name: tf.constant(x) for name, x in graph.constants.items()}
        handles = (tf.identity(x.value.handle) for x in self.copies)
        fed |= dict(zip(graph.variables, handles, strict=True))
        found = tf.graph_util.import_graph_def(graph.definition, fed, list(graph.outputs.values()))
        return dict(zip(graph.outputs, found, strict=True))
