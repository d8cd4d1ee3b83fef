"""Steps that each algorithm needs to reach a return: `python -m benchmarks.learning [NAME ...]`.

A name selects every task that starts with it. Defaults were tuned on seeds below 10; these are not.
"""

import argparse
import math
import multiprocessing
import os
import statistics
from pathlib import Path
from typing import NamedTuple

import tfrl
from tfrl.configs import plain, text

FIRST_SEED = 100
STATELESS, RECALL, CART_POLE = "tfrl/StatelessCartPole-v0", "tfrl/Recall-v0", "CartPole-v1"
MEMORIES = ("lstm", "gru", "gtrxl", "dnc")


class Task(NamedTuple):
    settings: dict
    targets: tuple[float, ...]
    budget: int
    seeds: int = 5
    greedy: bool = False  # Judged every 10,000 steps by 20 greedy episodes, then by 100 new ones.


def run_of(algo, env, model="mlp", **model_settings):
    return {"algo": algo, "env": env, "model": {"name": model, **model_settings}}


def recall(algo, model):
    """Without the previous action, which could carry the cue."""
    return run_of(algo, RECALL, model, **({} if model == "mlp" else {"use_prev_action": False}))


def example(name):
    return text.read(Path(__file__).parent.parent / "examples" / f"{name}.yaml")


TASKS = {
    "ppo-stateless-gtrxl": Task(run_of("ppo", STATELESS, "gtrxl"), (150, 400), 1_000_000),
    "ppo-stateless-mlp": Task(run_of("ppo", STATELESS), (100,), 200_000),
    **{f"ppo-recall-{m}": Task(recall("ppo", m), (0.9,), 100_000) for m in (*MEMORIES, "mlp")},
    "ppo-pendulum": Task(example("ppo_pendulum"), (-250,), 1_000_000),
    "ppo-pendulum-stateless": Task(example("ppo_stateless_pendulum"), (-300,), 1_000_000),
    "pg-cartpole": Task(example("pg_cartpole"), (150,), 1_000_000),
    "a2c-stateless-dnc-10x8": Task(
        run_of("a2c", STATELESS, "dnc", num_cells=10, cell_size=8), (100,), 300_000
    ),
    "a2c-stateless-dnc-default": Task(run_of("a2c", STATELESS, "dnc"), (100,), 300_000),
    "impala-stateless-gtrxl": Task(run_of("impala", STATELESS, "gtrxl"), (150,), 1_000_000, 3),
    "a3c-cartpole": Task(run_of("a3c", CART_POLE), (150,), 1_000_000, 3),
    **{f"dqn-recall-{m}": Task(recall("dqn", m), (0.9,), 100_000, 3) for m in (*MEMORIES, "mlp")},
    "dqn-stateless-gru": Task(run_of("dqn", STATELESS, "gru"), (150,), 300_000, 3),
    "dqn-cartpole": Task(run_of("dqn", CART_POLE), (450,), 500_000, 3, greedy=True),
    **{
        f"apex-recall-{m}": Task(recall("apex", m), (0.9,), 100_000, 3, greedy=True)
        for m in ("lstm", "gtrxl")
    },
    "apex-cartpole": Task(run_of("apex", CART_POLE), (450,), 500_000, 3, greedy=True),
}


def measure(task, seed):
    """The steps at which each target was first reached, and the best score."""
    reached, best, checked_at = {}, -math.inf, 0
    with plain.from_plain(task.settings | {"seed": seed}).build() as algo:
        while len(reached) < len(task.targets) and algo.stats.timesteps < task.budget:
            result = algo.train()
            steps, score = result["timesteps_total"], -math.inf
            if not task.greedy and result["episodes_in_window"] == 100:
                score = result["episode_reward_mean"]
            elif task.greedy and steps >= checked_at + 10_000:
                checked_at = steps
                with algo.lock:  # Holds a learner thread still.
                    score = tfrl.evaluate(algo.policy, 20, seed=0)["episode_reward_mean"]
                    if score >= task.targets[0]:
                        score = tfrl.evaluate(algo.policy, 100, seed=steps)["episode_reward_mean"]
            best = max(best, score)
            reached = {target: steps for target in task.targets if score >= target} | reached
    return reached, best


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(TASKS))
    parser.add_argument("names", nargs="*", default=[""])
    names = tuple(parser.parse_args().names)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import keras  # noqa: F401  Imported once; each run then forks a process of its own.

    for name, task in TASKS.items():
        if not name.startswith(names):
            continue
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            runs = [pool.apply(measure, (task, FIRST_SEED + i)) for i in range(task.seeds)]
        for target in task.targets:
            steps = [reached.get(target, math.inf) for reached, _ in runs]
            cells = [
                f"{n / 1000:.0f}k" if n < math.inf else f"no (best {best:.3g})"
                for n, (_, best) in zip(steps, runs, strict=True)
            ]
            median = statistics.median(steps)
            middle = (
                f"{median / 1000:.0f}k" if median < math.inf else f"not in {task.budget // 1000}k"
            )
            print(f"| `{name}` | {target:g} | {middle} | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
