"""What is too large is refused before memory is taken. `benchmarks/fuzz.py` times that."""

import math
import os

import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, tiny
from tests.offline.tasks import random_log
from tfrl.base import machine
from tfrl.configs import plain, sizes, text
from tfrl.configs.resolve import ResolvedPolicy
from tfrl.learning.learner import BaseLearner
from tfrl.specs.spaces import from_json, to_json
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import runtime

TASK = Task(spaces.Box(-1, 1, (30,)), spaces.Discrete(20))
WIDE = {"hidden": [48], "head_hidden": [24]}


@pytest.fixture
def nothing_is_built(monkeypatch):
    def fail(*_):
        raise AssertionError("it was not refused in time")

    monkeypatch.setattr(machine, "memory", lambda: 8 * 10**9)
    monkeypatch.setattr(runtime, "prepare", fail)
    monkeypatch.setattr(BaseLearner, "make_actor", fail)


@pytest.mark.parametrize(
    "config",
    [
        *(tiny(model={"name": name, **WIDE}) for name in ("mlp", "lstm", "gru", "gtrxl", "dnc")),
        tfrl.DTConfig(model=WIDE, horizon=50, target_return=0),
    ],
    ids=lambda config: f"{config.algo}-{config.model.name}",
)
def test_the_estimate_is_a_near_lower_bound(config):
    network, size = runtime.make_actor(ResolvedPolicy(config, TASK)), sizes.measure(config, TASK, 1)
    weights = sum(math.prod(weight.shape) for weight in network.weights)
    assert 0.6 * weights < size.weights <= weights
    assert size.state <= network.state_size


@pytest.mark.usefixtures("nothing_is_built")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"hidden": [65_536] * 2}}, r"hidden=\(65536, 65536\).*limit is 500,000,000"),
        ({"model": {"name": "lstm", "units": 10_000}}, "With its optimizer.*units=10000"),
        ({"model": {"name": "gtrxl", "memory": 65_536, "width": 2048}}, "a state of"),
        ({"model": {"name": "dnc", "num_cells": 4096}, "train_batch_size": 1024}, "a batch of"),
        ({"model": "gtrxl", "rollout_fragment_length": 100_000}, "`rollout_fragment_length`"),
        ({"train_batch_size": 2 * 10**9}, "2,000,000,000 rows.*8.0 GB.*`train_batch_size`"),
        ({"algo": "dqn", "train_batch_size": 10**9}, "`train_batch_size`"),
        ({"num_envs_per_worker": 10**6, "rollout_fragment_length": 10**4}, "`num_envs_per_worker`"),
        ({"env": Toy, "env_config": {"obs": spaces.Discrete(10**9)}}, "obs space takes"),
        ({"env": Toy, "env_config": {"action": spaces.MultiDiscrete([10**6] + [2] * 99)}}, "limit"),
        ({"env_config": {"map": "x" * text.MAX_BYTES}}, "limit of 1,048,576 bytes"),
    ],
)
def test_too_large_a_run_is_refused_before_it_is_built(settings, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tiny(**settings).build()


@pytest.mark.usefixtures("nothing_is_built")
def test_too_long_a_context_is_refused():
    config = tfrl.DTConfig(data=random_log(spaces.Discrete(2)), max_seq_len=4096, num_layers=64)
    with pytest.raises(tfrl.ConfigError, match="max_seq_len=4096"):
        config.build()


def test_real_use_is_far_inside_the_limits(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 8 * 10**9)
    atari = Task(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18))
    paper = tfrl.GTrXLConfig(num_layers=12, width=256, num_heads=8, head_dim=64, memory=512)
    config = tfrl.PPOConfig(model=paper, rollout_fragment_length=96, train_batch_size=96 * 128)
    sizes.require_room_to_train(config, atari)
    assert 10**7 < sizes.measure(config, atari, 1).weights < sizes.MAX_WEIGHTS / 20


@pytest.mark.usefixtures("nothing_is_built")
@pytest.mark.parametrize("opener", [tfrl.load_policy, tfrl.restore])
@pytest.mark.parametrize(("units", "message"), [(65_536, "the limit"), (4096, "far more than")])
def test_a_small_checkpoint_cannot_ask_for_a_large_model(opener, units, message, tmp_path):
    config = plain.to_plain(tiny(model=tfrl.GRUConfig(units=units)))
    task = Task(spaces.Box(-1, 1, (2,)), spaces.Discrete(2))
    checkpoint.write(tmp_path, config, task, {"tally": {"timesteps": 0}}, {})
    with pytest.raises(tfrl.ConfigError, match=f"units={units}.*{message}"):
        opener(tmp_path)


def test_a_manifest_that_could_not_be_read_back_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_MANIFEST_BYTES", 1000)
    checkpoint.write(tmp_path, {}, TASK, {"tally": {"timesteps": 1}}, {})
    with pytest.raises(tfrl.CheckpointError, match="limit of 1,000 bytes"):
        checkpoint.write(tmp_path, {}, TASK, {"tally": {"timesteps": 2, "recent": [0] * 999}}, {})
    assert checkpoint.read(tmp_path).state["tally"]["timesteps"] == 1


def test_a_manifest_keeps_text_that_python_would_split_into_lines(tmp_path):
    config = {"env_config": {"note": "a\u2028b"}}
    checkpoint.write(tmp_path, config, TASK, {"tally": {"timesteps": 1}}, {})
    assert checkpoint.read(tmp_path).config == config


def test_a_pipe_in_a_checkpoint_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / checkpoint.MANIFEST)
    with pytest.raises(tfrl.CheckpointError, match="not a regular file"):
        tfrl.load_policy(tmp_path)


def test_a_stored_space_is_measured_before_it_is_made():
    box = to_json(spaces.Box(0, 1, (1,))) | {"shape": [4096, 4096]}
    with pytest.raises(ValueError, match="past the limit"):
        from_json({"type": "Tuple", "spaces": [box] * 1000})


def test_python_and_flags_have_the_limits_of_a_file():
    endless, deep = [], 0
    endless.append(endless)
    for _ in range(text.MAX_DEPTH - 3):  # With the config, `env_config` and the 0.
        deep = [deep]
    for value in (endless, [0] * text.MAX_VALUES):
        with pytest.raises(tfrl.ConfigError, match="`env_config` is past"):
            tfrl.PPOConfig(env_config={"a": value})
    with pytest.raises(tfrl.ConfigError, match="32 levels"):
        plain.override({}, "env_config" + ".a" * 5000, 1)
    values = {"env_config": {"a": deep}}
    assert text.parse(text.dump(values), "it") == values
    with pytest.raises(tfrl.ConfigError, match="32 levels"):
        text.dump({"env_config": {"a": [deep]}})
