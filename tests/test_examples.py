import json

import pyarrow.parquet
import pytest

import tfrl
from examples import depot
from examples.custom_core import Traces
from examples.custom_encoder import Fourier
from examples.custom_loss import HuberPPO
from tests.helpers import ROOT, cli, tiny
from tfrl.configs import plain, text

EXAMPLES = list(ROOT.glob("examples/*.yaml"))


@pytest.mark.slow
def test_the_custom_core_keeps_the_contract():
    assert tfrl.testing.check_core(Traces) is None


@pytest.mark.parametrize("path", sorted(EXAMPLES), ids=lambda p: p.name)
def test_each_example_config_is_valid(path):
    assert plain.from_plain(text.read(path)).env


@pytest.mark.slow
def test_a_policys_life_in_production(tmp_path):
    report = depot.main(home := tmp_path / "depot", 2, 4, updates_per_iteration=20, xla=False)
    assert report["evidence"]["low"] < report["evidence"]["high"]
    assert report["healthy"] == [] and report["faulty"][0]["input"] == "Sold"
    logged = tfrl.Episodes.load(home / "production")
    assert logged.returns.mean() == pytest.approx(report["served_margin"], rel=1e-5)
    assert len(logged) == 100 and set(logged.action_probs.round(2)) == {0.05, 0.85}
    assert (
        tfrl.load_policy(home / "serving/depot/.withdrawn/2").description.origin["run"] == "second"
    )
    rows = pyarrow.parquet.read_table(home / "rolled-back").to_pydict()
    assert {(t < 14, x) for t, x in zip(rows["step"], rows["version"], strict=True)} == {
        (1, 2),
        (0, 1),
    }


@pytest.mark.thorough
@pytest.mark.slow
def test_the_customisations_from_python(tmp_path):
    model = {"name": Traces, "kwargs": {"units": 4}, "encoder": Fourier}
    config = tiny(model=model, learner=HuberPPO, xla=True)
    result = tfrl.train(config, run_dir=tmp_path / "a", stop_steps=50, export_dir=tmp_path / "out")
    assert result["learner/model_loss"] > 0 and result["learner/huber"] > 0
    scores = [tfrl.evaluate(tmp_path / name, 3, seed=0) for name in ("a", "out")]
    assert scores[0] == scores[1]


@pytest.mark.thorough
def test_the_customisations_on_workers_from_the_command_line(tmp_path):
    done = cli(
        "train --env=tfrl/Recall-v0 --model=examples.custom_core:Traces --set=model.kwargs.units=8 "
        "--set=model.encoder=examples.custom_encoder:Fourier --set=model.use_prev_action=false "
        "--set=learner=examples.custom_loss:HuberPPO --set=xla=false --num_workers=1 --seed=0 "
        "--stop_return=0.9 --stop_steps=100000 --run_dir=a",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    imports = "--import=examples.custom_core --import=examples.custom_encoder"
    assert cli(f"export --policy=a --export_dir=out {imports}", tmp_path).returncode == 0
    done = cli("evaluate --policy=out --episodes=20 --json", tmp_path)
    assert json.loads(done.stdout)["episode_reward_mean"] >= 0.9
