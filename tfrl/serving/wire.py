"""The few fields of TF Serving's messages that a client needs, and tensors in them.

The makers' generated modules import all of TensorFlow, and are an extra that exporting should not
need. These have the same numbers, so the same bytes; the tests hold them to the makers' own.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is (name, number, type); a type in a list repeats. A map is sent as repeated entries.
_MESSAGES: dict[str, list[tuple[str, int, Any]]] = {
    "Dim": [("size", 1, "int64")],
    "Shape": [("dim", 2, ["Dim"])],
    "Tensor": [
        ("dtype", 1, "int32"),
        ("tensor_shape", 2, "Shape"),
        ("tensor_content", 4, "bytes"),
        ("float_val", 5, ["float"]),
        ("int_val", 7, ["int32"]),
        ("string_val", 8, ["bytes"]),
        ("int64_val", 10, ["int64"]),
        ("bool_val", 11, ["bool"]),
    ],
    "Entry": [("key", 1, "string"), ("value", 2, "Tensor")],
    "Version": [("value", 1, "int64")],
    "ModelSpec": [
        ("name", 1, "string"),
        ("version", 2, "Version"),
        ("signature_name", 3, "string"),
        ("version_label", 4, "string"),
    ],
    "PredictRequest": [("model_spec", 1, "ModelSpec"), ("inputs", 2, ["Entry"])],
    "PredictResponse": [("outputs", 1, ["Entry"])],
    "MetadataRequest": [("model_spec", 1, "ModelSpec"), ("metadata_field", 2, ["string"])],
    "MetadataResponse": [("model_spec", 1, "ModelSpec")],
    "PredictLog": [("request", 1, "PredictRequest")],
    "PredictionLog": [("predict_log", 6, "PredictLog")],
}
# TensorFlow's number for each type, and the field that lists its values.
_TYPES: dict[np.dtype, tuple[int, str]] = {
    np.dtype(np.float32): (1, "float_val"),
    np.dtype(np.int32): (3, "int_val"),
    np.dtype(np.uint8): (4, "int_val"),
    np.dtype(np.int16): (5, "int_val"),
    np.dtype(np.int8): (6, "int_val"),
    np.dtype(object): (7, "string_val"),
    np.dtype(np.int64): (9, "int64_val"),
    np.dtype(bool): (10, "bool_val"),
}
DTYPES = {number: dtype for dtype, (number, _) in _TYPES.items()}


def _classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="wire.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, number, kind in fields:
            field = described.field.add(name=name, number=number, label=kinds.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = kinds.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


MESSAGES = _classes()


def predict_request(spec: Mapping[str, Any], inputs: Mapping[str, np.ndarray]) -> Any:
    request = MESSAGES["PredictRequest"](model_spec=spec)
    for name, array in inputs.items():
        write_tensor(request.inputs.add(key=name).value, array, listed=False)
    return request


def write_tensor(tensor: Any, array: np.ndarray, *, listed: bool) -> None:
    """Fills a TensorProto: with raw bytes, which is quick, or a list, as TF Serving answers."""
    tensor.dtype, field = _TYPES[array.dtype]
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if listed:
        getattr(tensor, field).extend(array.ravel().tolist())
    else:
        tensor.tensor_content = array.tobytes()


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in tensor.tensor_shape.dim)


def read_tensor(tensor: Any) -> np.ndarray:
    """A TensorProto's values. As in TensorFlow, a short list is filled out with its last one."""
    dtype, shape = DTYPES[tensor.dtype], shape_of(tensor)
    if content := tensor.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape).copy()
    values = np.array(getattr(tensor, _TYPES[dtype][1])[:] or [0], dtype)
    if missing := max(math.prod(shape) - len(values), 0):
        values = np.pad(values, (0, missing), "edge")
    return values.reshape(shape)
