"""Reads a SavedModel's graph, and keeps only what is safe to run and that TF Serving can run.

An operation can name a file, a host or a Python function only by a string, and can remember only
if it is stateful. So the rule covers operations that do not exist yet: anything stateful, or that
takes free text, is refused unless it is listed here.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

_HARMLESS = {
    *("VarHandleOp", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("PartitionedCall", "StatefulPartitionedCall", "If", "While", "Case"),
    *("Assert", "CheckNumerics", "CheckNumericsV2", "PreventGradient"),
}
# Attributes that TensorFlow declares as free text, but that only choose a way to compute.
_CHOICES = {
    *("bad_indices_policy", "equation", "set_operation", "row_partition_types"),
    *("kernel_type", "interpolation", "fill_mode", "noise", "src_format", "dst_format"),
}
_RESTORING = {"RestoreV2", "AssignVariableOp"}
# In every SavedModel, for saving it again. They are dropped, never run.
_SAVING = {
    *("SaveV2", "MergeV2Checkpoints", "ShardedFilename", "StaticRegexFullMatch", "StringJoin"),
    *("DisableCopyOnRead", "VarIsInitializedOp"),
}


class UnsafeError(Exception):
    """Completes the sentence "The graph ..."."""


def safe_graph(meta: Any, signatures: Iterable[str]) -> Any:
    """The part of a MetaGraphDef's graph that restores the weights and computes `signatures`."""
    graph, saver = meta.graph_def, meta.saver_def
    top = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    everything = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    _require_harmless(everything, _RESTORING | _SAVING)

    ends = [meta.signature_def[name] for name in signatures]
    nodes, called, serving = _needed(
        graph, [info.name for end in ends for info in (*end.inputs.values(), *end.outputs.values())]
    )
    _require_harmless(serving, set())
    if any(_forces_xla(part) for part in (*serving, *called.values())):
        raise UnsafeError("forces XLA (`jit_compile=True`), which TF Serving switches off")
    if pinned := next((node for node in serving if node.device), None):
        raise UnsafeError(f"pins {pinned.name} to the device {pinned.device}")

    _, _, restoring = _needed(graph, [saver.restore_op_name])
    _require_harmless(restoring, _RESTORING)
    _require_own_weights(top[saver.restore_op_name], functions, restoring, saver)

    return needed_part(graph, [*nodes, saver.restore_op_name])


def needed_part(graph: Any, tensors: Iterable[str]) -> Any:
    nodes, called, _ = _needed(graph, tensors)
    kept = tf.compat.v1.GraphDef(node=nodes.values(), versions=graph.versions)
    kept.library.function.extend(called.values())
    return kept


def _needed(graph: Any, tensors: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
    """The nodes that lead to `tensors`, the functions that they call, and the nodes of both."""
    top = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    nodes, called, pending = {}, {}, list(tensors)
    while pending:
        name = pending.pop().lstrip("^").partition(":")[0]
        if name not in nodes:
            nodes[name] = top[name]
            pending += top[name].input
    reached = list(nodes.values())
    for node in reached:  # Grows as it goes.
        for name in _callees(node):
            if name not in called:
                called[name] = functions[name]
                reached += called[name].node_def
    return nodes, called, reached


def _require_harmless(nodes: Iterable[Any], also: set[str]) -> None:
    found = sorted(op for op in {node.op for node in nodes} - also if not _is_harmless(op))
    if found:
        raise UnsafeError(
            f"holds {', '.join(found)}, which could touch files, call Python or keep hidden state"
        )


def _require_own_weights(
    call: Any, functions: dict[str, Any], nodes: list[Any], saver: Any
) -> None:
    """The one read of a file must be of the path that the loader feeds."""
    function = functions[call.attr["f"].func.name]
    reads = [node for node in nodes if node.op == "RestoreV2"]
    path = function.signature.input_arg[0].name
    if (
        call.op != "StatefulPartitionedCall"
        or "api_implements" in function.attr  # The optimiser could call it in another's place.
        or f"{call.input[0]}:0" != saver.filename_tensor_name
        or sum(function.signature.name in _callees(node) for node in nodes) != 1
        or reads != [n for n in function.node_def if n.op == "RestoreV2" and n.input[0] == path]
    ):
        raise UnsafeError("could read other files than its own weights")


@functools.cache
def _is_harmless(op: str) -> bool:
    if op in _HARMLESS:
        return True
    try:
        definition = tf.Graph().op_def_for_type(op)
    except (tf.errors.NotFoundError, RuntimeError):  # This TensorFlow has no such operation.
        return False
    texts = {a.name for a in definition.attr if "string" in a.type and not a.allowed_values.list.s}
    return not (
        definition.is_stateful
        or any(arg.type == tf.string.as_datatype_enum for arg in definition.input_arg)
        or texts - _CHOICES
    )


def _callees(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func.name
        yield from (function.name for function in value.list.func)


def _forces_xla(part: Any) -> bool:
    return "_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b
