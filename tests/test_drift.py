"""What an export keeps of its run, and finding the inputs that are unlike it."""

import json

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfrl
from benchmarks.drift_tasks import FAULTS, NAMES, inputs, with_fault
from tests.games import Shifts
from tests.helpers import cli, tiny
from tfrl.analysis import drift
from tfrl.serving import layout
from tfrl.specs import profile
from tfrl.specs.names import named
from tfrl.specs.task import Task
from tfrl.training import setup

TASK = Task(named(spaces.Box(-np.inf, np.inf, (6,)), NAMES), spaces.Discrete(2))


def seen(x):
    return profile.of_episodes([x.reshape(-1, x.shape[-1])], [x.shape[1]] * len(x))


def found(usual, x, task=TASK):
    return {x["input"]: x for x in drift.compare(task, usual, seen(x))["findings"]}


USUAL = json.loads(json.dumps(profile.summary(TASK, seen(inputs(0, 200)), "data")))


@pytest.mark.parametrize("size", [(100, 100), (5, 100), (300, 6)])
def test_healthy_logs_raise_at_most_one_alarm_in_20(size):
    assert sum(bool(found(USUAL, inputs(seed, *size))) for seed in range(1, 21)) <= 1


def test_taking_steps_as_independent_would_raise_many():
    steps = [inputs(seed, 5).reshape(-1, 1, 6) for seed in range(1, 21)]
    usual = profile.summary(TASK, seen(inputs(0, 200).reshape(-1, 1, 6)), "data")
    assert sum(bool(found(usual, x)) for x in steps) > 5


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("column", range(4))
def test_each_fault_is_found_in_its_own_input_alone(fault, column):
    assert list(found(USUAL, with_fault(inputs(50), fault, column))) == [NAMES[column]]


def test_the_evidence_is_in_the_inputs_units_and_the_gravest_is_first():
    x = inputs(51)
    for column, fault in enumerate(["shift", "stuck", 1000, "sentinel"]):
        x = with_fault(x, fault, column)
    each = found(USUAL, x)
    assert list(each) == ["Demand", "Site", "Count", "Level"]
    assert "exactly -9999" in each["Count"]["evidence"] and "50 steps" in each["Site"]["evidence"]
    assert "another unit?" in each["Demand"]["evidence"] and "is 22." in each["Level"]["evidence"]


def test_categories_and_pictures():
    sky, camera = named(spaces.Discrete(2), ["rain", "sun"]), spaces.Box(0, 255, (30, 30, 3), "u1")
    task = Task(spaces.Dict(sky=sky, camera=camera), spaces.Discrete(2))

    def log(seed, sun=0.8, frames=600):
        random = np.random.default_rng(seed)
        pictures = random.integers(256, size=(frames, 30, 30, 3), dtype="u1").repeat(
            600 // frames, 0
        )
        parts = profile.followed(task, [pictures, (random.random(600) < sun).astype(int)])
        return profile.of_episodes(parts, [20] * 30)

    usual = profile.summary(task, log(0), "data")
    assert drift.compare(task, usual, log(1))["findings"] == []
    (new,) = drift.compare(task, profile.summary(task, log(0, 1), "data"), log(1, 0.9))["findings"]
    assert "'rain'" in new["evidence"] and "never was before" in new["evidence"]
    camera, sky = drift.compare(task, usual, log(1, 0.5, 12))["findings"]
    assert (camera["input"], camera["kinds"]) == ("camera", ["frozen"])
    assert sky["input"] == "sky" and ("'sun'" in sky["evidence"] or "'rain'" in sky["evidence"])


def table(x):
    frame = pd.DataFrame(x.reshape(-1, 6), columns=NAMES)
    return frame.assign(episode=frame.index // x.shape[1], action=frame.index % 2, reward=1)


@pytest.mark.slow
def test_from_a_file_to_an_export_its_log_and_the_command(tmp_path, caplog):
    table(inputs(0, 60, 40)).to_csv(tmp_path / "private.csv", index=False)
    config = tfrl.BCConfig(data=tmp_path / "private.csv", columns={"obs": NAMES}, xla=False)
    config = config.replace(updates_per_iteration=2)
    tfrl.train(config, run_dir=tmp_path / "first", stop_steps=1, export_dir=tmp_path / "out")
    stored = [x.read_bytes() for x in (tmp_path / "out").rglob("*") if x.is_file()]
    assert not any(b"private" in x or tmp_path.name.encode() in x for x in stored)

    for name, x in {
        "good": inputs(1, 60, 40),
        "bad": with_fault(inputs(1, 60, 40), 1000, 0),
    }.items():
        caplog.clear()
        with tfrl.load_policy(tmp_path / "out", log=tmp_path / name) as policy:
            states = [None] * 60
            for t in range(40):
                _, states = policy.act_batch(x[:, t], states)  # With no rewards.
        assert caplog.text.count("'Level' is") == (name == "bad")
        table(x).to_csv(tmp_path / f"{name}.csv", index=False)
        for source, data in ("out", name), ("first", f"{name}.csv"):
            findings = tfrl.drift(tmp_path / source, tmp_path / data)["findings"]
            assert [x["input"] for x in findings] == ["Level"] * (name == "bad")
    assert (
        tfrl.drift(tmp_path / "out", tmp_path / "bad", baseline=tmp_path / "bad")["findings"] == []
    )
    done = cli("drift --policy=out --data=bad --json --out=drift.png", tmp_path)
    assert json.loads(done.stdout)["findings"][0]["input"] == "Level"
    assert (tmp_path / "drift.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.thorough_except("ppo-CartPole-v1")
@pytest.mark.parametrize(
    ("algo", "env"), [("ppo", "CartPole-v1"), ("sac", "Pendulum-v1"), ("ppo", Shifts)]
)
def test_an_export_says_where_it_came_from_and_starts_a_run(tmp_path, algo, env):
    config, out = tiny(algo, "gru", env=env), tmp_path / "out"
    result = tfrl.train(config, run_dir=tmp_path / "first", stop_steps=100, export_dir=out)
    tfrl.export(tmp_path / "first", out)
    base = out if layout.find(out) else layout.find_team(out)[0].parent
    for version in "12":
        origin = layout.read(base / version).origin
        assert origin.pop("date").startswith("20")
        assert origin == {
            "run": "first",
            "step": result["timesteps_total"],
            "score": result["final/episode_reward_mean"],
            "score_from": "final",
        }
        assert layout.read(base / version).input_ranges
    weights = []
    for source in "first", "out":
        with setup.start_from(tmp_path / source, type(config)(env=env, xla=False)) as run:
            weights.append(run.get_weights())
    assert weights[0].keys() == weights[1].keys()
    assert all(np.array_equal(x, weights[1][name]) for name, x in weights[0].items())


@pytest.mark.slow
def test_a_run_in_progress_is_described_by_its_newest_steps(tmp_path):
    with tiny(env="Pendulum-v1", rollout_fragment_length=128, train_batch_size=256).build() as algo:
        for _ in range(2):
            steps = algo.train()["timesteps_total"]
        algo.save(tmp_path / "saved")
    usual = drift.origin.inputs_of(tmp_path / "saved", None)[1]
    cos, sin, _ = usual["inputs"]
    assert (usual["source"], usual["steps"], cos["name"]) == ("training", steps, "obs[0]")
    assert sum(x["std"] ** 2 + x["means"][0] ** 2 for x in (cos, sin)) == pytest.approx(1, abs=1e-4)
