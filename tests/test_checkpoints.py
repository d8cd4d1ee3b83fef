import contextlib
import errno
import json
import math
import os
import resource
import sys

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import CART_POLE, Faulty, Toy, same_weights, shake, tiny
from tests.sampling import sampled
from tfrl.configs import text
from tfrl.storage import checkpoint
from tfrl.storage.logs import Logs
from tfrl.storage.run_directory import RunDirectory


class Far(Toy):
    def __init__(self, config=None):
        super().__init__({"obs": spaces.Box(990, 1010, (3,)), "action": spaces.Box(300, 500, (2,))})


@pytest.mark.thorough
@pytest.mark.slow
def test_the_worker_the_policy_a_checkpoint_and_the_export_act_alike(tmp_path):
    with tiny(
        model="gtrxl", env=Far, xla=True, rollout_fragment_length=20, train_batch_size=80
    ).build() as algo:
        algo.train()
        shake(algo, 0.2)
        # With no spread, the worker's samples are its greedy actions.
        algo.set_weights(algo.get_weights() | {"head/log_std": np.full(2, -30.0)})
        weights = algo.get_weights()
        taken = algo.foreach_env(lambda env: env.actions.clear() or env.actions)[0]
        rows = sampled(algo, 4).columns(0)
        algo.save(tmp_path / "saved")
        algo.export(tmp_path / "served")
        with tfrl.restore(tmp_path / "saved") as restored:
            loaded = [tfrl.load_policy(tmp_path / name) for name in ("saved", "served")]
            for policy in (algo.policy, restored.policy, *loaded):
                state, actions = rows.state, []
                for t in np.flatnonzero(~rows.is_last[:-1]):
                    action, state = policy.act(rows.obs[0][t], None if rows.is_first[t] else state)
                    actions.append(action)
                np.testing.assert_allclose(actions, taken, atol=2e-3)
        assert same_weights(weights, algo.get_weights()), "acting moved the normaliser"
    assert np.std(taken) > 5 and abs(weights["encoder/fields/0/normalizer/mean"] - 1000).max() < 3


@pytest.mark.thorough
@pytest.mark.slow
def test_an_export_runs_with_tensorflow_alone_and_counts_its_versions(tmp_path):
    with tiny(model="gru").build() as algo:
        shake(algo)
        assert [algo.export(tmp_path).name for _ in range(2)] == ["1", "2"]
        action, state = algo.policy.act([0.1, 0.2])
    model = tf.saved_model.load(str(tmp_path / "2"))
    outputs = model.signatures["serving_default"](
        obs=tf.constant([[0.1, 0.2]]),
        reward=tf.zeros([1]),
        is_first=tf.constant([True]),
        state=tf.fill([1, len(state)], np.nan),
    )
    assert outputs["action"].numpy().tolist() == [action]
    np.testing.assert_allclose(outputs["next_state"][0], state, atol=1e-6)


def test_a_policy_asks_for_what_it_needs():
    with tiny(model=tfrl.GRUConfig(units=4, use_prev_reward=True)).build() as algo:
        _, state = algo.policy.act([0, 0])
        results = [algo.policy.act([0, 0], state, reward=reward)[1] for reward in (0, 1)]
        assert not np.allclose(*results)
        for kwargs, message in [
            ({"state": state}, "pass `reward=`"),
            ({"state": state[1:], "reward": 0}, r"`state` has shape \(4,\)"),
            ({"state": state, "reward": 0, "prev_action": 2}, "action holds 2"),
            ({"target_return": 3}, "Decision Transformer"),
        ]:
            with pytest.raises(tfrl.Error, match=message):
                algo.policy.act([0, 0], **kwargs)


@pytest.fixture(scope="module")
def trained():
    with tiny(kl_coeff=0.1, kl_target=1e-9).build() as algo:
        algo.result = [algo.train() for _ in range(6)][-1]
        yield algo


@pytest.mark.slow
def test_a_checkpoint_restores_the_optimizer_and_the_counters(trained, tmp_path):
    with tfrl.restore(trained.save(tmp_path), lr=0.5) as algo:
        assert same_weights(algo.get_weights(), trained.get_weights())
        for name, variable in trained.learner.variables.items():
            assert np.any(variable) and np.array_equal(algo.learner.variables[name], variable)
        assert algo.stats.to_json() == trained.stats.to_json()
        result = algo.train()
    assert (result["training_iteration"], result["learner/lr"]) == (7, 0.5)
    assert result["learner/kl_coeff"] == 2 * trained.result["learner/kl_coeff"]
    assert result["time_total_s"] > trained.result["time_total_s"]


def test_any_damage_to_a_checkpoint_is_named(trained, tmp_path):
    random = np.random.default_rng(0)
    for path in sorted(trained.save(tmp_path).iterdir()):
        whole = path.read_bytes()
        letters = [i for i, byte in enumerate(whole) if chr(byte).isalpha()]
        for at in random.choice(letters, 30):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
                path.write_bytes(damaged)
                with pytest.raises(tfrl.CheckpointError, match=path.name):
                    tfrl.load_policy(tmp_path)
        path.write_bytes(whole)


def test_a_future_format_is_refused_by_name(trained, tmp_path):
    manifest = trained.save(tmp_path) / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 7}))
    with pytest.raises(tfrl.CheckpointError, match=r"format version 7.*Upgrade"):
        tfrl.restore(tmp_path)


@pytest.mark.parametrize("failing_sync", [1, 3], ids=["arrays", "manifest"])
def test_a_full_disk_spares_the_previous_checkpoint(trained, tmp_path, monkeypatch, failing_sync):
    before, syncs = checkpoint.read(trained.save(tmp_path)), []

    def sync(descriptor):
        syncs.append(descriptor)
        if len(syncs) == failing_sync:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(tfrl.CheckpointError, match="No space left"):
        trained.save(tmp_path)
    assert checkpoint.read(tmp_path).arrays_file == before.arrays_file
    assert len(list(trained.save(tmp_path).iterdir())) == 2


@pytest.mark.parametrize("setting", ["env", "learner", "imports", "model"])
def test_loading_and_exporting_import_nothing_that_a_checkpoint_names(
    trained, tmp_path, monkeypatch, setting
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    saved = checkpoint.read(trained.save(tmp_path / "a"))
    config = saved.config | {setting: ["planted"] if setting == "imports" else "planted:Thing"}
    checkpoint.write(
        tmp_path / "b", config, saved.task, saved.state, {"model": saved.arrays("model")}
    )
    if setting == "model":
        with pytest.raises(tfrl.ConfigError, match="--import=planted"):
            tfrl.export("b", "out")
    else:
        assert tfrl.load_policy("b").act([0, 0])[0] in (0, 1)
    assert "planted" not in sys.modules


def test_a_pickle_among_the_arrays_is_not_loaded(trained, tmp_path):
    saved = checkpoint.read(trained.save(tmp_path))
    checkpoint.write(
        tmp_path, saved.config, saved.task, saved.state, {"model": {"x": np.array([{}])}}
    )
    with pytest.raises(tfrl.CheckpointError, match="pickle"):
        tfrl.load_policy(tmp_path)


def test_an_environment_that_has_no_name_must_be_given_again(tmp_path):
    with tiny(env=lambda _: Toy()).build() as algo:
        algo.save(tmp_path)
    with pytest.raises(tfrl.ConfigError, match="Give it again, as env="):
        tfrl.restore(tmp_path)
    with pytest.raises(tfrl.ConfigError, match="observation space"):
        tfrl.restore(tmp_path, env="CartPole-v1")
    with tfrl.restore(tmp_path, env=Toy) as algo:
        assert algo.config.env is Toy


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_run_resumes_from_its_newest_whole_checkpoint_without_torn_or_repeated_lines(
    tmp_path, caplog
):
    run, seen = tmp_path / "run", []
    config = tiny(seed=None, checkpoint_every_s=0, keep_checkpoints=2)
    result = tfrl.train(config, run_dir=run, stop_steps=90, resume=True, callback=seen.append)
    assert (
        math.isnan(seen[0]["episode_reward_mean"]) and lines(run)[0]["episode_reward_mean"] is None
    )
    assert result == seen[-1] and seen[-2]["timesteps_total"] < 90 <= result["timesteps_total"]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["00000004", "00000005"]
    seed = text.read(run / "config.yaml")["seed"]
    with pytest.raises(tfrl.ConfigError, match="already holds a run"):
        tfrl.train(config, run_dir=run, stop_steps=1)
    with (
        RunDirectory(run, resume=True),
        pytest.raises(tfrl.CheckpointError, match="Another process"),
    ):
        tfrl.train(run_dir=run, resume=True)

    next((run / "checkpoints/00000005").glob("*.npz")).write_bytes(b"")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"training_iteration": 6, "time')
    (run / "checkpoints/00000099").mkdir()  # As a kill inside a save leaves it.
    run = run.rename(tmp_path / "moved")
    tfrl.train(
        config, run_dir=run, resume=True, callback=lambda r: np.equal(r["training_iteration"], 7)
    )
    assert "00000005" in caplog.text and text.read(run / "config.yaml")["seed"] == seed
    assert [line["training_iteration"] for line in lines(run)] == list(range(1, 8))
    kept = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert kept == ["00000005.damaged", "00000006", "00000007"] and "00000099" in caplog.text
    assert tfrl.train(run_dir=run, resume=True, stop_steps=90)["training_iteration"] == 7
    stored = tfrl.train(run_dir=run, resume=True, callback=lambda result: True)
    assert stored["training_iteration"] == 7, "the run's own limit was not kept"

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run)).Reload().Scalars("training_iteration")
    assert {event.value for event in events} == set(range(1, 8))


def test_a_line_that_does_not_fit_is_not_torn(tmp_path):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as cleanup:
        logs = Logs(tmp_path / "metrics.jsonl", 0, 0, cleanup)
        result = {"timesteps_total": 1, "words": "x" * 1000}
        logs.add(result)
        cleanup.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limit)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limit[1]))
        with pytest.raises(tfrl.CheckpointError, match=r"Cannot write .*metrics\.jsonl"):
            logs.add(result)
    assert lines(tmp_path) == [result]


@pytest.mark.parametrize("damage", ["\n", '{"training_it\0\0\n', '{"training_iteration": 92}\n'])
def test_a_damaged_line_does_not_take_later_results_with_it(damage, tmp_path, caplog):
    whole = [json.dumps({"training_iteration": i}) + "\n" for i in range(1, 6)]
    (tmp_path / "metrics.jsonl").write_text("".join([whole[0], damage, *whole[2:]]))
    with contextlib.ExitStack() as cleanup:
        logs = Logs(tmp_path / "metrics.jsonl", 4, 0, cleanup)
        logs.add({"training_iteration": 5, "timesteps_total": 1})
    assert [line["training_iteration"] for line in lines(tmp_path)] == [1, 3, 4, 5]
    assert logs.kept == {"training_iteration": 4} and "left out: 1" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["checkpoints/1000/model.ckpt"], r"model\.ckpt exists"),
        (["metrics.jsonl"], r"metrics\.jsonl exists"),
        (["config.yaml", "checkpoints/last.pt"], r"config\.yaml exists"),
        (["config.yaml"], r"config\.yaml exists"),
        (["checkpoint.json"], "is a checkpoint"),
    ],
)
def test_a_resume_does_not_take_over_what_is_not_a_run(names, message, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("theirs: 1")
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.train(tiny("pg"), run_dir=tmp_path, resume=True, stop_steps=1)
    assert all((tmp_path / name).read_text() == "theirs: 1" for name in names)


@pytest.mark.thorough
def test_one_call_starts_from_a_checkpoint_and_resumes_however_early_it_died(trained, tmp_path):
    config = tfrl.PGConfig(env=CART_POLE, compile=False, train_batch_size=16)
    options = {"run_dir": tmp_path / "b", "init_from": trained.save(tmp_path / "a"), "resume": True}
    (tmp_path / "b/checkpoints/00000000").mkdir(parents=True)
    (tmp_path / "b/checkpoints/00000000/arrays-0123abcd.npz.partial").touch()
    for iteration in (1, 2):
        result = tfrl.train(config, callback=lambda _: True, **options)
        assert result["training_iteration"] == iteration


@pytest.mark.thorough
def test_the_return_is_judged_only_on_a_full_window_of_this_environment(tmp_path, caplog):
    config = tiny("pg", env=Toy, env_config={"reward": 1.0, "length": 2}, metrics_window=30)
    assert 30 <= tfrl.train(config, run_dir=tmp_path, stop_return=2)["episodes_total"] < 40
    harder = config.replace(env_config={"reward": -1.0, "length": 2}, info_metrics=["tt"])
    result = tfrl.train(harder, run_dir=tmp_path, resume=True, stop_return=2, stop_steps=150)
    assert result["episode_reward_mean"] == -2 and "`info_metrics` names ['tt']" in caplog.text


@pytest.mark.slow
def test_a_run_that_fails_keeps_its_progress_and_one_that_never_starts_leaves_nothing(tmp_path):
    config = tiny(env=Faulty, env_config={"bad_indices": [0], "after": 12})
    with pytest.raises(tfrl.WorkerError):
        tfrl.train(config, run_dir=tmp_path / "a")
    assert (
        checkpoint.read(tmp_path / "a").state["tally"]["iterations"]
        == len(lines(tmp_path / "a"))
        > 0
    )
    with pytest.raises(tfrl.ConfigError):
        tfrl.train(tiny(env="Nope-v0"), run_dir=tmp_path / "b")
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_init_from_takes_weights_and_model_but_a_fresh_optimizer(trained, tmp_path):
    config = tfrl.A2CConfig(env=CART_POLE, xla=False, lr=0, train_batch_size=16)
    result = tfrl.train(
        config, run_dir=tmp_path / "b", init_from=trained.save(tmp_path / "a"), stop_steps=1
    )
    saved = checkpoint.read(tmp_path / "b")
    assert checkpoint.candidates(tmp_path / "b")[-1].name == "00000000"
    assert same_weights(saved.arrays("model"), trained.get_weights())
    assert result["training_iteration"] == saved.arrays("learner")["optimizer/count"] == 1
    with pytest.raises(tfrl.ConfigError, match=r"another model.*`model.name` was mlp, and is now"):
        tfrl.train(config.replace(model="gru"), init_from=tmp_path / "a")


def test_another_window_is_refused_by_its_settings_name(tmp_path):
    with tiny(model="gtrxl").build() as algo:
        algo.save(tmp_path)
    with pytest.raises(tfrl.ConfigError, match=r"run\. `model.memory` was 3, and is now 5\. The"):
        tfrl.restore(tmp_path, **{"model.memory": 5})
