import json
import signal
import time

import pytest

from tests.helpers import CART_POLE, cli, python, start
from tfrl.bin.main import COMMANDS
from tfrl.configs import text
from tfrl.storage import checkpoint

TRACE_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
MY_ENV = """
from tests.helpers import Toy

def make(context):
    print("an environment that chatters")
    return Toy(context)
"""


def imported(done):
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.thorough_except("train", "tune")
@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_tensorflow(command, tmp_path):
    done = python("-m", f"tfrl.bin.{command}", "--help", cwd=tmp_path, env=TRACE_IMPORTS)
    assert done.returncode == 0 and f"tfrl {command}" in done.stdout and "--import" in done.stdout
    assert "gymnasium" in imported(done) and "tensorflow" not in imported(done)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("trian", 2, "Did you mean 'train'"),
        ("train --env=CartPol-v1", 2, "Did you mean 'CartPole-v1'"),
        ("train --env=CartPole-v1 --model=gtrx", 2, "Did you mean 'gtrxl'"),
        ("train --env=CartPole-v1 --set=gama=1", 2, "Did you mean 'gamma'"),
        ("train --env=CartPole-v1 --stop_step=1", 2, "Did you mean 'stop_steps'"),
        ("train --config=missing.yaml", 2, "Cannot read the config missing.yaml"),
        ("evaluate --policy=nowhere", 1, "nowhere does not exist"),
        ("export", 2, "--policy is required"),
    ],
)
def test_a_mistake_is_told_in_a_line_without_tensorflow(command, status, message, tmp_path):
    done = cli(command, tmp_path, env=TRACE_IMPORTS)
    (told,) = [line for line in done.stderr.splitlines() if not line.startswith("import time")]
    assert done.returncode == status and message in told
    assert "tensorflow" not in imported(done) and not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_train_resume_export_and_evaluate(tmp_path):
    (tmp_path / "my_env.py").write_text(MY_ENV)
    (tmp_path / "my.yaml").write_text("model: lstm\nseed: 1\nlr: 1e-2\nxla: false\nnum_epochs: 1")
    done = cli(
        "train --config=my.yaml --env=my_env:make --model=gru --seed=2 --set=seed=3 "
        "--set=model.units=4 --set=env_config.reward=1.0 --set=env_config.length=3 "
        "--stop_return=4 --stop_steps=1e3 --run_dir=a",
        tmp_path,
        env=TRACE_IMPORTS,
    )
    assert done.returncode == 3 and "Did not reach" in done.stdout and "\x1b" not in done.stdout
    assert "tensorflow" in imported(done) and "ray" not in imported(done)
    config = text.read(tmp_path / "a/config.yaml")
    assert (config["seed"], config["lr"], config["model"]["name"]) == (3, 0.01, "gru")

    done = cli("train --run_dir=a --resume --stop_steps=3000 --export_dir=out", tmp_path)
    said = [x for x in done.stderr.splitlines() if not x.startswith("Still ")]  # On a slow machine.
    assert done.returncode == 0 and said[-1] == "Exported out/1"
    assert "warning" not in done.stderr and "Chosen" not in done.stderr
    assert cli("export --policy=a --export_dir=out", tmp_path).stdout == "Exported out/2\n"
    done = cli("evaluate --policy=a --episodes=2 --set=env_config.length=5 --json", tmp_path)
    assert json.loads(done.stdout) == {
        "episodes": 2,
        "episode_reward_mean": 5,
        "episode_reward_std": 0,
        "episode_len_mean": 5,
        "returns": [5, 5],
    }


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(number, tmp_path):
    flags = [f"--env={CART_POLE}", "--algo=pg", "--set=xla=false", "--run_dir=a"]
    metrics = tmp_path / "a/metrics.jsonl"
    with start("-m", "tfrl", "train", *flags, cwd=tmp_path) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.1)
        process.send_signal(number)
        out, err = process.communicate()
    assert process.returncode == 128 + number and err.endswith("stop now.\nInterrupted.\n")
    assert "warning" not in err and "--resume" in out
    saved = checkpoint.read(tmp_path / "a")
    assert saved.state["tally"]["iterations"] == len(metrics.read_text().splitlines())
