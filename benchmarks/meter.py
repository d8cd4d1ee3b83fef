"""The yardstick that every library is timed by: the environment logs its own steps and returns.

Peers import this in their own environments, so it needs only Gymnasium.
"""

import os
import time

import gymnasium
import numpy as np

_EVERY = 128
_steps = 0  # Of all the environments in this process.


def log(kind, value=0):
    """`begin` just before the first sample; a count of `steps`; an `episode`'s return."""
    with open(os.environ["METER_LOG"], "a") as file:  # noqa: PTH123
        file.write(f"{kind} {time.time()} {value}\n")


def _count():
    global _steps
    _steps += 1
    if _steps % _EVERY == 0:
        log("steps", _EVERY)


class Metered(gymnasium.Wrapper):
    """An environment, or the task `name` with only the `shown` part of its observations."""

    def __init__(self, name, shown=slice(None)):
        is_id = isinstance(name, str)
        super().__init__(gymnasium.make(name, disable_env_checker=True) if is_id else name)
        self._shown, self._total = shown, 0.0
        if not is_id:
            return
        high = self.env.observation_space.high[self._shown]
        self.observation_space = gymnasium.spaces.Box(-high, high, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        self._total = 0.0
        obs, info = self.env.reset(seed=seed, options=options)
        return obs[self._shown], info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        _count()
        self._total += reward
        if terminated or truncated:
            log("episode", self._total)
        return obs[self._shown], reward, terminated, truncated, info


def stateless(*_, **__):
    return Metered("CartPole-v1", slice(0, 4, 2))


def whole(*_, **__):
    return Metered("CartPole-v1")


def pendulum(*_, **__):
    return Metered("Pendulum-v1")


def pong(*_, **__):
    """As tfrl's `atari` preset makes it."""
    game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1, obs_type="grayscale")
    frames = gymnasium.wrappers.AtariPreprocessing(game)
    return Metered(gymnasium.wrappers.FrameStackObservation(frames, 4))


def spread(*_, **__):
    """MPE2's simple_spread. A step is one of the whole environment."""
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env()
    step = env.step

    def counted(actions):
        _count()
        return step(actions)

    env.step = counted
    return env
