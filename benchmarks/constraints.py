"""Limits that hold: `python -m benchmarks.constraints [TASK ...]`.

Nothing is set but the environment, the limit, the seed and the steps. The stored policy plays new
episodes as it does by default.
"""

from typing import NamedTuple

import tfrl
from benchmarks import limit_tasks, suite  # noqa: F401  It registers the tasks.
from tfrl.configs.plain import CONFIGS


class Task(NamedTuple):
    env: str
    steps: int
    limits: dict
    best: float | None = None
    env_config: dict = {}  # noqa: RUF012
    algo: str = "ppo"
    model: str = "mlp"
    episodes: int = 2000
    has_peer: bool = False


OFFERS = Task("Offers-v0", 300_000, {"spent": 5}, 4.375)
EFFORT = OFFERS._replace(best=5.774, env_config={"is_continuous": True})
TASKS = {
    "offers": OFFERS,
    "offers-in-thousands": OFFERS._replace(limits={"spent": 5000}, env_config={"unit": 1000}),
    "offers-gru": OFFERS._replace(model="gru"),
    "effort": EFFORT,
    "effort-sac": EFFORT._replace(algo="sac", steps=30_000),
    "effort-unbound": EFFORT._replace(limits={"spent": 25}, best=10),
    "battery": Task("examples.battery:Battery", 400_000, {"wear": 8}, episodes=1000),
    "battery-sac": Task("examples.battery:Battery", 40_000, {"wear": 8}, algo="sac", episodes=1000),
    "hopper": Task("SpeedLimit-v0", 2 * 10**6, {"speeding": 25}, episodes=50),
}


def train(task, seed, run):
    settings = {"env": task.env, "env_config": task.env_config, "model": task.model, "seed": seed}
    config = CONFIGS[task.algo](**settings, constraints=task.limits)
    result = suite.timed_run(config, run, stop_steps=task.steps)
    scores, (key,) = tfrl.evaluate(run, task.episodes, seed=suite.EVALUATION_SEED), task.limits
    found = {"final": scores["episode_reward_mean"], "cost": scores[f"cost_mean/{key}"]}
    return result | found | {"acts": tfrl.load_policy(run).description.acts}


def table(directory):
    print("| Task | Steps | Limit | Best return | Return | Cost | Acts |\n" + "| --- " * 7 + "|")
    for name, task in TASKS.items():
        if runs := suite.results(directory, "tfrl", name):
            cells = [name, f"{task.steps / 1e6:g}M", *map(suite.shown, task.limits.values())]
            cells.append(suite.shown(task.best) if task.best else "")
            cells += [", ".join(suite.shown(run[x]) for run in runs) for x in ("final", "cost")]
            print(f"| {' | '.join(cells)} | {', '.join(run['acts'] for run in runs)} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table)
