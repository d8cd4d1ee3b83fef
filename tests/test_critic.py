"""The separate critic, its unit, its keys, and advantages that run across fragments."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tfrl
from tests.helpers import PLAIN_UNIT, Toy, same_weights, shake, tiny
from tests.sampling import sampled
from tfrl.algos.a2c import A2CLearner
from tfrl.learning.batch import Batch, successors, unroll
from tfrl.models.heads import Outputs, ValueHead
from tfrl.ops.distributions import Categorical
from tfrl.ops.losses import explained_variance
from tfrl.specs.fragment import Fragment, join
from tfrl.specs.task import Task

TASK = Task(spaces.Discrete(2), spaces.Discrete(2))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=11), st.integers(1, 3), st.integers(0, 99))
def test_joined_advantages_are_those_of_each_environments_unbroken_steps(ids, length, seed):
    random, ids = np.random.default_rng(seed), np.int32(ids)
    numbers = random.normal(size=(3, length, len(ids)))
    flags = random.random((2, length, len(ids))) < 0.1
    after = successors(Fragment.zeros(TASK, length + 1, len(ids), 1)._replace(env_id=ids))
    joined, _ = tfrl.returns.gae(*numbers, *flags, gamma=0.9, lam=0.8, successors=after)
    for env in set(ids):
        whole = [x[:, ids == env].T.reshape(-1, 1) for x in (*numbers, *flags)]
        expected, _ = tfrl.returns.gae(*whole, gamma=0.9, lam=0.8)
        np.testing.assert_allclose(
            joined.numpy()[:, ids == env].T.ravel(), expected[:, 0], atol=1e-5
        )


def test_a_new_unit_moves_no_prediction():
    head, features = ValueHead([], "tanh"), tf.constant([[1.0, 2.0], [-3.0, 0.5]])
    head.build(features.shape)
    head.follow(tf.constant(5.0), tf.constant(2.0), tf.constant(True))
    assert (head.mean, head.std) == (5, 2)
    head.value.kernels[-1].assign([[0.3], [-0.2]])
    before = head.outputs(features, None).value * head.std
    head.follow(tf.constant(900.0), tf.constant(40.0), tf.constant(True))
    assert head.std > 100
    np.testing.assert_allclose(head.outputs(features, None).value * head.std, before, rtol=1e-4)


def test_explained_variance_by_hand():
    targets, mask = tf.constant([[1.0, 3.0, 99.0]]), tf.constant([[1.0, 1.0, 0.0]])
    cases = {1: targets + 7, 0: 0 * targets, 0.75: targets / 2, -3: -targets}
    assert [float(explained_variance(x, targets, mask)) for x in cases.values()] == list(cases)


def test_the_critics_memory_runs_along_each_environment_across_batches():
    config = tiny("a2c", "gru", env=Toy, env_config={"length": 17}, separate_critic=True)
    with config.replace(num_envs_per_worker=3).build() as algo:
        shake(algo)
        batches = [sampled(algo, 4) for _ in range(3)]
        rows = join([algo.learner.with_critic_state(batch) for batch in batches])
        values, critic = (
            unroll(algo.learner.model, rows)[0].value.numpy(),
            algo.learner.model.valuer,
        )
    for env in range(3):
        own = rows.env_id == env
        whole = rows.map_rows(
            lambda x, own=own: np.concatenate(x[:-1, own].swapaxes(0, 1))[:, None]
        )
        expected = unroll(critic, whole._replace(state=critic.initial_state(1)))[0].value
        np.testing.assert_allclose(values[:-1, own].T.ravel(), expected[:, 0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("separate", "moves"), [(True, False), (False, True)])
def test_only_a_shared_value_trains_the_policys_layers(separate, moves):
    class ValueOnly(A2CLearner):
        def loss(self, outputs, batch):
            return {"loss": super().loss(outputs, batch)["vf_loss"]}

    config = tiny("a2c", "gru", learner=ValueOnly, separate_critic=separate, reward_loss_coeff=0)
    with config.build() as algo:
        shake(algo)
        before = algo.get_weights()
        algo.train()
        after = algo.get_weights()
    assert (before["core/kernel"] != after["core/kernel"]).any() == moves
    assert not same_weights(before, after)


class Secret(Toy):
    """Pays the number under `secret`. Nothing else tells of it."""

    def __init__(self, config):
        box = spaces.Box(-1, 1, (1,))
        super().__init__(
            {"obs": spaces.Dict(seen=box, secret=box, note=spaces.Text(5)), "length": 1}
        )
        self.config["truncate"] = False

    def observe(self):
        self.obs = {key: self.np_random.uniform(-1, 1, 1) for key in ("seen", "secret")}
        return self.obs | {"note": "text"}

    def reward(self, action):
        return self.paid

    def step(self, action):
        self.paid = self.obs["secret"]
        return super().step(action)


@pytest.mark.thorough_except("ppo")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "a3c", "impala"])
def test_the_critic_alone_reads_its_keys(name):
    def explained(**keys):
        with tiny(name, env=Secret, lr=0.03, train_batch_size=100, **keys).build() as algo:
            while (result := algo.train())["timesteps_total"] < (300 if name == "ppo" else 2000):
                pass
            assert list(algo.policy.observation_space) == ["seen"]
        return result["learner/explained_variance"]

    assert explained(ignore_keys=["note"], critic_keys=["secret"]) > 0.8
    assert explained(ignore_keys=["note", "secret"]) < 0.2


@pytest.mark.thorough
@pytest.mark.slow
def test_a_run_with_both_kinds_of_keys_resumes_exports_and_evaluates(tmp_path):
    config = tiny(model="gru", env=Secret, ignore_keys="note", critic_keys=["secret"])
    tfrl.train(config, run_dir=tmp_path / "run", stop_steps=20)
    tfrl.train(run_dir=tmp_path / "run", resume=True, stop_steps=60, export_dir=tmp_path / "out")
    for source in ("run", "out"):
        policy = tfrl.load_policy(tmp_path / source)
        assert policy.act({"seen": [0.5]})[0] == policy.act({"seen": [0.5], "secret": None})[0]
        assert tfrl.evaluate(tmp_path / source, 2, env=Secret)["episode_len_mean"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"Text space.*ignore_keys=\[note\]"),
        ({"ignore_keys": ["not"]}, "`ignore_keys` names 'not'.*mean 'note'"),
        ({"ignore_keys": ["note", "seen"], "critic_keys": ["secret"]}, "observe nothing"),
        ({"ignore_keys": ["note"], "critic_keys": ["note"]}, "`ignore_keys` names too"),
        ({"critic_keys": ["action_mask"]}, "acting needs"),
        ({"critic_keys": ["secret"], "separate_critic": False}, "critic of its own"),
        ({"critic_keys": ["secret"], "env": "CartPole-v1"}, "keys of a Dict"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tiny(**{"env": Secret} | settings).build()


@pytest.mark.parametrize(("clip", "is_biased"), [(9, False), (1, True)])
def test_impalas_baseline_leaves_the_expected_gradient_at_zero(clip, is_biased):
    """No reward. The behaviour takes action 0 three times in four, and the policy half the time."""
    with tiny("impala", clip_pg_rho=clip, gamma=0.9).build() as algo:
        rows = Fragment.zeros(algo.network.task, 2, 4, 1)
        rows.action[0, 3], rows.log_prob[0] = 1, np.log([0.75, 0.75, 0.75, 0.25])
        settings = PLAIN_UNIT | {"centre": 1.0, "spread": 1.0, "entropy_coeff": 0.0, "gamma": 0.9}
        logits = tf.Variable([0.0, 0.0])
        with tf.GradientTape() as tape:
            outputs = Outputs(Categorical(tf.zeros([2, 4, 1, 2]) + logits), tf.zeros([2, 4]))
            loss = algo.learner.loss(outputs, Batch(rows, tf.ones([1, 4]), {}, settings))["loss"]
    assert (abs(tape.gradient(loss, logits)[0]) > 1e-3) == is_biased
