"""Prints the seconds that each of sb3-contrib's recurrent `predict` calls takes, as a JSON list.

It has no GTrXL: this is an LSTM of 64 units with no further layer, on one thread.
"""

import json
import timeit

import gymnasium
import numpy as np
import torch
from sb3_contrib import RecurrentPPO

torch.set_num_threads(1)
env = gymnasium.wrappers.TransformObservation(
    gymnasium.make("CartPole-v1"), lambda obs: obs[::2], gymnasium.spaces.Box(-5, 5, (2,))
)
model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs={"lstm_hidden_size": 64, "net_arch": []})
obs = np.zeros(2, np.float32)
_, state = model.predict(obs)
seconds = timeit.repeat(
    lambda: model.predict(obs, state, deterministic=True), number=1, repeat=2200
)
print(json.dumps(seconds[200:]))
