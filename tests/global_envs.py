"""An environment that uses the global generators. A new process imports this quickly."""
# ruff: noqa: NPY002

import random

import gymnasium as gym
import numpy as np

KINDS = "draws", "draws rarely", "seeds", "seeds with None too", "seeds Python", "seeds when made"
KINDS += ("replaces its own",)


def draws():
    return [np.random.random(), np.random.normal(), random.random(), random.normalvariate()]


class Global(gym.Env):
    observation_space, action_space = gym.spaces.Box(-99, 99, (4,), float), gym.spaces.Discrete(2)

    def __init__(self, kind="draws"):
        if kind == "seeds when made":
            np.random.seed(0)
            random.seed(0)
        self.kind, self.level = kind, sum(draws())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.kind == "seeds with None too" or (self.kind == "seeds" and seed is not None):
            np.random.seed(seed)
        if self.kind == "seeds Python":
            random.seed(seed)
        if self.kind == "replaces its own":
            self.np_random = np.random.default_rng(seed)
        self.t = 0
        return self.look(), {}

    def look(self):
        is_quiet = (
            self.kind in ("draws rarely", "replaces its own") and self.np_random.random() < 0.9
        )
        return self.np_random.random(4) if is_quiet else np.array(draws())

    def step(self, action):
        self.t += 1
        return self.look(), self.level + action * random.gauss(), self.t == 3, False, {}

    def close(self):
        np.random.seed(0)
