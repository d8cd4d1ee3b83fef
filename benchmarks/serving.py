"""How quickly a served GTrXL acts, and whether the server holds up.

    python benchmarks/serving.py prepare
    python benchmarks/serving.py latency [--rllib PYTHON] [--sb3 PYTHON]
    python benchmarks/serving.py soak

`prepare` trains a policy and exports it in each format. `latency` times `policy.act` in every
runtime, and the peers' calls if given the Python of an environment that has them. `soak` has 16
clients play for a minute.
"""

import argparse
import contextlib
import itertools
import json
import re
import subprocess
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tfrl
from tfrl.serving import probes

FORMATS = ["saved_model", "litert", "onnx"]
MODEL = tfrl.GTrXLConfig(memory=5, width=32, num_layers=1, num_heads=1, hidden=[])
BATCH, CLIENTS = 256, 16


def prepare(args):
    config = tfrl.PPOConfig(env="tfrl/StatelessCartPole-v0", model=MODEL, seed=100)
    tfrl.train(config, run_dir=args.dir / "run", stop_return=100, stop_steps=300_000)
    for format in FORMATS:
        print(tfrl.export(args.dir / "run", args.dir / format, format))


@contextlib.contextmanager
def serving(directory):
    flags = [f"--export_dir={directory / 'saved_model'}", "--rest_api_port=0", "--port=0"]
    command = [sys.executable, "-m", "tfrl", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            addresses = re.findall(r"\w+://\S+", server.stdout.readline())
            yield psutil.Process(server.pid), dict(zip(["REST", "gRPC"], addresses, strict=True))
        finally:
            server.terminate()


def time_policy(policy):
    """The seconds of each of 2,000 steps within an episode, and the actions a second in batches."""
    obs = np.zeros(2, np.float32)
    _, state = policy.act(obs)
    single = timeit.repeat(lambda: policy.act(obs, state, explore=False), number=1, repeat=2200)[
        200:
    ]
    rng = np.random.default_rng(0)
    inputs = probes.first_step(policy.description, "serving_default", BATCH, rng)
    for _ in range(MODEL.memory):  # A full memory: zeros would be quicker to write as JSON.
        state = policy.run("serving_default", inputs)["next_state"]
        inputs |= {"state": state, "is_first": np.zeros(BATCH, bool)}
    batched = timeit.repeat(lambda: policy.run("serving_default", inputs), number=1, repeat=25)
    return single, BATCH / np.median(batched)


def latency(args):
    peers = {}
    for name in ("rllib", "sb3"):
        if python := getattr(args, name):
            script = Path(__file__).parent / "peers" / f"latency_{name}.py"
            printed = subprocess.check_output([python, script], text=True)
            peers[name] = json.loads(printed.splitlines()[-1])
    rows = {name: (seconds, None) for name, seconds in peers.items()}
    for name in ("run", *FORMATS):
        rows[name] = time_policy(tfrl.load_policy(args.dir / name))
    with serving(args.dir) as (_, addresses):
        rows |= {name: time_policy(tfrl.load_policy(url)) for name, url in addresses.items()}
    for name, (seconds, rate) in rows.items():
        median, tail = np.percentile(seconds, [50, 99])
        ratios = "".join(f"  {median / np.median(x):5.2f} of {peer}" for peer, x in peers.items())
        batched = f"  {rate:9,.0f} actions/s at batch {BATCH}" if rate else ""
        print(f"{name:12}median {1e3 * median:.3f} ms  p99 {1e3 * tail:.3f} ms{ratios}{batched}")


def soak(args):
    def score(policy, seed):
        return tfrl.evaluate(policy, 1, seed=seed)["returns"][0]

    def play(index, url):
        policy = tfrl.load_policy(f"{url}?retries=0")
        seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(index))
        return [(seed, score(policy, seed)) for seed in seeds]

    with serving(args.dir) as (server, addresses), ThreadPoolExecutor(CLIENTS) as pool:
        end, urls = time.monotonic() + args.seconds, itertools.cycle(addresses.values())
        clients = [pool.submit(play, 1000 * index, next(urls)) for index in range(CLIENTS)]
        for _ in range(6):
            time.sleep(args.seconds / 6)
            sizes = [process.memory_info().rss / 2**20 for process in (server, psutil.Process())]
            print("Resident memory: server {:.1f} MiB, clients {:.1f} MiB".format(*sizes))
        episodes = [episode for client in clients for episode in client.result()]  # Or an error.
    local = tfrl.load_policy(args.dir / "saved_model")
    wrong = sum(found != score(local, seed) for seed, found in episodes)
    steps = sum(found for _, found in episodes)  # Cart-pole pays 1 a step.
    print(f"{len(episodes)} episodes, {steps:,.0f} steps; {wrong} differ from the local policy's.")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (prepare, latency, soak)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--dir", type=Path, default=Path("runs/serving-benchmark"))
    parser.add_argument("--rllib", metavar="PYTHON")
    parser.add_argument("--sb3", metavar="PYTHON")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
