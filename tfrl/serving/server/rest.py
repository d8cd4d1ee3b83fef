"""TF Serving's REST calls: status, metadata, and Predict in rows or columns."""

import asyncio
import functools
import json
import math
import re
import reprlib
from typing import Any

import numpy as np
from aiohttp import web
from google.protobuf import json_format
from grpc import StatusCode
from tensorflow_serving.apis import get_model_metadata_pb2

from tfrl.serving.server import metrics
from tfrl.serving.server.models import Models, Refusal, Signature, no_labels

_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>\d{1,19})|/labels/(?P<label>[^/:]+))?"
    r"(?P<call>:predict|/metadata|)",
    re.ASCII,
)
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.NOT_FOUND: 404,
}
_QUICK_BYTES = 1 << 16  # A smaller request takes less time than handing it to a thread.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


def application(models: Models, max_bytes: int) -> web.Application:
    async def handle(request: web.Request) -> web.Response:
        try:
            if (request.content_length or 0) > max_bytes:
                raise web.HTTPRequestEntityTooLarge(max_bytes, request.content_length or 0)
            body = await request.read()
            answer = functools.partial(_answer, models, request.method, request.path, body)
            quick = len(body) < _QUICK_BYTES
            return web.json_response(text=answer() if quick else await asyncio.to_thread(answer))
        except Refusal as refusal:
            status, message = _STATUSES.get(refusal.code, 500), refusal.message
        except web.HTTPRequestEntityTooLarge:
            status, message = 413, f"The request is larger than the limit of {max_bytes} bytes."
        except (web.RequestPayloadError, ConnectionError) as error:
            status, message = 400, f"The request's body cannot be read: {error}"
        return web.json_response({"error": message}, status=status)

    async def measure(request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=models.metrics_text(), headers={"Content-Type": kind})

    app = web.Application(client_max_size=max_bytes)
    app.router.add_get(metrics.PATH, measure)
    app.router.add_route("*", "/{path:.*}", handle)
    return app


def _answer(models: Models, method: str, path: str, body: bytes) -> str:
    match = _PATH.fullmatch(path)
    if not match or method != ("POST" if match["call"] == ":predict" else "GET"):
        raise Refusal(f"Malformed request: {method} {path[:200]}")
    if match["label"]:
        raise no_labels(match["label"])
    name, version = match["name"], int(match["version"]) if match["version"] else None
    if match["call"] == ":predict":
        with models.metrics.request("rest"):
            request = _parse(body)
            signature = models.signature(name, version, request.get("signature_name", ""))
            answer = _predict(models, signature, request)
            return json.dumps(answer, separators=(",", ":"), default=bytes.decode)
    if not match["call"]:
        return json.dumps(_plain(models.status(name, version)), indent=1)
    metadata, signatures = models.metadata(name, version), get_model_metadata_pb2.SignatureDefMap()
    metadata.metadata["signature_def"].Unpack(signatures)
    spec = _plain(metadata.model_spec)
    return json.dumps({"model_spec": spec, "metadata": {"signature_def": _plain(signatures)}})


def _plain(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _parse(body: bytes) -> dict[str, Any]:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise Refusal("The body must be an object with exactly one of 'instances' and 'inputs'.")
    if not isinstance(request.get("signature_name", ""), str):
        raise Refusal("'signature_name' must be a string.")
    return request


def _predict(models: Models, signature: Signature, request: dict[str, Any]) -> dict[str, Any]:
    """A signature's only required input needs no name, and its only output gets none."""

    def named(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            if len(signature.required) > 1:
                raise Refusal(f"Give an object with the inputs {sorted(signature.required)}.")
            value = dict.fromkeys(signature.required, value)
        signature.require_inputs(value)
        return value

    def unnamed(outputs: dict[str, Any]) -> Any:
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    if "inputs" in request:
        columns = named(request["inputs"])
    elif isinstance(request["instances"], list) and request["instances"]:
        rows = [named(row) for row in request["instances"]]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise Refusal("Every row of 'instances' must hold the same inputs.")
        columns = {name: [row[name] for row in rows] for name in rows[0]}
    else:
        raise Refusal("'instances' must be a list of at least one row.")
    inputs = {name: _array(name, x, signature.dtypes[name]) for name, x in columns.items()}
    signature.require_shapes({name: x.shape for name, x in inputs.items()}, math.inf)
    outputs = {name: x.tolist() for name, x in models.run(signature, inputs).items()}
    if "inputs" in request:
        return {"outputs": unnamed(outputs)}
    answers = (dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True))
    return {"predictions": [unnamed(answer) for answer in answers]}


def _array(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """As strict as TF Serving: 1 is not true, and 1.0 is not a whole number."""
    try:
        items = np.array(value, object)
        flat, allowed = items.ravel().tolist(), _JSON_TYPES[dtype.kind]
        if set(map(type, flat)) <= allowed:
            with np.errstate(over="ignore"):
                return np.array(flat, dtype).reshape(items.shape)
    except (ValueError, OverflowError) as error:
        raise Refusal(f"`{name}` is not a tensor of {dtype}: {error}") from None
    wrong = next(item for item in flat if type(item) not in allowed)
    if isinstance(wrong, list):
        raise Refusal(f"`{name}` is ragged: its lists must have equal sizes.")
    raise Refusal(f"`{name}` holds {reprlib.repr(wrong)}, which is not of type {dtype}.")
