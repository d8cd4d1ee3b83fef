"""Processes that step environments are like the trainer, and end with it."""

import functools
import importlib
import multiprocessing
import os
import signal
import sys
import time

import cloudpickle
import numpy as np
import psutil
import pytest

import tfrl
from tests.helpers import start
from tfrl.envs.making import EnvContext, find_env, make_env, make_envs
from tfrl.envs.processes import ParallelBatch, Process
from tfrl.envs.wrapping import find_wrapped
from tfrl.specs.task import Task
from tfrl.training.signals import Signals

MODULE = """
import ctypes, multiprocessing, os, subprocess, time, gymnasium as gym

class Sim(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, simulates=False):
        self.pids, self.step_s = [os.getpid()], 0
        if simulates:
            self.forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
            self.forked.start()
            self.pids += [self.forked.pid, subprocess.Popen(["sleep", "99"]).pid]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action:  # It never returns, and holds the interpreter's lock.
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        time.sleep(self.step_s)
        return 0, REWARD, False, False, {}

    def end_simulator(self):
        self.forked.terminate()
        self.forked.join(30)
        return self.forked.exitcode

REWARD = 1.0
"""


@pytest.fixture
def sim(tmp_path, monkeypatch):
    """A module that the working directory has another version of, and `sys.path` has lost."""
    for name, reward in (("project", "1.0"), ("elsewhere", "-1.0")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sim_env.py").write_text(MODULE.replace("= 1.0", f"= {reward}"))
    (tmp_path / "elsewhere" / "numpy.py").write_text("raise ImportError")
    with monkeypatch.context() as briefly:
        briefly.syspath_prepend(tmp_path / "project")
        module = importlib.import_module("sim_env")
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x])
    monkeypatch.chdir(tmp_path / "elsewhere")
    yield module
    del sys.modules["sim_env"]


def ask(process, fn):
    process.send("foreach", cloudpickle.dumps(fn))
    return process.receive()


def have_ended(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(600):
        if not any(map(runs, pids)):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
def test_a_process_has_the_trainers_modules_and_may_be_slow_but_not_stuck(sim):
    contexts = [EnvContext({"simulates": i == 0}) for i in range(8)]
    make = functools.partial(make_envs, find_env("sim_env:Sim"), contexts, ())
    process = Process(make, 8, timeout_s=1.5)
    try:
        batch = ParallelBatch([own := sim.Sim()], [process], Task.of(own), 0, ())
        assert set(ask(process, lambda _: os.environ["CUDA_VISIBLE_DEVICES"])) == {"-1"}
        pids = ask(process, lambda env: env.pids)[0]
        os.kill(pids[0], signal.SIGTERM)  # As from a scheduler, while the driver goes on to save.
        assert ask(process, lambda env: env.pids[1:] and env.end_simulator())[0] == -signal.SIGTERM
        ask(process, lambda env: setattr(env, "step_s", 0.25))
        batch.step([np.zeros(9, np.int64)], range(9))
        assert batch.reward.tolist() == [1] * 9
        with pytest.raises(tfrl.WorkerError, match=r"no progress for 1\.5 s.*`worker_timeout_s`"):
            batch.step([np.ones(9, np.int64)], [1])
        assert have_ended(pids)
    finally:
        process.close()


TRAINER = """
import functools, numpy as np, sim_env
from tfrl.envs import making, processes
from tfrl.specs.task import Task
make = functools.partial(making.make_envs, sim_env.Sim, [making.EnvContext({"simulates": 1})], ())
process, own = processes.Process(make, 1), make()
batch = processes.ParallelBatch(own, [process], Task.of(own[0]), 0, ())
pids = sum(batch.foreach(lambda env: env.pids), [])
process.send("step", [np.ones(1, np.int64)], [0])
print(*pids, flush=True)
process.receive()
"""


@pytest.mark.slow
def test_nothing_outlives_a_trainer_that_is_killed(tmp_path):
    (tmp_path / "sim_env.py").write_text(MODULE)
    with start("-c", TRAINER, cwd=tmp_path) as trainer:
        pids = [int(pid) for pid in trainer.stdout.readline().split()]
        trainer.kill()
    assert len(pids) == 6 and have_ended(pids)


def test_a_simulator_that_is_forked_during_a_run_obeys_sigterm():
    def simulate():
        os.kill(os.getpid(), signal.SIGTERM)

    with Signals():
        (simulator := multiprocessing.get_context("fork").Process(target=simulate)).start()
        simulator.join()
    assert simulator.exitcode == -signal.SIGTERM


@pytest.mark.slow
def test_ataris_frames_are_made_in_another_process():
    """OpenCV imports its own name twice, and means another file the second time."""
    maker = find_wrapped("ALE/Pong-v5", ["atari"])
    make_env(maker, EnvContext()).close()
    process = Process(lambda: [make_env(maker, EnvContext())], 1)
    try:
        assert process.foreach(lambda env: env.reset()[0].shape) == [(4, 84, 84)]
    finally:
        process.close()
