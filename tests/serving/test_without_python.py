"""Exports, loaded and run by TensorFlow's C++ libraries as TF Serving does it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow_serving.apis import prediction_log_pb2

import tfrl
from tests.serving import models
from tfrl.serving import layout, probes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.thorough,  # Compiling against TensorFlow's headers takes a minute.
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    program, lib = tmp_path_factory.mktemp("replay") / "replay", tf.sysconfig.get_lib()
    source = Path(__file__).with_name("replay.cc")
    options = ["-std=c++17", "-O0", "-w", "-DNDEBUG", f"-I{lib}/include", f"-Wl,-rpath,{lib}"]
    libraries = [f"-L{lib}", "-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    subprocess.run(["g++", *options, source, "-o", program, *libraries], check=True)
    return lambda *paths: subprocess.run([program, *paths], capture_output=True, text=True)


def write_requests(path, requests):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in requests:
            tensors = {name: tf.make_tensor_proto(x) for name, x in inputs.items()}
            request = {"model_spec": {"signature_name": signature}, "inputs": tensors}
            log = prediction_log_pb2.PredictionLog(predict_log={"request": request})
            writer.write(log.SerializeToString())
    return path


@pytest.mark.parametrize("name", models.NAMES)
def test_it_answers_as_the_live_policy_does_and_warms_up(replay, exported, tmp_path, name):
    export, requests, expected = exported(name), [], []

    def recording(signature, inputs):
        requests.append((signature, inputs))
        expected.append(export.live.run(signature, inputs))
        return expected[-1]

    for explore in (False, True):
        policy = tfrl.Policy(export.live.description, recording)
        models.episode(policy, export.config, 1, explore=explore)
    records = write_requests(tmp_path / "requests", requests)
    result = replay(export.path, records, export.path / layout.WARM_UP)
    assert result.returncode == 0, result.stderr

    lines = (line.split() for line in result.stdout.splitlines())
    for outputs in expected:
        for _, (_, key, data) in zip(outputs, lines, strict=False):
            found = tf.make_ndarray(tensor_pb2.TensorProto.FromString(bytes.fromhex(data)))
            np.testing.assert_allclose(found, outputs[key], atol=1e-4, rtol=1e-4)
    assert {signature for signature, *_ in lines} == set(models.signatures_of(name))


def test_no_memory_needs_only_obs_and_a_wrong_width_fails(replay, exported, tmp_path):
    export = exported("mlp")
    about = export.live.description
    inputs = probes.first_step(about, "serving_default", 8, np.random.default_rng(0))
    inputs["obs"] *= 0.05
    alone = [(name, {"obs": inputs["obs"]}) for name in ("serving_default", "obs_only")]
    wide = "serving_default", inputs | {"obs": np.zeros((8, 4), "f4")}
    result = replay(export.path, write_requests(tmp_path / "requests", [*alone, wide]))
    actions = [
        tf.make_ndarray(tensor_pb2.TensorProto.FromString(bytes.fromhex(data))).tolist()
        for _, key, data in map(str.split, result.stdout.splitlines())
        if key == "action"
    ]
    assert actions == [export.live.run("serving_default", inputs)["action"].tolist()] * 2
    assert result.returncode == 1 and "`obs` must have shape [batch, 2]" in result.stderr


def test_the_program_fails_on_forced_xla_as_the_server_would(replay, tmp_path):
    inner = tf.function(tf.tanh, jit_compile=True)
    outer = tf.function(
        lambda x: {"y": inner(x)}, [tf.TensorSpec([None], name="x")], autograph=False
    )
    tf.saved_model.save(tf.Module(), str(tmp_path / "1"), outer)
    records = write_requests(tmp_path / "requests", [("serving_default", {"x": np.ones(1, "f4")})])
    result = replay(tmp_path / "1", records)
    assert result.returncode == 1
    assert "XLA compilation disabled" in result.stderr
