"""Does a change that should not matter change the result? `python -m benchmarks.twins [TASK ...]`.

Each task is trained on the defaults until its greedy policy gets 90% of the way from chance to the
best return. A twin should take at most five times its sibling's steps.
"""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import tfrl
from benchmarks import suite
from benchmarks.twin_tasks import Cue, CueTeam, Hill, Orders, Patience, Room, Swing
from tfrl.configs.plain import CONFIGS

ENOUGH, MOST_TIMES = 0.9, 5
_FIRST_CHECK, _GROWTH = 8000, 1.25


class Twin(NamedTuple):
    make: Callable
    chance: float
    best: float
    steps: int  # At the most.
    algo: str = "ppo"
    model: str = "mlp"
    arguments: dict = {}  # noqa: RUF012
    sibling: str | None = None

    def env(self, context):
        return self.make(**self.arguments)


TASKS = {}


def family(name, first, **twins):
    """A twin's keys are fields of `Twin`, or else arguments of its task."""
    TASKS[name] = first
    for suffix, changes in twins.items():
        fields = {key: changes.pop(key) for key in changes.keys() & Twin._fields}
        arguments = first.arguments | changes
        TASKS[f"{name}-{suffix}"] = first._replace(**fields, arguments=arguments, sibling=name)


def paid(offset=0, factor=1):
    """Pendulum's random and best returns are about -1,230 and -145, over 200 steps."""
    returns = {"chance": -1230, "best": -145}
    return {k: factor * x + 200 * offset for k, x in returns.items()} | {
        "offset": offset,
        "factor": factor,
    }


def climbed(offset):
    """The best policy takes about 100 of the 300 steps to reach the top."""
    return {"offset": offset, "chance": 300 * offset, "best": 300 * offset + 200}


family(
    "patience",
    Twin(Patience, 1.25, 1.5, 300_000, arguments={"delay": 2}),
    late={"delay": 200},
    cut={"delay": 200, "is_cut": True},
    memory={"delay": 200, "model": "gru"},
    hidden={"delay": 200, "model": "lru", "is_hidden": True},
    slight={"delay": 100, "length": 100, "later": 1.1, "chance": 1.05, "best": 1.1},
    unwise={"delay": 200, "later": 0.5, "chance": 0.75, "best": 1},
    a2c={"delay": 200, "algo": "a2c"},
    dqn={"delay": 200, "algo": "dqn"},
)
family(
    "cue",
    Twin(Cue, 0.25, 1, 400_000, model="lru"),
    continuous={"is_continuous": True},
    distracted={"distracts": True},
    picture={"is_picture": True},
    scaled={"scale": 1000},
    team={"make": CueTeam},
    gru={"model": "gru"},
    impala={"algo": "impala"},
    dqn={"algo": "dqn"},
)
# Chance is taken as ordering nothing, which is far better than a random order of up to 3,200.
family("orders", Twin(Orders, 0, 20, 300_000), wide={"most": 3200})
family("orders-sac", Twin(Orders, 0, 20, 40_000, "sac"), wide={"most": 3200})
family(
    "swing",
    Twin(Swing, -1230, -145, 300_000),
    offset=paid(offset=100),
    cents=paid(factor=0.01),
    scaled={"scale": (1000, 0.001, 1)},
)
family("swing-sac", Twin(Swing, -1230, -145, 40_000, "sac"), offset=paid(offset=100))
family(
    "swing-dqn",
    Twin(Swing, -1230, -145, 150_000, "dqn", arguments={"is_discrete": True}),
    offset=paid(offset=100),
)
family("room", Twin(Room, 0.2, 1, 400_000), ends={"ends": True})
family("hill", Twin(Hill, -300, -100, 400_000), free=climbed(0), bonus=climbed(0.1))


def share(twin, policy, episodes, seed):
    """Of the way from chance to the best."""
    scores = tfrl.evaluate(policy, episodes, env=twin.env, seed=seed, explore=False)
    return (scores["episode_reward_mean"] - twin.chance) / (twin.best - twin.chance)


def train(twin, seed, run=None, **settings):
    """`steps` is the first of two checks in a row that passed, or None."""
    if twin.algo == "impala":
        settings["num_workers"] = 0
    config = CONFIGS[twin.algo](**{"env": twin.env, "model": twin.model, "seed": seed} | settings)
    curve, steps, began = [], 0, time.process_time()
    due = _FIRST_CHECK / (4 if twin.algo == "sac" else 1)
    with config.build() as algo:
        while (passed := [x >= ENOUGH for _, x in curve[-2:]]) != [True, True]:
            if steps >= twin.steps and not passed[-1]:
                break
            while steps < due:
                steps = algo.train()["timesteps_total"]
            found = share(twin, algo.policy, 8, steps)
            if found > 0.7:  # A few episodes are enough only to rule a policy out.
                found = share(twin, algo.policy, 40, suite.EVALUATION_SEED)
            curve.append((steps, found))
            due = _GROWTH * steps
    reached = curve[-2][0] if all(passed) else None
    return {"steps": reached, "curve": curve, "cpu": time.process_time() - began}


def table(directory):
    print("| Task | Steps of each seed | Slowest over the sibling's median | Holds |")
    print("| --- " * 4 + "|")
    runs = {name: suite.results(directory, "tfrl", name) for name in TASKS}
    steps = {name: [run["steps"] or math.inf for run in runs[name]] for name in TASKS}
    for name, twin in TASKS.items():
        if runs[name]:
            cells = [
                f"{x['steps'] / 1000:.0f}k" if x["steps"] else f"no ({x['curve'][-1][1]:.0%})"
                for x in runs[name]
            ]
            slowest, own = max(steps[name]), steps.get(twin.sibling)
            times = slowest / statistics.median(own) if own else math.nan
            holds = slowest < math.inf and not times > MOST_TIMES
            ratio = f"{times:.1f}" if 0 < times < math.inf else ""
            print(f"| {name} | {', '.join(cells)} | {ratio} | {'yes' if holds else 'no'} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table)
