"""Estimates from logs against known values: `python -m benchmarks.estimates PART ...`.

Each estimate is kept in `--dir`, so the same command goes on where it was stopped. TFRL_DATA is a
folder with the public files that the manual lists.
"""

import argparse
import collections
import json
import time
from pathlib import Path

import numpy as np
from scipy import stats

import tfrl
from benchmarks import exact_tasks, from_logs
from benchmarks.from_logs import DATA
from benchmarks.race import ROOT


def kept(path, measure):
    if not path.exists():
        began = time.process_time()
        found = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found | {"cpu": time.process_time() - began}))
    return json.loads(path.read_text())


def row(*cells):
    print(f"| {' | '.join(f'{x:.4g}' if isinstance(x, float) else str(x) for x in cells)} |")


def coverage(options):
    """A policy is clearly better if it leads by half of the logged returns' deviation."""

    def measure(seed):
        kind, case = exact_tasks.numbered(seed)
        facts = {"kind": kind, "truth": case.truth, "gain": case.truth - case.logged}
        facts["is_clear"] = bool(case.is_covered and facts["gain"] > case.data.returns.std() / 2)
        return tfrl.evaluate(case.rule, data=case.data) | facts

    counts = collections.defaultdict(lambda: np.zeros(6, int))
    for seed in range(*options.logs):
        x = kept(options.dir / f"log-{seed}.json", lambda: measure(seed))  # noqa: B023
        verdict = x["verdict"]
        is_wrong = verdict == ("worse" if x["gain"] > 0 else "better")
        for kind in x["kind"], "~all":
            counts[kind] += (
                *(1, x["low"] <= x["truth"] <= x["high"], verdict == "unknown", is_wrong),
                *(x["is_clear"], x["is_clear"] and verdict == "better"),
            )
    row(
        "Task", "Logs", "Hold the truth", "Unknown", "Wrong", "Clearly better", "Of those, `better`"
    )
    for kind in sorted(counts):
        row(kind.strip("~"), *counts[kind])


def ranking(options):
    """Ten of PPO's policies on Pendulum, judged on d3rlpy's log of it."""
    data, found = tfrl.Episodes.load(DATA / "d3rlpy/pendulum_v1.1.0.h5"), []
    with tfrl.PPOConfig(env="Pendulum-v1", seed=100).build() as algo:

        def measure():
            truth = tfrl.evaluate(algo.policy, 100, seed=0, max_steps=199)["episode_reward_mean"]
            began = time.monotonic()
            result = tfrl.evaluate(algo.policy, data=data)
            return result | {"truth": truth, "seconds": time.monotonic() - began}

        for due in range(4000, 40_001, 4000):
            while algo.train()["timesteps_total"] < due:
                pass
            found.append(x := kept(options.dir / f"pendulum-{due}.json", measure))
            keys = "truth", "estimate", "low", "high", "verdict", "effective_episodes", "seconds"
            row(due, *(x[key] for key in keys))
    pairs = ([x[key] for x in found] for key in ("truth", "estimate"))
    print(f"Spearman's correlation is {stats.spearmanr(*pairs).statistic:.2f}.")


def bandit(options):
    """The uniform policy, judged on the Thompson sampler's log, against its own log's clicks."""
    columns = {"obs": ["position", "user_feature_*"], "action": "item_id", "reward": "click"}
    columns |= {"action_prob": "propensity_score", "terminated": True, "time": "timestamp"}
    for name in "all", "men", "women":
        data, own = (
            tfrl.Episodes.load(DATA / f"obp/dataset/obd/{x}/{name}/{name}.csv", columns=columns)
            for x in ("bts", "random")
        )

        def measure(data=data, items=own.action_space.n):
            return tfrl.evaluate(lambda _: np.random.randint(items), data=data)  # noqa: NPY002

        x = kept(options.dir / f"bandit-{name}.json", measure)
        keys = "logged_mean", "estimate", "low", "high", "verdict", "estimator"
        row(name, own.returns.mean(), *(x[key] for key in keys), x["effective_episodes"])


def speed(options):
    """IQL's updates a second at d3rlpy's default sizes, and at tfrl's."""
    data = (task := from_logs.TASKS["random-pendulum"]).log()
    for width in 256, 128:
        sizes = {"model": {"name": "mlp", "hidden": [width] * 2}, "critic_hidden": [width] * 2}
        with tfrl.IQLConfig(data=data, holdout=0, seed=0, **sizes).build() as algo:
            ours = 1000 / min([algo.train()["time_this_iter_s"] for _ in range(3)][1:])
        (out := options.dir / "d3rlpy.json").parent.mkdir(parents=True, exist_ok=True)
        from_logs.peer(task._replace(steps=256_000), 0, out, width)
        theirs = json.loads(out.read_text())["updates_per_s"]
        row(width, ours, theirs, ours / theirs)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (coverage, ranking, bandit, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--logs", type=int, nargs=2, default=(100, 200), help="A range of seeds.")
    parser.add_argument("--dir", type=Path, default=ROOT / "runs/estimates")
    arguments = parser.parse_args()
    arguments.dir = arguments.dir.absolute()
    for name in arguments.parts:
        parts[name](arguments)
