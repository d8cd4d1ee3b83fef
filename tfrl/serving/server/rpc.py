"""TF Serving's gRPC calls: status, metadata and Predict."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import (
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tfrl.serving import wire
from tfrl.serving.server.models import Models, Refusal, no_labels


def server(models: Models, max_bytes: int) -> Any:
    options = [
        ("grpc.max_receive_message_length", max_bytes),
        ("grpc.so_reuseport", 0),  # A port in use is an error, not a share of another's clients.
    ]
    result, service = (
        grpc.server(ThreadPoolExecutor(4), options=options),
        _Service(models, max_bytes),
    )
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, result)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(service, result)
    return result


class _Service(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self, models: Models, max_bytes: int) -> None:
        self._models, self._max_bytes = models, max_bytes

    def GetModelStatus(self, request: Any, context: Any) -> Any:
        with _refusing(context):
            return self._models.status(*_which(request.model_spec))

    def GetModelMetadata(self, request: Any, context: Any) -> Any:
        with _refusing(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise Refusal("`metadata_field` must be ['signature_def'].")
            return self._models.metadata(*_which(request.model_spec))

    def Predict(self, request: Any, context: Any) -> Any:
        with _refusing(context), self._models.metrics.request("grpc"):
            spec, tensors = request.model_spec, dict(request.inputs)
            signature = self._models.signature(*_which(spec), spec.signature_name)
            signature.require_inputs(tensors)
            # Before reading them: a few bytes can stand for a huge tensor of one value.
            shapes = {name: wire.shape_of(tensor) for name, tensor in tensors.items()}
            signature.require_shapes(shapes, self._max_bytes)
            outputs = self._models.run(
                signature,
                {name: _array(name, x, signature.dtypes[name]) for name, x in tensors.items()},
            )
            response = predict_pb2.PredictResponse(
                model_spec={
                    "name": spec.name,
                    "version": {"value": signature.version},
                    "signature_name": signature.name,
                }
            )
            for name in set(request.output_filter or outputs):
                if name not in outputs:
                    raise Refusal(f"There is no output {name[:200]!r}; there are {list(outputs)}.")
                wire.write_tensor(response.outputs[name], outputs[name], listed=True)
            return response


@contextlib.contextmanager
def _refusing(context: Any) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        context.abort(refusal.code, refusal.message)


def _which(spec: Any) -> tuple[str, int | None]:
    if not spec.name:
        raise Refusal("Missing ModelSpec: give the model's name.")
    if spec.HasField("version_label"):
        raise no_labels(spec.version_label)
    return spec.name, spec.version.value if spec.HasField("version") else None


def _array(name: str, tensor: Any, dtype: np.dtype) -> np.ndarray:
    wanted = tf.as_dtype(dtype).as_datatype_enum
    if tensor.dtype != wanted:
        raise Refusal(f"`{name}` must be {dtype} (DataType {wanted}), not DataType {tensor.dtype}.")
    try:
        return wire.read_tensor(tensor)
    except (ValueError, OverflowError) as error:
        raise Refusal(f"The values of `{name}` do not fit its shape and type: {error}") from None
