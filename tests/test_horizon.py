import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

import tfrl
from tests.helpers import Toy, same_weights, shake, tiny
from tests.sampling import sampled
from tfrl.learning import batch, horizon
from tfrl.models.heads import Forecast
from tfrl.ops.distributions import Categorical
from tfrl.specs.fragment import Fragment, join
from tfrl.storage import checkpoint
from tfrl.training.evaluator import SAMPLED_SCORE, SCORE


def adapted(matters):
    """The state after batches in which the action moves only the bands that `matters` marks."""
    random, state = np.random.default_rng(0), horizon.first_state()
    for _ in range(80):
        features = random.normal(size=(16, 32, 4)).astype("f4")
        scores = np.eye(2, dtype="f4")[random.integers(2, size=(16, 32))] - 0.5
        effect = np.multiply.outer(matters, scores[..., 0] * features[..., 0])
        bands = (random.normal(size=(3, 16, 32)) + effect) * np.reshape([1, 3, 9], (3, 1, 1))
        horizon.adapt(state, features, scores, bands)
    return state


def test_a_band_is_kept_if_it_or_a_later_one_depends_on_the_action():
    now, soon, late = (adapted(matters) for matters in np.eye(3))
    assert now["horizon/soon"] < 0.05 and now["horizon/now_value"] > 0.8
    assert soon["horizon/soon"] == 1 and soon["horizon/late"] < 0.2
    assert late["horizon/soon"] == late["horizon/late"] == late["horizon/late_value"] == 1
    assert abs(late["signal/now"]) < 0.4 and late["signal/late"] > 3


@pytest.mark.parametrize("truncate", [False, True])
def test_each_value_has_the_targets_that_gae_gives_at_its_own_discount(truncate):
    env_config = {"length": 7, "truncate": truncate, "reward": 3.0}
    with tiny(model="gru", env=Toy, env_config=env_config, compile=False).build() as algo:
        algo.train()  # The scales of returns now differ.
        shake(algo)
        fragment, network = join([sampled(algo, 4) for _ in range(2)]), algo.network
        settings = {"horizon/soon": 1.0, "horizon/late": 1.0}
        found = horizon.with_advantages(algo.learner.model, fragment, settings, 0.999, 0.9)[
            0
        ].targets
        values = batch.unroll(network, fragment)[0].values
    rungs = (0.5, 0.5), (0.99, 0.9), (0.999, 1.0)
    for band, own, (gamma, lam) in zip(horizon.BANDS, values, rungs, strict=True):
        scale = {"reward_scale": network.reward_scale(gamma)}
        plain = batch.with_advantages(
            fragment, own, scale, gamma=gamma, lam=lam, after=batch.successors(fragment)
        )
        np.testing.assert_allclose(
            found[band] * plain.mask, plain.targets["value"] * plain.mask, atol=1e-4
        )
    # At full weights, the advantage is the longest one's.
    np.testing.assert_allclose(
        found["advantage"] * plain.mask, plain.targets["advantage"] * plain.mask, atol=1e-4
    )
    np.testing.assert_allclose(found["reward"] * network.reward_scale(0.0), 3 * plain.mask, 1e-5)


def test_the_loss_revives_a_dead_action_and_does_so_more_gently_late_in_a_run():
    def push(timesteps):
        """On the logit of an action that is hardly ever taken, where nothing has an advantage."""
        zeros, logits = tf.zeros([1, 1]), tf.Variable([0.0, -20.0])
        targets = dict.fromkeys(("advantage", "value", "reward", *horizon.BANDS), zeros)
        settings = learner.settings(timesteps) | {"reward_scale": 1.0}
        rows = batch.Batch(Fragment.zeros(algo.network.task, 1, 1, 1), zeros + 1, targets, settings)
        with tf.GradientTape() as tape:
            policy = Categorical(tf.reshape(logits, [1, 1, 1, 2]))
            outputs = Forecast(policy, zeros, [zeros] * 3, tf.zeros([1, 1, 2]), None)
            loss = learner.loss(outputs, rows)["loss"]
        return -float(tape.gradient(loss, logits)[1])

    with tiny(model="gru", entropy_coeff=0.01).build() as algo:
        learner = algo.learner
        assert push(0) > 2 * push(10**8) > 1e-4  # The entropy's own push is a millionth of that.


def test_a_gamma_that_is_given_on_resume_becomes_the_objective(tmp_path):
    with tiny(model="gru", compile=False).build() as algo:
        assert "learner/horizon/late" in algo.train()
        path, before = algo.save(tmp_path / "saved"), algo.get_weights()
    with tfrl.restore(path, gamma=0.9) as algo:
        assert same_weights(
            algo.get_weights(), {k: before[k] for k in before if "forecast" not in k}
        )
        assert (algo.config.gamma, algo.config.adaptive_horizon) == (0.9, False)
        assert "learner/horizon/late" not in algo.train()


@pytest.mark.slow
def test_the_best_checkpoint_goes_by_the_better_way_of_playing(tmp_path):
    class Varied(Toy):
        def reward(self, action):
            return float(self.t > 1 and action != self.actions[-2])

    env_config = {"obs": Discrete(1), "length": 20}
    config = tiny("a2c", env=Varied, env_config=env_config, evaluation_interval=1, compile=False)
    result = tfrl.train(config, run_dir=tmp_path, stop_steps=1)
    state = checkpoint.read(tmp_path / "best").state
    assert result[SCORE] == 0 and state["acts"] == "sampled"
    assert state["score"] == result[SAMPLED_SCORE] == pytest.approx(9.5, abs=2)
