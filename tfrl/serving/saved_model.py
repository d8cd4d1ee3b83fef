"""Runs a SavedModel as TF Serving does: in a session, from its graph and signatures alone."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfrl.base.errors import CheckpointError
from tfrl.ops import tf_private
from tfrl.serving import layout, vetting
from tfrl.serving.probes import OBS_ONLY, SIGNATURES


class SavedModel:
    """A `run` for `Policy`, which threads may share. `signatures` holds the SignatureDefs."""

    def __init__(self, version: Path) -> None:
        meta = read_meta_graph(version)
        names = [*SIGNATURES, "describe", *({OBS_ONLY} & set(meta.signature_def))]
        if missing := [name for name in names if name not in meta.signature_def]:
            raise ValueError(f"it lacks the signature `{missing[0]}`.")
        try:
            graph_def = vetting.safe_graph(meta, names)
        except vetting.UnsafeError as error:
            raise CheckpointError(f"{version} was not loaded: its graph {error}.") from None
        self.signatures = {name: meta.signature_def[name] for name in names}
        self._inputs = {name: sorted(self.signatures[name].inputs) for name in names}
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(graph_def, name="")
        # A step is many tiny operations: handing them to other threads costs more than they do.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, device_count={"GPU": 0})
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        weakref.finalize(self, self._session.close)
        weights = str(version.absolute() / "variables" / "variables")
        saver = meta.saver_def
        self._session.run(saver.restore_op_name, {saver.filename_tensor_name: weights})
        self._calls: dict[tuple[str, ...], tuple[list[str], Any]] = {}

    def __call__(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = [name for name in self._inputs[signature] if name in inputs]  # Some are optional.
        if (key := (signature, *feeds)) not in self._calls:
            self._calls[key] = self._prepare(self.signatures[signature], feeds)
        fetches, call = self._calls[key]
        return dict(zip(fetches, call(*[inputs[name] for name in feeds]), strict=True))

    def graph(self) -> Any:
        """The greedy signature, as a `keras_layer.Graph`."""
        from tfrl.serving.keras_layer import Graph  # A server does without Keras.

        ends, graph = self.signatures["serving_default"], self._session.graph
        inputs, outputs = ({k: x.name for k, x in y.items()} for y in (ends.inputs, ends.outputs))
        nodes = [name.partition(":")[0] for name in (*inputs.values(), *outputs.values())]
        needed = vetting.needed_part(graph.as_graph_def(), nodes)
        with graph.as_default():
            reads = {
                f"{node.name}:0": tf.raw_ops.ReadVariableOp(
                    resource=graph.get_tensor_by_name(f"{node.name}:0"),
                    dtype=tf.as_dtype(node.attr["dtype"].type),
                )
                for node in needed.node
                if node.op == "VarHandleOp"
            }
        for node in (x for x in needed.node if x.op == "VarHandleOp"):  # They will be fed.
            node.op = "Placeholder"
            node.attr.clear()
            node.attr["dtype"].type = tf.resource.as_datatype_enum
        values = {name: np.asarray(x) for name, x in self._session.run(reads).items()}
        return Graph(needed, inputs, outputs, values, {})

    def _prepare(self, signature: Any, feeds: list[str]) -> tuple[list[str], Any]:
        fetches = sorted(signature.outputs)
        inputs = [signature.inputs[name].name for name in feeds]
        outputs = [signature.outputs[name].name for name in fetches]
        return fetches, tf_private.session_callable(self._session, inputs, outputs)


def read_meta_graph(version: Path) -> Any:
    stored = (version / layout.MODEL_FILES["saved_model"]).read_bytes()
    graphs = saved_model_pb2.SavedModel.FromString(stored).meta_graphs
    if len(graphs) != 1:
        raise ValueError(f"it holds {len(graphs)} graphs instead of one.")
    return graphs[0]
