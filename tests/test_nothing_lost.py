"""A resume keeps a run's metrics and replay, and `best/` belongs to the task as it now is."""

import contextlib
import functools
import json
import shutil

import numpy as np
import pytest

import tfrl
from tests.helpers import Toy, tiny
from tfrl.storage import checkpoint, logs
from tfrl.storage.run_directory import RunDirectory
from tfrl.training.best import env_print


def write_rows(path, count):
    rows = [{"training_iteration": i + 1, "timesteps_total": i + 1} for i in range(count)]
    path.write_text(text := "".join(f"{json.dumps(row)}\n" for row in rows))
    return text


def test_a_run_that_lost_its_checkpoints_is_not_started_again(tmp_path):
    (tmp_path / "config.yaml").write_text("format_version: 1")
    text = write_rows(tmp_path / "metrics.jsonl", 3)
    with pytest.raises(tfrl.CheckpointError, match="checkpoints are gone"):
        RunDirectory(tmp_path, resume=True)
    assert (tmp_path / "metrics.jsonl").read_text() == text


@pytest.mark.parametrize("iteration", [0, 2, 3])
def test_rows_past_the_checkpoint_are_set_aside(tmp_path, iteration):
    text = write_rows(metrics := tmp_path / "metrics.jsonl", 3)
    with contextlib.ExitStack() as cleanup:
        logs.Logs(metrics, iteration, iteration, cleanup)
    aside = (tmp_path / logs.SUPERSEDED).read_text() if iteration < 3 else ""
    assert metrics.read_text().count("\n") == iteration and metrics.read_text() + aside == text


@pytest.mark.slow
def test_the_best_checkpoint_does_not_outlive_its_task_or_its_run(tmp_path):
    def best_after(steps, reward):
        config = tiny("a2c", env=Toy, env_config={"length": 1, "reward": reward}, compile=False)
        tfrl.train(config, run_dir=tmp_path, resume=True, stop_steps=steps)
        return checkpoint.read(tmp_path / "best").state["training_score"]

    assert [best_after(20, 5.0), best_after(40, 1.0)] == [5, 1]
    assert checkpoint.read(tmp_path / "best-step-20").state["training_score"] == 5
    for directory in (tmp_path / "checkpoints").iterdir():
        shutil.rmtree(directory)
    with pytest.raises(tfrl.CheckpointError, match="--init_from"):
        best_after(20, 1.0)
    (tmp_path / ".saved").unlink()  # As if it had died before its first checkpoint.
    best_after(20, 1.0)
    assert len(list(tmp_path.glob("best-step-*"))) == 2


def test_functions_that_have_no_name_are_told_apart_by_their_values():
    def closure(level):
        return lambda: Toy({"level": level})

    makers = [closure(1), closure(2), lambda: Toy({"a": 1}), lambda: Toy({"a": 2})]
    makers += [functools.partial(Toy, config={"a": x}) for x in (1, 2)]
    assert len(set(map(env_print, makers))) == 6 and env_print(closure(1)) == env_print(makers[0])


@pytest.mark.slow
def test_replay_is_kept_once_and_only_for_its_task(tmp_path, caplog):
    config = tiny("dqn", "gru", env=Toy, checkpoint_every_s=0, replay_capacity=100_000)
    tfrl.train(config.replace(evaluation_interval=1), run_dir=tmp_path, stop_steps=250)
    stored = sorted(file.parent for file in tmp_path.rglob(checkpoint.MANIFEST))
    assert [checkpoint.holds_replay(x) for x in stored] == [False, False, False, True]
    assert checkpoint.read(stored[1]).arrays("learner")
    saved = checkpoint.read(tmp_path).arrays("plan")
    assert 250 < saved["0/reward"].size < 600  # Not the whole capacity.
    with tfrl.restore(tmp_path) as algo:
        for name, array in algo.source.replay.contents().items():
            np.testing.assert_array_equal(array, saved[f"0/{name}"])
    assert "Replay starts empty" not in caplog.text
    with tfrl.restore(tmp_path, env_config={"reward": 1.0}) as algo:
        assert not algo.source.replay.filled() and "Replay starts empty" in caplog.text
