"""A learner declares its networks, and gets their optimizers, memories and checkpoints."""

import numpy as np
import pytest
import tensorflow as tf

import tfrl
from tests.helpers import Toy, same_weights, shake, tiny
from tfrl.algos.a2c import A2CLearner
from tfrl.learning.learner import Part


class WithCost(A2CLearner):
    def parts(self):
        return super().parts() | {"cost": Part(self.make_critic)}

    def loss(self, outputs, batch):
        terms, cost = super().loss(outputs, batch), outputs.others["cost"].value
        return terms | {"loss": terms["loss"] + tf.square(cost - 3), "cost": cost}

    def settings(self, timesteps):
        return super().settings(timesteps) | {"cost_lr": np.float32(0.05)}


class Judge(A2CLearner):
    def parts(self):
        return super().parts() | {"actor": Part(self.make_actor, is_frozen=True)}


@pytest.mark.slow
@pytest.mark.parametrize("separate", [True, False])
def test_a_further_critic_learns_at_its_own_rate_resumes_and_stays_out_of_the_policy(
    separate, tmp_path
):
    config = tiny("a2c", "gru", env=Toy, learner=WithCost, lr=1e-9, separate_critic=separate)
    with config.build() as algo:
        costs = [algo.train()["learner/cost"] for _ in range(60)]
        weights, _ = algo.get_weights(), algo.save(tmp_path)
    assert costs[0] == 0 and costs[-1] == pytest.approx(3, abs=0.3)
    with tfrl.restore(tmp_path) as algo:
        assert same_weights(weights, algo.get_weights())
        assert algo.learner.variables["cost_optimizer/count"].numpy() == 60
    assert tfrl.load_policy(tmp_path).act(np.zeros(2))[0] in (0, 1)


@pytest.mark.slow
def test_a_frozen_actor_stays_as_it_is_while_its_critic_learns():
    with tiny("a2c", "gru", env=Toy, learner=Judge, separate_critic=True).build() as algo:
        shake(algo)
        before = algo.get_weights()
        for _ in range(2):  # The first update resets the value's last layer.
            algo.train()
        moved = {k for k, x in algo.get_weights().items() if not np.array_equal(x, before[k])}
        assert "optimizer/count" not in algo.learner.variables
    critic = {name for name in before if name.startswith("critic/")}
    assert moved == critic - {"critic/return_scale/offset"}  # Only replay learns without one.
