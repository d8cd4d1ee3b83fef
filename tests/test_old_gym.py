"""Environments in the `gym` package's style work as `env=`."""

import gymnasium
import numpy as np
import pytest

import tfrl
from tfrl.envs.making import EnvContext, find_env, make_env
from tfrl.envs.old_gym import convert_space

gym = pytest.importorskip("gym")


class Countdown(gym.Env):
    """Pays 1 a step, and ends after `length` of them."""

    observation_space = gym.spaces.Box(0, 9, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None, length=3, info=None):
        self.length, self.info, self.seeds = (config or {}).get("length", length), info, []

    def seed(self, seed=None):
        self.seeds.append(seed)

    def reset(self):
        self.left = self.length
        return np.array([self.left], np.float32)

    def step(self, action):
        self.left -= 1
        return np.array([self.left], np.float32), 1.0, not self.left, self.info or {}


def made(env, **env_config):
    return make_env(find_env(env), EnvContext(env_config))


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_reset_gains_info_and_seeds_through_the_old_method(wrap):
    env = made(lambda: wrap(Countdown()))
    obs, info = env.reset(seed=7)
    env.reset()
    assert (obs.tolist(), info, env.seeds) == ([3.0], {}, [7])


@pytest.mark.parametrize(
    ("info", "flags"), [({}, (True, False)), ({"TimeLimit.truncated": True}, (False, True))]
)
def test_done_is_split_into_terminated_and_truncated(info, flags):
    env = made(lambda: Countdown(length=2, info=info))
    env.reset()
    assert [env.step(0)[2:4] for _ in range(2)] == [(False, False), flags]


def test_an_observation_that_looks_like_a_pair_with_info_stays_whole():
    class Paired(Countdown):
        observation_space = gym.spaces.Tuple(
            [gym.spaces.Discrete(2), gym.spaces.Dict(a=gym.spaces.Discrete(3))]
        )

        def reset(self):
            return 1, {"a": 2}

    assert made(Paired).reset() == ((1, {"a": 2}), {})


def test_every_kind_of_space_is_converted():
    def nested(s):
        parts = [s.Discrete(3, start=1), s.MultiDiscrete([2, 3]), s.MultiBinary(4)]
        return s.Dict(a=s.Box(0, 255, (2, 2), np.uint8), b=s.Tuple(parts))

    assert convert_space(nested(gym.spaces)) == nested(gymnasium.spaces)


def test_the_last_version_of_gym_passes_through_and_repeats_with_a_seed():
    from gym.envs.classic_control import CartPoleEnv

    env = made(lambda: CartPoleEnv())
    assert env.reset(seed=1)[0].tolist() == env.reset(seed=1)[0].tolist()
    assert env.step(0)[1:4] == (1.0, False, False)


def test_an_id_registered_with_gym_keeps_its_arguments_and_time_limit(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Countdown-v0", Countdown, max_episode_steps=2, kwargs={"length": 5}
    )
    monkeypatch.setitem(gym.envs.registry, spec.id, spec)
    env = made("Countdown-v0")
    assert env.reset()[0].tolist() == [5.0]
    assert [env.step(0)[3] for _ in range(2)] == [False, True]


def test_a_gymnasium_environment_is_left_alone():
    env = gymnasium.make("CartPole-v1")
    assert made(lambda: env) is env


@pytest.mark.slow
def test_it_trains_and_evaluates():
    config = tfrl.PGConfig(
        env=Countdown, env_config={"length": 4}, train_batch_size=64, compile=False
    )
    with config.build() as algo:
        assert algo.train()["episode_reward_mean"] == 4
        assert tfrl.evaluate(algo.policy, 2, env=Countdown, seed=0)["returns"] == [4, 4]
