import threading

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import (
    PLAIN_UNIT,
    SMALL,
    Toy,
    Traced,
    python,
    same_weights,
    shake,
    tiny,
    train_until_update,
)
from tests.sampling import sampled
from tfrl.algos.ppo import PPOLearner
from tfrl.configs.common import OnlineConfig
from tfrl.configs.plain import CONFIGS
from tfrl.learning.batch import Batch, shuffled, unroll
from tfrl.models.heads import Outputs
from tfrl.models.recurrent import GRU
from tfrl.ops.distributions import Categorical
from tfrl.specs.fragment import Fragment

ONLINE = [name for name, cls in CONFIGS.items() if issubclass(cls, OnlineConfig)]
CORES = "gru", "dnc", "lstm", "gtrxl", "mlp", "gru", "lru", "lstm"  # One for each of those.


def finite(algo):
    return all(np.isfinite(x).all() for x in algo.get_weights().values())


@pytest.mark.thorough_except("pg-gru", "a3c-lstm", "impala-mlp", "dqn-gru")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    list(zip(ONLINE, CORES, strict=True)),
)
def test_every_algorithm_and_every_core_trains_every_weight_under_xla(name, model):
    assert set(CORES) >= SMALL.keys()
    with tiny(name, model, lr=0.01, xla=True).build() as algo:
        before = algo.get_weights()
        train_until_update(algo)
        for _ in range(4):
            result = algo.train()
        after = algo.get_weights()
        assert finite(algo) and result["learner/skipped_gradients"] == 0
    same = [name for name in before if np.array_equal(before[name], after[name])]
    # These two stay at zero where every episode terminates.
    assert [name.rpartition("return_scale/")[2] for name in same] == ["cuts", "offset"]


@pytest.mark.thorough_except("ppo", "dqn")
@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE)
def test_a_schedule_that_reaches_zero_stops_the_weights(name):
    with tiny(name, lr=[[0, 0.01], [600, 0]]).build() as algo:
        start = algo.get_weights()
        results = [algo.train()]
        while results[-1]["learner/lr"] > 0:
            results.append(algo.train())
        stopped = algo.get_weights()
        results += [algo.train() for _ in range(3)]
        assert same_weights(stopped, algo.get_weights()) and not same_weights(start, stopped)
    assert all(type(value) in (int, float) for value in results[-1].values())
    assert results[-1]["timesteps_total"] > results[-3]["timesteps_total"]


@pytest.mark.thorough_except("True-10-ppo", "True-10-dqn", "False-1-ppo")
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ppo", pytest.param("pg", marks=pytest.mark.thorough), "impala", "dqn"]
)
@pytest.mark.parametrize(("truncate", "value"), [(True, 10), (False, 1)])
def test_truncation_bootstraps_and_termination_does_not(name, truncate, value):
    env = {"length": 1, "reward": 1.0, "truncate": truncate, "obs": spaces.Discrete(1)}
    extra = (
        {"target_network_update_freq": 10, "timesteps_per_iteration": 0} if name == "dqn" else {}
    )
    lr = [[0, 0.03], [2000, 0.001]]
    with tiny(name, env=Toy, env_config=env, gamma=0.9, lr=lr, **extra).build() as algo:
        while (result := algo.train())["timesteps_total"] < 2000:
            pass
    assert result["learner/q" if name == "dqn" else "learner/value"] == pytest.approx(
        value, rel=0.05
    )


@pytest.mark.thorough_except("uneven-mlp", "no real step-mlp")
@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", pytest.param("gtrxl", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "settings",
    [
        {"train_batch_size": 10, "minibatch_size": 1, "num_envs_per_worker": None},
        {"train_batch_size": 37, "minibatch_size": 14, "num_envs_per_worker": 3},
        {"env_config": {"reward": 0.0}},
        {"env_config": {"length": 1}, "rollout_fragment_length": 1, "train_batch_size": 1},
    ],
    ids=["minibatches of 1", "uneven", "no reward", "no real step"],
)
def test_awkward_sizes_and_rewards_give_finite_weights(model, settings):
    with tiny(model=model, env=Toy, **settings).build() as algo:
        results = [algo.train() for _ in range(3)]
        assert finite(algo) and results[-1]["learner/skipped_gradients"] == 0


def test_each_epoch_takes_each_column_once():
    order = shuffled(np.random.default_rng(0), 7, 3, epochs=2).reshape(2, 9)
    assert np.sort(order).tolist() == [[-1, -1, *range(7)]] * 2
    assert order[0].tolist() != order[1].tolist()


def test_ppos_loss_by_hand():
    """Ratios of 1.5 and 0.5, each with a good and a bad action."""
    with tiny(vf_loss_coeff=0.5).build() as algo:
        rows = Fragment.zeros(algo.network.task, 1, 4, 1)
        rows = rows._replace(log_prob=np.log(np.float32([[1 / 3, 1 / 3, 1, 1]])))
        targets = {"advantage": tf.constant([[1.0, -1, 1, -1]]), "value": tf.fill([1, 4], 2.0)}
        settings = PLAIN_UNIT | {"clip_param": 0.2, "entropy_coeff": 0.1, "kl_coeff": 3.0}
        outputs = Outputs(Categorical(tf.zeros([1, 4, 1, 2])), tf.zeros([1, 4]))
        terms = algo.learner.loss(outputs, Batch(rows, tf.ones([1, 4]), targets, settings))
    policy, ratio = np.array([-1.2, 1.5, -0.5, 0.8]), np.array([1.5, 1.5, 0.5, 0.5])
    expected = policy + 0.5 * 4 - 0.1 * np.log(2) + 3 * (ratio - 1 - np.log(ratio))
    np.testing.assert_allclose(terms["loss"][0], expected, atol=1e-5)


@pytest.mark.slow
def test_the_kl_penalty_adapts_and_clipping_bounds_the_step():
    with tiny(kl_coeff=0.2, kl_target=1e-9, lr=0.01).build() as algo:
        shake(algo)
        assert [algo.train()["learner/kl_coeff"] for _ in range(3)] == [0.2, 0.4, 0.8]
        optimizer = algo.learner.optimizers["actor"]
        optimizer.variables["momentum"].assign(0 * optimizer.variables["momentum"])
        optimizer.apply(tf.fill(optimizer.variables["momentum"].shape, 100.0), tf.constant(0.0))
        assert np.linalg.norm(optimizer.variables["momentum"]) == pytest.approx(0.1 * 0.5, rel=1e-4)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_task_in_other_units_learns_alike():
    def run(gain, shift, **settings):
        def make(_):
            env = gym.make("CartPole-v1")
            box = spaces.Box(-np.inf, np.inf, (4,))
            env = gym.wrappers.TransformObservation(env, lambda obs: gain * obs + shift, box)
            return gym.wrappers.TransformReward(env, lambda reward: gain * reward)

        with tiny(env=make, train_batch_size=200, lr=3e-3, **settings).build() as algo:
            return [algo.train()["learner/entropy"] for _ in range(4)]

    raw = {"normalize_observations": False, "normalize_rewards": False}
    np.testing.assert_allclose(run(1000, 500), run(1, 0), atol=1e-3)
    assert not np.allclose(run(1000, 500, **raw), run(1, 0, **raw), atol=1e-3)


class Pulled(GRU):
    """Has a weight that only its own loss moves."""

    def build(self, inputs_shape):
        super().build(inputs_shape)
        self.pulled = self.add_weight((), "zeros", name="pulled")
        self.decayed = self.add_weight(
            (), "ones", regularizer=keras.regularizers.L2(1), name="decayed"
        )

    def call(self, inputs, is_first, state):
        self.add_loss(tf.square(self.pulled - 2))
        return super().call(inputs, is_first, state)


@pytest.mark.thorough_except("ppo")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "a3c", "dqn"])
def test_a_models_own_losses_are_added_and_logged(name):
    with tiny(name, {"name": Pulled, "kwargs": {"units": 4}}, lr=1e-3).build() as algo:
        assert train_until_update(algo)["learner/model_loss"] == pytest.approx(4 + 1, rel=0.05)
        weights = algo.get_weights()
    assert weights["core/pulled"] > 0 and weights["core/decayed"] < 1


@pytest.mark.slow
def test_an_update_is_traced_once_and_equals_the_eager_one():
    weights = {}
    for compiled, calls in [(True, 1), (False, 3 * 4)]:
        config = tiny(env=Toy, learner=Traced, compile=compiled, xla=True, num_epochs=1)
        with config.build() as algo:
            for _ in range(3):
                algo.train()
            assert algo.learner.calls == calls
            weights[compiled] = algo.get_weights()
    for name, value in weights[True].items():
        np.testing.assert_allclose(value, weights[False][name], atol=1e-4, err_msg=name)


class Poisoned(PPOLearner):
    def loss(self, outputs, batch):
        return {"loss": super().loss(outputs, batch)["loss"] * np.nan, "kl": tf.constant(0.0)}


@pytest.mark.slow
def test_gradients_that_are_not_finite_are_skipped_counted_and_then_stop_training():
    with tiny(learner=Poisoned).build() as algo:
        assert algo.train()["learner/skipped_gradients"] == 16
        with pytest.raises(tfrl.Error, match="Lower `lr`"):
            for _ in range(10):
                algo.train()
        assert finite(algo)


@pytest.mark.slow
def test_a_reward_of_1e30_leaves_everything_finite():
    with tiny(env=Toy, env_config={"reward": 1e30}).build() as algo:
        results = [algo.train() for _ in range(3)]
        assert finite(algo) and results[-1]["learner/skipped_gradients"] == 0
        assert all(np.isfinite(x.numpy()).all() for x in algo.learner.variables.values())


@pytest.mark.slow
def test_a3cs_two_halves_make_a2cs_update():
    shared = {"lr": 0.01, "separate_critic": False}  # A worker's critic lags a batch in its unit.
    with tiny("a2c", **shared).build() as whole, tiny("a3c", **shared).build() as halves:
        for algo in (whole, halves):
            shake(algo)
        fragment = sampled(whole, 4)
        before = halves.get_weights()
        computed = halves.learner.evaluate(fragment, 0).feedback
        halves.set_weights(before)
        halves.learner.update((fragment, computed), 0)
        whole.learner.update(fragment, 0)
        for name, value in whole.get_weights().items():
            np.testing.assert_allclose(halves.get_weights()[name], value, atol=1e-6, err_msg=name)
        assert not np.allclose(unroll(halves.network, fragment)[0].value, 0)


@pytest.mark.slow
def test_impalas_rate_and_thread():
    threads = set(threading.enumerate())
    algo = tiny("impala", lr=[[0, 0.05], [100_000, 1e-6]], num_epochs=2, minibatch_size=10).build()
    assert algo.learner_thread.is_alive()
    results = [algo.train() for _ in range(12)]
    assert 0.05 > results[0]["learner/lr"] > results[5]["learner/lr"] > results[11]["learner/lr"]
    assert max(result["learner/policy_lag"] for result in results) > 0
    algo.stop()
    algo.stop()
    assert not algo.learner_thread.is_alive() and set(threading.enumerate()) <= threads
    with pytest.raises(tfrl.Error, match="stopped"):
        algo.train()


@pytest.mark.slow
def test_a_slow_learner_does_not_grow_the_queue_and_its_error_comes_out_of_train():
    with tiny("impala", env=Toy, learner_queue_size=2).build() as algo:
        update = algo.learner.update
        algo.learner.update = lambda *args: threading.Event().wait(0.05) or update(*args)
        results = [algo.train() for _ in range(15)]
        assert max(result["learner/queue_size"] for result in results) in (1, 2)
        assert results[-1]["timesteps_total"] <= 20 * (algo.learner.state["updates"] + 4)
        algo.learner.update = lambda *args: 1 / 0
        with pytest.raises(ZeroDivisionError):
            for _ in range(10):
                algo.train()


@pytest.mark.thorough
def test_an_iteration_lasts_as_long_as_asked():
    with tiny("a2c", timesteps_per_iteration=300).build() as algo:
        assert 300 <= algo.train()["timesteps_total"] < 320
    with tiny("a2c", min_iter_time_s=0.3).build() as algo:
        assert -algo.train()["time_total_s"] + algo.train()["time_total_s"] >= 0.3


TWO_DEVICES = """
import numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
from tests.helpers import SMALL, PPOLearner, Toy, shake, tiny

for name, model, xla in [("ppo", "gru", True), ("ppo", "mlp", False), ("dqn", "mlp", True)]:
    weights = []
    for count in (1, 2):
        sizes = {"train_batch_size": 35} | ({"minibatch_size": 15} if name == "ppo" else {})
        config = tiny(name, model, env=Toy, num_learners=count, xla=xla, lr=1e-4, **sizes)
        with config.build() as algo:
            shake(algo)
            before = algo.get_weights()
            assert "learner/loss" in algo.train()
            weights.append(algo.get_weights())
    assert np.abs(before["torso/kernel0"] - weights[1]["torso/kernel0"]).max() > 1e-4
    for key in before:
        np.testing.assert_allclose(weights[0][key], weights[1][key], atol=1e-5, err_msg=key)


class CallsPython(PPOLearner):
    def loss(self, outputs, batch):
        terms = super().loss(outputs, batch)
        return terms | {"seen": tf.numpy_function(np.copy, [batch.mask], tf.float32)}


with tiny(env=Toy, num_learners=2, xla=True, learner=CallsPython).build() as algo:
    assert algo.train()["learner/seen"] == 1
"""


@pytest.mark.thorough
@pytest.mark.slow
def test_two_learners_make_one_learners_update(tmp_path):
    done = python("-c", TWO_DEVICES, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert done.returncode == 0, done.stderr[-3000:]


def test_more_learners_than_devices_are_refused():
    with pytest.raises(tfrl.ConfigError, match="`num_learners` is 200, but TensorFlow has"):
        tiny(num_learners=200).build()
