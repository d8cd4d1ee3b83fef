"""What the policy gradients maximise, and what they must not depend on."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

import tfrl
from benchmarks import twins
from tests.helpers import Toy, same_weights, tiny
from tests.sampling import sampled
from tfrl.learning import batch
from tfrl.ops.distributions import Categorical, Gaussian
from tfrl.specs.fragment import join
from tfrl.storage import checkpoint, migrations
from tfrl.training.evaluator import SAMPLED_SCORE, SCORE


def prepared(algo, fragment, lam):
    learner, fragment = algo.learner, tf.nest.map_structure(tf.constant, fragment)
    with learner.normalizing(fragment, learner.settings(0)) as settings:
        return learner.with_advantages(fragment, settings, lam)


@pytest.mark.parametrize("separate", [False, True])
def test_a_target_and_its_level_add_up_to_the_return(separate):
    env = {"length": 4, "reward": 3.0, "truncate": False}
    config = tiny("a2c", env=Toy, env_config=env, gamma=0.5, separate_critic=separate)
    with config.build() as algo:
        found, _ = prepared(algo, sampled(algo, 4), lam=1)
    settings = found.settings
    assert float(settings["level"]) == pytest.approx(3 / (1 - 0.5 * 0.75))
    returns = found.targets["value"][:4, 0] * settings["reward_scale"] + settings["level"]
    np.testing.assert_allclose(returns, [5.625, 5.25, 4.5, 3], rtol=1e-5)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(("truncate", "is_same"), [(True, True), (False, False)])
def test_a_rewards_offset_changes_no_advantage_unless_episodes_terminate(
    separate, truncate, is_same
):
    def advantages(factor, offset):
        env = {"length": 7, "truncate": truncate}
        with tiny(env=Toy, env_config=env, separate_critic=separate).build() as algo:
            rows = join([sampled(algo, 4) for _ in range(2)])
            rows.reward[:] = (
                factor * np.random.default_rng(0).normal(size=rows.reward.shape) + offset
            )
            found = prepared(algo, rows, lam=0.9)[0]
        return found.targets["advantage"] * found.mask

    plain = advantages(1, 0)
    assert (
        np.std(plain) > 0.5 and np.allclose(plain, advantages(1000, 100_000), atol=1e-3) == is_same
    )


def test_a_noisy_value_of_late_rewards_adds_no_more_spread_than_the_near_advantage_has():
    def mixed(noise):
        with tiny(
            env=Toy, separate_critic=False, normalize_rewards=False, adaptive_horizon=True
        ).build() as algo:
            rows = sampled(algo, 4)
            rows.reward[:] = np.random.default_rng(0).normal(size=rows.reward.shape)
            rows, learner = tf.nest.map_structure(tf.constant, rows), algo.learner
            far = noise * np.random.default_rng(1).normal(size=rows.reward.shape).astype("f4")
            outputs = batch.unroll(algo.network, rows)[0]
            found, metrics = learner.estimated(
                rows,
                type(outputs)(None, far, near=outputs.near),
                learner.with_scale(learner.settings(0)),
                lambda *given: batch.gae(rows, *given),
                lam=0.0,
            )
        return float(metrics["horizon/late"]), float(found.settings["spread"])

    (full, plain), (share, spread) = mixed(0), mixed(100)
    assert full == 1 and share < 0.02 and 1.1 < spread / plain < 1.8


@pytest.mark.parametrize(
    ("reward", "separate", "loss"), [(0.1, False, 0.01), (10.0, False, 0.1), (10.0, True, 100)]
)
def test_a_value_loss_is_capped_only_in_a_shared_network(reward, separate, loss):
    env = {"length": 1, "reward": reward, "truncate": False}
    own = {"separate_critic": separate, "normalize_rewards": False, "adaptive_horizon": True}
    with tiny("a2c", env=Toy, env_config=env, **own).build() as algo:
        metrics = algo.learner.update(sampled(algo, 4), 0).metrics
    assert metrics["vf_loss"] == metrics["near_vf_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("truncate", "given", "gamma"),
    [(False, {}, 0.9999), (True, {}, 1 - 1 / 16), (True, {"gamma": 0.9}, 0.9)],
)
def test_the_horizon_follows_the_time_limit_unless_it_is_given(truncate, given, gamma):
    with tiny(env=Toy, env_config={"length": 4, "truncate": truncate}, **given).build() as algo:
        found, _ = prepared(algo, sampled(algo, 4), lam=0.9)
    assert float(found.settings["gamma"]) == pytest.approx(gamma, rel=2e-4)


def test_the_barrier_revives_a_dead_choice_and_a_mean_that_is_always_clipped():
    logits, means = tf.Variable([0.0, -20.0]), tf.Variable([-1.5, -1.05, 0.3, 1.5])
    with tf.GradientTape() as tape:
        loss = Categorical(tf.reshape(logits, [1, 2])).barrier()
        loss += Gaussian(means, tf.math.log([0.1, 0.1, 0.1, 0.9]), (-1.0, 1.0)).barrier()
    of_logits, of_means = tape.gradient(loss, [logits, means])
    np.testing.assert_allclose(of_logits, [0.5, -0.5], atol=1e-6)
    assert np.sign(of_means).tolist() == [-1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "control"),
    [
        ("patience-late", 100_000, {"gamma": 0.99}),
        ("cue-continuous", 40_000, {"model": "mlp"}),
        ("swing-offset", 70_000, {"normalize_rewards": False}),
    ],
)
def test_a_twin_is_learned_on_the_defaults_and_not_by_its_control(name, steps, control):
    twin = twins.TASKS[name]._replace(steps=steps)
    reached = twins.train(twin, seed=0)["steps"]
    assert reached and not twins.train(twin._replace(steps=reached), seed=0, **control)["steps"]


def test_a_gamma_that_is_given_on_resume_becomes_the_objective(tmp_path, caplog):
    with tiny(model="gru", compile=False).build() as algo:
        assert "learner/horizon/late" in algo.train()
        path, before = algo.save(tmp_path / "saved"), algo.get_weights()
    with tfrl.restore(path, gamma=0.9) as algo:
        assert same_weights(algo.get_weights(), before)
        assert (algo.config.gamma, algo.config.adaptive_horizon) == (0.9, False)
        assert "learner/horizon/late" not in algo.train()
    with tfrl.restore(path, adaptive_horizon=False):
        assert "the run keeps gamma=0.9999" in caplog.text


def test_a_run_of_an_earlier_release_keeps_its_losses_and_its_critic():
    old = {"format_version": 1, "metrics_window": 100, "algo": "ppo"}
    plain, adaptive = (migrations.config(old | {"adaptive_horizon": x}) for x in (False, True))
    assert (plain["barrier_coeff"], plain["reward_loss_coeff"]) == (0, 0)
    assert adaptive["barrier_coeff"][-1] == [1_600_000, 0.0005] and adaptive["reward_loss_coeff"]
    assert plain["critic_activation"] is None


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
