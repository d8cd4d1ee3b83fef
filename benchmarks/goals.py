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
    "bits": Task("Bits-v0", 100_000, -20, "dqn"),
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
    return result | {"returns": returns}


def peer(task, seed, out):
    suite.sb3(task, seed, out, "sb3_her")


def scores(runs, task):
    """Each run's mean return, and its share of episodes that reached their goal."""
    means = [suite.shown(statistics.fmean(run["returns"])) for run in runs]
    shares = [statistics.fmean(x > task.failure for x in run["returns"]) for run in runs]
    return [", ".join(means), ", ".join(f"{share:.0%}" for share in shares)]


def table(directory):
    print("| Task | Steps | Return | Success | The peer's return | Its success |")
    print("| --- " * 6 + "|")
    for name, task in TASKS.items():
        if runs := suite.results(directory, "tfrl", name):
            cells = scores(runs, task) + scores(suite.results(directory, "peer", name), task)
            print(f"| {name} | {task.steps / 1e6:g}M | {' | '.join(cells)} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table, peer)
