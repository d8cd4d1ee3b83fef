"""Stable-Baselines3 with `HerReplayBuffer`: `ALGO ENV SEED STEPS OUT.json`.

It has its defaults, but for the wait until a first episode has ended, which its HER needs.
"""

import json
import sys
import time
from pathlib import Path

import gymnasium
import gymnasium_robotics  # noqa: F401
import stable_baselines3
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks import limit_tasks  # noqa: F401

if __name__ == "__main__":
    torch.set_num_threads(1)
    algo, name, out = sys.argv[1], sys.argv[2], Path(sys.argv[5])
    seed, steps = int(sys.argv[3]), int(sys.argv[4])
    env, began = gymnasium.make(name), time.monotonic()
    model = getattr(stable_baselines3, algo.upper())(
        "MultiInputPolicy",
        env,
        replay_buffer_class=stable_baselines3.HerReplayBuffer,
        learning_starts=max(100, env.spec.max_episode_steps or 0),
        seed=seed,
    ).learn(steps)
    seconds, env = time.monotonic() - began, Monitor(gymnasium.make(name))
    env.reset(seed=10_000)
    returns, _ = evaluate_policy(model, env, 50, return_episode_rewards=True)
    out.write_text(json.dumps({"returns": list(map(float, returns)), "seconds": seconds}))
