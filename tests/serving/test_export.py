import dataclasses
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import context

import tfrl
from tests.serving import models
from tfrl.configs.models import CustomConfig
from tfrl.serving import layout, probes, runtimes
from tfrl.serving.export import export_network
from tfrl.serving.saved_model import read_meta_graph
from tfrl.serving.signatures import signatures
from tfrl.specs.task import Task

slow = pytest.mark.slow
MARKS = {("gtrxl", "saved_model"): ()} | dict.fromkeys(
    [("gtrxl", "litert"), ("gtrxl", "onnx")]
    + [(name, "saved_model") for name in models.NAMES if name != "gtrxl"],
    slow,
)
EXPORTS = [
    pytest.param(name, format, marks=MARKS.get((name, format), pytest.mark.thorough))
    for name in models.NAMES
    for format in layout.MODEL_FILES
]
SAVED_MODELS = [pytest.param(n, marks=() if n == "gtrxl" else slow) for n in models.NAMES]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert found[name].dtype == x.dtype
        np.testing.assert_allclose(found[name], x, atol=2e-4, rtol=1e-4, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), EXPORTS)
def test_an_export_plays_episodes_as_the_live_policy_does(exported, name, format):
    export = exported(name, format)
    for explore in (False, True):
        expected = models.episode(export.live, export.config, 1, explore=explore)
        assert expected[:, 0].std() > 0, "a constant policy would prove nothing"
        found = models.episode(export.policy, export.config, 1, explore=explore)
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("name", "format"), EXPORTS)
def test_rows_never_mix_and_a_first_step_ignores_the_past(exported, name, format):
    policy, rng = exported(name, format).policy, np.random.default_rng(0)
    about = policy.description
    for signature in probes.SIGNATURES:
        state = np.zeros((16, about.state_size), np.float32)
        for step in range(7):  # Leaves rows at different points of different episodes.
            inputs = probes.first_step(about, signature, 16, rng)
            inputs |= {"state": state, "is_first": (rng.random(16) < 0.3) | (step == 0)}
            whole = policy.run(signature, inputs)
            state = whole["next_state"]
        for rows in [slice(5, 8), *(slice(i, i + 1) for i in range(16))]:
            part = policy.run(signature, {key: x[rows] for key, x in inputs.items()})
            assert_same(part, {key: x[rows] for key, x in whole.items()})
        for garbage in (np.nan, np.inf, -1e30):
            dirty = {key: x.copy() for key, x in inputs.items()}
            for key, x in dirty.items():
                if key in ("state", "reward") or key.startswith("prev_"):
                    x[inputs["is_first"]] = garbage if x.dtype.kind == "f" else 99
            assert_same(policy.run(signature, dirty), whole)


@pytest.mark.parametrize("name", SAVED_MODELS)
def test_a_saved_model_holds_only_what_a_server_can_run(exported, name):
    export = exported(name)
    meta = read_meta_graph(export.path)
    assert set(meta.signature_def) == {*models.signatures_of(name), "__saved_model_init_op"}
    functions = [f for f in meta.graph_def.library.function if "_traced_" not in f.signature.name]
    nodes = [node for function in functions for node in function.node_def]
    assert not [x for x in (*nodes, *functions) if x.attr["_XlaMustCompile"].b]
    assert not [node.name for node in nodes if node.device]
    words = ("PyFunc", "Cudnn", "Xla", "Random", "Rng", "Assign")
    assert not [node.op for node in nodes if any(word in node.op for word in words)]
    for key in models.signatures_of(name):
        signature = meta.signature_def[key]
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            assert info.tensor_shape.dim[0].size == -1


@pytest.mark.parametrize("name", SAVED_MODELS)
def test_the_graph_refuses_every_wrong_shape(exported, name):
    export = exported(name)
    meta, rng = read_meta_graph(export.path), np.random.default_rng(0)
    for signature in models.signatures_of(name):
        values = probes.first_step(export.policy.description, signature, 2, rng)
        values["request"] = np.ones(2, bool)
        good = {key: values[key] for key in meta.signature_def[signature].inputs}
        for key, x in good.items():
            wrong = [x[..., None], x[0, ...]]
            wrong += [np.concatenate([x, x], -1), x[..., :0]] if x.ndim > 1 else []
            wrong += [x[:1], np.concatenate([x, x])] if len(good) > 1 else []
            for value in wrong:
                with pytest.raises(tf.errors.InvalidArgumentError, match="must have shape"):
                    export.policy.run(signature, good | {key: value})


@pytest.mark.thorough
@slow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_edge_runtimes_refuse_a_wrong_width_and_uneven_rows(exported, format):
    for name, key, shape in [("mlp", "obs", (2, 4)), ("gtrxl", "is_first", (1,))]:
        policy, rng = tfrl.load_policy(exported(name, format).path), np.random.default_rng(0)
        good = probes.first_step(policy.description, "serving_default", 2, rng)
        with pytest.raises(Exception, match=r"(?i)reshape|invalid dimensions"):
            policy.run("serving_default", good | {key: np.zeros(shape, good[key].dtype)})


@pytest.mark.thorough
@slow
def test_the_check_runs_the_live_policy_on_the_cpu(exported, tmp_path, monkeypatch):
    export = exported("mlp")

    def as_with_a_gpu(signature, inputs):  # Which rounds coarsely, unless the CPU is asked for.
        outputs = export.live.run(signature, inputs)
        error = 0 if "CPU:0" in context.context().device_name else 0.01
        return outputs | {"next_state": outputs["next_state"] + error}

    live = tfrl.Policy(export.live.description, as_with_a_gpu)
    assert probes.difference(live.description, live.run, export.policy.run)
    monkeypatch.setitem(export_network.__globals__, "live_policy", lambda *_: live)
    assert export_network(export.network, export.config, tmp_path) == tmp_path / "1"


@pytest.mark.thorough
@slow
def test_an_export_leaves_the_optimizer_out(tmp_path):
    config = tfrl.A2CConfig(env="CartPole-v1", seed=0, xla=False, min_iter_time_s=0)
    with config.build() as algo:
        algo.train()
        stored = tf.train.list_variables(str(algo.export(tmp_path) / "variables" / "variables"))
        assert 0 < sum(np.prod(shape) for _, shape in stored) <= algo.network.count_params()


def test_tensorflow_alone_loads_an_export_and_learns_its_contract(exported):
    path = exported("gtrxl").path
    model = tf.saved_model.load(str(path))
    texts = model.signatures["describe"](request=tf.constant([True, False]))["description"]
    assert texts.numpy().tolist() == [(path / layout.DESCRIPTION).read_bytes()] * 2
    size = json.loads(texts.numpy()[0])["state_size"]
    outputs = model.signatures["serving_default"](
        obs=tf.zeros([3, 2]),
        reward=tf.zeros(3),
        is_first=tf.ones(3, bool),
        state=tf.zeros([3, size]),
    )
    assert {key: x.shape for key, x in outputs.items()} == {"action": [3], "next_state": [3, size]}


@pytest.mark.slow
def test_sample_follows_the_distribution_and_depends_only_on_its_inputs(exported):
    export, rng = exported("gtrxl"), np.random.default_rng(0)
    one = probes.first_step(export.policy.description, "sample", 1, rng)
    inputs = {key: np.repeat(x, 20_000, 0) for key, x in one.items()}
    inputs["noise"] = rng.random(inputs["noise"].shape, np.float32)
    outputs = export.policy.run("sample", inputs)
    rows = [tf.constant(one[key])[None] for key in ("obs", "reward", "is_first")]
    head, _ = export.network.unroll([rows[0]], *rows[1:], tf.zeros([1, 1, 1]), one["state"])
    p = tf.nn.softmax(head.policy.logits).numpy().ravel()
    assert 0.03 < abs(p[0] - 0.5) < 0.49
    assert outputs["action"].mean() == pytest.approx(p[1], abs=0.015)
    np.testing.assert_allclose(np.exp(outputs["log_prob"]), p[outputs["action"]], rtol=1e-4)
    assert_same(tfrl.load_policy(export.path).run("sample", inputs), outputs)


def test_override_is_prev_action(exported):
    policy = exported("gtrxl").policy
    inputs = probes.first_step(policy.description, "override", 1, np.random.default_rng(0))
    action, state = policy.act(inputs["obs"][0])
    inputs |= {"is_first": np.array([False]), "state": state[None]}
    forced = policy.run("override", inputs | {"prev_action": np.array([1 - action])})["next_state"][
        0
    ]
    np.testing.assert_allclose(
        forced, policy.act(inputs["obs"][0], state, prev_action=1 - action)[1]
    )
    assert not np.allclose(forced, policy.act(inputs["obs"][0], state)[1])


@pytest.mark.parametrize("name", SAVED_MODELS)
def test_warm_up_records_are_the_makers_messages(exported, name):
    from tensorflow_serving.apis import prediction_log_pb2

    export, seen = exported(name), []
    specs = {key: set(specs) for key, (_, specs) in signatures(export.network).items()}
    others = {"describe": {"request"}, "obs_only": {"obs"}}
    for record in tf.data.TFRecordDataset(str(export.path / layout.WARM_UP)):
        request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
        seen.append(request.model_spec.signature_name)
        assert set(request.inputs) == (specs | others)[seen[-1]]
        export.policy.run(seen[-1], {key: tf.make_ndarray(x) for key, x in request.inputs.items()})
    assert seen == models.signatures_of(name)


def test_exporters_that_race_for_a_number_all_succeed(tmp_path, monkeypatch):
    together, numbered = threading.Barrier(4), layout.files.numbered

    def look_together(base):  # Each then wants the same number.
        found = numbered(base)
        together.wait(30)
        return found

    def export(index):
        with layout.drafting(tmp_path) as draft:
            (draft / "who").write_text(str(index))
            return layout.publish(draft, tmp_path)

    (tmp_path / "9").mkdir()
    monkeypatch.setattr(layout.files, "numbered", look_together)
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(export, range(4)))
    assert [(version / "who").read_text() for version in versions] == list("0123")
    assert {path.name for path in tmp_path.glob("[0-9]*")} == {"9", "10", "11", "12", "13"}


class Odd(keras.layers.Layer):
    """A core with one flaw."""

    def __init__(self, flaw):
        super().__init__()
        self.flaw, self.seeds = flaw, keras.random.SeedGenerator(0)

    def initial_state(self, batch_size):
        return tf.zeros([batch_size, 1])

    def call(self, inputs, is_first, state):
        if self.flaw == "xla":
            inputs = tf.function(tf.tanh, jit_compile=True)(inputs)
        if self.flaw == "python":
            inputs = tf.ensure_shape(tf.numpy_function(np.tanh, [inputs], tf.float32), inputs.shape)
        if self.flaw == "random":
            inputs += keras.random.normal((), seed=self.seeds)
        if self.flaw == "device":
            with tf.device("/CPU:0"):
                inputs = tf.tanh(inputs)
        if self.flaw == "drifts":  # Exported with a free batch size, it is another function.
            state += float(inputs.shape[1] is None)
        if self.flaw == "nan":
            state += np.nan
        return inputs, state


@pytest.mark.thorough_except("python-PyFunc", "drifts-`next_state` of `serving_default` differs")
@pytest.mark.slow
@slow
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("xla", "forces XLA"),
        ("python", "PyFunc"),
        ("random", "AssignVariableOp.*hidden state"),
        ("device", "pins"),
        ("drifts", "`next_state` of `serving_default` differs"),
        ("nan", "not finite"),
    ],
)
def test_a_model_that_would_not_serve_rightly_is_not_published(tmp_path, flaw, message):
    model = CustomConfig(name=Odd, kwargs={"flaw": flaw}, hidden=[])
    config = tfrl.PPOConfig(env=models.CART_POLE, model=model, normalize_observations=False)
    with pytest.raises(tfrl.CheckpointError, match=f"Nothing was exported.*{message}"):
        export_network(models.random_network(config), config, tmp_path / "serving/demo")
    assert not list(tmp_path.iterdir())


class Varied(Odd):
    """A core whose operations take text, or are stateful, and are harmless."""

    def call(self, inputs, is_first, state):
        x = tf.debugging.assert_all_finite(inputs[-1], "x")
        tf.debugging.assert_less(x, 1e9, "too large")
        tf.debugging.assert_near(x, x)
        tf.debugging.assert_shapes([(x, ["B", 2]), (state, ["B", 1])])
        columns = tf.transpose(x)
        columns = tf.tensor_scatter_nd_update(columns, [[0]], tf.gather_nd(columns, [[1]]))
        image = tf.image.resize(tf.einsum("ib,bj->bij", columns, x)[..., None], [4, 4], "lanczos3")
        image = tf.nn.conv2d(image, tf.ones([2, 2, 1, 1]), 1, "SAME")
        image = tf.nn.depthwise_conv2d(image, tf.ones([2, 2, 1, 1]), [1] * 4, "VALID")
        return inputs, tf.reduce_mean(tf.nn.max_pool2d(image, 2, 1, "VALID"), [1, 2])


@pytest.mark.thorough
@slow
def test_ordinary_operations_are_exported(tmp_path):
    model = CustomConfig(name=Varied, kwargs={"flaw": None}, hidden=[], use_prev_action=False)
    config = tfrl.PPOConfig(env=models.CART_POLE, model=model, normalize_observations=False)
    meta = read_meta_graph(export_network(models.random_network(config), config, tmp_path))
    ops = {node.op for f in meta.graph_def.library.function for node in f.node_def}
    assert {"GatherNd", "TensorScatterUpdate", "ScaleAndTranslate", "Assert", "Einsum"} <= ops


@pytest.mark.parametrize("middle", [0, 1])
def test_the_check_measures_actions_against_their_range(exported, middle):
    about = exported("gtrxl").policy.description
    task = Task(about.task.obs.space, spaces.Box(middle - 4e-4, middle + 4e-4, (2,)))
    about = dataclasses.replace(about, task=task)

    def acting(sign):
        return lambda _, inputs: {
            "action": np.float32(middle + sign * 4e-4 * np.tanh(inputs["obs"])),
            "next_state": np.zeros_like(inputs["state"]),
        }

    assert probes.difference(about, acting(1), acting(1 + 1e-5)) is None
    assert "`action`" in probes.difference(about, acting(1), acting(-1))


@pytest.mark.parametrize(
    "config",
    [
        tfrl.PPOConfig(model=tfrl.GTrXLConfig(memory=200)),
        tfrl.DTConfig(max_seq_len=200, horizon=300),
    ],
)
def test_the_check_outlasts_a_long_window(exported, config):
    def counting(limit):
        return lambda _, inputs: {"next_state": np.nan_to_num(inputs["state"] + 1).clip(0, limit)}

    arguments = exported("gtrxl").policy.description, counting(200), counting(201)
    assert probes.difference(*arguments) is None
    assert "`next_state`" in probes.difference(*arguments, config.context_steps)


def test_the_check_notices_wrong_actions(exported):
    policy = exported("gtrxl").policy

    def wrong(signature, inputs):  # Only at the start of an episode, and in one signature.
        outputs = policy.run(signature, inputs)
        return outputs | {"action": outputs["action"] ^ inputs["is_first"] * ("noise" in inputs)}

    assert probes.difference(policy.description, policy.run, policy.run) is None
    assert "`action` of `sample`" in probes.difference(policy.description, policy.run, wrong)


def test_a_directory_that_should_not_get_a_version_is_refused(exported, tmp_path):
    export = exported("gtrxl")
    for directory, format, message in [
        (tmp_path, "onxx", "Did you mean 'onnx'"),
        (export.path.parent, "onnx", "holds saved_model exports"),
        (export.path, "saved_model", "Give its parent"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            export_network(export.network, export.config, directory, format)
    with pytest.raises(tfrl.ConfigError, match="already exported"):
        tfrl.export(export.path, tmp_path)


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("damage", ["cut", "gone"])
@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("saved_model", "saved_model.pb"),
        ("saved_model", "variables/variables.index"),
        ("saved_model", "variables/variables.data-00000-of-00001"),
        ("saved_model", layout.DESCRIPTION),
        pytest.param("litert", "model.tflite", marks=slow),
        pytest.param("onnx", "model_sample.onnx", marks=slow),
    ],
)
def test_a_damaged_export_is_named(exported, tmp_path, format, file, damage, checksums):
    version = shutil.copytree(exported("gtrxl", format).path, tmp_path / "1")
    (version / file).write_bytes((version / file).read_bytes()[:100])
    if damage == "gone":
        (version / file).unlink()
    if not checksums:
        (version / layout.CHECKSUMS).unlink()
    with pytest.raises(tfrl.CheckpointError, match=str(version)):
        tfrl.load_policy(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "format version 2"), ({"state_size": 7}, "damaged")],
)
def test_a_description_that_does_not_fit_is_refused(exported, tmp_path, change, message):
    file = shutil.copytree(exported("gtrxl").path, tmp_path / "1") / layout.DESCRIPTION
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    (tmp_path / "1" / layout.CHECKSUMS).unlink()
    with pytest.raises(tfrl.CheckpointError, match=message):
        tfrl.load_policy(tmp_path)


@pytest.mark.parametrize("name", [layout.DESCRIPTION, layout.WARM_UP])
def test_checksums_cover_the_extra_assets(exported, tmp_path, name):
    file = shutil.copytree(exported("gtrxl").path, tmp_path / "1") / name
    file.write_bytes(file.read_bytes() + b" ")
    with pytest.raises(tfrl.CheckpointError, match=f"{name} does not match its checksum"):
        tfrl.load_policy(tmp_path)


def edited(source: Path, target: Path, edit) -> Path:
    shutil.copytree(source, target)
    (target / layout.CHECKSUMS).unlink()
    model = saved_model_pb2.SavedModel.FromString((target / "saved_model.pb").read_bytes())
    edit(model.meta_graphs[0].graph_def.library.function)
    (target / "saved_model.pb").write_bytes(model.SerializeToString())
    return target


@pytest.mark.parametrize(
    "op",
    [
        *("WriteFile", "ReadFile", "MatchingFiles", "ImmutableConst", "PrintV2", "SaveV2"),
        *("RestoreV2", "PyFuncStateless", "EagerPyFunc", "DebugIdentity", "XlaCallModule"),
        *("TFRecordDataset", "RandomUniform", "NoSuchOperation"),
    ],
)
def test_a_graph_that_could_reach_outside_is_refused_before_it_is_loaded(
    exported, tmp_path, monkeypatch, op
):
    def add(functions):
        next(f for f in functions if "_call_" in f.signature.name).node_def.add(name="x", op=op)

    version = edited(exported("gtrxl").path, tmp_path / "1", add)
    monkeypatch.setattr(tf.graph_util, "import_graph_def", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(tfrl.CheckpointError, match=f"was not loaded: its graph holds {op},"):
        runtimes.load(version)


def test_restoring_reads_only_the_exports_own_weights(exported, tmp_path):
    def redirect(functions):
        (read,) = (node for f in functions for node in f.node_def if node.op == "RestoreV2")
        read.input[0] = read.input[1]

    with pytest.raises(tfrl.CheckpointError, match="could read other files"):
        runtimes.load(edited(exported("gtrxl").path, tmp_path / "1", redirect))
