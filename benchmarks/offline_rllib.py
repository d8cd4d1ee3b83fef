"""Prints the updates a second of RLlib 2.7.1's Decision Transformer, for `offline.py speed`."""

import statistics
import time

import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.dt import DTConfig
from ray.rllib.algorithms.dt.dt_torch_policy import DTTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch

WINDOWS, CONTEXT, OBS, ACTIONS = 64, 20, 11, 3

settings = {"embed_dim": 128, "num_layers": 3, "num_heads": 1, "horizon": 1000}
settings |= dict.fromkeys(["embed_pdrop", "resid_pdrop", "attn_pdrop"], 0.1)
config = DTConfig().training(model={"max_seq_len": CONTEXT}, **settings).to_dict()
policy = DTTorchPolicy(Box(-9, 9, (OBS,)), Box(0, 1, (ACTIONS,)), config)
policy.model.train()
adamw = policy.optimizer()
windows = SampleBatch(
    {
        "obs": torch.randn(WINDOWS, CONTEXT, OBS),
        "actions": torch.rand(WINDOWS, CONTEXT, ACTIONS),
        "returns_to_go": torch.rand(WINDOWS, CONTEXT + 1, 1),
        "t": torch.arange(CONTEXT).expand(WINDOWS, -1),
        "attention_masks": torch.ones(WINDOWS, CONTEXT),
    }
)

seconds = []
for _ in range(45):
    began = time.perf_counter()
    adamw.zero_grad()
    policy.loss(policy.model, policy.dist_class, windows).backward()
    adamw.step()
    seconds.append(time.perf_counter() - began)
print(1 / statistics.median(seconds[5:]))
