"""`tfrl diagnose` as a classifier: `python -m benchmarks.diagnosis [--set=tuning] [NAME ...]`.

Its thresholds were set on the runs of `tuning`, and it is scored on those of `test`. Runs are kept
in `--dir`, so the same command diagnoses them again without training.
"""

import argparse
import json
import os
import time
from pathlib import Path

import gymnasium
import numpy as np

import tfrl
from tfrl.analysis.diagnosis import diagnose
from tfrl.configs.plain import CONFIGS


class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)


class Unpaid(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 0.0


class PaidForPushing(gymnasium.Wrapper):
    """A sign error: the cost of effort has become a reward."""

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, float(np.sum(action)), *rest


class Positions(gymnasium.ObservationWrapper):
    def __init__(self, env, kept):
        super().__init__(env)
        self.kept, self.observation_space = kept, gymnasium.spaces.Box(-np.inf, np.inf, (kept,))

    def observation(self, observation):
        return observation[: self.kept].astype(np.float32)


def wrapped(name, **arguments):
    return {"wrappers": [{f"benchmarks.diagnosis:{name}": arguments}]}


def recall(delay):
    return {"env": "tfrl/Recall-v0", "env_config": {"delay": delay}}


POLE, BLIND = {"env": "CartPole-v1"}, {"env": "tfrl/StatelessCartPole-v0"}
SWING, ACROBOT = {"env": "Pendulum-v1"}, {"env": "Acrobot-v1"}
LAKE = {"env": "FrozenLake-v1", "env_config": {"is_slippery": False}}
CAR, REACH = {"env": "MountainCar-v0"}, {"env": "Reacher-v5"}
BALANCE, LANDER = {"env": "InvertedPendulum-v5"}, {"env": "LunarLander-v3"}
SHORT = {"model": {"name": "gtrxl", "memory": 4}, "rollout_fragment_length": 16}

# The planted cause or None, the algorithm, thousands of steps, and settings.
SETS = {
    "tuning": [
        (None, "ppo", 30, POLE),
        (None, "ppo", 40, SWING),
        (None, "ppo", 30, recall(4) | {"model": "gru"}),
        (None, "ppo", 40, LANDER),
        (None, "ppo", 30, {"env": "Hopper-v5"}),
        (None, "a2c", 30, POLE | {"model": "lstm"}),
        ("needs_memory", "ppo", 30, BLIND),
        ("needs_memory", "a2c", 20, recall(8)),
        ("updates_too_large", "ppo", 20, POLE | {"lr": 0.1}),
        ("updates_too_small", "ppo", 20, POLE | {"lr": 1e-5}),
        ("memory_too_short", "ppo", 30, recall(20) | SHORT),
    ],
    "test": [
        (None, "ppo", 40, ACROBOT),
        (None, "a2c", 40, POLE),
        (None, "pg", 40, POLE),
        (None, "dqn", 15, POLE),
        (None, "impala", 60, POLE | {"num_workers": 0}),
        (None, "sac", 6, SWING),
        (None, "ppo", 20, LAKE),
        (None, "dqn", 10, LAKE),
        (None, "ppo", 40, {"env": "FrozenLake-v1"}),
        (None, "ppo", 40, {"env": "Blackjack-v1"}),
        (None, "ppo", 30, {"env": "CliffWalking-v1", "env_config": {"max_episode_steps": 200}}),
        (None, "ppo", 40, REACH),
        (None, "ppo", 30, BALANCE),
        (None, "a2c", 40, BALANCE),
        (None, "ppo", 40, {"env": "HalfCheetah-v5"}),
        (None, "ppo", 40, {"env": "MountainCarContinuous-v0"}),
        (None, "ppo", 40, BLIND | {"model": "lstm"}),
        (None, "a2c", 40, BLIND | {"model": "gru"}),
        (None, "ppo", 30, recall(10) | {"model": "lru"}),
        (None, "ppo", 30, {"env": "tfrl/TMaze-v0", "env_config": {"length": 3}, "model": "gtrxl"}),
        ("no_reward", "a2c", 20, CAR | {"hold_noise": False}),
        ("no_reward", "dqn", 6, POLE | wrapped("Unpaid")),
        ("no_reward", "ppo", 20, SWING | wrapped("Unpaid")),
        ("updates_too_large", "ppo", 20, SWING | {"lr": 0.05}),
        ("updates_too_large", "ppo", 20, ACROBOT | {"lr": 0.3}),
        ("updates_too_large", "a2c", 20, POLE | {"lr": 0.5}),
        ("updates_too_large", "dqn", 8, POLE | {"lr": 0.2}),
        ("updates_too_small", "ppo", 20, REACH | {"lr": 3e-6}),
        ("updates_too_small", "a2c", 20, BALANCE | {"lr": 1e-5}),
        ("updates_too_small", "dqn", 8, POLE | {"lr": 1e-6}),
        ("entropy_collapsed", "pg", 40, {"env": "Taxi-v4", "lr": 0.02}),
        ("value_explains_nothing", "ppo", 30, SWING | {"vf_loss_coeff": 0}),
        ("actions_at_bounds", "ppo", 40, SWING | wrapped("PaidForPushing")),
        ("needs_memory", "ppo", 30, {"env": "tfrl/StatelessPendulum-v0"}),
        ("needs_memory", "dqn", 10, BLIND),
        ("needs_memory", "ppo", 20, recall(3)),
        ("needs_memory", "ppo", 30, ACROBOT | wrapped("Positions", kept=4)),
        ("memory_too_short", "a2c", 30, recall(12) | SHORT),
        ("slow_environment", "ppo", 6, POLE | wrapped("Slow") | {"num_env_processes": 1}),
        ("slow_environment", "a2c", 5, ACROBOT | wrapped("Slow") | {"num_env_processes": 1}),
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Parts of runs' names; by default all.")
    parser.add_argument("--set", choices=SETS, default="test")
    parser.add_argument("--dir", type=Path, default=Path("runs/diagnosis"))
    options, outcomes = parser.parse_args(), []
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for number, (cause, algo, steps, settings) in enumerate(SETS[options.set]):
        name = f"{options.set}-{number:02d}-{algo}-{settings['env'].rpartition('/')[2]}"
        if options.names and not any(part in name for part in options.names):
            continue
        run, seed = options.dir / name, number + 100 * (options.set == "test")
        if not (run / "checkpoints").exists():
            # These runs are too short to repay XLA.
            config = CONFIGS[algo](seed=seed, xla=False, **settings)
            tfrl.train(config, run_dir=run, stop_steps=1000 * steps)
        codes = [finding.code for finding in diagnose(run)]
        outcomes.append((cause, next(iter(codes), None)))
        print(json.dumps([name, cause, codes]), flush=True)
    planted = [found == cause for cause, found in outcomes if cause]
    alarms = [bool(found) for cause, found in outcomes if not cause]
    print(f"The planted cause comes first in {sum(planted)} of {len(planted)} runs.")
    print(f"{sum(alarms)} of {len(alarms)} healthy runs get a finding.")


if __name__ == "__main__":
    main()
