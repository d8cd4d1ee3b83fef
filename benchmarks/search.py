"""Whether `tfrl tune` mends a learning rate that is 100 times too small, and at what overhead.

`python -m benchmarks.search`. It starts Ray, and needs the cores to itself.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tfrl
from tfrl.analysis import curves

ENV, STEPS, SEEDS = "CartPole-v1", 40_000, "200,201,202"


def command(*arguments):
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "tfrl", *arguments, f"--stop_steps={STEPS}"], check=True)
    return time.monotonic() - began


def scores(directory, *flags):
    """The last mean training return, on seeds that the search has not seen."""
    command("train", *flags, f"--seeds={SEEDS}", f"--run_dir={directory}")
    return [run.results[-1]["episode_reward_mean"] for run in curves.read_runs([directory])]


def main(directory):
    defaults = ["--algo=ppo", f"--env={ENV}"]
    spoiled = [*defaults, f"--set=lr={tfrl.PPOConfig(env=ENV).lr / 100:.1e}"]
    seconds = command("tune", *spoiled, "--seed=100", "--trials=20", f"--run_dir={directory}/s")
    trials = json.loads((directory / "s/search.json").read_text())["trials"]
    busy = sum(trial["seconds"] for trial in trials) / len(os.sched_getaffinity(0))
    configs = {"defaults": defaults, "spoiled": spoiled}
    configs["tuned"] = [f"--config={directory}/s/best.yaml"]
    found = {name: scores(directory / name, *flags) for name, flags in configs.items()}
    for name, each in found.items():
        share = statistics.fmean(each) / statistics.fmean(found["defaults"])
        print(f"{name}: {', '.join(f'{x:.0f}' for x in each)}; {share:.0%} of the defaults' score")
    print(f"The search took {seconds:.0f} s, {1 - busy / seconds:.0%} of it outside training.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
