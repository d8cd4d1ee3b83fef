"""The defaults on real tasks: `python -m benchmarks.suite [TASK ...]`.

Nothing is set but the environment, the seed and the steps. Runs are kept in `--dir`, so the same
command goes on where it was stopped. It needs `pip install 'gymnasium[mujoco,box2d]'`.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

import tfrl
from benchmarks.race import PEERS, ROOT
from tfrl.analysis import curves, figures
from tfrl.configs.plain import CONFIGS
from tfrl.envs.playing import play_one

EVALUATION_SEED, EPISODES = 10_000, 50


class Task(NamedTuple):
    env: str
    steps: int
    target: float | None = None
    model: str = "mlp"
    has_peer: bool = False
    algo: str = "ppo"
    vector: str | None = None


def partly_seen(name, start, stop):
    env = gymnasium.make(name)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (stop - start,), env.observation_space.dtype)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[start:stop], space)


for name, part in {
    "HopperPositions-v5": ("Hopper-v5", 0, 5),
    "HalfCheetahPositions-v5": ("HalfCheetah-v5", 0, 8),
    "PendulumAngle-v1": ("Pendulum-v1", 0, 2),
    "PendulumVelocity-v1": ("Pendulum-v1", 2, 3),
}.items():
    gymnasium.register(name, functools.partial(partly_seen, *part))

TASKS = {
    "Pendulum": Task("Pendulum-v1", 200_000, -175, has_peer=True),
    "MountainCar": Task("MountainCar-v0", 10**6, -115),
    "LunarLander": Task("LunarLander-v3", 10**6, 260, has_peer=True),
    "BipedalWalker": Task("BipedalWalker-v3", 2 * 10**6, 280),
    "Hopper": Task("Hopper-v5", 10**6, 2800, has_peer=True),
    "HalfCheetah": Task("HalfCheetah-v5", 10**6, 4500, has_peer=True),
    "Hopper-envpool": Task("Hopper-v5", 10**6, 2800, vector="envpool"),
    "Reacher": Task("Reacher-v5", 500_000, -5),
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 500_000, 9000),
    **{
        f"{name}Positions-{model}": Task(f"{name}Positions-v5", 10**6, model=model)
        for name in ("Hopper", "HalfCheetah")
        for model in ("gru", "mlp")
    },
    # No default was chosen with these in view.
    "Acrobot": Task("Acrobot-v1", 200_000),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 300_000),
    "Swimmer": Task("Swimmer-v5", 300_000),
    "sac-Pendulum": Task("Pendulum-v1", 10_000, -170, has_peer=True, algo="sac"),
    "sac-HalfCheetah": Task("HalfCheetah-v5", 100_000, has_peer=True, algo="sac"),
    "sac-Hopper": Task("Hopper-v5", 100_000, has_peer=True, algo="sac"),
    **{
        f"sac-{env[:-3]}-{model}": Task(
            env, steps, target if model == "gru" else None, model, algo="sac"
        )
        for env, steps, target in [
            ("PendulumAngle-v1", 50_000, -250),
            ("PendulumVelocity-v1", 50_000, -250),
            ("HalfCheetahPositions-v5", 100_000, 3000),
        ]
        for model in ("gru", "mlp")
    },
    "HalfCheetahPositions-gru-500k": Task("HalfCheetahPositions-v5", 500_000, model="gru"),
    "dqn-LunarLander": Task("LunarLander-v3", 150_000, 200, has_peer=True, algo="dqn"),
    "dqn-MountainCar": Task("MountainCar-v0", 200_000, -120, has_peer=True, algo="dqn"),
    **{
        f"{algo}-{env[:-3]}": Task(env, 500_000, algo=algo)
        for algo in ("a2c", "a3c", "impala")
        for env in ("LunarLander-v3", "HalfCheetah-v5")
    },
    # Nor with these.
    "sac-LunarLanderContinuous": Task("LunarLanderContinuous-v3", 50_000, algo="sac"),
    "sac-Reacher": Task("Reacher-v5", 30_000, algo="sac"),
    "dqn-Acrobot": Task("Acrobot-v1", 100_000, algo="dqn"),
}


def score(policy, task):
    """The greedy policy, in the episodes that Stable-Baselines3's evaluation starts from."""
    env = gymnasium.make(task.env)
    seeds = [EVALUATION_SEED] + [None] * (EPISODES - 1)
    return statistics.fmean(play_one(policy, env, seed, 10**5).reward for seed in seeds)


def timed_run(config, run, **limits):
    began, cpu = time.monotonic(), time.process_time()
    tfrl.train(config, run_dir=run, resume=True, **limits)
    seconds, cpu = time.monotonic() - began, time.process_time() - cpu
    results = curves.read_runs([run])[0].results
    keys = "timesteps_total", "time_total_s", "episode_reward_mean"
    curve = [[result[key] for key in keys] for result in results if result[keys[2]] is not None]
    return {"seconds": seconds, "cpu": cpu, "curve": curve}


def train(task, seed, run):
    config = CONFIGS[task.algo](env=task.env, model=task.model, vector=task.vector, seed=seed)
    return timed_run(config, run, stop_steps=task.steps) | {
        "final": score(tfrl.load_policy(run), task)
    }


def sb3(task, seed, out, script="sb3_suite"):
    arguments = task.algo, task.env, seed, getattr(task, "peer_steps", None) or task.steps, out
    command = [PEERS / "sb3/bin/python", "-m", f"benchmarks.peers.{script}", *arguments]
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True)


def run_one(job, task, train, peer):
    """`who` is tfrl or peer. A result is a file, which appears when its run is over."""
    (directory, who, name, seed), out = job, result_file(*job)
    out.parent.mkdir(parents=True, exist_ok=True)
    if who == "peer":
        peer(task, seed, out)
    else:
        out.write_text(json.dumps(train(task, seed, directory / "runs" / f"{name}-{seed}")))


def result_file(directory, who, name, seed):
    return directory / who / f"{name}-{seed}.json"


def results(directory, who, name):
    files = sorted((directory / who).glob(f"{name}-*[0-9].json"))
    return [json.loads(x.read_text()) for x in files if x.stem.rpartition("-")[0] == name]


def table(directory):
    print("| Task | Steps | Target | Mean | Each seed | Stable-Baselines3 |")
    print("| --- " * 6 + "|")
    for name, task in TASKS.items():
        if runs := results(directory, "tfrl", name):
            finals = [run["final"] for run in runs]
            cells = [
                name,
                f"{task.steps / 1e6:g}M",
                "" if task.target is None else shown(task.target),
                shown(statistics.fmean(finals)),
                ", ".join(map(shown, finals)),
                ", ".join(shown(run["final"]) for run in results(directory, "peer", name)),
            ]
            print(f"| {' | '.join(cells)} |")


def shown(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def draw(directory, tasks, out):
    names = [name for name in tasks if results(directory, "tfrl", name)]
    rows = -(-len(names) // 4)
    with figures.drawing(out, 13, 2.6 * rows) as figure:
        for index, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, 4, index, title=name, xlabel="million steps")
            for who, label, colour in [("peer", "Stable-Baselines3", "C1"), ("tfrl", "tfrl", "C0")]:
                for i, run in enumerate(results(directory, who, name)):
                    steps, _, means = np.array(run["curve"]).T
                    axes.plot(steps / 1e6, means, colour, lw=1, label=None if i else label)
            axes.grid(alpha=0.3)
            if index % 4 == 1:
                axes.set_ylabel("training return")
        figure.axes[0].legend(frameon=False)


def main(about, tasks, train, table, peer=sb3):
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("tasks", nargs="*", default=list(tasks), help=" ".join(tasks))
    parser.add_argument("--seeds", default="100,101,102", help="Empty, to only print and draw.")
    parser.add_argument("--dir", type=Path, default=ROOT / "runs/suite")
    parser.add_argument("--peer", action="store_true", help="Also one seed of the peer.")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if unknown := set(options.tasks) - tasks.keys():
        parser.error(f"There is no task {unknown.pop()}. Choose from {', '.join(tasks)}.")
    directory, seeds = options.dir.absolute(), [int(x) for x in options.seeds.split(",") if x]
    jobs = [(directory, "tfrl", name, seed) for seed in seeds for name in options.tasks]
    if options.peer:
        jobs += [(directory, "peer", x, seeds[0]) for x in options.tasks if tasks[x].has_peer]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for job in jobs:
        if not result_file(*job).exists():  # A process each, since XLA's flags hold for one.
            process = multiprocessing.get_context("fork").Process(
                target=run_one, args=(job, tasks[job[2]], train, peer)
            )
            process.start()
            process.join()
    table(directory)
    if options.plot:
        draw(directory, tasks, options.plot)


if __name__ == "__main__":
    main(__doc__, TASKS, train, table)
