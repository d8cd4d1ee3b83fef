"""tfrl against the machine's limits and itself: `python -m benchmarks.limits [NAME ...]`."""

import concurrent.futures
import cProfile
import multiprocessing
import os
import pstats
import resource
import statistics
import sys
import tempfile
import time

import gymnasium
import numpy as np

import tfrl
from tfrl.configs.plain import CONFIGS
from tfrl.replay.buffer import Replay, ReplaySpec
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

STATELESS = "tfrl/StatelessCartPole-v0"


def alone(fn, *args):
    """Runs `fn` in a new process, so that its compiling and its peak memory are its own."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(fn, *args).result()


def seconds_each(fn, least=0.7):
    """The median of three timings, after one call to warm up."""
    fn()
    timings = []
    for _ in range(3):
        began, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < least:
            fn()
            calls += 1
        timings.append(elapsed / calls)
    return statistics.median(timings)


def share(rate, limit, pairs=15):
    """The median of `rate() / limit()`. Taken in turn, since the machine's own speed drifts."""
    rate(), limit()
    ratios = sorted(rate() / limit() for _ in range(pairs))
    return f"{statistics.median(ratios):.0%} ({ratios[1]:.0%} to {ratios[-2]:.0%} without extremes)"


def per_second(fn, amount):
    """The rate of one call, which does `amount` of work."""
    began = time.perf_counter()
    fn()
    return amount / (time.perf_counter() - began)


def train(config):
    """Seconds of the first iteration, steady steps a second, and peak megabytes."""
    with config.build() as algo:
        first, rates = algo.train()["time_total_s"], []
        while len(rates) < 3 or algo.stats.seconds < first + 2:
            rates.append(algo.train()["steps_per_s"])
    return first, statistics.median(rates), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def cores():
    print("| Model | Steps a second | Ratio to the MLP | First iteration, s | Peak MB |")
    for model in ("mlp", "lstm", "gru", "lru", "gtrxl", "dnc"):
        first, rate, peak = alone(train, tfrl.PPOConfig(env=STATELESS, model=model, seed=0))
        if model == "mlp":
            baseline = rate
        print(f"| `{model}` | {rate:,.0f} | {rate / baseline:.2f} | {first:.1f} | {peak:,.0f} |")


def cache():
    for seed in range(3):
        with tempfile.TemporaryDirectory() as os.environ["TFRL_COMPILE_CACHE"]:
            config = tfrl.PPOConfig(env=STATELESS, model="gtrxl", seed=seed)
            cold, warm = alone(train, config)[0], alone(train, config)[0]
        print(f"First iteration: {cold:.1f} s cold, {warm:.1f} s warm: {warm / cold:.2f} of it")
    del os.environ["TFRL_COMPILE_CACHE"]


def best_multiply():
    """A function that measures the operations a second of the fastest large matrix product."""
    import tensorflow as tf

    a, multiply = tf.ones([2048, 2048]), tf.function(tf.matmul, jit_compile=True)
    ways = (lambda: tf.matmul(a, a), lambda: multiply(a, a), lambda: a.numpy() @ a.numpy())
    best = min(ways, key=lambda way: seconds_each(way, 0.3))
    return lambda: per_second(best, 2 * 2048**3)


def shares():
    print("| Race | Environments | Acting | Learning | The update, of the best matrix product |")
    for name in "sac", "ppo", "graph", "hopper", "hopper-pool", "pong":
        print(f"| `{name}` | {' | '.join(alone(shares_of, name))} |")


def shares_of(name):
    """Where a race's time goes, and how near its update is to the machine's arithmetic."""
    from benchmarks.entrants import CONFIGS

    os.environ["METER_LOG"], results = os.devnull, []
    with CONFIGS[name].replace(seed=0).build() as algo:
        while algo.train()["timesteps_total"] < 2048:
            pass

        def update():
            before, began = algo.stats.timesteps, time.perf_counter()
            results.append(algo.train() | {"time_all_s": time.perf_counter() - began})
            return (algo.stats.timesteps - before) * operations(algo) / results[-1]["time_learn_s"]

        found = share(update, best_multiply(), pairs=5 if name in ("sac", "pong") else 9)
    keys = "env", "act", "learn", "all"
    *parts, whole = (sum(result[f"time_{key}_s"] for result in results) for key in keys)
    return [*(f"{part / whole:.0%}" for part in parts), found]


def operations(algo):
    """Roughly, for each time step. A pass forward takes two for each weight and place, and one
    backward two for the inputs' gradient and two for the weights'."""
    places = {32: 20 * 20, 64: 9 * 9}  # Of the Nature network's strided layers, by their filters.
    sizes = {"actor": 0, "critic": 0}
    for key, weight in algo.get_weights().items():
        if "kernel" in key:
            is_plain, is_last = weight.ndim < 4, weight.shape[0] == 3
            each = 1 if is_plain else 7 * 7 if is_last else places[weight.shape[-1]]
            sizes["critic" if key.startswith("critic/") else "actor"] += each * weight.size
    if algo.config.algo == "sac":  # The critics also give a target, and the policy its gradient.
        return algo.config.training_intensity * (8 * sizes["actor"] + 12 * sizes["critic"])
    return 6 * algo.config.num_epochs * sum(sizes.values())


def relabelling():
    """Timed inside one run, since two runs differ by more than this."""
    from benchmarks import goals

    for name in "bits", "fetch-reach", "maze":
        task = goals.TASKS[name]
        with CONFIGS[task.algo](env=task.env, seed=0).build() as algo:
            while not algo.policies.updates:
                algo.train()
            with cProfile.Profile(builtins=False) as profile:
                algo.train()
        spent = pstats.Stats(profile).get_stats_profile()
        own = sum(spent.func_profiles[x].cumtime for x in ("relabelled", "for_statistics"))
        print(f"{name}: hindsight takes {own / spent.total_tt:.0%} of the time")


def replay():
    env = gymnasium.make("CartPole-v1")
    task, costs = Task(env.observation_space, env.action_space), []
    for capacity in (100_000, 1_000_000):
        buffer = Replay(
            0, 0, ReplaySpec(tfrl.DQNConfig(replay_capacity=capacity, seed=0), 1), task, 1
        )
        fragment, random = Fragment.zeros(task, 17, 16, 1), np.random.default_rng(0)
        fragment.obs[0][...] = 1
        for number in range(capacity // 256):
            buffer.add(fragment, (0, number), random.random((16, 16)))
        costs.append(seconds_each(lambda buffer=buffer: buffer.sample(2048, 0)))
    # An observation, an action, a reward, two flags and a priority.
    needed = capacity * (16 + 4 + 4 + 2 + 4)
    print(f"2,048 draws: {costs[0] * 1e3:.2f} ms from 100k rows, {costs[1] * 1e3:.2f} ms from 1M")
    print(f"Bytes: {buffer.nbytes / needed:.2f} times the {needed:,} that it must store")


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    ALL = {fn.__name__: fn for fn in (cores, cache, shares, replay, relabelling)}
    for name in sys.argv[1:] or ALL:
        ALL[name]()
