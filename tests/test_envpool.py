"""`vector=envpool` gives the rows that Gymnasium would."""

import sys

import gymnasium as gym
import numpy as np
import pytest

import tfrl
from tests.helpers import Toy, tiny
from tfrl.envs import pool
from tfrl.envs.batch import LoopBatch
from tfrl.envs.making import find_env
from tfrl.specs.task import Task

pytest.importorskip("envpool")


def batch(name="CartPole-v1", size=16, seed=0, threads=1, **env_config):
    task = Task.of(gym.make(name))
    return pool.PoolBatch(
        pool.arguments(find_env(name), env_config, task), task, size, seed, threads
    )


def test_each_step_and_each_ending_is_gymnasiums():
    rows, twin = batch(max_episode_steps=9), gym.make("CartPole-v1").unwrapped
    random, ages, endings, lengths = np.random.default_rng(0), np.zeros(16, int), set(), []
    for _ in range(120):
        active = np.flatnonzero(random.random(16) < 0.8).tolist()
        before, was_last = rows.obs[0].copy(), rows.is_last.copy()
        actions = (random.random(16) < 0.95).astype(np.int64)
        rows.step([actions], active)
        np.testing.assert_array_equal(*(np.delete(x, active, 0) for x in (before, rows.obs[0])))
        for i in active:
            assert rows.is_first[i] == was_last[i]
            ages[i] = 0 if was_last[i] else ages[i] + 1
            if was_last[i]:
                assert abs(rows.obs[0][i]).max() <= 0.05
                assert not (rows.reward[i] or rows.is_last[i] or rows.terminated[i])
                continue
            twin.reset(seed=0)
            twin.state = before[i].astype(np.float64)
            obs, reward, terminated, *_ = twin.step(actions[i])
            np.testing.assert_allclose(rows.obs[0][i], obs, atol=1e-5)
            assert (rows.reward[i], rows.terminated[i]) == (reward, terminated)
            assert rows.is_last[i] == (terminated or ages[i] == 9)
            endings.add((terminated, ages[i] == 9))
            lengths += [ages[i]] * bool(rows.is_last[i])
    assert len(endings) == 4  # A termination at the time limit among them.
    assert [(x.reward, x.length) for x in rows.take_episodes()] == [(x, x) for x in lengths]


def random_play(rows, steps):
    """The usual range of each input and of the reward. Rare contacts would be mostly luck."""
    space, seen = rows.task.action.space, []
    space.seed(0)
    for _ in range(steps):
        rows.step([np.stack([space.sample() for _ in range(rows.size)])], range(rows.size))
        seen.append(np.c_[rows.obs[0], rows.reward, rows.is_last])
    return np.quantile(np.concatenate(seen), [0.1, 0.9], 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.thorough_except("Acrobot-v1", "MountainCar-v0")
@pytest.mark.parametrize("name", pool.IDS)
def test_random_play_looks_like_gymnasiums(name):
    try:
        envs = [gym.make(name, max_episode_steps=40) for _ in range(16)]
    except gym.error.DependencyNotInstalled as error:
        pytest.skip(str(error))
    theirs = random_play(LoopBatch(envs, Task.of(envs[0]), 0, ()), 400)
    own = random_play(batch(name, max_episode_steps=40), 400)
    assert (abs(own - theirs) <= 0.3 * (np.ptp(own, 0) + np.ptp(theirs, 0)) + 1e-3).all()


def test_its_episodes_follow_from_the_seed_and_not_from_the_threads():
    def played(**options):
        rows = batch("Pendulum-v1", 4, max_episode_steps=3, **options)
        for _ in range(9):
            rows.step([np.ones((4, 1), np.float32)], range(4))
        return rows.obs[0]

    np.testing.assert_array_equal(played(seed=1), played(seed=1, threads=2))
    assert len(np.unique(np.concatenate([played(seed=1), played(seed=5)]), axis=0)) == 8


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"env": Toy}, "does not have this environment"),
        ({"env": "tfrl/StatelessCartPole-v0"}, "does not have tfrl/StatelessCartPole-v0"),
        ({"wrappers": ["TimeAwareObservation"]}, "without `wrappers`"),
        ({"env_config": {"sutton_barto_reward": True}}, "cannot take env_config.sutton_barto"),
        ({"env": "Blackjack-v1"}, "does not have Blackjack-v1"),
        ({"exact_resume": True}, "`exact_resume` cannot"),
        ({"constraints": {"cost": 1}}, "`constraints` cannot"),
        ({"info_metrics": ["x"]}, "`info_metrics` cannot"),
        ({"num_env_processes": 2}, "`num_env_processes` cannot"),
    ],
)
def test_what_it_cannot_honour_is_refused(settings, named):
    with pytest.raises(tfrl.ConfigError, match=named):
        tfrl.PPOConfig(**{"env": "CartPole-v1", "vector": "envpool"} | settings).build()


def test_hindsight_is_refused():
    with pytest.raises(tfrl.ConfigError, match="`hindsight` cannot"):
        tfrl.SACConfig(env="Pendulum-v1", vector="envpool", hindsight=True)


def test_one_environment_is_enough():
    with tiny("sac", env="Pendulum-v1", vector="envpool", num_envs_per_worker=1).build() as algo:
        assert algo.train()["timesteps_total"] >= 100


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(tfrl.ConfigError, match=r"tfrl\[envpool\]"):
        tfrl.PPOConfig(env="CartPole-v1", vector="envpool").build()


@pytest.mark.slow
def test_a_policy_learned_in_it_plays_in_gymnasium_without_it(tmp_path, monkeypatch):
    config = tfrl.PPOConfig(env="CartPole-v1", vector="envpool", seed=0)
    result = tfrl.train(config, stop_steps=30_000, run_dir=tmp_path / "run")
    with tfrl.restore(tmp_path / "run") as algo:
        assert algo.config.vector == "envpool"
        with pytest.raises(tfrl.ConfigError, match="not Python's"):
            algo.foreach_env(id)
    monkeypatch.setitem(sys.modules, "envpool", None)
    played = tfrl.evaluate(tfrl.load_policy(tmp_path / "run"), 10, seed=0)
    assert result["episode_reward_mean"] > 100 and played["episode_reward_mean"] > 150
