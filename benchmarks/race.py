"""tfrl and its peers in turn on the same work: `python -m benchmarks.race [RACE ...]`.

Each entrant runs alone in a process of its own, and is timed from its environments' log. Times to a
return start at the first sample and include compiling, with an empty compile cache.
"""

import argparse
import collections
import contextlib
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parent.parent
PEERS = Path(os.environ.get("TFRL_PEERS", ROOT / ".venv-peers"))
FIRST_SEED = 100
MAX_SECONDS = 90


class Entrant(NamedTuple):
    label: str
    venv: str | None  # None is tfrl's own.
    command: str
    warm_steps: int  # Steady speed is timed from here on...
    seconds: float = 4  # ...for at least this long.
    until: float | None = None  # It also runs on until this mean return.


RACES = {  # The first entrant of each is the baseline.
    "stateless": [
        Entrant("Sample Factory, GRU", "sf", "peers.sample_factory_gru", 4096, until=400),
        Entrant("tfrl, defaults with GTrXL", None, "entrants defaults", 4096, until=400),
        Entrant("tfrl, the same GRU", None, "entrants gru", 4096),
        Entrant("tfrl, the same GRU, in the graph", None, "entrants gru-graph", 4096),
    ],
    "gtrxl": [
        Entrant("RLlib 2.7.1, PPO with GTrXL", "rllib27", "peers.rllib27_train gtrxl", 8000, 8),
        Entrant("tfrl", None, "entrants gtrxl", 8000),
    ],
    "dnc": [
        Entrant("RLlib 2.7.1, A2C with the DNC", "rllib27", "peers.rllib27_train dnc", 512, 6),
        Entrant("tfrl", None, "entrants dnc", 512),
    ],
    "impala": [
        Entrant("RLlib, IMPALA", "rllib", "peers.rllib_impala", 16_000, 6),
        Entrant("tfrl", None, "entrants impala", 16_000),
    ],
    "dqn": [
        Entrant("Stable-Baselines3, DQN", "sb3", "peers.sb3_train dqn", 2048, 6),
        Entrant("tfrl", None, "entrants dqn", 2048, 6),
    ],
    "dqn-one": [
        Entrant("Stable-Baselines3, DQN", "sb3", "peers.sb3_train dqn-one", 2048, 6),
        Entrant("tfrl", None, "entrants dqn-one", 2048, 6),
    ],
    "sac": [
        Entrant("SBX, SAC", "jax", "peers.sbx_train sac", 1280, 6),
        Entrant("The same, 16 updates a call", "jax", "peers.sbx_train sac-16", 1280, 6),
        Entrant("tfrl", None, "entrants sac", 1280, 6),
    ],
    "ppo": [
        Entrant("SBX, PPO", "jax", "peers.sbx_train ppo", 8192),
        Entrant("tfrl", None, "entrants ppo", 8192),
        Entrant("tfrl, with `sample_async`", None, "entrants ppo-async", 8192),
    ],
    "graph": [
        Entrant("Rejax, PPO", "jax", "peers.rejax_train", 8192),
        Entrant("tfrl", None, "entrants graph", 8192),
    ],
    "hopper": [
        Entrant("tfrl, in Gymnasium", None, "entrants hopper", 8192),
        Entrant("tfrl, in EnvPool", None, "entrants hopper-pool", 8192),
    ],
    "pong": [
        Entrant("Stable-Baselines3, PPO", "sb3", "peers.sb3_train pong", 2048, 14),
        Entrant("The same, in processes", "sb3", "peers.sb3_train pong-processes", 2048, 14),
        Entrant("tfrl", None, "entrants pong", 2048, 14),
    ],
    "spread": [
        Entrant("RLlib, PPO", "rllib", "peers.rllib_spread", 2048, 14),
        Entrant("tfrl", None, "entrants spread", 4096, 10),
    ],
    "lstm": [Entrant("Stable-Baselines3, LSTM", "sb3", "peers.sb3_train lstm", 1024, until=400)],
}


class Reading:
    """What one entrant's log says so far."""

    def __init__(self):
        self.began, self.peak_mb, self.partial = None, 0, ""
        self.steps = [(0.0, 0)]  # (seconds, steps so far)
        self.curve = []  # (seconds, mean return of the last 100 episodes)
        self._returns = collections.deque(maxlen=100)

    def read(self, text):
        *lines, self.partial = (self.partial + text).split("\n")
        for kind, at, value in map(str.split, lines):
            if kind == "begin":
                self.began = float(at)
            elif self.began and kind == "steps":
                self.steps.append((float(at) - self.began, self.steps[-1][1] + int(value)))
            elif self.began:
                self._returns.append(float(value))
                if len(self._returns) == 100:
                    self.curve.append((float(at) - self.began, statistics.fmean(self._returns)))

    def seconds_to(self, target):
        return next((at for at, mean in self.curve if mean >= target), math.inf)

    def steady(self, warm_steps):
        """Seconds and steps, from the start of one burst of sampling to the start of another."""
        points = [point for point in self.steps if point[1] > warm_steps]
        gaps = [(b[0] - a[0], b) for a, b in itertools.pairwise(points)]
        longest = max((gap for gap, _ in gaps), default=0)
        starts = [point for gap, point in gaps if gap > longest / 2]
        if (
            longest > 0.1 and len(starts) > 2
        ):  # Otherwise the pauses to learn are too short to matter.
            points = starts
        return (points[-1][0] - points[0][0], points[-1][1] - points[0][1]) if points else (0, 0)


def run(entrant, seed):
    python = PEERS / entrant.venv / "bin/python" if entrant.venv else sys.executable
    module, *args = entrant.command.split()
    reading = Reading()
    with tempfile.TemporaryDirectory() as scratch:
        log, output = Path(scratch, "log"), Path(scratch, "output")
        log.touch()
        env = os.environ | {
            "METER_LOG": str(log),
            "PYTHONPATH": str(ROOT),
            "TFRL_COMPILE_CACHE": scratch,
        }
        with output.open("w") as sink, log.open() as lines:
            command = [python, "-m", f"benchmarks.{module}", *args, str(seed)]
            process = psutil.Popen(
                command, cwd=scratch, env=env, stdout=sink, stderr=subprocess.STDOUT
            )
            try:
                while not is_over(entrant, reading):
                    time.sleep(0.5)
                    if process.poll() is not None:
                        sys.exit(f"{entrant.label} ended early:\n{output.read_text()[-3000:]}")
                    reading.read(lines.read())
                    with contextlib.suppress(psutil.Error):
                        resident = sum(p.memory_info().rss for p in family(process))
                        reading.peak_mb = max(reading.peak_mb, resident / 1e6)
            finally:
                for member in family(process):
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                process.wait()
    return reading


def family(process):
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def is_over(entrant, reading):
    timed = reading.steady(entrant.warm_steps)[0] >= entrant.seconds
    learned = entrant.until is None or reading.seconds_to(entrant.until) < math.inf
    return (timed and learned) or reading.steps[-1][0] > MAX_SECONDS


def cell(values, form):
    def show(value):
        return format(value, form) if value < math.inf else f">{MAX_SECONDS}"

    return f"{show(statistics.median(values))} ({', '.join(map(show, values))})"


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for colour, (label, readings) in enumerate(curves.items()):
        for i, reading in enumerate(readings):
            axes.plot(*zip(*reading.curve, strict=True), f"C{colour}", label=None if i else label)
    axes.set(xlabel="Seconds from the first sample, compiling included", xlim=0, ylim=(0, 420))
    axes.set(
        ylabel="Mean return of 100 episodes", title="Stateless cart-pole, a line for each seed"
    )
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(RACES))
    parser.add_argument("races", nargs="*", default=list(RACES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="A picture of return against seconds.")
    options, curves = parser.parse_args(), {}
    print("| Race | Entrant | Steps a second | Ratio | Peak MB | Seconds to 150 | Seconds to 400 |")
    print("| --- " * 7 + "|")
    for race in options.races:
        seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
        rounds = [[run(entrant, seed) for entrant in RACES[race]] for seed in seeds]
        baseline = None
        for entrant, readings in zip(RACES[race], zip(*rounds, strict=True), strict=True):
            rates = [
                steps / seconds
                for seconds, steps in (r.steady(entrant.warm_steps) for r in readings)
            ]
            baseline = baseline or statistics.median(rates)
            row = [
                f"`{race}`",
                entrant.label,
                cell(rates, ",.0f"),
                f"{statistics.median(rates) / baseline:.1f}",
            ]
            row.append(f"{max(reading.peak_mb for reading in readings):,.0f}")
            for target in (150, 400):
                row.append(
                    cell([r.seconds_to(target) for r in readings], ".1f") if entrant.until else ""
                )
            print(f"| {' | '.join(row)} |", flush=True)
            if entrant.until:
                curves[entrant.label] = readings
    if options.plot and curves:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
