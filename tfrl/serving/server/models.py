"""The versions being served, and the calls that REST and gRPC share."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from tfrl.base import files
from tfrl.base.errors import CheckpointError, DataError, Error
from tfrl.serving import layout, origin, probes, wire
from tfrl.serving.saved_model import SavedModel
from tfrl.serving.server.metrics import Metrics
from tfrl.specs.description import Description

MAX_ROWS = 16_384
_log = logging.getLogger("tfrl")


@dataclasses.dataclass
class Refusal(Exception):
    message: str
    code: StatusCode = StatusCode.INVALID_ARGUMENT


class Signature:
    """One signature of one version. It stays usable if that version is unloaded meanwhile."""

    def __init__(self, model: SavedModel, about: Description, version: int, name: str) -> None:
        self.version, self.name, self._model, self._about = version, name, model, about
        infos = model.signatures[name].inputs
        self.dtypes = {key: wire.DTYPES[info.dtype] for key, info in infos.items()}
        self.required = self.dtypes.keys() - set(model.signatures[name].defaults)
        self._shapes = {key: wire.shape_of(info)[1:] for key, info in infos.items()}

    def require_inputs(self, names: Iterable[str]) -> None:
        given = set(names)
        missing, unknown = sorted(self.required - given), sorted(given - self.dtypes.keys())
        if missing or unknown:
            problem = f"Missing inputs: {missing}" if missing else f"Unknown inputs: {unknown}"
            raise Refusal(f"{problem[:500]}. `{self.name}` takes {sorted(self.dtypes)}.")

    def require_shapes(self, shapes: Mapping[str, tuple[int, ...]], max_bytes: float) -> None:
        for name, shape in shapes.items():
            if not shape or shape[1:] != self._shapes[name]:
                wanted = ", ".join(map(str, ["batch", *self._shapes[name]]))
                raise Refusal(f"`{name}` has shape {list(shape[:32])}, but must be [{wanted}].")
        rows = {name: shape[0] for name, shape in shapes.items()}
        if len(set(rows.values())) > 1:
            raise Refusal(f"Every input needs the same number of rows, but they have {rows}.")
        if not 1 <= max(rows.values()) <= MAX_ROWS:
            raise Refusal(f"A request takes 1 to {MAX_ROWS} rows, not {max(rows.values())}.")
        size = sum(math.prod(shape) * self.dtypes[name].itemsize for name, shape in shapes.items())
        if size > max_bytes:
            message = f"The inputs would fill {size} bytes, and the limit is {max_bytes}."
            raise Refusal(message, StatusCode.RESOURCE_EXHAUSTED)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self.name != "describe":
            self._require_values(inputs)
        try:
            outputs = self._model(self.name, inputs)
        except tf.errors.OpError as error:
            code = next(code for code in StatusCode if code.value[0] == error.error_code)
            raise Refusal(error.message[:1000], code) from None
        for name, array in outputs.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise Refusal(f"The inputs are too large for the model: `{name}` would hold NaN.")
        return outputs

    def _require_values(self, inputs: Mapping[str, np.ndarray]) -> None:
        """The graph would answer whatever they are. A first step's past may be anything."""
        task = self._about.task
        applied = {f"prev_{field.name}": field for field in task.action.fields}
        fields = {field.name: field for field in task.obs.fields} | applied
        for name, array in inputs.items():
            if name in ("state", "reward", *applied) and "is_first" in inputs:
                array = array[~inputs["is_first"]]
            if (bad := ~np.isfinite(array)).any():
                raise Refusal(f"`{name}` holds {array[bad][0]}, which is not a finite float32.")
            if name in fields and (bad := fields[name].invalid(array)).any():
                space = fields[name].space
                raise Refusal(f"`{name}` holds {array[bad][0]}, which is outside {space}.")
        try:
            obs = [inputs[field.name] for field in task.obs.fields]
            task.check(obs, may_wait=self._about.role is not None)  # For the action mask.
        except DataError as error:
            raise Refusal(str(error)) from None


@dataclasses.dataclass(frozen=True)
class _Version:
    stamp: object  # Changes when its files do: one that did not load is then tried again.
    signatures: dict[str, Signature]  # Empty if it did not load.
    metadata: Any = None
    error: str = ""


class Models:
    """The newest `num_versions` that load, of one model. Any thread may call it."""

    def __init__(self, name: str, base: Path, num_versions: int) -> None:
        self.name, self._base, self._num_versions = name, base, num_versions
        self._versions: dict[int, _Version] = {}  # Newest first. Replaced whole, never changed.
        self.metrics = Metrics(name)

    def run(self, signature: Signature, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = signature.run(inputs)
        self.metrics.decided(signature.version, len(outputs.get("next_state", ())))
        return outputs

    def metrics_text(self) -> bytes:
        return self.metrics.text({number: not x.error for number, x in self._versions.items()})

    def refresh(self) -> None:
        """Catches up with the directory. What is being served stays until its successor is warm."""
        before, after = self._versions, dict[int, _Version]()
        for path in reversed(files.numbered(self._base)):
            if sum(not version.error for version in after.values()) == self._num_versions:
                break
            if (number := int(path.name)) >= 2**63:  # Too large for the protocol.
                continue
            if number in before and not before[number].error:  # It no longer needs its files.
                after[number] = before[number]
                continue
            with contextlib.suppress(FileNotFoundError):  # Being copied or deleted.
                stamp = sorted((p, (s := p.stat()).st_size, s.st_mtime_ns) for p in path.rglob("*"))
                known = number in before and before[number].stamp == stamp
                after[number] = before[number] if known else self._load(path, stamp)
        self._versions = after

    def _load(self, path: Path, stamp: object) -> _Version:
        number = int(path.name)
        try:
            about = layout.read(path)
            with layout.reading(path):
                model, rng = SavedModel(path), np.random.default_rng(0)
                for name in probes.SIGNATURES:
                    model(name, probes.first_step(about, name, 1, rng))
                metadata = get_model_metadata_pb2.GetModelMetadataResponse(
                    model_spec={"name": self.name, "version": {"value": number}}
                )
                definitions = get_model_metadata_pb2.SignatureDefMap(signature_def=model.signatures)
                metadata.metadata["signature_def"].Pack(definitions)
                signatures = {
                    name: Signature(model, about, number, name) for name in model.signatures
                }
        except Error as error:  # Perhaps still being copied: it is tried again when it changes.
            _log.warning("Version %d is not served. %s", number, error)
            return _Version(stamp, {}, error=str(error))
        _log.info("Loaded version %d, %s.", number, ascii(origin.in_words(about.origin))[1:-1])
        layout.mention_wrappers(about, path)
        return _Version(stamp, signatures, metadata)

    def require_any(self) -> None:
        if all(version.error for version in self._versions.values()):
            raise CheckpointError(f"{self._base} holds no version that can be served.")

    def status(self, name: str, number: int | None) -> Any:
        response = get_model_status_pb2.GetModelStatusResponse()
        for found, version in self._versions.items() if name == self.name else ():
            if number in (None, found):
                response.model_version_status.add(
                    version=found,
                    state="END" if version.error else "AVAILABLE",
                    status={
                        "error_code": "DATA_LOSS" if version.error else "OK",
                        "error_message": version.error,
                    },
                )
        if not response.model_version_status:
            which = "any versions" if number is None else f"version {number}"
            raise Refusal(f"Could not find {which} of model {name[:200]}", StatusCode.NOT_FOUND)
        return response

    def metadata(self, name: str, number: int | None) -> Any:
        return self._find(name, number).metadata

    def signature(self, name: str, number: int | None, signature: str) -> Signature:
        signatures = self._find(name, number).signatures
        if (signature := signature or "serving_default") not in signatures:
            message = f"There is no signature {signature[:200]!r}; choose from {list(signatures)}."
            raise Refusal(message, StatusCode.FAILED_PRECONDITION)
        return signatures[signature]

    def _find(self, name: str, number: int | None) -> _Version:
        for found, version in self._versions.items() if name == self.name else ():
            if number in (None, found) and not version.error:
                return version
        which = f"Latest({name[:200]})" if number is None else f"Specific({name[:200]}, {number})"
        raise Refusal(f"Servable not found for request: {which}", StatusCode.NOT_FOUND)


def no_labels(label: str) -> Refusal:
    return Refusal(f"Unrecognized servable version label: {label[:200]}. Ask for a version number.")
