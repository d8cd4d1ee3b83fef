"""An export of any format as a `Policy`. LiteRT and ONNX need only their own runtimes."""

import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tfrl.base.errors import import_extra
from tfrl.serving import layout, probes
from tfrl.serving.policy import Policy, Run

ONNX_FILES = {
    "serving_default": layout.MODEL_FILES["onnx"],
    "sample": "model_sample.onnx",
    "override": "model_override.onnx",
}


def load(version: Path) -> Policy:
    """Checks one version of an export, loads it, and takes a step to warm it up."""
    about = layout.read(version)
    with layout.reading(version):
        run = _RUNTIMES[layout.format_of(version) or ""](version)
        inputs = probes.first_step(about, "serving_default", 1, np.random.default_rng(0))
        shapes = {name: x.shape[1:] for name, x in run("serving_default", inputs).items()}
        described = {field.name: field.shape for field in about.task.action.fields}
        if shapes != described | {"next_state": (about.state_size,)}:
            raise ValueError(f"its outputs, {shapes}, are not those of {layout.DESCRIPTION}.")
    policy = Policy(about, run, getattr(run, "graph", None))
    policy.version = (
        int(version.name) if version.name.isdecimal() and len(version.name) < 19 else None
    )
    return policy


def _saved_model(version: Path) -> Run:
    from tfrl.serving.saved_model import SavedModel  # Imports TensorFlow.

    return SavedModel(version)


def _litert(version: Path) -> Run:
    litert = import_extra("ai_edge_litert.interpreter", "edge")
    model = (version / layout.MODEL_FILES["litert"]).read_bytes()
    interpreter = litert.Interpreter(model_content=model)
    runners = {name: interpreter.get_signature_runner(name) for name in probes.SIGNATURES}
    lock = threading.Lock()  # An interpreter has one set of buffers.

    def run(signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with lock:
            return runners[signature](**inputs)

    return run


def _onnx(version: Path) -> Run:
    onnxruntime = import_extra("onnxruntime", "edge")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle between steps.
    sessions = {
        name: onnxruntime.InferenceSession(version / file, options, ["CPUExecutionProvider"])
        for name, file in ONNX_FILES.items()
    }
    outputs = {name: [x.name for x in session.get_outputs()] for name, session in sessions.items()}

    def run(signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(outputs[signature], sessions[signature].run(None, inputs), strict=True))

    return run


_RUNTIMES = {"saved_model": _saved_model, "litert": _litert, "onnx": _onnx}
