"""Stable-Baselines3 until it is stopped: `NAME SEED`. The cart-pole's settings are RL Zoo's."""

import os
import sys

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from benchmarks import meter


def dqn(seed, envs):
    return DQN(
        "MlpPolicy",
        DummyVecEnv([meter.whole] * envs),
        policy_kwargs={"net_arch": [256, 256]},
        batch_size=64,
        train_freq=256 // envs,
        gradient_steps=128,
        learning_rate=2.3e-3,
        learning_starts=1000,
        buffer_size=100_000,
        target_update_interval=10,
        exploration_fraction=0.08,
        exploration_final_eps=0.04,
        seed=seed,
    )


def pong(seed, kind):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    envs = kind([meter.pong] * 8)
    return PPO("CnnPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, seed=seed)


def lstm(seed):
    network = {"lstm_hidden_size": 64, "net_arch": [64], "ortho_init": False}
    return RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(DummyVecEnv([meter.stateless] * 8), gamma=0.98),
        policy_kwargs=network | {"activation_fn": torch.nn.ReLU},
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda remaining: remaining * 1e-3,
        clip_range=lambda remaining: remaining * 0.2,
        seed=seed,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)  # Faster than two, on models this small.
    name, seed = sys.argv[1], int(sys.argv[2])
    model = {
        "lstm": lambda: lstm(seed),
        "pong": lambda: pong(seed, DummyVecEnv),
        "pong-processes": lambda: pong(seed, SubprocVecEnv),
        "dqn": lambda: dqn(seed, 16),
        "dqn-one": lambda: dqn(seed, 1),
    }[name]()
    meter.log("begin")
    model.learn(100_000)
