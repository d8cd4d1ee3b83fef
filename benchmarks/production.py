"""Batches, the decision log and drift: `python -m benchmarks.production [PART ...]`.

The parts are batch, log, memory and drift. Time them with nothing else running.
"""

import argparse
import collections
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

import tfrl
from benchmarks import drift_tasks
from examples.depot import server
from tfrl.analysis import drift
from tfrl.serving import probes
from tfrl.specs import profile
from tfrl.specs.task import Task

SITES = 50


def exported(home, env="tfrl/StatelessCartPole-v0", model="gru", steps=20_000):
    if not (out := home / f"{model}-{steps}" / env).exists():
        config = tfrl.PPOConfig(env=env, model=model, seed=100)
        tfrl.train(config, stop_steps=steps, export_dir=out)
    return out


def in_turns(calls, count, rounds):
    """Each call's mean microseconds, since a log's writing comes seldom."""
    seconds = np.zeros(len(calls))
    for number, (i, call) in itertools.product(range(rounds + 1), enumerate(calls)):
        began = time.perf_counter()
        call(count)
        seconds[i] += (time.perf_counter() - began) * bool(number)
    return seconds / count / rounds * 1e6


def sources(home):
    with server(path := exported(home)) as (rest, grpc):
        yield from {"Local": path, "REST": rest, "gRPC": grpc}.items()


def batch(home):
    print("| Policy | Raw request | `act_batch` | Ratio | Fifty calls of `act` |")
    for name, source in sources(home):
        policy, rng = tfrl.load_policy(source), np.random.default_rng(0)
        obs = list(rng.normal(0, 0.02, (SITES, 2)).astype("f4"))
        states, rewards = policy.act_batch(obs, [None] * SITES)[1], [1.0] * SITES
        inputs = probes.first_step(policy.description, "serving_default", SITES, rng)
        inputs |= {"obs": np.array(obs), "state": np.array(states)[:, : len(inputs["state"].T)]}
        calls = [
            lambda p=policy, x=inputs: p.run("serving_default", x),
            lambda p=policy, x=(obs, states, rewards): p.act_batch(*x, explore=False),
            lambda p=policy, x=(obs, states): list(map(p.act, *x)),
        ]
        raw, one, each = in_turns([lambda n, f=f: [f() for _ in range(n)] for f in calls], 3, 30)
        print(f"| {name} | {raw:,.0f} µs | {one:,.0f} µs | {one / raw:.2f} | {each:,.0f} µs |")


def decide(policy, count):
    obs, state = np.float32([0.01, -0.02]), None
    for _ in range(count):
        _, state = policy.act(obs, state, reward=1.0)
    policy.finish(obs, state, 1.0, True)


def log(home):
    """Each turn ends by writing its rows, which is more often than a log does by itself."""
    print("| Policy | Without a log | With one | Added |")
    for name, source in sources(home):
        with tempfile.TemporaryDirectory() as folder:
            both = tfrl.load_policy(source), tfrl.load_policy(source, log=folder)
            calls = [lambda n, p=p: (decide(p, n), p.close()) for p in both]
            plain, logged = in_turns(calls, 4000 if name == "Local" else 500, 10)
        print(f"| {name} | {plain:,.0f} µs | {logged:,.0f} µs | {logged / plain - 1:.0%} |")


def memory(home):
    with tempfile.TemporaryDirectory() as folder:
        policy, sizes = tfrl.load_policy(exported(home), log=folder), []
        obs = np.random.default_rng(0).normal(0, 0.02, (5, 2)).astype("f4")
        for _ in range(10):
            for _ in range(200):  # Episodes that are never finished.
                states = [None] * 5
                for _ in range(100):
                    _, states = policy.act_batch(obs, states, [1.0] * 5)
            sizes.append(round(psutil.Process().memory_info().rss / 2**20))
        policy.close()
        written = [x.stat().st_size for x in Path(folder).iterdir()]
        print(f"MiB after each 100,000 decisions: {sizes}")
        print(f"{len(written)} files, {sum(written) / 2**20:.0f} MiB: {tfrl.Episodes.load(folder)}")


def played(policy, env, seed, episodes):
    envs = [gymnasium.make(env) for _ in range(episodes)]
    live = {i: (x.reset(seed=1000 * seed + i)[0], None) for i, x in enumerate(envs)}
    rows = [[] for _ in envs]
    while live:
        answers = policy.act_batch(*zip(*live.values(), strict=True))
        for i, action, state in zip(list(live), *answers, strict=True):
            rows[i].append(live.pop(i)[0])
            obs, _, *ends, _ = envs[i].step(action)
            live |= {} if any(ends) else {i: (obs, state)}
    return np.concatenate(rows), list(map(len, rows))


def alarms(task, usual, logs):
    """Of 20 healthy logs; and of each fault, put into each of the first inputs of five of them."""

    def names(x, lengths):
        findings = drift.compare(task, usual, profile.of_episodes([x], lengths))["findings"]
        return [finding["input"] for finding in findings]

    found, inputs = collections.defaultdict(list), profile.names(task.obs.fields[0])[:4]
    for (x, lengths), fault, (i, name) in itertools.product(
        logs[:5], drift_tasks.FAULTS, enumerate(inputs)
    ):
        kind = fault if isinstance(fault, str) else "unit"
        found[kind].append(name in names(drift_tasks.with_fault(x, fault, i), lengths))
    cells = [f"{statistics.fmean(x):.0%}" for x in found.values()]
    return " | ".join(
        [f"{usual['episodes']}", f"{sum(bool(names(*x)) for x in logs)} of 20", *cells]
    )


def drifts(home):
    print("| Reference | Its episodes | False alarms | Unit | Stuck | Sentinel | Shift |")
    task = Task(gymnasium.spaces.Box(-np.inf, np.inf, (6,)), gymnasium.spaces.Discrete(2))
    logs = [(drift_tasks.inputs(seed).reshape(-1, 6), [100] * 100) for seed in range(100, 121)]
    usual = profile.summary(task, profile.of_episodes([logs[0][0]], logs[0][1]), "data")
    print(f"| A made-up log | {alarms(task, usual, logs[1:])} |")
    for env in "Pendulum-v1", "CartPole-v1":
        policy = tfrl.load_policy(path := exported(home, env, "mlp", 200_000))
        logs = [played(policy, env, seed, 25) for seed in range(20)]
        print(f"| {env}, final score | {alarms(*drift.origin.inputs_of(path, None), logs)} |")
        task = policy.description.task
        x, lengths = played(policy, env, 20, 100)
        usual = profile.summary(task, profile.of_episodes([x], lengths), "baseline")
        print(f"| {env}, baseline | {alarms(task, usual, logs)} |")


if __name__ == "__main__":
    PARTS = {"batch": batch, "log": log, "memory": memory, "drift": drifts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--dir", type=Path, default=Path("runs/production"))
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options.dir)
