"""From training to a client, through the binaries and the examples."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tfrl
from tests.serving import models
from tfrl.analysis.evaluation import _is_same
from tfrl.base import files
from tfrl.serving import layout
from tfrl.serving.live import describe
from tfrl.serving.policy import Policy
from tfrl.training.run import _exporter

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "serving"
slow = pytest.mark.slow
IMPORTS = "import sys; print(sorted({'tensorflow', 'keras', 'tfrl'} & set(sys.modules)))"


def output(*command):
    direct = os.environ | {"no_proxy": "*"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=direct)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def addresses(exported):
    flags = [f"--export_dir={exported('gtrxl').path.parent}", "--rest_api_port=0", "--port=0"]
    command = [sys.executable, "-m", "tfrl", "serve", "--model_name=demo", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            yield re.fullmatch(r"Serving (\S+) and (\S+)\n", server.stdout.readline()).groups()
            server.terminate()
            assert server.wait(30) == 128 + signal.SIGTERM
        finally:
            server.kill()


@pytest.mark.thorough
@slow
def test_evaluate_takes_addresses(addresses, exported):
    expected = tfrl.evaluate(exported("gtrxl").policy, 3, seed=1)
    for address in addresses:
        flags = [f"--policy={address}", "--episodes=3", "--seed=1", "--json"]
        assert json.loads(output(sys.executable, "-m", "tfrl", "evaluate", *flags)) == expected


@pytest.mark.thorough
@slow
def test_clients_and_edge_runtimes_do_not_import_tensorflow(addresses, exported):
    paths = [exported("gtrxl", format).path for format in ("litert", "onnx")]
    code = f"import sys, tfrl; [tfrl.evaluate(x, 1) for x in sys.argv[1:]]; {IMPORTS}"
    assert output(sys.executable, "-c", code, *addresses, *paths) == "['tfrl']\n"


@slow
def test_the_example_client_plays_alone(addresses, exported):
    code = f"import runpy; runpy.run_path({str(EXAMPLES / 'client.py')!r}); {IMPORTS}"
    (expected,) = tfrl.evaluate(exported("gtrxl").policy, 1, seed=0)["returns"]
    assert output(sys.executable, "-c", code, addresses[0]) == f"{expected}\n[]\n"


@slow
@pytest.mark.skipif(not all(map(shutil.which, ["curl", "jq"])), reason="needs curl and jq")
def test_the_curl_example_takes_two_steps(addresses, exported):
    first, state = exported("gtrxl").policy.act([0.01, -0.02])
    second, _ = exported("gtrxl").policy.act([0.01, -0.03], state)
    assert output("bash", EXAMPLES / "two_steps.sh", addresses[0]) == f"{first}\n{second}\n"


@pytest.mark.thorough
@slow
def test_training_exports_as_it_goes(tmp_path):
    config = tfrl.PPOConfig(env="CartPole-v1", seed=0, xla=False, min_iter_time_s=0)
    run, base, seen = tmp_path / "run", tmp_path / "serving", []

    def watch(result):
        seen.append(len(files.numbered(base)))
        return len(seen) == 2

    tfrl.train(config, run_dir=run, export_dir=base, export_every_s=1e-3, callback=watch)
    assert seen == [0, 1]
    assert [path.name for path in files.numbered(base)] == ["1", "2"]
    onnx = tfrl.export(run, tmp_path / "edge", format="onnx")
    scores = [tfrl.evaluate(source, 5, seed=0) for source in (run, base, onnx / "model.onnx")]
    assert scores[0] == scores[1] == scores[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"export_every_s": 5}, "needs an `export_dir`"), ({"export_every_s": 0}, "above 0")],
)
def test_export_every_s_is_honoured_or_refused(options, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.train(tfrl.PPOConfig(env=models.CART_POLE), stop_steps=1, **options)


def test_training_outlives_a_directory_that_refuses_an_export(tmp_path, caplog):
    algorithm = SimpleNamespace(export=lambda base: layout.require_room(base, "saved_model"))
    export_if_due = _exporter(tmp_path, 1e-9)
    export_if_due(algorithm)
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "model.onnx").touch()
    export_if_due(algorithm)
    assert re.search("holds onnx exports.*Training goes on", caplog.text)


def test_an_export_keeps_the_settings_of_an_id_that_a_module_registers(exported):
    export, settings = exported("gtrxl"), {"max_episode_steps": 3}

    def described(env):
        return describe(export.network, export.config.replace(env=env, env_config=settings))

    assert described("not_imported:make").env is None
    about = described("not_imported:Foo-v0")
    assert (about.env, about.env_config) == ("Foo-v0", settings)
    policy = Policy(dataclasses.replace(about, env=models.CART_POLE), export.policy.run)
    assert tfrl.evaluate(policy, 1, env=f"tfrl:{models.CART_POLE}")["episode_len_mean"] == 3
    assert _is_same("a:Foo-v0", "b:Foo-v0")
    assert not _is_same("a:make", "b:make")
