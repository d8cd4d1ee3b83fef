"""SBX, which is Stable-Baselines3 compiled with JAX, until it is stopped: `NAME SEED`."""

import sys

import sbx
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import meter


def ppo(seed):
    envs = DummyVecEnv([meter.whole] * 16)
    return sbx.PPO("MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=10, seed=seed)


def sac(seed, updates=1):
    sizes = {"train_freq": updates, "gradient_steps": updates, "learning_starts": 1000}
    return sbx.SAC("MlpPolicy", meter.pendulum(), seed=seed, **sizes)


if __name__ == "__main__":
    model = {"ppo": ppo, "sac": sac, "sac-16": lambda seed: sac(seed, 16)}[sys.argv[1]](
        int(sys.argv[2])
    )
    meter.log("begin")
    model.learn(10**8)
