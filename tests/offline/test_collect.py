import json
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest

import tfrl
from tests.offline.tasks import Match, RightOnce, always_right
from tfrl.analysis.collecting import collect
from tfrl.specs.description import Description
from tfrl.specs.task import Task

TASKS = "tests.offline.tasks"


@pytest.mark.parametrize(
    ("controller", "score"), [(always_right, 6), (f"{TASKS}:always_right", 6), (RightOnce, 1)]
)
def test_a_controller_is_evaluated(controller, score):
    assert tfrl.evaluate(controller, 3, env=Match)["returns"] == [score] * 3


@pytest.mark.parametrize(
    ("controller", "options", "message"),
    [
        (always_right, {"env": None}, "give --env"),
        (always_right, {"target_return": 0}, "not for a controller"),
        (lambda obs, more: 0, {}, "function of one observation"),
        (lambda obs: 2, {}, "controller's action holds 2"),
        (f"{TASKS}:SMALL", {}, "cannot be a controller"),
    ],
)
def test_a_bad_controller_is_refused_and_leaves_no_data_set(controller, options, message, tmp_path):
    with pytest.raises(tfrl.Error, match=message):
        collect(controller, tmp_path / "out", 1, **{"env": Match} | options)
    assert not (tmp_path / "out").exists()


def test_minari_replays_what_was_collected_into_a_relative_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    returns = collect(lambda obs: 9 * obs[2], "swing", 2, env="Pendulum-v1", seed=3)

    dataset = minari.MinariDataset(tmp_path / "swing" / "data")
    env, episode = dataset.recover_environment(), dataset[1]
    replayed = [env.reset(seed=4)[0], *(env.step(action)[0] for action in episode.actions)]

    np.testing.assert_array_equal(episode.observations, replayed)
    assert np.abs(episode.actions).max() == 2
    assert episode.truncations.nonzero()[0].tolist() == [199]
    np.testing.assert_allclose(tfrl.Episodes.load(tmp_path / "swing").returns, returns, 1e-6)


def test_an_environment_registered_by_its_class_is_collected(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Match-v0", Match, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    collect(always_right, tmp_path, 2, env=spec.id)
    assert tfrl.Episodes.load(tmp_path).returns.tolist() == [6, 6]


class Secretive(Match):
    def __init__(self, token="", level="", game=""):
        super().__init__()


def test_text_in_arguments_is_recorded_only_if_it_is_shared(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Secretive-v0", None)
    del gymnasium.registry["Secretive-v0"]
    gymnasium.register("Secretive-v0", f"{__name__}:Secretive", kwargs={"game": "pong"})
    options = {
        "env_config": {"token": {"deep": ["hunter2"]}, "level": "cellar"},
        "wrappers": [{"RecordEpisodeStatistics": {"stats_key": "swordfish"}}],
    }
    collect(always_right, tmp_path, 1, env="Secretive-v0", shared_keys=["level"], **options)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*.*"))
    assert [x in stored for x in (b"hunter2", b"swordfish", b"cellar", b"pong")] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("acts", "explore"), [("greedy", None), ("sampled", None), ("sampled", False)]
)
def test_probabilities_are_those_of_the_actions_as_they_were_chosen(acts, explore, tmp_path):
    def run(signature, inputs):
        if signature == "serving_default":
            return {"action": [0], "next_state": [[0]]}
        action = int(inputs["noise"][0, 0] < 0.25)
        return {"action": [action], "next_state": [[0]], "log_prob": np.log([0.75 - action / 2])}

    sizes = {"state_size": 1, "noise_size": 1, "reads_reward": False, "extra_inputs": {}}
    policy = tfrl.Policy(Description(task=Task.of(Match()), algo="ppo", acts=acts, **sizes), run)
    collect(policy, tmp_path, 4, env=Match, seed=0, explore=explore)
    data, samples = tfrl.Episodes.load(tmp_path), acts == "sampled" and explore is None
    assert data.actions.any() == samples
    np.testing.assert_allclose(data.action_probs, 0.75 - data.actions / 2 if samples else 1)
    assert data.has_final.all()
    final = minari.MinariDataset(tmp_path / "data")[3].observations[-1]
    assert data.final_observations[3] == final != data.observations[-1]


def run(*arguments):
    command = [sys.executable, "-c", "from tfrl.bin.main import main; main()", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.thorough
def test_collect_data_and_train_on_the_command_line(tmp_path):
    out, env = tmp_path / "data", f"{TASKS}:Match"
    run(
        "collect", f"--policy={TASKS}:always_right", f"--env={env}", "--episodes=30", f"--out={out}"
    )
    facts = json.loads(run("data", out, "--json"))
    assert (facts["episodes"], facts["steps"], facts["return_mean"]) == (30, 180, 6)

    small = ["--set=embed_dim=16", "--set=num_layers=1", "--set=train_batch_size=64"]
    text = run(
        "train", "--algo=dt", f"--data={out}", f"--run_dir={tmp_path}/run", "--stop_steps=1", *small
    )

    assert "held-out loss" in text
    assert collect(tmp_path / "run", tmp_path / "again", 3, env=env, seed=0) == [6, 6, 6]
