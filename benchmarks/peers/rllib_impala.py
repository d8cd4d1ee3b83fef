"""Current RLlib's IMPALA on CartPole-v1 with one worker of 32 environments, until it is stopped."""

import sys

import ray
import torch
from ray.rllib.algorithms.impala import IMPALAConfig

from benchmarks import meter

if __name__ == "__main__":
    torch.set_num_threads(1)
    ray.init("local", num_cpus=2, include_dashboard=False)
    ray.tune.register_env("metered", meter.whole)
    algo = (
        IMPALAConfig()
        .environment("metered")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=32, rollout_fragment_length=50)
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=1600, lr=5e-4)
        .rl_module(model_config={"fcnet_hiddens": [256, 256], "vf_share_layers": True})
        .reporting(min_time_s_per_iteration=2)
        .debugging(seed=int(sys.argv[1]))
        .build_algo()
    )
    meter.log("begin")
    while True:
        algo.train()
