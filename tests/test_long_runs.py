"""Kills, huge numbers and leaks, in small. benchmarks/ has the full sizes."""

import gc
import threading
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from tensorflow.python.framework.func_graph import FuncGraph

import tfrl
from tests.helpers import Toy, python, tiny, train_until_update

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(("kills", "workers"), [(2, 0), (1, 1)])
def test_after_sigkill_nothing_runs_and_a_resume_is_exact(kills, workers, tmp_path):
    script = f"import pathlib, tests.killing as k; k.kills(pathlib.Path(), {kills}, {workers})"
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0 and "are an unbroken run's" in done.stdout, done.stderr


class Extreme(Toy):
    """Now and then, a reward of 1e30 and observations near the largest float32."""

    def __init__(self, config):
        super().__init__({"obs": spaces.Box(-np.inf, np.inf, (2,))})

    def observe(self):
        return self.np_random.choice(np.float32([0, 1, 1, 3e38, -3e38]), 2)

    def reward(self, action):
        return self.np_random.choice([0, 1, 1, 1e30, -1e30])


def is_finite(algo):
    arrays = [*algo.get_weights().values(), *algo.learner.variables.values()]
    return all(np.isfinite(np.array(x)).all() for x in arrays)


@pytest.mark.thorough_except("ppo")
@pytest.mark.slow
@slow
@pytest.mark.parametrize("name", ["ppo", "impala", "dqn"])
def test_huge_numbers_are_learned_from(name):
    model = tfrl.GRUConfig(hidden=[8], units=8, use_prev_reward=True)
    with tiny(name, model, env=Extreme).build() as algo:
        results = [train_until_update(algo) for _ in range(3)]
        assert is_finite(algo) and results[-1]["learner/skipped_gradients"] == 0


def test_huge_rewards_that_are_not_normalised_stop_a_run_with_advice(tmp_path):
    config = tiny("a2c", env=Extreme, normalize_rewards=False, grad_clip=None)
    with pytest.raises(tfrl.Error, match="leave `normalize_rewards`"):
        tfrl.train(config, run_dir=tmp_path, stop_steps=1000)
    with tfrl.restore(tmp_path) as algo:
        assert is_finite(algo) and algo.learner.state["skipped_gradients"] == 10


def test_acting_traces_once():
    spy = mock.patch.object(FuncGraph, "__init__", autospec=True, side_effect=FuncGraph.__init__)
    with tiny(model="gru").build() as algo, spy as traces:
        counts, state = [], None
        for i in range(200):
            _, state = algo.policy.act([i, 0.5], state if i % 7 else None, explore=i % 2 == 0)
            counts.append(traces.call_count)
    assert counts[1] == counts[-1] > 0


@pytest.mark.slow
@slow
def test_building_and_stopping_leaves_no_thread_file_or_model():
    def cycle():
        with tiny("impala").build() as algo:
            algo.train()
            return weakref.ref(algo.network)

    def counts():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    cycle()
    before, network = counts(), cycle()
    assert np.all(np.less_equal(counts(), before)) and network() is None
