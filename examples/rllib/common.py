"""What the Tune scripts here share: flags, a local Ray, and one line of figures."""

import argparse
import json
from pathlib import Path

import ray

from tfrl.cluster.ray_private import private_settings


def main(train, num_cpus):
    """Runs `train(seed, storage_path)`, which gives the trial's last result."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storage_path", type=Path, default=Path("runs/tune"))
    flags = parser.parse_args()
    # A plain `ray.init` would do as well. This one stays on loopback and calls no outside address.
    with private_settings():
        ray.init("local", num_cpus=num_cpus, include_dashboard=False)
    try:
        result = train(flags.seed, str(flags.storage_path.absolute()))
    finally:
        ray.shutdown()
    keys = "episode_reward_mean", "timesteps_total", "time_total_s"
    print(json.dumps({"seed": flags.seed} | {key: round(result[key], 1) for key in keys}))
