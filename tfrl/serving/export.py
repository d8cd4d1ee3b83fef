"""Writes a network as a SavedModel, LiteRT or ONNX, checks the result, and publishes it."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError, import_extra
from tfrl.configs.common import Config
from tfrl.models.actor import Actor
from tfrl.ops.compiling import Tensors
from tfrl.serving import graph_inputs, layout, origin, probes, runtimes, saved_model, vetting, wire
from tfrl.serving.live import live_policy
from tfrl.serving.signatures import signatures
from tfrl.specs.description import Description
from tfrl.specs.roles import Role

_ONNX_OPSET = 17


def export_network(
    network: Actor,
    config: Config,
    export_dir: str | Path,
    format: str = "saved_model",
    role: Role | None = None,
    force: bool = False,
    trained: origin.Trained | None = None,
) -> Path:
    """Adds the next numbered version to `export_dir`. It appears whole and right, or not at all."""
    base = Path(export_dir).expanduser()
    layout.require_room(base, format)
    layout.require_team_room(base, [], format)
    if not force:
        layout.require_same_spaces(base, network.task, config)
    live = live_policy(network, config.replace(xla=False), role)  # A few steps would not repay XLA.
    about = dataclasses.replace(live.description, weights_digest=_digest(network))
    with files.writing(f"the export {base}"), layout.drafting(base) as draft:
        about = origin.add(draft, base, about, config, trained) if trained else about
        with _explaining(format):
            if format == "saved_model":
                _write_for_servers(network, about, draft, _reads_only_obs(network, config))
            else:
                _CONVERTERS[format](network, draft)
            layout.seal(draft, about)
            exported = runtimes.load(draft)
            with tf.device("/CPU:0"):  # A GPU's TensorFloat-32 rounds by more than the tolerance.
                problem = probes.difference(about, live.run, exported.run, config.context_steps)
        if problem:
            raise CheckpointError(f"Nothing was exported to {base}: {problem}.")
        version = layout.publish(draft, base)
    layout.mention_wrappers(about, version)
    return version


def export_team(
    actors: Mapping[Role, Actor],
    config: Config,
    export_dir: str | Path,
    format: str,
    force: bool,
    trained: origin.Trained,
) -> Path:
    """Adds a version to each policy's own directory in `export_dir`, which it gives."""
    base = Path(export_dir).expanduser()
    layout.require_team_room(base, [role.name for role in actors], format)
    for role, actor in () if force else actors.items():  # All of the team, or none of it.
        layout.require_same_spaces(base / role.name, actor.task, config)
    for role, actor in actors.items():
        export_network(actor, config, base / role.name, format, role, force, trained)
    return base


def _digest(network: Actor) -> str:
    digest = hashlib.sha256()
    for variable in network.weights:
        digest.update(variable.numpy().tobytes())
    return digest.hexdigest()


def _reads_only_obs(network: Actor, config: Config) -> bool:
    has_state = network.state_size > network.task.action_size
    return not (config.model.has_memory or has_state or network.extra_inputs)


@contextlib.contextmanager
def _explaining(format: str) -> Iterator[None]:
    """Converters and runtimes each have their own errors for an operation that they lack."""
    try:
        yield
    except (ConfigError, OSError):
        raise
    except vetting.UnsafeError as error:
        raise CheckpointError(f"Nothing was exported: the model's graph {error}.") from None
    except Exception as error:
        raise CheckpointError(
            f"Nothing was exported: writing the model as {format} failed. {str(error)[-1000:]}"
        ) from error


def _write_for_servers(network: Actor, about: Description, draft: Path, obs_only: bool) -> None:
    text, table = about.to_text(), signatures(network)
    functions = {name: graph_inputs.function(*signature) for name, signature in table.items()}
    functions["describe"] = graph_inputs.function(
        lambda inputs: {"description": tf.fill(tf.shape(inputs["request"]), text)},
        {"request": tf.TensorSpec([None], tf.bool, "request")},
    )
    if obs_only:
        functions |= _obs_only_functions(about, *table["serving_default"])
    _write_saved_model(functions, draft)
    _write_warm_up(about, draft, obs_only)


def _obs_only_functions(
    about: Description, run: Callable[[Tensors], Tensors], specs: graph_inputs.Specs
) -> dict[str, Any]:
    """A signature that takes observations alone, and a default one whose other inputs are optional.

    Both, because TF Serving fills in a missing input only over gRPC and without batching.
    """
    obs_specs = {field.name: specs[field.name] for field in about.task.obs.fields}
    unread = {name: spec for name, spec in specs.items() if name not in obs_specs}

    def act(inputs: Tensors) -> Tensors:
        rows = tf.shape(inputs[next(iter(obs_specs))])[0]
        return run(inputs | graph_inputs.blanks(unread, rows))

    absent = tuple(graph_inputs.blanks(unread, 0).values())

    def call(obs: tuple[tf.Tensor, ...], rest: tuple[tf.Tensor, ...] = absent) -> Tensors:
        inputs = dict(zip([*obs_specs, *unread], [*obs, *rest], strict=True))
        return act(graph_inputs.checked(inputs, specs, optional=unread))

    both = [tuple(obs_specs.values()), tuple(unread.values())]
    return {
        "serving_default": tf.function(call, both, autograph=False),
        probes.OBS_ONLY: graph_inputs.function(act, obs_specs),
    }


def _write_saved_model(functions: dict[str, Any], draft: Path) -> None:
    used = (v for f in functions.values() for v in f.get_concrete_function().variables)
    module = tf.Module()  # Not the network: this holds only the variables that acting reads.
    module.used = list({id(v): v for v in used}.values())
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(draft), functions, options)
    vetting.safe_graph(saved_model.read_meta_graph(draft), functions)


def _write_warm_up(about: Description, draft: Path, obs_only: bool) -> None:
    """A request for each signature: TF Serving optimises one's graph when it is first called."""
    rng = np.random.default_rng(0)
    requests = {name: probes.first_step(about, name, 1, rng) for name in probes.SIGNATURES}
    requests["describe"] = {"request": np.ones(1, bool)}
    if obs_only:
        requests[probes.OBS_ONLY] = {
            f.name: requests["sample"][f.name] for f in about.task.obs.fields
        }
    (draft / layout.WARM_UP).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(draft / layout.WARM_UP)) as writer:
        for name, inputs in requests.items():
            request = wire.predict_request({"signature_name": name}, inputs)
            log = wire.MESSAGES["PredictionLog"](predict_log={"request": request})
            writer.write(log.SerializeToString())


def _write_litert(network: Actor, draft: Path) -> None:
    import_extra("ai_edge_litert.interpreter", "edge")
    source = draft.with_name("source")
    _write_saved_model(
        {name: graph_inputs.function(*x) for name, x in signatures(network).items()}, source
    )
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source), list(probes.SIGNATURES))
    (draft / layout.MODEL_FILES["litert"]).write_bytes(converter.convert())


def _write_onnx(network: Actor, draft: Path) -> None:
    import_extra("onnxruntime", "edge")
    convert = import_extra("tf2onnx.convert", "edge")
    handlers: dict[str, Any] = {"SelectV2": (_where, []), "Erfc": (_erfc, [])}
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    for name, (run, specs) in signatures(network).items():
        model, _ = convert.from_function(
            graph_inputs.function(run, specs),
            list(specs.values()),
            _ONNX_OPSET,
            custom_op_handlers=handlers,
        )
        (draft / runtimes.ONNX_FILES[name]).write_bytes(model.SerializeToString())


def _where(graph: Any, node: Any, name: str, args: Any) -> None:
    """tf2onnx would multiply by the condition, which lets NaN through from the other branch."""
    node.type = "Where"


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """GELU uses it, and ONNX has only `Erf`."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


_CONVERTERS = {"litert": _write_litert, "onnx": _write_onnx}
