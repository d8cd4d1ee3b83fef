"""IMPALA's scaling on a simulator that sleeps 5 ms a step: `python -m benchmarks.workers`."""

import os
import time

import gymnasium
import psutil

import tfrl


def slow_env(context):
    return gymnasium.wrappers.TransformReward(
        gymnasium.make("tfrl/StatelessCartPole-v0"), lambda reward: time.sleep(0.005) or reward
    )


def measure(workers):
    config = tfrl.IMPALAConfig(
        env=slow_env,
        model="gtrxl",
        num_workers=workers,
        num_envs_per_worker=8,
        train_batch_size=512,
        seed=0,
    )
    with config.build() as algo:
        for _ in range(2):
            start = algo.train()
        learning = 0.0
        while (result := algo.train())["time_total_s"] < start["time_total_s"] + 8:
            learning += result["time_learn_s"]
        learning += result["time_learn_s"]
        steps = result["timesteps_total"] - start["timesteps_total"]
        rate = steps / (result["time_total_s"] - start["time_total_s"])
        process = psutil.Process(algo.foreach_env(lambda env: os.getpid())[0])
        memory = process.memory_full_info()
        print(
            f"{workers} workers: {rate:,.0f} steps a second. The learner alone could take "
            f"{steps / learning:,.0f}. A worker has {memory.rss / 1e6:.0f} MB resident, "
            f"{memory.uss / 1e6:.0f} MB of it its own."
        )
        if workers > 1:
            process.kill()
            killed = time.monotonic()
            while (result["num_worker_restarts"], result["num_healthy_workers"]) != (1, workers):
                result = algo.train()
            print(f"A killed worker delivered again after {time.monotonic() - killed:.1f} s.")
    return rate


if __name__ == "__main__":
    one, eight = measure(1), measure(8)
    print(f"8 workers give {eight / one:.1f} times one worker's steps a second.")
