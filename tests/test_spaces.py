import collections
import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrl
from tests.helpers import Toy, shake, tiny
from tests.sampling import sampled
from tfrl.models.actions import Actions
from tfrl.specs.spaces import Layout, from_json, to_json
from tfrl.specs.task import Task

DTYPES = ["float32", "float64", "float16", "int8", "uint8", "int32", "int64", "uint16"]
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from(DTYPES))
    low = draw(st.integers(0, 50))
    high = low + draw(st.sampled_from([0, 1, 70]))
    if dtype.startswith("float"):
        low, high = np.array([low + 0.1, high + 0.1], dtype)
    if dtype[0] != "u":
        low, high = draw(st.sampled_from([low, -np.inf])), draw(st.sampled_from([high, np.inf]))
    return spaces.Box(low, high, draw(shapes), np.dtype(dtype).type)


@st.composite
def multi_discretes(draw):
    shape, random = draw(shapes) or (1,), np.random.default_rng(draw(st.integers(0, 99)))
    return spaces.MultiDiscrete(random.integers(1, 5, shape), start=random.integers(-3, 3, shape))


leaves = st.one_of(
    boxes(),
    multi_discretes(),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-5, 5)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
keys = st.sampled_from(["a", "A", "a b", "a/b", "", "é", "0", "state", "a_2"])
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(keys, inner, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=100)
@given(any_space)
def test_a_space_survives_strict_json_and_its_tensor_names_are_distinct(space):
    described = to_json(space)
    back = from_json(json.loads(json.dumps(described, allow_nan=False)))
    space.seed(0)
    assert to_json(back) == described and back.contains(space.sample())
    names = [field.name for field in Layout(space, "obs").fields]
    assert len(set(names)) == len(names)
    assert all(name.isidentifier() and name.isascii() and name.islower() for name in names)


@settings(max_examples=100)
@given(any_space, st.sampled_from([0.3, 3, 1e30]))
def test_any_draw_becomes_a_member_of_the_space_and_converts_back(space, size):
    task, random = Task(spaces.Discrete(1), space), np.random.default_rng(0)
    actions = Actions(task)
    spread = size * random.normal(size=(8, actions.continuous_size))
    draw = np.hstack([random.integers(task.counts, size=(8, actions.groups)), spread])
    applied = actions.apply(tf.constant(draw, tf.float32))
    tensors = actions.to_tensors(applied)
    for row in range(8):
        assert space.contains(task.action.member([x[row] for x in tensors]))
    np.testing.assert_allclose(actions.from_tensors(tensors), applied, rtol=1e-6)
    np.testing.assert_allclose(task.action_vector([x.numpy() for x in tensors]), applied, rtol=1e-6)


def test_an_index_beside_a_continuous_action_stays_exactly_whole():
    space = spaces.Tuple([spaces.Discrete(1000), spaces.Box(-2, 3, (2,))])
    applied = np.stack([np.arange(1000), np.full(1000, 3), np.full(1000, -2)], 1).astype("f4")
    raw = Actions(Task(spaces.Discrete(1), space)).to_raw(tf.constant(applied)).numpy()
    assert raw[:, 0].tolist() == list(range(1000))
    np.testing.assert_allclose(raw[:, 1:], [[1, -1]] * 1000, rtol=1e-6)


@pytest.mark.thorough
@settings(max_examples=3)
@given(obs=any_space, action=any_space)
def test_every_path_gives_members_of_generated_spaces(tmp_path_factory, obs, action):
    config = {"obs": obs, "action": action}  # Toy asserts membership.
    with tiny("a2c", "gru", env=Toy, env_config=config).build() as algo:
        shake(algo, 2.0)
        assert algo.train()["learner/skipped_gradients"] == 0
        exported = tfrl.load_policy(algo.export(tmp_path_factory.mktemp("export")))
        for policy, explore in [(algo.policy, False), (exported, False), (exported, True)]:
            tfrl.evaluate(policy, 2, env=Toy, env_config=config, explore=explore, seed=0)


NESTED = spaces.Dict(arm=spaces.Box(-1, 1, (3,)), gear=spaces.Discrete(3, start=1))


def test_key_order_and_number_types_do_not_matter():
    backwards = spaces.Dict(collections.OrderedDict(reversed(NESTED.spaces.items())))
    arm, gear = Layout(backwards, "obs").flatten({"gear": 2.0, "arm": [1, 0, np.float64(0.5)]})
    assert (arm.dtype, arm.tolist(), gear.dtype, gear) == (np.float32, [1, 0, 0.5], np.int64, 2)
    assert to_json(backwards) == to_json(NESTED)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"arm": [0, 0, 0]}, "obs lacks the key 'gear'"),
        ({"arm": [0, 0], "gear": 1}, r"obs\['arm'\] has shape \(2,\).* \(3,\)"),
        ({"arm": [0, 0, np.nan], "gear": 1}, r"obs\['arm'\] holds nan"),
        ({"arm": [0, 0, 0], "gear": 0}, r"obs\['gear'\] holds 0, which is outside"),
        ({"arm": [0, 0, 0], "gear": 1.5}, "whole numbers"),
        ({"arm": "abc", "gear": 1}, "must be numbers"),
        ([0, 0, 0], "must be a dict"),
    ],
)
def test_a_bad_observation_is_named(obs, message):
    task = Task(NESTED, spaces.Discrete(2))
    with pytest.raises(tfrl.DataError, match=message):
        task.check([leaf[None] for leaf in task.obs.flatten(obs)])


def test_other_spaces_are_refused_by_name():
    with pytest.raises(tfrl.ConfigError, match=r"obs\['note'\] is a Text"):
        tiny(env=Toy, env_config={"obs": spaces.Dict(note=spaces.Text(4))}).build()


@pytest.mark.thorough_except("shape0-1", "shape2-8")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "channels"),
    [((1, 1, 1), 1), ((84, 60, 3), 3), ((8, 20, 20), 8), ((4, 9, 9, 3), 12), ((9, 9), 1)],
)
def test_images_get_convolutions_and_stay_bytes_until_the_model(shape, channels):
    with tiny(
        "a2c", env=Toy, env_config={"obs": spaces.Box(0, 255, shape, np.uint8)}
    ).build() as algo:
        assert sampled(algo, 4).obs[0].dtype == np.uint8
        assert algo.train()["learner/skipped_gradients"] == 0
        weights = algo.get_weights()
    embedded = weights.get("encoder/fields/0/slope")  # A grid of bytes is embedded first.
    first = weights["encoder/images/0/stages/0/kernel"]
    assert (first.shape[2] if embedded is None else len(embedded)) == channels


@pytest.mark.parametrize(("space", "zero"), [(spaces.Discrete(3), 0), (spaces.Box(-1, 1, ()), 0.0)])
def test_no_previous_action_differs_from_action_zero(space, zero):
    with tiny(model="gru", env=Toy, env_config={"action": space}).build() as algo:
        _, fresh = algo.policy.act([0, 0])
        _, after_zero = algo.policy.act([0, 0], np.zeros_like(fresh), prev_action=zero)
        assert not np.allclose(fresh[1:], after_zero[1:], atol=1e-3)


class Masked(Toy):
    """Two choices and a bit, under a mask that changes each step and is empty at the end."""

    def __init__(self, config):
        action = spaces.Tuple([spaces.MultiDiscrete([4, 2]), spaces.MultiBinary(1)])
        obs = spaces.Dict(action_mask=spaces.MultiBinary(7), x=spaces.Box(-1, 1, (1,)))
        super().__init__({"obs": obs, "action": action, **config})

    def observe(self):
        self.mask = self.np_random.random(7) < 0.4
        self.mask[[self.np_random.integers(4), self.np_random.integers(4, 6)]] = True
        self.mask &= self.t < self.config.get("stuck_at", self.length)
        return {"action_mask": self.mask, "x": [0.5]}

    def step(self, action):
        (first, second), (bit,) = action
        assert self.mask[first] and self.mask[4 + second] and (self.mask[6] or not bit)
        return super().step(action)


@pytest.mark.thorough_except("ppo-mlp")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "model"),
    [("ppo", "mlp"), ("dqn", "mlp")]
    + [pytest.param("ppo", m, marks=pytest.mark.thorough) for m in ("lstm", "gtrxl")],
)
def test_no_illegal_action_is_taken_in_training_acting_or_the_export(algo, model, tmp_path):
    extra = {"kl_coeff": 0.2, "entropy_coeff": 0.01} if algo == "ppo" else {}
    with tiny(algo, model, env=Masked, **extra).build() as trainer:
        shake(trainer)
        for _ in range(4):
            result = trainer.train()
        assert np.isfinite([v for k, v in result.items() if k.startswith("learner/")]).all()
        assert result["learner/skipped_gradients"] == 0
        exported = tfrl.load_policy(trainer.export(tmp_path))
        for policy, explore in [(trainer.policy, False), (exported, False), (exported, True)]:
            tfrl.evaluate(policy, 10, env=Masked, explore=explore, seed=0)


def test_a_mask_with_no_legal_action_or_the_wrong_size_is_named():
    with tiny(env=Masked, env_config={"length": 5, "stuck_at": 2}).build() as algo:
        with pytest.raises(tfrl.DataError, match=r"no legal action.*worker 0, step 2"):
            algo.train()
        with pytest.raises(tfrl.DataError, match="no legal action"):
            algo.policy.act({"action_mask": np.zeros(7), "x": [0]})
    with pytest.raises(tfrl.ConfigError, match=r"7 entries.*3 discrete choices"):
        tiny(env=Masked, env_config={"action": spaces.Discrete(3)}).build()
