"""Toy environments with known answers, and shortcuts that tests share."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tfrl
from tfrl.algos.ppo import PPOLearner
from tfrl.configs.plain import CONFIGS

ROOT = Path(__file__).parent.parent
CART_POLE = "tfrl/StatelessCartPole-v0"
SMALL = {
    "mlp": tfrl.MLPConfig(hidden=[8]),
    "lstm": tfrl.LSTMConfig(hidden=[8], units=8),
    "gru": tfrl.GRUConfig(hidden=[8], units=8),
    "lru": tfrl.LRUConfig(hidden=[8], units=8),
    "gtrxl": tfrl.GTrXLConfig(hidden=[8], width=8, memory=3),
    "dnc": tfrl.DNCConfig(hidden=[8], units=8, num_cells=4, cell_size=3),
}


def golden(name):
    return json.loads((ROOT / "tests/golden" / f"{name}.json").read_text())


def tiny(algo="ppo", model="mlp", **settings):
    """A config that builds in a second: small, in the driver, and without XLA."""
    values = {"env": CART_POLE, "seed": 0, "xla": False, "num_workers": 0}
    values |= {"num_envs_per_worker": 4, "rollout_fragment_length": 5, "train_batch_size": 20}
    if algo == "ppo":
        values |= {"num_epochs": 4}
    if algo in ("dqn", "apex", "sac"):
        values |= {"learning_starts": 40, "timesteps_per_iteration": 100, "replay_capacity": 2000}
        values |= {"training_intensity": 2}
    if algo == "sac":
        values |= {"critic_hidden": [8]}
    model = SMALL.get(model, model) if isinstance(model, str) else model
    return CONFIGS[algo](model=model, **values | settings)


def shake(algo, size=0.3):
    """Moves every trained weight. Heads start at zero, where any two policies agree."""
    random, weights = np.random.default_rng(0), algo.get_weights()
    for name, value in weights.items():
        if "normalizer" not in name and "return_scale" not in name:
            weights[name] = value + size * random.normal(size=value.shape).astype(np.float32)
    algo.set_weights(weights)


def same_weights(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


def train_until_update(algo):
    for _ in range(500):
        if "learner/loss" in (result := algo.train()):
            return result
    raise AssertionError("the learner never ran")


def start(*args, cwd, **options):
    """Starts `python ARGS`. conftest.py has made this checkout importable."""
    env = os.environ | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], cwd=cwd, env=env, **pipes | options)


def python(*args, cwd, **options):
    with start(*args, cwd=cwd, **options) as process:
        out, err = process.communicate()
    return subprocess.CompletedProcess(args, process.returncode, out, err)


def cli(command, cwd, **options):
    return python("-m", "tfrl", *command.split(), cwd=cwd, **options)


class Traced(PPOLearner):
    calls = 0

    def loss(self, outputs, batch):
        self.calls += 1
        return super().loss(outputs, batch)


class Toy(gym.Env):
    """Random observations of any space. It refuses an action that is not in its own."""

    def __init__(self, config=None):
        self.config = config = config if config is not None else {}
        self.observation_space = copy.deepcopy(config.get("obs", spaces.Box(-1, 1, (2,))))
        self.action_space = config.get("action", spaces.Discrete(2))
        self.actions, self.seeds, self.closed = [], [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.seeds.append(seed)
            self.observation_space.seed(seed)
        self.t, self.length = 0, self.config.get("length") or self.np_random.integers(1, 9)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.actions.append(action)
        self.t += 1
        done, cut = self.t >= self.length, self.config.get("truncate", self.length % 2 == 0)
        return self.observe(), self.reward(action), done and not cut, done and cut, {"t": self.t}

    def observe(self):
        return self.observation_space.sample()

    def reward(self, action):
        return self.config.get("reward", float(self.np_random.normal()))

    def close(self):
        self.closed = True


class Faulty(Toy):
    """Does `fault` in `step` on the workers in `bad_indices`; just once if `marker` is a path."""

    def __init__(self, config):
        super().__init__(config)
        self.is_bad = config.worker_index in config.get("bad_indices", ())
        if self.is_bad and config.get("fault") == "constructor":
            raise OSError("no licence for the simulator")

    def step(self, action):
        time.sleep(self.config.get("sleep", 0))
        marker = self.config.get("marker") and Path(self.config["marker"])
        due = len(self.actions) >= self.config.get("after", 0)
        if self.is_bad and due and not (marker and marker.exists()):
            if marker:
                marker.touch()
            fault = self.config.get("fault", "raise")
            if fault == "abort":
                os.abort()
            if fault == "hang":
                time.sleep(1000)
            raise RuntimeError("the simulator broke")
        return super().step(action)


# A learner's settings for rewards that are neither scaled nor centred.
PLAIN_UNIT = {"reward_scale": 1.0, "level": 0.0, "mean_reward": 0.0, "termination_rate": 0.0}
