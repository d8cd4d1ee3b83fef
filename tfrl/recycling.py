"""Lets a function take over the machine code of an equal one that is no longer in use.

TensorFlow keeps what XLA compiled until the process ends, under the function's name, and every
trace has a new name. So each build of one config would cost tens of megabytes for good. A trace
that takes the name of an equal one finds its code there. Weights are arguments, and are not shared.
"""

import collections
import copy
import hashlib
import threading
from typing import Any

_names: dict[str, list[bytes]] = collections.defaultdict(list)  # By digest.
_lock = threading.Lock()
# These name other things, differently in each trace, and change no result.
_LABELS = {"_user_specified_name", "_gradient_op_type", "_class"}


def recycle(concrete: Any) -> None:
    """Call it before the concrete function first runs. It uses TensorFlow's private names."""
    from tensorflow.python.eager.polymorphic_function import atomic_function

    own = concrete.inference_fn
    context, taken = own._bound_context, atomic_function.RUNTIME_FUNCTION_REFS
    digest = _digest(own.definition, context)
    with _lock:
        names = _names[digest]
        name = next((x for x in names if (context.function_scope_id, x) not in taken), None)
        if name is None:
            names.append(own.name)
            return
        definition = copy.deepcopy(own.definition)
        definition.signature.name = name
        context.add_function_def(definition)
        concrete._inference_function = atomic_function.AtomicFunction(
            name, context, own.function_type, [own], own.call_options
        )


def _digest(definition: Any, context: Any) -> str:
    """Of all that a `FunctionDef` computes, constants and inner functions included, but no name."""
    signature = definition.signature
    places = {x.name: i for i, x in enumerate([*signature.input_arg, *definition.node_def])}

    def source(text: str) -> tuple[bool, int, str]:
        """From `node:output:index`, an argument's name, or `^node` for one that must run first."""
        name, _, output = text.removeprefix("^").partition(":")
        return text.startswith("^"), places[name], output

    def callee(name: str) -> str:
        is_function = context.has_function(name)
        return _digest(context.get_function_def(name), context) if is_function else name

    def value(attr: Any) -> Any:
        if functions := [attr.func] if attr.HasField("func") else attr.list.func:
            return [(callee(f.name), values(f.attr)) for f in functions]
        return hashlib.sha256(attr.SerializeToString(deterministic=True)).digest()

    def values(attrs: Any) -> list[Any]:
        return [(key, value(attrs[key])) for key in sorted(attrs) if key not in _LABELS]

    def node(each: Any) -> Any:
        inputs = [source(text) for text in each.input]
        data, waits = [x for x in inputs if not x[0]], sorted(x for x in inputs if x[0])
        return callee(each.op), each.device, data, waits, values(each.attr)

    parts = [
        values(definition.attr),
        [(x.type, values(definition.arg_attr[i].attr)) for i, x in enumerate(signature.input_arg)],
        [node(each) for each in definition.node_def],
        [source(definition.ret[x.name]) for x in signature.output_arg],
        sorted(map(source, definition.control_ret.values())),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
