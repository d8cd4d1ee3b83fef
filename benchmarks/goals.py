"""Hindsight replay: `python -m benchmarks.goals [TASK ...]`.

Nothing is set but the environment, the seed and the steps. `-control` turns `hindsight` off. It
needs `pip install gymnasium-robotics mujoco==3.3.7`.
"""

import statistics
from typing import NamedTuple

import tfrl
from benchmarks import limit_tasks, suite  # noqa: F401  It registers the tasks.
from tfrl.configs.plain import CONFIGS


class Task(NamedTuple):
    env: str
    steps: int
    failure: float  # The return of an episode that never reaches its goal.
    algo: str = "sac"
    model: str = "mlp"
    hindsight: bool = True
    has_peer: bool = True


TASKS = {
    "bits": Task("Bits-v0", 200_000, -20, "dqn"),
    "fetch-reach": Task("FetchReach-v4", 20_000, -50),
    "maze": Task("PointMaze_UMaze-v3", 50_000, 0),
    "maze-positions-gru": Task("MazePositions-v0", 50_000, 0, model="gru", has_peer=False),
}
TASKS |= {f"{k}-control": x._replace(hindsight=False, has_peer=False) for k, x in TASKS.items()}


def train(task, seed, run):
    settings = {"env": task.env, "model": task.model, "seed": seed}
    config = CONFIGS[task.algo](**settings, **{} if task.hindsight else {"hindsight": False})
    result = suite.timed_run(config, run, stop_steps=task.steps)
    returns = tfrl.evaluate(run, suite.EPISODES, seed=suite.EVALUATION_SEED)["returns"]
    success = statistics.fmean(x > task.failure for x in returns)
    return result | {"final": statistics.fmean(returns), "success": success}


def table(directory):
    print("| Task | Steps | Return | Success | Stable-Baselines3 |\n" + "| --- " * 5 + "|")
    for name, task in TASKS.items():
        if runs := suite.results(directory, "tfrl", name):
            theirs = suite.results(directory, "peer", name)
            cells = [
                ", ".join(suite.shown(run["final"]) for run in runs),
                ", ".join(f"{run['success']:.0%}" for run in runs),
                ", ".join(f"{suite.shown(x['final'])} and {x['success']:.0%}" for x in theirs),
            ]
            print(f"| {name} | {task.steps / 1e6:g}M | {' | '.join(cells)} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table)
