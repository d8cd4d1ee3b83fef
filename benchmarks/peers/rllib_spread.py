"""Current RLlib's PPO on simple_spread with one shared policy, until it is stopped."""

import sys

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from benchmarks import meter

if __name__ == "__main__":
    torch.set_num_threads(1)
    ray.init("local", num_cpus=3, include_dashboard=False)
    ray.tune.register_env("metered", lambda _: ParallelPettingZooEnv(meter.spread()))
    algo = (
        PPOConfig()
        .environment("metered")
        .env_runners(num_env_runners=2, num_envs_per_env_runner=8)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .training(train_batch_size_per_learner=2048, minibatch_size=768, num_epochs=10)
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
        .debugging(seed=int(sys.argv[1]))
        .build_algo()
    )
    meter.log("begin")
    while True:
        algo.train()
