"""Wrappers behind which a policy would be served other numbers than it trained on."""

import collections
import copy
import threading

import gym as old_gym
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from tests.games import Bench, Depot
from tests.test_games import OneLegal
from tfrl.envs.making import EnvContext, close_env, make_env
from tfrl.envs.vetting import wrapper_fault


def fault(make):
    env = make_env(lambda _: make(), EnvContext())
    try:
        return wrapper_fault(env)
    finally:
        close_env(env)


def pole():
    return gym.make("CartPole-v1")


def normalized():
    return wrappers.NormalizeObservation(pole())


class Mean:
    total = count = 0

    def __call__(self, x):
        self.total, self.count = self.total + x, self.count + 1
        return self.total / self.count


class Centred(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = Mean()

    def observation(self, obs):
        return obs - self.mean(obs)


class WarmedUp(gym.ObservationWrapper):
    """Divides by the largest value so far, after 100 steps."""

    def __init__(self, env):
        super().__init__(env)
        self.lock, self.count, self.most = threading.Lock(), 0, 1e-8

    def observation(self, obs):
        with self.lock:
            self.count, self.most = self.count + 1, max(self.most, abs(obs).max())
        return obs / self.most if self.count > 100 else obs


class CentredAtEnds(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen, self.mean = [], 0

    def observation(self, obs):
        self.seen.append(obs)
        return obs - self.mean

    def step(self, action):
        outcome = super().step(action)
        self.mean = np.mean(self.seen, 0) if any(outcome[2:4]) else self.mean
        return outcome


@pytest.mark.parametrize("wrapper", [WarmedUp, CentredAtEnds])
def test_statistics_that_act_only_later_are_found(wrapper):
    assert wrapper.__name__ in wrapper_fault(wrapper(gym.make("Pendulum-v1")))


class Scaled:
    """Of no library's, over rewards that are always 1."""

    def __init__(self, env):
        self.inner, self.mean = env, Mean()
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        obs, reward, *rest = self.inner.step(action)
        return obs, reward / self.mean(reward), *rest


class Locked(wrappers.NormalizeObservation):
    def __init__(self, env):
        super().__init__(env)
        self.lock = threading.Lock()


class TeamScaled(BaseParallelWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.means = collections.defaultdict(Mean)

    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, {x: reward - self.means[x](reward) for x, reward in rewards.items()}, *rest


class TurnsCentred(BaseWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = Mean()

    def observe(self, agent):
        return (obs := self.env.observe(agent)) - self.mean(obs)


class TurnsScaled(BaseWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = Mean()

    def step(self, action):
        self.env.step(action)
        self.rewards = {x: reward / self.mean(reward) for x, reward in self.env.rewards.items()}


class NoisyBench(Bench):
    def observe(self, agent):
        return super().observe(agent) + np.random.default_rng().random(2, np.float32)


def closure():
    mean = Mean()
    return wrappers.TransformObservation(pole(), lambda obs: obs - mean(obs), None)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("NormalizeObservation", lambda: wrappers.FrameStackObservation(normalized(), 2)),
        ("NormalizeReward", lambda: wrappers.ClipReward(wrappers.NormalizeReward(pole()), -9, 9)),
        ("Locked", lambda: Locked(pole())),
        ("NormalizeObservation", lambda: old_gym.wrappers.NormalizeObservation(pole())),
        ("NormalizeReward", lambda: wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1"))),
        ("NormalizeObservation", lambda: gym.vector.AsyncVectorEnv([normalized])),
        (
            "NormalizeReward",
            lambda: gym.vector.SyncVectorEnv([pole, lambda: wrappers.NormalizeReward(pole())]),
        ),
        ("Centred", lambda: wrappers.TimeLimit(Centred(pole()), 3)),
        ("Centred", lambda: gym.vector.SyncVectorEnv([lambda: Centred(pole())] * 2)),
        ("Scaled", lambda: Scaled(pole())),
        ("TransformObservation", closure),
        ("TeamScaled", lambda: TeamScaled(Depot())),
        ("TurnsScaled", lambda: TurnsScaled(Bench(4))),
        ("TurnsCentred", lambda: TurnsCentred(NoisyBench(4))),
    ],
)
def test_a_wrapper_with_statistics_is_found_wherever_it_is(name, make):
    assert f"The wrapper {name} keeps statistics" in fault(make)


class Counter(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, nested=False):
        self.now, self.held, box = np.zeros(1, np.float32), {}, spaces.Box(0, 99, (1,))
        self.observation_space, self.nested = spaces.Dict(t=box) if nested else box, nested

    def show(self):
        self.held["t"] = self.now.copy()
        return self.held if self.nested else self.now

    def reset(self, seed=None, options=None):
        self.now[:] = 0
        return self.show(), {}

    def step(self, action):
        self.now += 1
        return self.show(), 0.0, False, False, {}


class Change(gym.ObservationWrapper):
    """It forgets nothing at a reset, but remembers only one step."""

    before = 0

    def observation(self, obs):
        change, self.before = obs - self.before, obs
        return change


def stacked(env):
    return wrappers.FrameStackObservation(env, 3)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("FrameStackObservation", lambda: wrappers.FlattenObservation(stacked(Counter()))),
        ("FrameStackObservation", lambda: stacked(wrappers.TimeLimit(Counter(nested=True), 5))),
        ("FrameStackObservation", lambda: gym.vector.SyncVectorEnv([lambda: stacked(Counter())])),
        ("FrameStackObservation", lambda: gym.vector.AsyncVectorEnv([lambda: stacked(Counter())])),
        ("DelayObservation", lambda: wrappers.DelayObservation(Counter(), 1)),
        ("Change", lambda: Change(Counter())),
    ],
)
def test_a_reused_array_is_found_beneath_a_wrapper_that_keeps_it(name, make):
    assert f"overwrites the earlier observations that the wrapper {name} keeps" in fault(make)


class Harmless(gym.Wrapper):
    """Keeps the last observation, reports statistics, anneals a bonus, and may add noise."""

    def __init__(self, env, noise=lambda: 0):
        super().__init__(env)
        self.mean, self.bonus, self.noise = Mean(), 1.0, noise

    def step(self, action):
        self.last, reward, *ends, _ = self.env.step(action)
        self.bonus *= 0.99
        return self.last, reward + self.bonus + self.noise(), *ends, {"mean": self.mean(reward)}


def frozen():
    env = normalized()
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    "make",
    [
        frozen,
        lambda: stacked(wrappers.RecordEpisodeStatistics(pole())),
        lambda: stacked(wrappers.TransformObservation(Counter(), copy.deepcopy, None)),
        lambda: Change(pole()),
        lambda: Harmless(Counter()),
        lambda: Harmless(pole(), lambda: np.random.random()),  # noqa: NPY002
        lambda: Harmless(OneLegal()),
    ],
)
def test_other_wrappers_pass_and_are_left_as_they_were(make):
    assert wrapper_fault(env := make()) is None
    assert "step" not in vars(env).keys() | vars(env.env).keys()


def test_an_environment_with_only_plain_wrappers_is_not_played():
    assert wrapper_fault(env := wrappers.FlattenObservation(pole())) is None
    assert env.unwrapped.state is None
