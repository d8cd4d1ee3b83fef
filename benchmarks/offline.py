"""The figures of docs/benchmarks-offline.md. Each run prints one JSON line.

    python benchmarks/offline.py scores --files DIR [--sets cartpole expert mixed]
    python benchmarks/offline.py conditioning [--plot docs/images/returns-asked.png]
    python benchmarks/offline.py clone --files DIR
    python benchmarks/offline.py speed --peer PYTHON

DIR holds the public files that the docs list. PYTHON is an interpreter with RLlib 2.7.1.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tfrl
from tfrl.analysis.collecting import collect

EPISODES, EVALUATION_SEED = 50, 10_000
PENDULUM = {"env": "Pendulum-v1", "target_return": -120}
SETS: dict[str, dict[str, Any]] = {
    "cartpole": {
        "data": "rllib_json/cartpole_large.json",
        "env": "CartPole-v1",
        "target_return": 200,
    },
    "expert": {
        "data": "rllib_json/pendulum_expert_sac_50eps.zip",
        "actions_in_input_normalized": True,
        **PENDULUM,
    },
    "mixed": {"data": "d3rlpy/pendulum_v1.1.0.h5", **PENDULUM},
}


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def score(policy: Any, **options: Any) -> float:
    scores = tfrl.evaluate(policy, EPISODES, seed=EVALUATION_SEED, explore=False, **options)
    return round(scores["episode_reward_mean"], 1)


def trained(config: Any, steps: float) -> tuple[tfrl.Policy, float]:
    """A policy, and the CPU time that training it took."""
    began = time.process_time()
    with config.build() as algo:
        while algo.train()["timesteps_total"] < steps:
            pass
    return algo.policy, round(time.process_time() - began)


def scores(args: argparse.Namespace) -> None:
    for name in args.sets:
        settings = SETS[name] | {"data": args.files / SETS[name]["data"]}
        for seed in args.seeds:
            config = tfrl.DTConfig(**settings, seed=seed, num_threads=args.threads)
            policy, seconds = trained(config, args.steps)
            report(set=name, seed=seed, score=score(policy), cpu_seconds=seconds)


class Leaning:
    """Balances the pole at a tilt drawn for each episode. The more tilt, the sooner it fails."""

    random = np.random.default_rng(0)

    def __init__(self) -> None:
        self.tilt = 0.02 * 15 ** self.random.random()

    def __call__(self, obs: np.ndarray) -> int:
        return int(obs[2] + 0.3 * obs[3] > self.tilt)


def conditioning(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        returns = collect(Leaning, Path(folder, "data"), 300, env="CartPole-v1", seed=0)
        data = tfrl.Episodes.load(Path(folder, "data"))
    asked = np.linspace(*np.quantile(returns, [0.05, 0.95]), 5).round().tolist()
    report(data_mean=round(np.mean(returns), 1), low=min(returns), high=max(returns), asked=asked)
    curves, clones = [], []
    for seed in args.seeds:
        settings = {"data": data, "env": "CartPole-v1", "seed": seed, "num_threads": args.threads}
        policy, _ = trained(tfrl.DTConfig(**settings), args.steps)
        curves.append([score(policy, target_return=target) for target in asked])
        clones.append(score(trained(tfrl.BCConfig(**settings), args.steps)[0]))
        report(seed=seed, achieved=curves[-1], clone=clones[-1])
    if args.plot:
        plot(asked, curves, clones, args.plot)


def plot(asked: list[float], curves: list[list[float]], clones: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(asked, asked, ":", color="grey", label="as asked")
    for index, (curve, clone) in enumerate(zip(curves, clones, strict=True)):
        axes.plot(asked, curve, "o-", color="C0", label=None if index else "Decision Transformer")
        axes.axhline(clone, color="C1", label=None if index else "clone of all the data")
    axes.set(xlabel="Return asked for", ylabel=f"Mean return of {EPISODES} episodes")
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def clone(args: argparse.Namespace) -> None:
    """Steps that PPO takes to a mean return of -200, from a clone and from nothing."""
    data = {"data": args.files / SETS["expert"]["data"], "actions_in_input_normalized": True}
    for seed in args.seeds:
        settings = {"env": "Pendulum-v1", "seed": seed, "num_threads": args.threads}
        with tempfile.TemporaryDirectory() as folder:
            tfrl.train(tfrl.BCConfig(**data, **settings), run_dir=folder, stop_steps=args.steps)
            for start in folder, None:
                config = tfrl.PPOConfig(**settings)
                result = tfrl.train(config, init_from=start, stop_return=-200, stop_steps=600_000)
                steps, mean = result["timesteps_total"], round(result["episode_reward_mean"])
                report(seed=seed, from_clone=bool(start), steps=steps, mean_return=mean)


def speed(args: argparse.Namespace) -> None:
    """At the paper's size. tfrl's time includes drawing batches, and the peer's does not."""
    random, size = np.random.default_rng(0), 20_000
    columns = random.normal(size=(size, 11)), random.random((size, 3)), random.random(size)
    config = tfrl.DTConfig(
        data=tfrl.Episodes.from_arrays(*columns, episode_length=1000),
        model=tfrl.MLPConfig(hidden=()),
        **{"max_seq_len": 20, "embed_dim": 128, "num_layers": 3, "num_heads": 1},
        **{"train_batch_size": 64 * 20, "updates_per_iteration": 10, "holdout": 0, "seed": 0},
    )
    with config.build() as algo:
        ends = [algo.train()["time_total_s"] for _ in range(7)]
    ours = 10 / np.median(np.diff(ends))
    script = Path(__file__).with_name("offline_rllib.py")
    theirs = float(subprocess.check_output([args.peer, script]).splitlines()[-1])
    report(tfrl=round(ours, 1), rllib=round(theirs, 1), ratio=round(ours / theirs, 2))


def main() -> None:
    tasks = {task.__name__: task for task in (scores, conditioning, clone, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--files", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=SETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--steps", type=float, default=1.2e6, help="of data to train on")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--peer")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
