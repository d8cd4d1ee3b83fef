"""Environments that are large, slow or one of a kind, and the ways to name them."""

import collections
import contextlib
import itertools
import logging
import os
import re
import signal
import time
import types
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest

import tfrl
from tests.helpers import Toy, cli, same_weights, start, tiny
from tfrl.base import machine
from tfrl.compat import rllib
from tfrl.configs import plain, text
from tfrl.configs.resolve import resolve
from tfrl.envs import probe
from tfrl.envs.making import EnvContext, find_env, make_env
from tfrl.specs.task import Task
from tfrl.training import runtime, watch
from tfrl.training.first_env import FirstEnv


class Ten(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    is_closed = False

    def __init__(self, megabytes=0, sleep=0.0, length=10):
        self.world, self.sleep, self.length = np.ones(megabytes << 20, np.uint8), sleep, length

    def reset(self, *, seed=None, options=None):
        assert not self.is_closed
        self.steps = 0
        return 0, {}

    def step(self, action):
        time.sleep(self.sleep)
        self.steps += 1
        return 0, 1.0, self.steps >= self.length, False, {}

    def close(self):
        self.is_closed = True


class Once(Ten):
    made: ClassVar[list] = []

    def __init__(self):
        assert not self.made, "it cannot be made again"
        self.made.append(super().__init__())


class Alone(Ten):
    def __init__(self):
        assert not Once.made, "it is already running"
        Once.made.append(super().__init__())

    def close(self):
        Once.made.clear()


def default(env, **settings):
    return tfrl.A2CConfig(env=env, seed=0, xla=False, train_batch_size=80, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["instance", "lambda", "wrapped", Once, Alone])
def test_a_single_environment_trains_and_is_evaluated(kind):
    Once.made.clear()
    one = Ten()
    makers = {"instance": one, "lambda": lambda _: one, "wrapped": lambda _: gym.Wrapper(one)}
    with default(makers.get(kind, kind), evaluation_interval=1).build() as algo:
        results = [algo.train() for _ in range(3)]
        assert algo.config.num_envs_per_worker == 1
    assert {x["episode_reward_mean"] for x in results} == {10} and results[-1][
        "episodes_total"
    ] > 15
    assert results[-1]["evaluation/episode_reward_mean"] == 10
    assert one.is_closed == (kind in ("lambda", "wrapped"))


class Holder(Ten):
    def __init__(self, inner):
        self._inner = inner


def test_an_rllib_script_evaluates_in_its_only_environment():
    Once.made.clear()
    config = rllib.PGConfig().environment(Alone).rollouts(num_rollout_workers=0)
    with config.update_from_dict({"xla": False, "train_batch_size": 25}).build() as algo:
        algo.train()
        assert algo.evaluate()["evaluation"]["episode_reward_mean"] == 10
        assert algo.train()["episode_reward_min"] == 10


def test_several_copies_of_one_object_are_refused():
    one = Toy()
    for env in (
        one,
        lambda _: gym.Wrapper(one),
        lambda _: Holder(one),
        lambda _: gym.vector.SyncVectorEnv([lambda: one] * 4),
    ):
        with pytest.raises(tfrl.ConfigError, match="they are one object"):
            tiny(env=env).build()
    with pytest.raises(tfrl.ConfigError, match=r"`env_config`.*cannot reach it"):
        default(one, env_config={"a": 1}).build()


def settled(config, monkeypatch, seconds=0.0):
    """The settings that follow from an environment which takes `seconds` for everything."""
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr(probe, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    with contextlib.ExitStack() as cleanup:
        first = FirstEnv(config, config.env, cleanup)
        config = resolve(config, first.task, first.facts()).config
        first.processes(config)
        return config


@pytest.mark.parametrize("cls", [tfrl.PPOConfig, tfrl.A2CConfig, tfrl.DQNConfig])
def test_no_setting_follows_the_clock(cls, monkeypatch, caplog):
    config = cls(env=Ten, env_config={"length": 40}, model="gru", seed=0)
    quick = settled(config, monkeypatch)
    assert not caplog.text and quick.envs_per_sampler > 1
    assert quick == settled(config, monkeypatch, 0.01) == settled(config, monkeypatch, 60)
    assert "takes 60 s to make" in caplog.text and "lower `num_envs_per_worker`" in caplog.text


def test_copies_that_would_exhaust_the_machine_are_refused(monkeypatch):
    config = tfrl.PPOConfig(env=Ten, env_config={"megabytes": 40}, seed=0)
    assert settled(config, monkeypatch).envs_per_sampler == 16
    monkeypatch.setattr(machine, "memory", lambda: 440 << 20)
    with pytest.raises(tfrl.ConfigError, match=r"16 copies .* Set num_envs_per_worker=5,"):
        settled(config, monkeypatch)
    assert settled(config.replace(num_envs_per_worker=16), monkeypatch).envs_per_sampler == 16


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("1:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_containers_limits_count(own, files, cores, tmp_path, monkeypatch):
    for name, content in (files | {"own": own, "memory.max": "4096"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv(machine.CORES, raising=False)
    assert (machine.cores(), machine.memory()) == (cores, 4096)


gym.register("SleepyToy-v0", lambda: Toy({"obs": gym.spaces.Dict(a=gym.spaces.Discrete(3))}))
gym.register("Sleepy-v0", f"{__name__}:Ten", kwargs={"sleep": 0.001})


@pytest.mark.thorough
@pytest.mark.slow
def test_processes_change_no_result_and_end_with_the_run():
    def run(count):
        config = tiny(env="SleepyToy-v0", num_envs_per_worker=5, info_metrics=["t"])
        with config.replace(num_env_processes=count).build() as algo:
            result = [algo.train() for _ in range(4)][-1]
            pids = set(algo.foreach_env(lambda _: os.getpid()))
            return (
                algo.get_weights(),
                (result["episode_reward_mean"], result["custom_metrics/t"]),
                pids,
            )

    (a, own, _), (b, shared, pids) = run(1), run(2)
    assert same_weights(a, b) and own == shared and len(pids) == 2
    with pytest.raises(ProcessLookupError):
        os.kill((pids - {os.getpid()}).pop(), 0)


@pytest.mark.thorough
@pytest.mark.slow
def test_only_a_slow_id_gets_the_idle_cores_and_their_faults_are_named(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    with tiny(env=lambda _: gym.make("Sleepy-v0")).build() as algo:
        assert set(algo.foreach_env(lambda _: os.getpid())) == {os.getpid()}
    with tiny(env=f"{__name__}:Sleepy-v0").build() as algo:
        own, *_, other = algo.foreach_env(lambda _: os.getpid())
        with pytest.raises(tfrl.WorkerError, match="ZeroDivisionError"):
            algo.foreach_env(lambda _: 1 / (os.getpid() - other))
        os.kill(other, signal.SIGKILL)
        with pytest.raises(tfrl.WorkerError, match="ended with status -9"):
            algo.train()
    assert own == os.getpid() != other


@pytest.mark.slow
def test_a_long_iteration_shows_progress_and_ends_at_stop_seconds(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "tfrl")
    monkeypatch.setattr(watch, "_EVERY_S", 0.2)
    monkeypatch.setattr("tfrl.training.ending.OVERTIME_S", 1)
    monkeypatch.setattr("tfrl.training.run.OVERTIME_S", 1)
    config = tiny(env=Ten, env_config={"sleep": 0.01}, train_batch_size=100_000)  # 1,000 seconds.
    result = tfrl.train(config, run_dir=tmp_path, stop_seconds=2)
    assert (
        re.search(r"Still sampling, \d+ steps so far", caplog.text) and "cut short" in caplog.text
    )
    assert result["time_total_s"] >= 2 and tfrl.load_policy(tmp_path).act(0)[0] in (0, 1)


@pytest.mark.slow
def test_an_endless_evaluation_ends_at_stop_seconds(monkeypatch):
    monkeypatch.setattr("tfrl.training.ending.OVERTIME_S", 1)
    monkeypatch.setattr("tfrl.training.run.OVERTIME_S", 1)
    endless = {"evaluation_env_config": {"length": 10**9, "sleep": 0.1}, "evaluation_interval": 1}
    result = tfrl.train(tiny(env=Ten, **endless), stop_seconds=3)
    assert result["time_total_s"] >= 3 and "evaluation/episode_reward_mean" not in result


STUCK = """
import ctypes, pathlib, tfrl.bin.main, tfrl.training.loops as loops, sys
def step(self):
    print("stuck", flush=True)
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # The second call never returns, whatever signal comes.
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
loops.SyncLoop.step = step
sys.argv = ["tfrl", "train", "--env=CartPole-v1"]
tfrl.bin.main.main()
"""


@pytest.mark.thorough
@pytest.mark.slow
def test_signals_are_answered_inside_a_call_that_does_not_return(tmp_path):
    with start("-c", STUCK, cwd=tmp_path) as process:
        assert process.stdout.readline() == "stuck\n"
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert any("Stopping" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.thorough
@pytest.mark.slow
def test_an_endless_task_shows_its_reward_and_is_evaluated(tmp_path):
    flags = f"--env={__name__}:Ten --set=env_config.length=.inf --set=xla=false --stop_steps=1"
    assert "reward a step 1 " in cli(f"train --algo=A2C {flags}", tmp_path).stdout
    (run,) = (tmp_path / "runs").iterdir()
    assert "Mean return 7 " in cli(f"evaluate --policy={run} --max_steps=7", tmp_path).stdout


class Game(Ten):
    def __init__(self, game, render_mode=None, **kwargs):
        self.game = "game of " + game


def test_a_required_argument_comes_from_env_config_or_is_named():
    assert make_env(Game, EnvContext({"game": "go"})).game == "game of go"
    assert make_env(Toy, EnvContext({"length": 3})).config == {"length": 3}
    assert make_env(lambda config: config["config"], EnvContext({"config": (one := Ten())})) is one
    assert make_env(lambda n: Ten(length=n + 1), EnvContext({"n": 2})).length == 3
    for keys in ({"task": 5}, {"task": 5, "level": 1}):  # It reads the context, whatever its name.
        assert make_env(lambda task: Ten(length=task["task"]), EnvContext(keys)).length == 5
    with pytest.raises(tfrl.ConfigError, match=r"set env_config\.game"):
        make_env(Game, EnvContext())


def test_an_unknown_id_gets_the_hint_and_no_list():
    with pytest.raises(tfrl.ConfigError, match=r"^Unknown environment 'zzzz'.*module:id\.$"):
        find_env("zzzz")


def stored(value):
    values = plain.to_plain(tiny(env_config={"x": [value]}))
    return plain.from_plain(text.parse(text.dump(values), "it"))


@pytest.mark.parametrize(
    "value",
    [
        Path("a/b"),
        np.float32(0.1),
        np.int8(3),
        np.True_,
        np.str_("a"),
        (1, [2]),
        collections.OrderedDict(b=Path("c"), a=1),
    ],
)
def test_an_argument_comes_back_with_its_type(value):
    (back,) = stored(value).env_config["x"]
    assert repr(back) == repr(value) and type(back) is type(value)


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "value", [Point(1, 2), collections.defaultdict(int), {Point(1, 2): 3}, signal.SIGINT, {1}]
)
def test_an_argument_that_would_change_its_type_must_be_given_again(value):
    with pytest.raises(tfrl.ConfigError, match="Give it again"):
        stored(value).build()


def test_a_gpus_memory_grows_as_it_is_needed(monkeypatch):
    import tensorflow as tf

    grown = {}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [f"{kind}:0"])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", grown.__setitem__)
    runtime.prepare(tiny(), Task.of(Toy()))
    assert grown == {"GPU:0": True}
