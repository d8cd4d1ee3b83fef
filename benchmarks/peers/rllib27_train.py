"""RLlib 2.7.1 at its own tests' settings on the stateless cart-pole: `{gtrxl,dnc} SEED`."""

import sys

import numpy as np
import ray
from ray.rllib.models import ModelCatalog

from benchmarks import meter


def gtrxl():
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.models.tf.attention_net import GTrXLNet

    class Mended(GTrXLNet):
        def get_initial_state(self):  # RLlib's own gives symbolic tensors, and training crashes.
            return [np.zeros(32, np.float32)]

    sizes = dict.fromkeys(["attention_dim", "head_dim", "position_wise_mlp_dim"], 32)
    sizes |= {
        "num_transformer_units": 1,
        "num_heads": 1,
        "memory_inference": 5,
        "memory_training": 5,
    }
    config = PPOConfig().framework("tf").rollouts(num_rollout_workers=0, num_envs_per_worker=20)
    return config.training(entropy_coeff=1e-3, num_sgd_iter=5), Mended, 10, sizes


def dnc():
    from ray.rllib.algorithms.a2c import A2CConfig
    from ray.rllib.examples.models.neural_computer import DNCMemory

    config = A2CConfig().framework("torch").rollouts(num_rollout_workers=1, num_envs_per_worker=5)
    config = config.resources(num_cpus_per_worker=2).training(lr=0.01, entropy_coeff=5e-4)
    return config, DNCMemory, 64, {"nr_cells": 10, "cell_size": 8}


if __name__ == "__main__":
    config, model, length, sizes = {"gtrxl": gtrxl, "dnc": dnc}[sys.argv[1]]()
    ray.init("local", num_cpus=4, include_dashboard=False)
    ray.tune.register_env("metered", meter.stateless)
    ModelCatalog.register_custom_model("memory", model)
    custom = {"custom_model": "memory", "max_seq_len": length, "custom_model_config": sizes}
    config.training(vf_loss_coeff=1e-5, model=custom).debugging(seed=int(sys.argv[2]))
    algo = config.environment("metered").build()
    meter.log("begin")
    while True:
        algo.train()
