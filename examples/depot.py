"""A policy's life in production, from a rule's log to a rollback: `python -m examples.depot`.

Fifty depots order stock each day. Orders take two days to come, and a depot's screen shows only its
stock and its sales, so a good policy must remember what it ordered. `Depot` stands for the real
world here: nothing is trained in it.
"""

import argparse
import contextlib
import csv
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

import tfrl

SITES, DAYS, CRATE = 50, 28, 5
COLUMNS = {"obs": ["Stock", "Sold"], "action": "Order", "reward": "Margin"}
COLUMNS |= {"episode": ["Site", "Month"], "time": "Day", "action_prob": "Chance"}


class Depot(gymnasium.Env):
    """It orders 0 to 3 crates. A sale earns 1, and each item in stock costs 0.1 a night."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.coming = 0, 15, [0, 0]
        self.demand = self.np_random.uniform(3, 9)
        return np.float32([self.stock, self.np_random.poisson(self.demand)]), {}

    def step(self, action):
        self.coming.append(CRATE * action)
        self.day, self.stock = self.day + 1, self.stock + self.coming.pop(0)
        sold = min(self.np_random.poisson(self.demand), self.stock)
        self.stock -= sold
        return np.float32([self.stock, sold]), sold - 0.1 * self.stock, self.day == DAYS, False, {}


def reorder(obs):
    """Today's rule. It forgets what is on its way, and so orders too much."""
    return 3 if obs[0] < 25 else 0


def with_a_little_chance(action, random, share=0.2):
    """The action to apply, and its probability. A log can judge only what it has tried."""
    applied = int(random.integers(4)) if random.random() < share else action
    return applied, share / 4 + (1 - share) * (applied == action)


def write_rules_log(path, months=12, seed=None):
    random = np.random.default_rng(seed)
    with Path(path).open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["Site", "Month", "Day", "Stock", "Sold", "Order", "Chance", "Margin"])
        for month, site in np.ndindex(months, SITES):
            obs, _ = (depot := Depot()).reset(seed=int(random.integers(2**30)))
            for day in range(DAYS):
                order, chance = with_a_little_chance(reorder(obs), random)
                after, margin, *_ = depot.step(order)
                rows.writerow([site, month, day, *obs, order, round(chance, 6), round(margin, 1)])
                obs = after


def serve_a_month(policy, random, sensor=lambda obs: obs, each_day=lambda day: None):
    """Runs every site for a month, with one call a day, and gives a site's mean margin."""
    depots = [Depot() for _ in range(SITES)]
    obs = [sensor(x.reset(seed=int(random.integers(2**30)))[0]) for x in depots]
    states, margins, applied, chances, total = [None] * SITES, None, None, None, 0.0
    for day in range(DAYS):
        each_day(day)
        orders, states = policy.act_batch(
            obs, states, margins, explore=False, prev_actions=applied, prev_probs=chances
        )
        applied, chances = zip(*(with_a_little_chance(x, random) for x in orders), strict=True)
        obs, margins, *_ = zip(*map(Depot.step, depots, applied), strict=True)
        obs, total = list(map(sensor, obs)), total + np.mean(margins)
    for *last, action, chance in zip(obs, states, margins, applied, chances, strict=True):
        policy.finish(*last, terminated=True, prev_action=action, prev_prob=chance)
    policy.close()
    return total


@contextlib.contextmanager
def server(export_dir):
    """`tfrl serve` on free ports. In production, TF Serving reads the same directory."""
    flags = [f"--export_dir={export_dir}", "--port=0", "--rest_api_port=0"]
    command = [sys.executable, "-m", "tfrl", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1::2]  # Its REST and gRPC addresses.
        finally:
            process.terminate()


def wait_for(address, version):
    deadline = time.monotonic() + 120
    while tfrl.load_policy(address).version != version:
        assert time.monotonic() < deadline, f"The server did not load version {version}."
        time.sleep(0.2)


def main(home, months=12, steps=2_000_000, seed=0, **settings):
    random, exports, report = np.random.default_rng(seed), home / "serving/depot", {}
    settings |= {"seed": seed}

    def say(**found):
        report.update(found)
        for name, value in found.items():
            print(f"{name}: {value}", flush=True)

    def judge(run, data):
        found = tfrl.evaluate(home / run, data=home / data, explore=False)  # As it is served.
        return {key: found[key] for key in ("verdict", "estimate", "low", "high", "logged_mean")}

    # A rule's log, a better policy, and the evidence from months that it has not seen.
    home.mkdir(parents=True)
    for name in "spring.csv", "summer.csv":
        write_rules_log(home / name, months, random)
    config = tfrl.IQLConfig(data=home / "spring.csv", columns=COLUMNS, model="gru", **settings)
    tfrl.train(config, run_dir=home / "runs/first", stop_steps=steps, export_dir=exports)
    say(evidence=judge("runs/first", "summer.csv"))

    with server(exports) as (_, address):
        policy = tfrl.load_policy(address, log=home / "production")
        say(served_margin=np.mean([serve_a_month(policy, random) for _ in range(months)]))

        # A better policy holds other stock than the rule did, so its own months are the baseline.
        for month, sensor in {"healthy": lambda x: x, "faulty": lambda x: x * [1, 12]}.items():
            serve_a_month(tfrl.load_policy(address, log=home / month), random, sensor)
            options = {"baseline": home / "production", "out": home / f"{month}.png"}
            say(**{month: tfrl.drift(exports, home / month, **options)["findings"]})

        # The next version learns from the decision log, and starts from the served weights.
        config = tfrl.IQLConfig(data=home / "production", **settings)
        options = {"init_from": exports, "export_dir": exports, "stop_steps": steps // 4}
        tfrl.train(config, run_dir=home / "runs/second", **options)
        wait_for(address, 2)

        def roll_back(day):
            if day == DAYS // 2:
                tfrl.rollback(exports, to=1)
                wait_for(address, 1)

        policy = tfrl.load_policy(address, log=home / "rolled-back")
        say(margin_across_the_rollback=serve_a_month(policy, random, each_day=roll_back))
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path("runs/depot"), help="A new folder.")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
