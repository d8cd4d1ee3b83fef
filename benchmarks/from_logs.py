"""IQL's defaults on logs alone: `python -m benchmarks.from_logs [TASK ...]`.

A score is the final greedy policy's, in the task that made the log. `--peer` adds d3rlpy, with as
many sampled steps. TFRL_DATA is a folder with the public files that the manual lists.
"""

import functools
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

import tfrl
from benchmarks import exact_tasks, suite
from benchmarks.race import PEERS, ROOT

DATA = Path(os.environ.get("TFRL_DATA", ROOT / "runs/data"))


def played(name, steps, choose=None):
    """Whole episodes, by `choose(env, obs)` or else at random."""
    env, rows = gymnasium.make(name), []
    env.reset(seed=0), env.action_space.seed(0)
    while len(rows) < steps:
        obs, ends = env.reset()[0], ()
        while not any(ends):
            action = choose(env, obs) if choose else env.action_space.sample()
            after, reward, *ends, _ = env.step(action)
            rows.append((obs, action, reward, *ends, obs := after))
    *columns, later = map(np.array, zip(*rows, strict=True))
    known = {"observation_space": env.observation_space, "action_space": env.action_space}
    return tfrl.Episodes.from_arrays(*columns, next_observations=later, **known)


class Errands(gymnasium.Env):
    """Shows one of three cues, and after 12 steps asks 8 questions. The right answer to each is the
    cue plus a number that is shown, and pays 1. Guessing earns 2.67."""

    observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t, self.right = self.np_random.integers(3), 0, None
        self.known = self.np_random.permutation(8) < self.np_random.integers(1, 5)
        return np.eye(6, dtype="f4")[self.cue], {}

    def step(self, action):
        reward, obs = float(action == self.right), np.zeros(6, "f4")
        self.t += 1
        if self.t >= 12:
            obs[3 + (shift := self.np_random.integers(3))] = 1
            self.right = (self.cue + shift) % 3
        return obs, reward, self.t == 20, False, {}


def poorly(env, obs):
    """It answers one to four of the eight rightly, so wrong answers are the commonest."""
    env = env.unwrapped
    if env.right is None:
        return env.np_random.integers(3)
    return env.right if env.known[env.t - 12] else (env.right + env.np_random.integers(1, 3)) % 3


gymnasium.register("Errands-v0", Errands)


def expert_pendulum():
    path = DATA / "rllib_json/pendulum_expert_sac_50eps.zip"
    log = tfrl.Episodes.load(path)
    columns = log.observations, 2 * log.actions.clip(-1, 1), log.rewards, None, log.truncated
    return tfrl.Episodes.from_arrays(*columns, action_space=spaces.Box(-2, 2, (1,)))


def mixed_hopper():
    """10,000 sampled steps from each of 20 policies, along PPO's first 400,000 steps."""
    if not (path := DATA / "hopper-mixed.npz").exists():
        logs = []
        with tfrl.PPOConfig(env="Hopper-v5", seed=0).build() as algo:
            for due in range(20_000, 400_001, 20_000):
                while algo.train()["timesteps_total"] < due:
                    pass
                algo.policy.seed(due)
                act = algo.policy.act
                logs.append(played("Hopper-v5", 10_000, lambda _, x: act(x, explore=True)[0]))  # noqa: B023
        names = "observations", "actions", "rewards", "terminated", "truncated"
        columns = (np.concatenate([getattr(log, name) for log in logs]) for name in names)
        path.parent.mkdir(parents=True, exist_ok=True)
        tfrl.Episodes.from_arrays(*columns, action_space=logs[0].action_space).save(path)
    return tfrl.Episodes.load(path)


@functools.cache
def sepsis():
    return exact_tasks.Sepsis.load(DATA / "icu_sepsis/envs/assets/dynamics.npz")


def clinicians():
    task, policy = sepsis()
    return task.log(policy, 20_000, np.random.default_rng(0))


class Task(NamedTuple):
    log: Callable[[], tfrl.Episodes]
    env: str | None
    steps: int
    target: float | None = None
    model: str = "mlp"
    algo: str = "iql"
    has_peer: bool = True


CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
ERRANDS = functools.partial(played, "Errands-v0", 40_000, poorly), "Errands-v0", 3 * 10**6
EXPERT_CARTPOLE = functools.partial(tfrl.Episodes.load, DATA / "rllib_json/cartpole_large.json")
TASKS = {
    "random-cartpole": Task(lambda: played(CARTPOLE, 50_000), CARTPOLE, 5 * 10**6, 400),
    "random-pendulum": Task(lambda: played(PENDULUM, 100_000), PENDULUM, 5 * 10**6, -170),
    "expert-cartpole": Task(EXPERT_CARTPOLE, CARTPOLE, 10**6),
    "expert-pendulum": Task(expert_pendulum, PENDULUM, 10**6),
    "mixed-hopper": Task(mixed_hopper, "Hopper-v5", 5 * 10**6),
    "errands-gru": Task(*ERRANDS, 7.5, "gru", has_peer=False),
    "errands-mlp": Task(*ERRANDS, has_peer=False),
    "sepsis": Task(clinicians, None, 2 * 10**6, 0.782, has_peer=False),
}
TASKS |= {
    f"{name}-bc": TASKS[name]._replace(algo="bc", target=None, has_peer=False)
    for name in ("expert-cartpole", "expert-pendulum")
}


def score(policy, task):
    if task.env:
        return suite.score(policy, task)
    return sepsis()[0].value(np.eye(25)[[policy.act(state)[0] for state in range(713)]])


def train(task, seed, run, **settings):
    kind = {"iql": tfrl.IQLConfig, "bc": tfrl.BCConfig}[task.algo]
    config = kind(
        **{"data": task.log(), "model": task.model, "seed": seed, "holdout": 0} | settings
    )
    began = time.process_time()
    with config.build() as algo:
        while algo.train()["timesteps_total"] < task.steps:
            pass
    result = {"cpu": time.process_time() - began, "logged": config.data.returns.mean()}
    return result | {"final": score(algo.policy, task)}


def peer(task, seed, out, width=256):
    log, file = task.log(), out.with_suffix(".npz")
    names = "observations", "actions", "rewards", "terminated", "truncated"
    np.savez(file, **{name: getattr(log, name) for name in names})
    arguments = file, task.env, seed, task.steps, out, width
    command = [PEERS / "d3rlpy/bin/python", ROOT / "benchmarks/peers/d3rlpy_train.py", *arguments]
    subprocess.run(list(map(str, command)), cwd=out.parent, check=True, stdout=subprocess.DEVNULL)


def table(directory):
    print("| Log | Its return | Sampled steps | Target | Mean | Each seed | d3rlpy |")
    print("| --- " * 7 + "|")
    for name, task in TASKS.items():
        if runs := suite.results(directory, "tfrl", name):
            finals = [run["final"] for run in runs]
            theirs = [run["final"] for run in suite.results(directory, "peer", name)]
            numbers = [runs[0]["logged"]], [task.target] * (task.target is not None)
            numbers += [statistics.fmean(finals)], finals, theirs
            cells = [", ".join(map(suite.shown, each)) for each in numbers]
            print(f"| {name} | {cells[0]} | {task.steps / 1e6:g}M | {' | '.join(cells[1:])} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table, peer)
