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


def per_second(fn, amount=None):
    """The rate of one call, which does `amount` of work, or says how much it did."""
    began, done = time.perf_counter(), fn()
    return (amount or done) / (time.perf_counter() - began)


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


def growth():
    base = tfrl.PPOConfig(env=STATELESS, model="gtrxl", seed=0, minibatch_size=256)
    for envs, rows in [(64, 1024), (64, 10_240), (640, 10_240)]:
        _, rate, peak = alone(train, base.replace(num_envs_per_worker=envs, train_batch_size=rows))
        print(f"{envs} environments, batch {rows}: {1e3 * rows / rate:.0f} ms, {peak:.0f} MB")


def window():
    """Memory is counted above that of a window of 1, which is nearly all TensorFlow's."""
    sizes = {"rollout_fragment_length": 64, "train_batch_size": 4096}
    for memory in (1, 64, 640):
        config = tfrl.PPOConfig(env=STATELESS, model=tfrl.GTrXLConfig(memory=memory), **sizes)
        _, rate, peak = alone(train, config)
        if memory == 1:
            least = peak
        print(f"A window of {memory}: {1e6 / rate:.0f} microseconds a step, {peak - least:+.0f} MB")


def cache():
    for seed in range(3):
        with tempfile.TemporaryDirectory() as os.environ["TFRL_COMPILE_CACHE"]:
            config = tfrl.PPOConfig(env=STATELESS, model="gtrxl", seed=seed)
            cold, warm = alone(train, config)[0], alone(train, config)[0]
        print(f"First iteration: {cold:.1f} s cold, {warm:.1f} s warm: {warm / cold:.2f} of it")
    del os.environ["TFRL_COMPILE_CACHE"]


def sampling():
    for model in ("mlp", "gru", "gtrxl"):
        print(f"Sampling with {model}: {alone(sampled, model)} of the environments' own speed")


def sampled(model):
    envs = [gymnasium.make(STATELESS, disable_env_checker=True) for _ in range(256)]
    random = np.random.default_rng(0)
    for env in envs:
        env.reset(seed=0)

    def bare():
        for actions in random.integers(2, size=(16, 256)).tolist():
            for env, action in zip(envs, actions, strict=True):
                if any(env.step(action)[2:4]):
                    env.reset()

    def sample():
        return algo.workers.gather(256)[0].steps

    with tfrl.PPOConfig(env=STATELESS, model=model, num_envs_per_worker=256).build() as algo:
        return share(lambda: per_second(sample), lambda: per_second(bare, 16 * 256))


def matmul():
    """Counts only the products with weights: six operations for each weight and row it meets."""
    import tensorflow as tf

    layers, width, memory, length, columns = 4, 256, 16, 64, 32
    model = tfrl.GTrXLConfig(num_layers=layers, width=width, memory=memory, num_heads=4)
    sizes = {"rollout_fragment_length": length, "train_batch_size": length * columns}
    # A layer has 16 square matrices a step, and 2 a key. A2C runs forward once more, for values.
    operations = 8 * layers * width**2 * columns * (16 * length + 2 * (length + memory))
    with tfrl.A2CConfig(env=STATELESS, model=model, **sizes).build() as algo:
        fragment = Fragment.zeros(algo.network.task, length + 1, columns, algo.network.state_size)
        a, multiply = tf.ones([2048, 2048]), tf.function(tf.matmul, jit_compile=True)
        ways = (lambda: tf.matmul(a, a), lambda: multiply(a, a), lambda: a.numpy() @ a.numpy())
        best = min(ways, key=lambda way: seconds_each(way, 0.3))
        found = share(
            lambda: per_second(lambda: algo.learner.update(fragment, 0), operations),
            lambda: per_second(best, 2 * 2048**3),
        )
    print(f"GTrXL update: {found} of the best matrix multiply")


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
    ALL = {
        fn.__name__: fn
        for fn in (cores, growth, window, cache, sampling, matmul, replay, relabelling)
    }
    for name in sys.argv[1:] or ALL:
        alone(ALL[name]) if name == "matmul" else ALL[name]()
