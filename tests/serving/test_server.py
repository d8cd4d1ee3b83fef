"""`tfrl serve`, called as any client of TF Serving would call it."""

import json
import shutil
import urllib.error
import urllib.parse
import urllib.request

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

import tfrl
from tests.helpers import ROOT
from tests.serving.conftest import add_version, own_server
from tfrl.serving import probes
from tfrl.serving.saved_model import SavedModel
from tfrl.serving.server.models import MAX_ROWS


@pytest.fixture(scope="module")
def server(exported):
    with own_server(exported("gtrxl").path.parent, max_request_mb=0.1) as host:
        yield host


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(urllib.parse.urlsplit(server.grpc_address).netloc) as opened:
        yield opened


@pytest.fixture(scope="module")
def step(exported):
    """Two rows of inputs, and their outputs."""
    policy = exported("gtrxl").policy
    inputs = probes.first_step(policy.description, "serving_default", 2, np.random.default_rng(0))
    return inputs, policy.run("serving_default", inputs)


def call(url, body=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def lists(arrays):
    return {name: x.tolist() for name, x in arrays.items()}


def rows(arrays):
    return [{name: x[i].tolist() for name, x in arrays.items()} for i in range(2)]


def predict(channel, inputs, spec=None, **more):
    tensors = {
        k: tf.make_tensor_proto(x) if isinstance(x, np.ndarray) else x for k, x in inputs.items()
    }
    spec = {"name": "demo"} | (spec or {})
    request = predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, **more)
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 10)


@pytest.mark.slow
def test_rest_predicts_in_rows_and_columns(server, step):
    inputs, outputs = step
    url = f"{server.rest_address}:predict"
    assert call(url, {"inputs": lists(inputs)}) == (200, {"outputs": lists(outputs)})
    assert call(url, {"instances": rows(inputs)}) == (200, {"predictions": rows(outputs)})
    with_nan = lists(inputs | {name: inputs[name] * np.nan for name in ("state", "reward")})
    assert call(url, {"inputs": with_nan}) == (200, {"outputs": lists(outputs)})


def test_a_lone_input_or_output_has_no_name(server, exported):
    text = exported("gtrxl").policy.description.to_text()
    url, describe = f"{server.rest_address}/versions/1:predict", {"signature_name": "describe"}
    assert call(url, describe | {"instances": [True]}) == (200, {"predictions": [text]})
    assert call(url, describe | {"inputs": {"request": [True]}}) == (200, {"outputs": [text]})


def test_rest_gives_status_and_metadata(server):
    fine = {"error_code": "OK", "error_message": ""}
    status = {"model_version_status": [{"version": "1", "state": "AVAILABLE", "status": fine}]}
    assert call(server.rest_address) == call(f"{server.rest_address}/versions/1") == (200, status)
    _, metadata = call(f"{server.rest_address}/metadata")
    assert metadata["model_spec"] == {"name": "demo", "signature_name": "", "version": "1"}
    obs = metadata["metadata"]["signature_def"]["signature_def"]["sample"]["inputs"]["obs"]
    assert obs["dtype"] == "DT_FLOAT"
    assert [dim["size"] for dim in obs["tensor_shape"]["dim"]] == ["-1", "2"]


def test_bad_rest_requests_get_clear_errors_and_the_server_goes_on(server, step, exported):
    good = lists(step[0])

    def changed(**inputs):
        return {"inputs": {k: x for k, x in (good | inputs).items() if x is not None}}

    def later(**inputs):
        return changed(is_first=[True, False], **inputs)

    override, sample = {"signature_name": "override"}, {"signature_name": "sample"}
    noise_size = exported("gtrxl").policy.description.noise_size
    for suffix, body, status, message in [
        (":predict", changed(state=None), 400, "Missing inputs: ['state']"),
        (":predict", changed(extra=[1, 2]), 400, "Unknown inputs: ['extra']"),
        (":predict", changed(obs=[[1, 2, 3]] * 2), 400, "shape [2, 3], but must be [batch, 2]"),
        (":predict", changed(obs=[[1, 2], [3]]), 400, "ragged"),
        (":predict", changed(reward=0.0), 400, "`reward` has shape []"),
        (":predict", changed(reward=[0.0]), 400, "same number of rows"),
        (":predict", changed(reward=["0", 0]), 400, "not of type float32"),
        (":predict", changed(reward=[10**400, 0]), 400, "not a tensor of float32"),
        (":predict", changed(obs=[[0, np.nan]] * 2), 400, "`obs` holds nan"),
        (":predict", changed(obs=[[0, 1e39]] * 2), 400, "`obs` holds inf"),
        (":predict", later(reward=[0, -np.inf]), 400, "`reward` holds -inf"),
        (":predict", later(state=(step[0]["state"] * np.nan).tolist()), 400, "`state` holds nan"),
        (":predict", later(prev_action=[0, 2]) | override, 400, "`prev_action` holds 2"),
        (":predict", changed(noise=[[np.nan] * noise_size] * 2) | sample, 400, "`noise` holds nan"),
        (":predict", changed(is_first=[1, 0]), 400, "not of type bool"),
        (":predict", changed(prev_action=[1.0, 0]) | override, 400, "int64"),
        (":predict", changed() | {"signature_name": "act"}, 400, "no signature 'act'"),
        (":predict", changed() | {"signature_name": []}, 400, "must be a string"),
        (":predict", changed() | {"instances": []}, 400, "exactly one"),
        (":predict", {"instances": []}, 400, "at least one row"),
        (":predict", {"instances": [[0, 0]]}, 400, "Give an object"),
        (":predict", b'{"inputs": ', 400, "JSON Parse error"),
        (":predict", b"\xff\xfe\x00", 400, "JSON Parse error"),
        (":predict", b"[" * 50_000, 400, "JSON Parse error"),
        (":predict", b" " * 200_000, 413, "larger than the limit"),
        (":predict", iter([b" " * 200_000]), 413, "larger than the limit"),  # Chunked.
        (":predict", None, 400, "Malformed request: GET"),
        (":classify", changed(), 400, "Malformed request: POST"),
        ("/labels/stable:predict", changed(), 400, "label: stable"),
        ("/versions/2:predict", changed(), 404, "Specific(demo, 2)"),
        ("x:predict", changed(), 404, "Latest(demox)"),
        ("x", None, 404, "any versions of model demox"),
    ]:
        found, answer = call(server.rest_address + suffix, body)
        assert (found, message in answer.get("error", "")) == (status, True), (message, answer)
        assert call(f"{server.rest_address}:predict", changed())[0] == 200


def test_grpc_answers_the_makers_stubs(channel, step):
    inputs, outputs = step
    response = predict(channel, inputs)
    assert response.model_spec.version.value == 1
    assert lists({k: tf.make_ndarray(x) for k, x in response.outputs.items()}) == lists(outputs)
    filled = tf.make_tensor_proto(0.0, shape=inputs["state"].shape)  # One value stands for all.
    response = predict(channel, inputs | {"state": filled}, output_filter=["action"])
    assert {k: x.int64_val for k, x in response.outputs.items()} == {
        "action": lists(outputs)["action"]
    }

    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "demo"})
    status = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, 10)
    assert [(x.version, x.state) for x in status.model_version_status] == [(1, 30)]
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "demo"}, metadata_field=["signature_def"]
    )
    answer = prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(
        request, 10
    )
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert answer.metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def["serving_default"].inputs) == set(inputs)


def test_bad_grpc_requests_get_clear_errors_and_the_server_goes_on(channel, step):
    good = step[0]
    short = tf.make_tensor_proto(good["obs"])
    short.tensor_content = short.tensor_content[:-4]
    huge = {k: tf.make_tensor_proto(x.flat[0], shape=[9999, *x.shape[1:]]) for k, x in good.items()}
    for inputs, spec, code, message in [
        ({"obs": good["obs"]}, {}, "INVALID_ARGUMENT", "Missing inputs"),
        (good | {"obs": np.zeros((2, 3), "f4")}, {}, "INVALID_ARGUMENT", "must be [batch, 2]"),
        (good | {"obs": np.zeros((2, 2))}, {}, "INVALID_ARGUMENT", "must be float32"),
        (good | {"obs": good["obs"] * np.nan}, {}, "INVALID_ARGUMENT", "`obs` holds nan"),
        (good | {"obs": short}, {}, "INVALID_ARGUMENT", "do not fit its shape"),
        ({k: x[:0] for k, x in good.items()}, {}, "INVALID_ARGUMENT", "not 0"),
        (good | {"obs": np.zeros(50_000, "f4")}, {}, "RESOURCE_EXHAUSTED", "larger than max"),
        (huge, {}, "RESOURCE_EXHAUSTED", "would fill"),
        (good, {"signature_name": "act"}, "FAILED_PRECONDITION", "no signature 'act'"),
        (good, {"version": {"value": 0}}, "NOT_FOUND", "Specific(demo, 0)"),
        (good, {"name": ""}, "INVALID_ARGUMENT", "Missing ModelSpec"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            predict(channel, inputs, spec)
        assert (caught.value.code().name, message in caught.value.details()) == (code, True), (
            message
        )
        assert predict(channel, good).outputs


@pytest.mark.slow
def test_values_that_a_policy_refuses_are_refused(exported):
    export = exported("lstm")
    good = probes.first_step(export.policy.description, "override", 2, np.random.default_rng(0))
    good["prev_action_a_gear"][:] = 99  # Ignored at a first step.
    with own_server(export.path.parent) as host:
        for change, status, message in [
            ({}, 200, "next_state"),
            ({"obs_more_1": np.full((2, 2), 3)}, 400, "`obs_more_1` holds 3, which is outside"),
            ({"obs_action_mask": good["obs_action_mask"] * 0}, 400, "leaves no legal action"),
        ]:
            body = {"signature_name": "override", "inputs": lists(good | change)}
            found, answer = call(f"{host.rest_address}:predict", body)
            assert found == status and message in str(answer)


@pytest.mark.slow
def test_a_policy_with_no_memory_answers_obs_alone(exported):
    export, rng = exported("mlp"), np.random.default_rng(0)
    whole = probes.first_step(export.live.description, "serving_default", 2, rng)
    alone, outputs = {"obs": whole["obs"]}, export.live.run("serving_default", whole)
    with own_server(export.path.parent) as host:
        url, netloc = (
            f"{host.rest_address}:predict",
            urllib.parse.urlsplit(host.grpc_address).netloc,
        )
        assert call(url, {"inputs": lists(whole)}) == (200, {"outputs": lists(outputs)})
        assert call(url, {"instances": [rows(whole)[0], rows(alone)[1]]})[0] == 400
        for named in ({}, {"signature_name": "obs_only"}):
            assert call(url, named | {"inputs": lists(alone)}) == (200, {"outputs": lists(outputs)})
            for instances in (rows(alone), lists(alone)["obs"]):
                answer = call(url, named | {"instances": instances})
                assert answer == (200, {"predictions": rows(outputs)})
            with grpc.insecure_channel(netloc) as channel:
                found = predict(channel, alone, named).outputs["action"].int64_val
            assert found == lists(outputs)["action"]


def test_an_answer_that_overflows_is_refused(server, step, monkeypatch):
    overflowed = step[1] | {"next_state": step[1]["next_state"] * np.nan}
    monkeypatch.setattr(SavedModel, "__call__", lambda *_: overflowed)
    status, answer = call(f"{server.rest_address}:predict", {"inputs": lists(step[0])})
    assert status == 400 and "`next_state` would hold NaN" in answer["error"]


def test_the_batching_config_takes_as_many_rows():
    text = (ROOT / "examples/serving/batching.config").read_text()
    assert f"max_batch_size {{ value: {MAX_ROWS} }}" in text


def test_it_listens_on_loopback_only(server):
    ports = {urllib.parse.urlsplit(x).port for x in (server.rest_address, server.grpc_address)}
    own = [x.laddr for x in psutil.Process().net_connections() if x.status == "LISTEN"]
    assert {x.port for x in own} >= ports
    assert {x.ip.removeprefix("::ffff:") for x in own if x.port in ports} == {"127.0.0.1"}


@pytest.mark.slow
def test_what_cannot_be_served_is_refused_at_the_start(server, exported, tmp_path):
    version = exported("gtrxl").path
    rest, rpc = (urllib.parse.urlsplit(x).port for x in (server.rest_address, server.grpc_address))
    for base, options, message in [
        (tmp_path / "absent", {}, "does not exist"),
        (version, {}, "Give its parent"),
        (version.parent, {"port": 70_000}, "`port` must be from"),
        (version.parent, {"host": ""}, "`host` is empty"),
        (version.parent, {"rest_api_port": rest}, "another --rest_api_port"),
        (version.parent, {"port": rpc}, "another --port"),
    ]:
        with pytest.raises(tfrl.Error, match=message), own_server(base, **options):
            pass


@pytest.mark.thorough
@pytest.mark.slow
def test_a_half_copied_version_waits_and_a_deleted_one_goes(exported, tmp_path):
    source = exported("gtrxl").path

    def states():
        host.models.refresh()
        return [
            (x["version"], x["state"]) for x in call(host.rest_address)[1]["model_version_status"]
        ]

    add_version(source, tmp_path, 1)
    with own_server(tmp_path, num_versions=1, poll_s=1000) as host:
        shutil.copytree(source, tmp_path / "2", ignore=shutil.ignore_patterns("variables"))
        assert states() == [("2", "END"), ("1", "AVAILABLE")]
        assert call(f"{host.rest_address}/metadata")[1]["model_spec"]["version"] == "1"
        shutil.copytree(source / "variables", tmp_path / "2" / "variables")
        assert states() == [("2", "AVAILABLE")]
        (tmp_path / "2" / "saved_model.pb").write_bytes(b"")  # As `cp -r` over it begins.
        (tmp_path / "2" / ".vanished").symlink_to("nothing")
        assert states() == [("2", "AVAILABLE")]
        shutil.rmtree(tmp_path / "2")
        assert states() == [("1", "AVAILABLE")]
