import logging

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from benchmarks.limit_tasks import Bits
from tests.helpers import same_weights, tiny
from tfrl.envs import goals
from tfrl.storage import migrations

BITS = "benchmarks.limit_tasks:Bits-v0"


class Counter(gymnasium.Env):
    """Counts up by itself, from a hundred more in each episode. Its goal is its fifth step in odd
    episodes, and out of reach in the others. Its functions take one row at a time."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], spaces.Box(0, 1e6, (1,)))
    )
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        goals = *(obs := self.observe()).values(), {}
        return obs, self.compute_reward(*goals), self.compute_reward(*goals) > 0, self.t == 7, {}

    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired))

    def observe(self):
        steps = {"achieved_goal": self.t, "desired_goal": 5 if self.episode % 2 else 50}
        return {key: np.float32([100 * self.episode + x]) for key, x in steps.items()}


class Ending(Counter):
    def compute_terminated(self, achieved, desired, info):
        return bool(self.compute_reward(achieved, desired, info))


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 1, *rest


@pytest.mark.parametrize("model", ["mlp", "gru"])
@pytest.mark.parametrize("env", [Counter, Ending])
def test_goals_come_from_later_in_the_episode_with_their_own_rewards_and_ends(env, model):
    """The ring of replay has gone round, so some episodes span its end."""
    config = tiny("dqn", model, env=env, replay_capacity=100, learning_starts=10**6)
    with config.build() as algo:
        for _ in range(3):
            algo.train()
    drawn = algo.source.replay.sample(2000, 0)
    old, new = drawn.windows, algo.source.hindsight.relabelled(drawn, algo.source.replay).windows
    achieved, goal = (x[..., 0] for x in new.obs)
    changed = goal != old.obs[1][..., 0]
    assert 0.5 < changed.any(0).mean() < 0.8
    assert (goal // 100 == achieved // 100).all()
    assert set(goal[changed] % 100) == set(range(1, 8))
    assert all(len(set(goal[:, i][changed[:, i]])) <= 1 for i in range(2000))
    np.testing.assert_array_equal(new.reward, achieved == goal)
    if model == "mlp":
        assert (goal[0] > achieved[0])[changed[0]].all()
    if env is Ending:
        np.testing.assert_array_equal(new.terminated, achieved == goal)
        assert not new.mask[new.terminated].any()
    else:
        np.testing.assert_array_equal(new.terminated, old.terminated & (achieved == goal))
    assert new.is_last[old.is_last].all()


def test_it_is_chosen_and_said_only_where_it_fits(caplog):
    caplog.set_level(logging.INFO, "tfrl")

    def is_chosen(**settings):
        caplog.clear()
        with tiny("sac", **settings).build() as algo:
            assert algo.config.hindsight == ("relabels them in hindsight" in caplog.text)
            return algo.config.hindsight

    assert is_chosen(env=Counter)
    assert not is_chosen(env=Counter, hindsight=False)
    assert not is_chosen(env=Counter, wrappers=[Bonus])
    assert "not those that its `compute_reward` gives" in caplog.text
    for env, words in ((lambda: Bonus(Counter())), "its rewards"), ("CartPole-v1", "achieved_goal"):
        with pytest.raises(tfrl.ConfigError, match=f"`hindsight` cannot be used here.*{words}"):
            tiny("dqn", env=env, hindsight=True).build()


@pytest.mark.slow
@pytest.mark.parametrize(("hindsight", "low", "high"), [(True, 0.9, 1), (False, 0, 0.2)])
def test_bits_are_flipped_only_with_hindsight(hindsight, low, high, tmp_path):
    config = tfrl.DQNConfig(env=Bits, env_config={"size": 12}, hindsight=hindsight, seed=0)
    tfrl.train(config, stop_steps=25_000, export_dir=tmp_path)
    returns = tfrl.evaluate(tmp_path, 50, env=Bits(12), env_config={}, seed=0)["returns"]
    assert low <= np.mean(np.array(returns) > -12) <= high


@pytest.mark.slow
def test_an_exact_resume_relabels_alike(tmp_path):
    with tiny("dqn", "gru", env=BITS, exact_resume=True).build() as unbroken:
        unbroken.train()
        unbroken.save(tmp_path)
        unbroken.train()
    with tfrl.restore(tmp_path) as resumed:
        resumed.train()
    assert resumed.config.hindsight
    assert same_weights(resumed.get_weights(), unbroken.get_weights())


@pytest.mark.slow
def test_it_works_with_workers():
    with tiny("sac", env=BITS, env_config={"size": 4}, num_workers=1).build() as algo:
        results = [algo.train() for _ in range(2)]
    assert algo.source.hindsight
    assert np.isfinite(results[-1]["learner/loss"])


def test_a_wrapper_that_scales_a_rare_reward_and_goals_in_parts_are_refused():
    class Parts(Counter):
        goal = spaces.Tuple([spaces.Discrete(3)] * 2)
        observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)

    scaled = gymnasium.wrappers.TransformReward(Counter(), lambda x: 100 * x)
    for env, words in (scaled, "TransformReward changes"), (Parts(), "arrays of one shape"):
        with pytest.raises(tfrl.ConfigError, match=words):
            goals.require_fit(env)


def test_relabelling_cannot_move_the_real_goal():
    class Moving(Counter):
        def compute_terminated(self, achieved, desired, info):
            self.episode += 1
            return False

    goals.Goals(env := Moving()).ends(np.ones((2, 1)), np.ones((2, 1)))
    assert env.episode == 0


def test_a_run_from_before_hindsight_goes_on_without_it():
    assert migrations.config({"algo": "sac", "metrics_window": 100})["hindsight"] is False
    assert "hindsight" not in migrations.config({"algo": "sac"})


def test_a_vector_of_goal_environments_is_told_that_hindsight_is_off(caplog):
    vector = tiny("dqn", env=lambda _: gymnasium.make_vec("benchmarks.limit_tasks:Bits-v0", 4))
    with vector.build() as algo:
        assert not algo.config.hindsight and "hindsight replay is off" in caplog.text
