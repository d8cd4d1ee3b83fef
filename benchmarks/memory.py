"""Tasks that need a long memory: `python -m benchmarks.memory [TASK ...]`.

Each is `tfrl train --algo=ppo --model=lru --env=...` with nothing else set; `TASK-mlp` is its
control. Runs are kept in `--dir`, so the same command goes on where it was stopped. It needs
`pip install popgym mazelib`.
"""

import statistics
from typing import NamedTuple

import tfrl
from benchmarks import suite

# Morad et al. 2023, table 3: the best of 13 models after 15 million steps, at each level.
PUBLISHED = {
    "RepeatPrevious": (1.0, 0.789, 0.191),
    "RepeatFirst": (1.0, 1.0, 0.969),
    "Autoencode": (-0.283, -0.42, -0.448),
    "CountRecall": (0.509, -0.519, -0.47),
    "HigherLower": (0.529, 0.513, 0.509),
    "Concentration": (0.253, -0.157, None),
    "PositionOnlyCartPole": (1.0, 1.0, 1.0),
    "NoisyPositionOnlyCartPole": (0.995, 0.659, 0.404),
    "Battleship": (-0.226, None, None),
    "MineSweeper": (0.693, 0.018, None),
    "MultiarmedBandit": (0.631, 0.598, 0.574),
}
OTHERS = (
    "VelocityOnlyCartpole",
    "PositionOnlyPendulum",
    "NoisyPositionOnlyPendulum",
    "LabyrinthEscape",
    "LabyrinthExplore",
)
MARGIN = 0.02
ENOUGH = 0.99  # The return at which a run ends.


class Task(NamedTuple):
    env: str
    steps: int
    target: float | None
    model: str = "lru"
    env_config: dict = {}  # noqa: RUF012
    has_peer: bool = False


TASKS = {
    f"{name}{level}": Task(f"popgym-{name}{level}-v0", 1_500_000, score)
    for name, scores in (PUBLISHED | dict.fromkeys(OTHERS, (None,) * 3)).items()
    for level, score in zip(("Easy", "Medium", "Hard"), scores, strict=True)
}
POPGYM = list(TASKS)
TASKS |= {f"{name}-mlp": task._replace(model="mlp", steps=300_000) for name, task in TASKS.items()}
TASKS |= {
    f"TMaze{length}": Task("tfrl/TMaze-v0", 4 * 10**6, None, "lru", {"length": length})
    for length in (250, 1000)
}


def train(task, seed, run):
    config = tfrl.PPOConfig(env=task.env, env_config=task.env_config, model=task.model, seed=seed)
    solved = {"stop_return": ENOUGH}
    if task.env_config:  # One slip in a corridor fails a sampled episode, so judge greedy ones.
        config = config.replace(evaluation_interval=25, evaluation_episodes=16)
        solved = {"stop_at": {"evaluation/episode_reward_mean": ENOUGH}}
    result = suite.timed_run(config, run, stop_steps=task.steps, **solved)
    # Whether it is solved is decided on other episodes than are reported.
    while (steps := result["curve"][-1][0]) < task.steps and score(run, 0) < ENOUGH - 0.01:
        result = suite.timed_run(config, run, stop_steps=min(2 * steps, task.steps))
    acts = tfrl.load_policy(run).description.acts
    return result | {"final": score(run, suite.EVALUATION_SEED), "acts": acts}


def score(run, seed):
    """Of about 20,000 steps, played as the stored policy does by default."""
    policy = tfrl.load_policy(run)
    length = tfrl.evaluate(policy, 2, seed=0)["episode_len_mean"]
    episodes = int(20_000 / min(max(length, 40), 1000))
    return tfrl.evaluate(policy, episodes, seed=seed)["episode_reward_mean"]


def table(directory):
    print("| Task | Published | Score | Acts | Steps | MLP |\n" + "| --- " * 6 + "|")
    means, reached = {}, []
    for name, task in TASKS.items():
        if task.model == "lru" and (runs := suite.results(directory, "tfrl", name)):
            means[name] = statistics.fmean(run["final"] for run in runs)
            if task.target is not None:
                reached.append(means[name] >= task.target - MARGIN)
            cells = [
                [name],
                [] if task.target is None else [f"{task.target:.3f}"],
                [f"{run['final']:.3f}" for run in runs],
                [run["acts"] for run in runs],
                [f"{run['curve'][-1][0] / 1e6:.2g}M" for run in runs],
                [f"{x['final']:.3f}" for x in suite.results(directory, "tfrl", f"{name}-mlp")],
            ]
            print(f"| {' | '.join(map(', '.join, cells))} |")
    if scores := [means[name] for name in POPGYM if name in means]:
        print(f"\n{sum(reached)} of {len(reached)} are within {MARGIN} of the published score.")
        print(f"The mean over {len(scores)} of POPGym's tasks is {statistics.fmean(scores):.3f}.")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table)
