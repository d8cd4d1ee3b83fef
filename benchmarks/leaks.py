"""Memory, threads, open files and traces over time: `python -m benchmarks.leaks WHAT`.

  act                       50,000 calls of a checkpoint's policy, and of an export's
  cycles [WORKERS [COUNT]]  20 times build, train and stop
  ppo|impala|apex [SECONDS] Ten minutes with two workers, one of which is killed five times

Each prints its readings after warm-up and at the end, and fails if one has grown.
"""

import contextlib
import functools
import gc
import json
import math
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

import tfrl
from tfrl.configs.plain import CONFIGS

CART_POLE = "tfrl/StatelessCartPole-v0"
HEALTH = "num_healthy_workers", "num_worker_restarts"


@functools.cache
def traced():
    """A list that gains an entry for each graph that TensorFlow traces from now on."""
    from tensorflow.python.framework.func_graph import FuncGraph

    names, begin = [], FuncGraph.__init__

    def counted(self, name, *args, **kwargs):
        names.append(name)
        begin(self, name, *args, **kwargs)

    FuncGraph.__init__ = counted
    return names


def reading(name, family, **more):
    values = {"MB": 0, "threads": 0, "files": 0}
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()  # Less the libraries' pages, which the system may drop.
            values["MB"] += (memory.rss - memory.shared) / 1e6
            values["threads"] += process.num_threads()
            values["files"] += process.num_fds()
    return {f"{name} {key}": value for key, value in (values | more).items()}


def is_flat(title, early, late):
    """Compares two lists of readings by their medians. Memory may move by 2%, and a count by 5%."""
    print(title)
    grown = []
    for key in early[0]:
        before, after = (statistics.median(x[key] for x in part) for part in (early, late))
        slack = {"MB": 0.02, "traces": 0}.get(key.split()[-1], 0.05)
        grown.append(after > before * (1 + slack))
        print(f"  {key:<28}{before:>9.1f} ->{after:>9.1f}{'  GROWN' * grown[-1]}", flush=True)
    return not any(grown)


def act():
    traces, flat = traced(), []
    observations = np.random.default_rng(0).normal(size=(50_000, 2)).astype(np.float32)
    with tempfile.TemporaryDirectory() as root:
        with tfrl.PPOConfig(env=CART_POLE, model="gtrxl", seed=0).build() as algo:
            sources = {"checkpoint": algo.save(f"{root}/a"), "export": algo.export(f"{root}/b")}
        for name, source in sources.items():
            policy, state, readings = tfrl.load_policy(source), None, []
            for i, obs in enumerate(observations, 1):
                _, state = policy.act(obs, state if i % 200 else None, explore=i % 2 == 0)
                if i in (1000, len(observations)):
                    readings.append([reading(name, [psutil.Process()], traces=len(traces))])
            flat.append(is_flat("After 1,000 calls, and after 50,000:", *readings))
    return all(flat)


def cycles(workers=0, count=20):
    traces, readings, me = traced(), [], psutil.Process()
    sizes = {"num_envs_per_worker": 4, "train_batch_size": 64, "num_workers": workers}
    for cycle in range(count):
        before = len(traces)
        with tfrl.IMPALAConfig(env=CART_POLE, seed=cycle, **sizes).build() as algo:
            algo.train()
        del algo
        gc.collect()
        counts = {"processes": len(me.children(recursive=True)), "traces": len(traces) - before}
        readings.append(reading("driver", [me], **counts))
        print(cycle + 1, readings[-1], file=sys.stderr, flush=True)
    warm = count // 4
    return is_flat(f"After {warm} cycles, and after {count}:", [readings[warm - 1]], readings[-1:])


class Sleepy(gymnasium.Wrapper):
    """Sleeps 4 ms a step, and notes its process and that one's traces as an episode starts."""

    def __init__(self, context):
        super().__init__(gymnasium.make(CART_POLE))
        self._note = Path(context["notes"], str(context.worker_index))
        self._traces = traced()

    def reset(self, **options):
        self._note.with_suffix(".new").write_text(json.dumps([os.getpid(), len(self._traces)]))
        self._note.with_suffix(".new").replace(self._note)
        return super().reset(**options)

    def step(self, action):
        time.sleep(0.004)
        return super().step(action)


def long_run(name, seconds=600):
    traces, me, results, readings, killed = traced(), psutil.Process(), [], [], []
    chance, done = random.Random(name), threading.Event()
    # One in each equal part of the time, which leaves the last replacement time to start.
    kills = math.ceil(seconds / 120)
    due = [(i + chance.random()) * 0.8 * seconds / kills for i in range(kills)]

    def worker(index):
        pid, count = json.loads(Path(root, str(index)).read_text())
        return next((p for p in me.children(recursive=True) if p.pid == pid), None), count

    def watch():
        while not done.wait(chance.uniform(1, 3)):
            result = results[-1] if results else {}
            now = result.get("time_total_s", 0)
            healthy, restarts = (result.get(key) for key in HEALTH)
            if healthy != 2 or restarts < len(killed) or now > seconds - 10:  # Then workers end.
                continue
            if due and now > due[0]:
                due.pop(0)
                killed.append(worker(2)[0])
                killed[-1].kill()
                continue
            (spared, count), family = worker(1), me.children(recursive=True)
            values = reading("driver", [me], traces=len(traces))
            values |= reading("spared worker", [spared], traces=count)
            values |= reading("all others", set(family) - {spared}, processes=len(family) - 1)
            readings.append(values)
            print(f"{now:.0f} s", *(f"{x:.0f}" for x in values.values()), file=sys.stderr)

    def keep(result):
        results[:] = [result]
        assert watcher.is_alive()

    replay = {"replay_capacity": 10_000, "training_intensity": 2} if name == "apex" else {}
    watcher = threading.Thread(target=watch, daemon=True)
    with tempfile.TemporaryDirectory() as root:
        config = CONFIGS[name](
            env="benchmarks.leaks:Sleepy",
            env_config={"notes": root},
            model="gru",
            num_workers=2,
            num_envs_per_worker=8,
            train_batch_size=256,
            checkpoint_every_s=20,
            seed=0,
            **replay,
        )
        watcher.start()
        last = tfrl.train(config, run_dir=f"{root}/run", stop_seconds=seconds, callback=keep)
        done.set()
        watcher.join()
    title = (
        f"{name}: {last['timesteps_total']:,} steps, {len(killed)} kills, "
        f"{last['num_worker_restarts']} restarts, {last['num_healthy_workers']} healthy workers. "
        f"The third tenth of {len(readings)} readings, and the last:"
    )
    if len(readings) < 10:
        sys.exit(f"Both workers were healthy for only {len(readings)} readings. Give more seconds.")
    tenth = math.ceil(len(readings) / 10)
    flat = is_flat(title, readings[2 * tenth : 3 * tenth], readings[-tenth:])
    return flat and len(killed) == last["num_worker_restarts"] == kills


if __name__ == "__main__":
    runs = {name: functools.partial(long_run, name) for name in ("ppo", "impala", "apex")}
    runs |= {"act": act, "cycles": cycles}
    if len(sys.argv) < 2 or sys.argv[1] not in runs:
        sys.exit(__doc__)
    sys.exit(0 if runs[sys.argv[1]](*map(int, sys.argv[2:])) else 1)
