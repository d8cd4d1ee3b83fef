"""Rejax's PPO on gymnax's CartPole-v1, all in one JAX program, until it is stopped: `SEED`."""

import sys

import jax
from rejax import PPO

from benchmarks import meter

STEPS = 2048 * 50  # In one call.

if __name__ == "__main__":
    algo = PPO.create(
        env="CartPole-v1",
        num_envs=64,
        num_steps=32,
        num_minibatches=8,
        num_epochs=4,
        learning_rate=1e-3,
        total_timesteps=STEPS,
        eval_freq=STEPS,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    ).replace(eval_callback=lambda *_: ())
    train = jax.jit(algo.train)
    meter.log("begin")
    while True:
        jax.block_until_ready(train(jax.random.PRNGKey(int(sys.argv[1]))))
        meter.log("steps", STEPS)
