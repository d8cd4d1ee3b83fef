from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tfrl
from tests.helpers import Toy, same_weights, tiny, train_until_update
from tfrl.configs.plain import CONFIGS
from tfrl.rollout import novelty
from tfrl.rollout.shaping import Shaping
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

TASK = Task(spaces.Box(-9, 9, (2,)), spaces.Discrete(2))


@given(st.integers(0, 2**32), st.integers(1, 7), st.sampled_from([0, 0.2, 1]))
def test_the_distance_is_to_the_nearest_earlier_observation_of_the_episode(seed, length, ends):
    random = np.random.default_rng(seed)
    points = random.integers(0, 4, (4 * length + 1, 2)).astype(float)
    is_first = np.r_[True, random.random(4 * length) < ends]
    expected, seen = [], []
    for point, first in zip(points, is_first, strict=True):
        seen = [] if first else seen
        expected.append(min((np.linalg.norm(point - x) for x in seen), default=0))
        seen.append(point)
    memory, pieces = (
        novelty.Novelty(2, 1, 0),
        [slice(i * length, (i + 1) * length + 1) for i in range(4)],
    )
    found = np.concatenate([memory._nearest(0, points[rows], is_first[rows]) for rows in pieces])
    np.testing.assert_allclose(found, expected[1:], atol=1e-6)


def shaped(rewards, clip=False, weight=0.0, scale=1.0):
    fragment = Fragment.zeros(TASK, len(rewards), 1, 0)
    fragment.is_first[0], fragment.reward[:, 0] = True, rewards
    fragment.obs[0][:, 0, 0] = scale * np.array([0, 1, 2, 1, 0])
    spec = SimpleNamespace(clip_rewards=clip, exploration_bonus=weight, seed=0)
    result = Shaping(spec, 1, 2)(fragment, 0)
    np.testing.assert_array_equal(result.reward[:, 0], rewards)
    return result.learned_reward[:, 0]


def test_clipping_keeps_the_sign_or_bounds_the_size():
    assert shaped([0, 0.5, -7, 3, 0], clip=True).tolist() == [0, 1, -1, 1, 0]
    assert shaped([0, 0.5, -7, 3, 0], clip=2.0).tolist() == [0, 0.5, -2, 2, 0]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_bonus_is_centred_and_in_units_of_the_prize_whatever_the_observation_s_units(scale):
    np.testing.assert_allclose(
        shaped([0] * 5, weight=0.1, scale=scale), [0, 0.1, 0.1, -0.1, -0.1], 1e-4
    )
    np.testing.assert_allclose(shaped([0, 0, 0, 0, 50], weight=0.1), [0, 5, 5, -5, 45], 1e-4)


@pytest.mark.thorough_except("ppo", "dqn")
@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "a3c", "impala", "dqn", "apex", "sac"])
def test_the_bonus_reaches_the_learner_and_no_reported_return(algo):
    results = []
    for weight in 0, 100.0:
        settings = {"env_config": {"max_episode_steps": 4}, "normalize_rewards": False}
        with tiny(algo, exploration_bonus=weight, **settings).build() as built:
            results.append(train_until_update(built))
    assert [x["episode_reward_max"] for x in results] == [4, 4]
    assert [x["episode_reward_min"] for x in results] == [4, 4]
    assert results[1]["learner/loss"] > 10 * abs(results[0]["learner/loss"])


@pytest.mark.thorough
def test_a_run_with_a_bonus_resumes_exactly(tmp_path):
    config = tiny("dqn", env=Toy, exploration_bonus=True, exact_resume=True)
    with config.build() as whole:
        whole.train()
        whole.save(tmp_path / "half")
        whole.train()
        with tfrl.restore(tmp_path / "half") as resumed:
            resumed.train()
            assert same_weights(whole.get_weights(), resumed.get_weights())


class Lock(gym.Env):
    """Pays 1 for 12 right moves in a row. A wrong one goes back to the start."""

    observation_space, action_space = spaces.Box(-0.1, 1.1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.t = 0
        return self.observe(), {}

    def observe(self):  # Noisy, so that no observation repeats.
        return np.float32([self.place / 12 + self.np_random.uniform(-0.005, 0.005)])

    def step(self, action):
        self.place, self.t = (self.place + 1) * (action == 2), self.t + 1
        is_open = self.place == 12
        return self.observe(), float(is_open), is_open, self.t == 30, {}


@pytest.mark.slow
@pytest.mark.parametrize("bonus", [True, False])
@pytest.mark.parametrize("algo", ["ppo", pytest.param("dqn", marks=pytest.mark.thorough)])
def test_the_bonus_finds_a_reward_that_random_play_does_not(algo, bonus):
    config = CONFIGS[algo](env=Lock, exploration_bonus=bonus, hold_noise=False, seed=0)
    best, steps = 0, 0
    with config.build() as built:
        while best < 0.8 and steps < 30_000:
            result = built.train()
            best, steps = max(best, result["episode_reward_mean"] or 0), result["timesteps_total"]
    assert best >= 0.8 if bonus else best < 0.05
