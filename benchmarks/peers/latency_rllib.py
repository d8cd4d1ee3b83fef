"""Prints the seconds that each of RLlib's greedy single-action calls takes, as a JSON list.

Needs RLlib 2.7.1, the last with GTrXL on TensorFlow. The sizes are those of benchmarks/serving.py.
"""

import json
import timeit

import numpy as np
import ray
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.attention_net import GTrXLNet

WIDTH, MEMORY = 32, 5


class Model(GTrXLNet):
    def get_initial_state(self):  # RLlib's own gives symbolic tensors, which it then cannot use.
        return [np.zeros(WIDTH, np.float32)]


ModelCatalog.register_custom_model("model", Model)
sizes = dict.fromkeys(["attention_dim", "head_dim", "position_wise_mlp_dim"], WIDTH)
sizes |= {"num_transformer_units": 1, "num_heads": 1}
sizes |= {"memory_inference": MEMORY, "memory_training": MEMORY}
ray.init(num_cpus=1, include_dashboard=False)
algorithm = (
    PPOConfig()
    .framework("tf")
    .environment(observation_space=spaces.Box(-5, 5, (2,)), action_space=spaces.Discrete(2))
    .rollouts(num_rollout_workers=0)
    .training(model={"custom_model": "model", "custom_model_config": sizes, "max_seq_len": 10})
    .build()
)
obs, state = np.zeros(2, np.float32), [np.zeros((MEMORY, WIDTH), np.float32)]
seconds = timeit.repeat(
    lambda: algorithm.compute_single_action(obs, state, explore=False), number=1, repeat=2200
)
ray.shutdown()
print(json.dumps(seconds[200:]))
