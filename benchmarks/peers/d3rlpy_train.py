"""d3rlpy's defaults on a log: LOG ENV SEED STEPS OUT WIDTH.

It is IQL, or CQL for discrete actions. Observations are standardised, and IQL's rewards are scaled
as in d3rlpy's own reproduction of it.
"""

import json
import sys
import time
from pathlib import Path

import d3rlpy
import gymnasium
import numpy as np
from d3rlpy import preprocessing

log, name, seed, steps, out, width = sys.argv[1:]
log, env = np.load(log), gymnasium.make(name)
d3rlpy.seed(int(seed))
columns = np.float32(log["observations"]), log["actions"], log["rewards"], log["terminated"]
data = d3rlpy.dataset.MDPDataset(*columns, log["truncated"] & ~log["terminated"])
shared = {"observation_scaler": preprocessing.StandardObservationScaler(), "batch_size": 256}
layers = d3rlpy.models.VectorEncoderFactory([int(width)] * 2)
if log["actions"].dtype.kind == "f":
    config = d3rlpy.algos.IQLConfig(
        action_scaler=preprocessing.MinMaxActionScaler(),
        reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=env.spec.max_episode_steps),
        **{f"{x}_encoder_factory": layers for x in ("actor", "critic", "value")},
        **shared,
    )
else:
    config = d3rlpy.algos.DiscreteCQLConfig(
        encoder_factory=layers, target_update_interval=100, **shared
    )
algo, updates, began = config.create(), int(steps) // 256, time.monotonic()
quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
algo.fit(data, updates, updates, **quiet)
rate, total = updates / (time.monotonic() - began), 0.0
for episode in range(50):  # The episodes of `benchmarks.suite.score`.
    obs, ends = env.reset(seed=None if episode else 10_000)[0], ()
    while not any(ends):
        obs, reward, *ends, _ = env.step(algo.predict(np.float32(obs)[None])[0])
        total += float(reward)
Path(out).write_text(json.dumps({"final": total / 50, "updates_per_s": rate}))
