"""Pictures and sparse rewards: `python -m benchmarks.pictures [TASK ...]`.

PPO's defaults, and the settings that each task lists. Runs are kept in `--dir`, so the same command
goes on where it was stopped. It needs `pip install ale-py opencv-python-headless minatar minigrid`.
"""

import statistics
from typing import NamedTuple

import tfrl
from benchmarks import suite

GRID = {"model": "gru", "ignore_keys": ["mission"]}
BONUS = GRID | {"exploration_bonus": True}


class Task(NamedTuple):
    env: str
    steps: int
    target: float | None = None
    settings: dict = {}  # noqa: RUF012
    enough: float | None = None  # A training return that ends the run early.
    has_peer: bool = False
    episodes: int = 100
    algo: str = "ppo"
    peer_steps: int | None = None


TASKS = {
    "Pong": Task("ALE/Pong-v5", 2 * 10**6, 15, {"wrappers": ["atari"]}, 12, episodes=10),
    "Breakout": Task("MinAtar/Breakout-v1", 10**6, has_peer=True, peer_steps=3 * 10**6),
    "SpaceInvaders": Task("MinAtar/SpaceInvaders-v1", 10**6, has_peer=True, peer_steps=3 * 10**6),
    "DoorKey": Task("MiniGrid-DoorKey-8x8-v0", 500_000, 0.9, BONUS, 0.95),
    "MultiRoom": Task("MiniGrid-MultiRoom-N4-S5-v0", 2 * 10**6, 0.6, BONUS, 0.66),
    "MultiRoom-no-bonus": Task("MiniGrid-MultiRoom-N4-S5-v0", 200_000, None, GRID, 0.66),
    "Memory": Task("MiniGrid-MemoryS11-v0", 3 * 10**6, None, GRID, 0.95),
    "Memory-mlp": Task("MiniGrid-MemoryS11-v0", 600_000, None, GRID | {"model": "mlp"}, 0.95),
}


def train(task, seed, run):
    config = tfrl.PPOConfig(env=task.env, seed=seed, **task.settings)
    result = suite.timed_run(config, run, stop_steps=task.steps, stop_return=task.enough)
    for key, explore in ("final", False), ("sampled", True):
        played = tfrl.evaluate(
            run, task.episodes, seed=suite.EVALUATION_SEED, explore=explore, max_steps=30_000
        )
        result[key] = played["episode_reward_mean"]
        result[f"{key}_paid"] = statistics.fmean(x > 0 for x in played["returns"])
    return result


def table(directory):
    print("| Task | Steps | Target | Greedy | Sampled | Success rate, sampled | Peer |")
    print("| --- " * 7 + "|")
    for name, task in TASKS.items():
        if runs := suite.results(directory, "tfrl", name):
            cells = [
                [name],
                [f"{run['curve'][-1][0] / 1e6:.2g}M" for run in runs],
                [suite.shown(task.target)] if task.target else [],
                [suite.shown(run["final"]) for run in runs],
                [suite.shown(run["sampled"]) for run in runs],
                [f"{run['sampled_paid']:.0%}" for run in runs],
                [suite.shown(run["final"]) for run in suite.results(directory, "peer", name)],
            ]
            print(f"| {' | '.join(map(', '.join, cells))} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table)
