"""What a resume takes up again, and where: with `exact_resume`, everything."""

import itertools
import os
import random
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import CART_POLE, Faulty, Toy, python, same_weights, shake, tiny
from tests.sampling import sampled
from tfrl.base.errors import DataError
from tfrl.cluster.hosts import LocalHosts
from tfrl.envs.recorded import RecordedBatch
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import signals

UNTIMED = ("timesteps_total", "episodes_total", "episode_reward_mean", "learner/loss")
CLOCKED = tfrl.GRUConfig(hidden=[8], units=8, use_episode_step=True)
STAGGERED = {"env": Toy, "env_config": {"length": 14}, "stagger_envs": True}
slow = pytest.mark.slow


def resumes_exactly(config, path, before=3, after=3):
    with config.replace(exact_resume=True).build() as algo:
        for _ in range(before):
            algo.train()
        algo.save(path)
        expected = [algo.train() for _ in range(after)][-1]
        weights = algo.get_weights()
    assert not same_weights(weights, checkpoint.read(path).arrays("model"))
    with tfrl.restore(path) as algo:
        result = [algo.train() for _ in range(after)][-1]
        assert same_weights(algo.get_weights(), weights)
    np.testing.assert_equal(*([x[key] for key in UNTIMED] for x in (result, expected)))


@pytest.mark.thorough_except("idle envs", "replay")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "settings", "before"),
    [
        pytest.param("ppo", "gru", {"train_batch_size": 15}, 5, marks=slow, id="idle envs"),
        pytest.param("dqn", "gru", {"env": Toy}, 2, marks=slow, id="replay"),
        pytest.param(
            "sac", "gru", {"env": "Pendulum-v1"}, 2, marks=pytest.mark.thorough, id="two memories"
        ),
        pytest.param(
            "dqn",
            "mlp",
            {"learning_starts": 200},
            1,
            marks=pytest.mark.thorough,
            id="before learning",
        ),
        pytest.param("a2c", "mlp", {"env": "tfrl/StatelessCartPoleGraph-v0"}, 3, marks=slow),
        pytest.param("a2c", CLOCKED, STAGGERED, 3, marks=slow, id="waiting envs"),
        pytest.param("pg", "mlp", {"env": Toy}, 0, id="before sampling"),
    ],
)
def test_an_exact_resume_ends_like_an_unbroken_run(name, model, settings, before, tmp_path, caplog):
    resumes_exactly(tiny(name, model, **settings), tmp_path, before)
    assert "not exact" not in caplog.text


class OwnGenerators(Toy):
    """Draws from generators of every kind, one of which all instances share."""

    def __init__(self, shared):
        nested = {"a": spaces.Box(-1, 1, (2,), np.float64), "b": spaces.Discrete(3, start=4)}
        super().__init__({"obs": spaces.Dict(nested), "action": spaces.Dict(nested)})
        self.shared, self.old, self.python = shared, np.random.RandomState(), random.Random()

    def reset(self, **options):
        self.bonus = self.shared.random()
        return super().reset(**options)

    def reward(self, action):
        return self.bonus + self.old.randn() + self.python.random() + action["a"][1] * action["b"]


def test_episodes_are_replayed_from_any_row_with_any_generator():
    def batch(seed):
        shared = np.random.default_rng()
        envs = [gym.wrappers.TimeLimit(OwnGenerators(shared), 6) for _ in range(3)]
        return RecordedBatch(envs, Task(envs[0].observation_space, envs[0].action_space), seed, ())

    original, chance = batch(0), np.random.default_rng(0)
    for seed in range(1, 15):
        copy = batch(seed)
        copy.restore(original.snapshot())
        actions = [chance.uniform(-1, 1, (3, 2)).astype(np.float32), chance.integers(4, 7, 3)]
        for rows in (original, copy):
            rows.step(actions, [0, 1, 2])
        np.testing.assert_equal(*([x.obs, x.reward, x.take_episodes()] for x in (original, copy)))
    original._envs[1].env.unwrapped.reward = lambda action: 0.0
    with pytest.raises(DataError, match="environment 1 gave other"):
        for _ in range(3):
            original.step(actions, [0, 1, 2])
            batch(0).restore(original.snapshot())


class Forgetful(Toy):
    """Its rewards come from outside it."""

    ticks = itertools.count()

    def reward(self, action):
        return float(next(self.ticks))


def test_a_resume_that_cannot_be_exact_says_why_and_begins_new_episodes(tmp_path, caplog):
    config = tiny("pg", env=Forgetful, env_config={"length": 50}, exact_resume=True)
    with config.build() as algo:
        algo.workers.gather(4)
        algo.save(tmp_path)
    for changes, reason in [
        ({}, "worker 0 begins new episodes: environment 0 gave other"),
        ({"num_envs_per_worker": 2}, "number of environments"),
        ({"seed": 1}, "same environment, seed and workers"),
    ]:
        caplog.clear()
        with tfrl.restore(tmp_path, **changes) as algo:
            assert reason in caplog.text
            assert sampled(algo, 2).is_first[0].all()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        *((name, {}, f"synchronous algorithm, and {name}") for name in ("a3c", "impala", "apex")),
        ("ppo", {"sample_async": True}, "sample_async"),
        ("ppo", {"env": lambda: gym.make_vec(CART_POLE, 4)}, "VectorEnv"),
    ],
)
def test_what_cannot_be_exact_refuses_the_setting(name, settings, message):
    with pytest.raises(tfrl.ConfigError, match=f"`exact_resume`.*{message}"):
        tiny(name, exact_resume=True, **settings).build()


BREAKS = {"bad_indices": [0], "after": 6}


@pytest.mark.parametrize(
    "settings",
    [{"env_config": BREAKS}, {"evaluation_interval": 2, "evaluation_env_config": BREAKS}],
    ids=["sampling", "evaluating"],
)
def test_an_exact_run_does_not_save_half_an_iteration(settings, tmp_path, caplog):
    config = tiny("pg", env=Faulty, exact_resume=True, compile=False, **settings)
    with pytest.raises((tfrl.WorkerError, RuntimeError), match="the simulator broke"):
        tfrl.train(config, run_dir=tmp_path)
    assert "cut short" in caplog.text and not checkpoint.candidates(tmp_path)


@pytest.mark.parametrize("is_patient", [False, True])
def test_only_a_repeated_signal_cuts_an_exact_runs_iteration_short(is_patient, monkeypatch):
    monkeypatch.setattr(signals, "_GRACE_S", 0)
    reached = 0
    with signals.Signals(is_patient) as noted, noted.interruptible():
        for reached in (1, 2, 3):  # noqa: B007
            os.kill(os.getpid(), signal.SIGTERM)
            if noted._timer:
                noted._timer.join()
    assert (noted.received, reached) == (signal.SIGTERM, 1 + is_patient)


def test_every_resume_continues_the_random_streams_in_new_episodes(tmp_path):
    def draws(algo):
        """The policy is still uniform, so its actions show the stream alone."""
        return sampled(algo, 4), algo.source.replay.random.random()

    with tiny("dqn", env=Toy, env_config={"length": 50}, epsilon=1.0).build() as algo:
        first, _ = draws(algo)
        algo.save(tmp_path)
        expected, number = draws(algo)
    assert not np.array_equal(first.action, expected.action)
    with tfrl.restore(tmp_path) as algo:
        fragment, drawn = draws(algo)
    assert np.array_equal(fragment.action, expected.action) and drawn == number
    assert fragment.is_first[0].all() and not np.array_equal(fragment.obs[0][0], first.obs[0][0])
    with tfrl.restore(tmp_path, seed=1) as algo:
        fragment, drawn = draws(algo)
    assert not np.array_equal(fragment.action, expected.action) and drawn != number


@pytest.mark.parametrize("name", ["pg", pytest.param("apex", marks=slow)])
def test_a_run_of_four_workers_resumes_with_none_after_a_move(name, tmp_path, monkeypatch):
    # Four workers in this process. `benchmarks.faults moved` does the same on Ray.
    monkeypatch.setattr("tfrl.rollout.workers.make_hosts", lambda config: LocalHosts())
    replay = {"checkpoint_replay": True, "num_replay_buffer_shards": 2} if name == "apex" else {}
    config = tiny(name, num_workers=4, compile=False, **replay)
    first = tfrl.train(config, run_dir=tmp_path / "a", stop_steps=1)
    moved, steps = (tmp_path / "a").rename(tmp_path / "b"), first["timesteps_total"] + 1
    last = tfrl.train(config.replace(num_workers=0), run_dir=moved, resume=True, stop_steps=steps)
    assert (first["num_healthy_workers"], last["num_healthy_workers"]) == (4, 0)
    assert last["training_iteration"] == 2 and not (tmp_path / "a").exists()


@pytest.mark.thorough
@slow
def test_a_runs_policy_loads_without_ray_or_the_environments_module(tmp_path):
    with tiny(model="gru", env="tests.helpers:Toy").build() as algo:
        shake(algo)
        algo.config = algo.config.replace(num_workers=4)
        algo.save(tmp_path / "run/checkpoints/00000001")
        expected = algo.policy.act([0.1, 0.2])[1]
    script = (
        "import sys; sys.modules.update(ray=None, tests=None); import tfrl; "
        "print(*tfrl.load_policy('run').act([0.1, 0.2])[1])"
    )
    done = python("-c", script, cwd=tmp_path)
    assert [float(x) for x in done.stdout.split()] == pytest.approx(expected, abs=1e-6), done.stderr


def test_a_finished_run_is_left_as_it_is_until_it_gets_a_new_limit(tmp_path, caplog):
    def stored():
        return [p.read_bytes() for p in sorted(tmp_path.rglob("*.json*"))]

    caplog.set_level("INFO", "tfrl")
    last = tfrl.train(tiny("pg", compile=False), run_dir=tmp_path, stop_steps=30)
    before = stored()
    np.testing.assert_equal(tfrl.train(run_dir=tmp_path, resume=True, callback=pytest.fail), last)
    assert stored() == before and "already reached a limit (stop_steps=30)" in caplog.text
    assert tfrl.train(run_dir=tmp_path, resume=True, stop_steps=50)["training_iteration"] == 3
