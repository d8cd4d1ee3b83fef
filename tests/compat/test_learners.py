"""Returns that reach across an environment's short fragments."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import PLAIN_UNIT, Toy
from tfrl.compat.rllib.translate import translate
from tfrl.configs.resolve import resolve
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task
from tfrl.training.runtime import make_learner

MODEL = {"use_lstm": True, "lstm_cell_size": 2, "fcnet_hiddens": [], "max_seq_len": 2}
SIZES = {"num_workers": 2, "num_envs_per_worker": 2, "train_batch_size": 16}


@pytest.mark.parametrize("algo", ["PG", "A2C", "PPO"])
def test_returns_cross_the_seams_of_one_environment_and_no_others(algo):
    sizes = SIZES | ({"sgd_minibatch_size": 4} if algo == "PPO" else {})
    config = translate(algo, sizes | {"gamma": 1, "model": MODEL}).config()
    task = Task.of(Toy())
    learner = make_learner(resolve(config, task).policies[0])
    rows = Fragment.zeros(task, 3, 8, learner.state_size)
    rows.env_id[:] = [0, 1, 0, 1, 2, 3, 2, 3]
    rows.reward[:] = [1, 10, 1, 10, 100, 1000, 100, 1000]
    rows.is_first[0, 7] = True  # The last column is a new worker's.

    rows = tf.nest.map_structure(tf.constant, rows)
    batch, _ = learner.with_advantages(rows, PLAIN_UNIT | {"gamma": 1.0}, lam=1)  # Values are 0.

    steps_to_go = batch.targets["value"] / rows.reward[0]
    np.testing.assert_allclose(steps_to_go, [[4, 4, 2, 2, 4, 2, 2, 2], [3, 3, 1, 1, 3, 1, 1, 1]])
