"""A policy that was learned from named columns, with a client and in a simulator."""

import json

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfrl
from tfrl.analysis.collecting import collect
from tfrl.envs import named
from tfrl.specs.task import Task
from tfrl.training.setup import start_from

LOG = pd.DataFrame({"zone": [0.5, 1.5], "load": [2.5, 3.5], "mode": ["on", "off"], "n": [0, 2]})


class Plant(gymnasium.Env):
    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space=None):
        self.action_space, self.applied = action_space or spaces.Discrete(2), []

    def reset(self, *, seed=None, options=None):
        return np.float32([7, 8, 1]), {}

    def step(self, action):
        self.applied.append(action)
        return np.float32([7, 8, 1]), 1.0, True, False, {}


def task_of(obs, actions):
    data = tfrl.Episodes.from_arrays(obs, actions, [0, 0])
    log = {"columns": {}, "inferred_actions": True}
    return Task.from_json(Task(data.observation_space, data.action_space, log=log).to_json())


def test_an_observation_is_taken_by_name_or_in_the_logs_order():
    vector, parts = (
        task_of(LOG[x], LOG.n).obs for x in (["zone", "load"], ["zone", "mode", "load"])
    )
    for obs in {"load": 8, "zone": 7}, [7, 8], pd.Series({"load": 8, "zone": 7}):
        assert vector.flatten(obs)[0].tolist() == [7, 8]
    for obs in {"load": 8, "mode": "on", "zone": 7}, [7, "on", 8], np.float32([7, 1, 8]):
        assert parts.nest(parts.flatten(obs)) == {"zone": 7, "mode": 1, "load": 8}
    with pytest.raises(tfrl.DataError, match="Did you mean 'off'"):
        parts.flatten([7, "of", 8])
    with pytest.raises(tfrl.DataError, match="lacks the key 'load'"):
        vector.flatten({"zone": 7})


def test_a_text_action_is_its_index_and_prints_as_its_text():
    layout = task_of(LOG.zone, LOG["mode"]).action
    action = layout.member([np.int64(1)])
    assert (action, str(action), f"{action}", action.name) == (1, "on", "on", "on")
    assert layout.space.contains(action)


@pytest.mark.parametrize(
    ("logged", "space", "action", "applied"),
    [
        ({"z": LOG.zone, "a": LOG.load}, spaces.Box(0, 5, (2,)), {"z": [1], "a": [3]}, [1, 3]),
        (LOG.n, spaces.Box(0, 5, (1,)), 2, [2]),
        (LOG.n, spaces.Discrete(5), 2, 2),
    ],
)
def test_a_simulators_vectors_are_in_the_order_of_the_columns(logged, space, action, applied):
    task, plant = task_of(LOG[["zone", "load", "mode"]], logged), Plant(space)
    assert named.needs_fitting(task, Task.of(plant))
    env = named.AsLogged(plant, task)
    assert env.reset()[0] == env.step(action)[0] == {"zone": 7, "load": 8, "mode": 1}
    np.testing.assert_array_equal(plant.applied, [applied])
    with pytest.raises(tfrl.ConfigError, match="action space"):
        named.needs_fitting(task, Task.of(Plant(spaces.Box(0, 1, space.shape or (1,)))))


@pytest.mark.slow
def test_the_mapping_is_exported_and_the_policy_is_played_and_fine_tuned(tmp_path):
    log, small = tmp_path / "log.csv", {"xla": False, "compile": False}
    pd.concat([LOG] * 4).assign(gain=1.0, trip=np.arange(8) // 2).to_csv(log, index=False)
    columns = {"obs": ["zone", "load", "mode"], "action": "n", "reward": "gain", "episode": "trip"}
    config = tfrl.BCConfig(
        data=log, columns=columns, updates_per_iteration=1, train_batch_size=16, **small
    )
    with config.build() as algo:
        algo.train()
        algo.save(tmp_path / "cloned")
        about = json.loads(algo.policy.description.to_text())
    assert about["columns"] == columns | {"categories": {"mode": ["off", "on"]}}
    assert about["observation_space"]["names"] == columns["obs"]

    plant, cloned = Plant(spaces.Discrete(4)), tfrl.load_policy(tmp_path / "cloned")
    tfrl.evaluate(cloned, 1, env=plant)
    assert plant.applied == [cloned.act({"zone": 7, "load": 8, "mode": "on"})[0]]
    collect(cloned, tmp_path / "played", 1, env=plant)
    assert tfrl.Episodes.load(tmp_path / "played").observations.tolist() == [[7, 8, 1]]

    env = {"env": f"{__name__}:wide_plant", "train_batch_size": 16, "num_envs_per_worker": 1}
    with start_from(tmp_path / "cloned", tfrl.PGConfig(**env, **small)) as algo:
        assert algo.train()["episode_reward_mean"] == 1
        algo.save(tmp_path / "tuned")
    with tfrl.restore(tmp_path / "tuned") as algo:
        assert algo.policy.observation_space.names == columns["obs"]
    with start_from(tmp_path / "cloned", tfrl.BCConfig(data=log, **small)) as algo:
        assert algo.policy.description.task.log["columns"] == about["columns"]


def wide_plant():
    return Plant(spaces.Discrete(4))
