import os

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tfrl
from tests.helpers import Toy, tiny
from tfrl.configs import plain, sizes
from tfrl.configs.resolve import resolve
from tfrl.models.encoder import Encoder
from tfrl.models.image_networks import Convolution, PatchProduct
from tfrl.ops.compiling import Compiled, repeat
from tfrl.ops.weights import named_variables
from tfrl.replay.buffer import Replay, ReplaySpec
from tfrl.specs import pictures
from tfrl.specs.fragment import Fragment
from tfrl.specs.spaces import Layout
from tfrl.specs.task import Task
from tfrl.storage import migrations
from tfrl.training import runtime
from tfrl.training.setup import start_from


def box(*shape, dtype=np.uint8, high=255):
    return spaces.Box(0, high, shape, dtype)


@pytest.mark.parametrize(
    ("space", "channels_first", "shape"),
    [
        (box(4, 84, 84), None, (84, 84, 4)),
        (box(210, 160, 3), None, (210, 160, 3)),
        (box(4, 64, 48, 3), None, (64, 48, 12)),
        (box(7, 7, 3), None, (7, 7, 3)),
        (box(10, 10, 10, dtype=bool, high=1), None, (10, 10, 10)),
        (box(17, 8, 8, dtype=np.float32), None, (8, 8, 17)),
        (box(8, 8, 17, dtype=np.float32), None, (8, 8, 17)),
        (box(17, 8, 8, dtype=np.float32), False, (17, 8, 8)),
        (box(9, 6, 7, dtype=np.float32), True, (6, 7, 9)),
        (spaces.MultiDiscrete(np.full((5, 6), 4)), None, (5, 6, 1)),
        (box(4, 17, dtype=np.float32), None, None),
        (box(3, 3, 2, dtype=np.int8, high=1), None, None),
    ],
)
def test_a_picture_s_axes(space, channels_first, shape):
    picture = pictures.find(Layout(space, "obs").fields[0], channels_first)
    assert (picture and picture.shape) == shape


@pytest.mark.parametrize("stride", [1, 2])
def test_the_product_of_patches_is_a_convolution(stride):
    x = np.random.default_rng(0).normal(size=(2, 8, 7, 3)).astype(np.float32)
    plain_one, product = Convolution(5, 3, stride), PatchProduct(5, 3, stride)
    expected = plain_one(x), product(x)
    product.set_weights(plain_one.get_weights())
    np.testing.assert_allclose(product(x), expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("space", "name", "features"),
    [
        (box(4, 84, 84), "auto", 512),
        (box(210, 160, 3), "auto", 512),
        (box(7, 7, 3), "auto", 128),
        (box(30, 20, dtype=np.int64, high=9), "auto", 128),
        (box(16, 16, 3, dtype=np.float32), "impala", 256),
    ],
)
def test_each_encoder_tells_two_pictures_apart_by_one_cell(space, name, features):
    encoder = Encoder(Layout(space, "obs"), True, tfrl.MLPConfig(image_encoder=name))
    obs = np.zeros((1, 3, *space.shape), space.dtype)
    obs[0, 2, 2, 2] = 5
    same, again, other = encoder([tf.constant(obs)])[0].numpy()
    assert same.shape == (features,) and np.allclose(same, again, atol=1e-5)
    assert np.abs(same - other).max() > 1e-3
    assert encoder.count_params() < 3e6


@pytest.mark.parametrize(
    ("space", "model", "message"),
    [
        (box(4), {"channels_first": True}, "no picture with channels"),
        (box(4), {"image_encoder": "impala"}, "has no picture"),
        (box(7, 7, 3), {"image_encoder": "nature"}, "needs 36 pixels"),
        (box(7, 7, 3), {"encoder": "impala"}, "image_encoder=impala"),
    ],
)
def test_a_setting_that_fits_no_picture_is_refused(space, model, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tiny(env=lambda _: Toy({"obs": space}), model=model).build()


def test_no_narrow_tanh_follows_a_picture_and_a_stored_run_keeps_its_own_encoder():
    task, config = Task(box(4, 84, 84), spaces.Discrete(2)), tfrl.PPOConfig(model="gru")
    model = resolve(config, task).config.model
    assert (model.hidden, model.units) == ((), 256)

    stored = plain.to_plain(tfrl.PPOConfig()) | {"format_version": 1}
    del stored["model"]["image_encoder"], stored["model"]["channels_first"]
    encoder = Encoder(task.obs, True, plain.from_plain(migrations.config(stored)).model)
    encoder([tf.zeros([1, 1, 4, 84, 84], tf.uint8)])
    shapes = {name: tuple(x.shape) for name, x in named_variables(encoder).items()}
    assert shapes["images/0/convolutions/0/kernel"] == (8, 8, 4, 16)
    assert shapes["fields/0/normalizer/mean"] == (4,)


def test_a_discrete_array_that_is_no_picture_counts_in_the_model_s_size():
    task = Task(spaces.MultiDiscrete(np.full((3, 3), 1000)), spaces.Discrete(2))
    assert sizes.measure(tfrl.PPOConfig(model={"hidden": [10]}), task, 1).weights == 90_020


def test_symbols_beyond_their_bounds_stay_apart():
    encoder = Encoder(Layout(box(6, 6, dtype=np.int64, high=3), "obs"), True, tfrl.MLPConfig())
    features = encoder(
        [tf.constant(np.int64([-1, 0, 3, 7])[:, None, None] + np.zeros((1, 4, 6, 6), int))]
    )
    assert np.abs(np.diff(features[0], axis=0)).max(1).min() > 0.01


def test_a_new_run_keeps_its_encoder_under_a_short_model_and_under_other_bounds(tmp_path):
    def config(low):
        space = spaces.Box(low, low + 4, (6, 6), np.int64)
        return tiny(env=lambda _: Toy({"obs": space}), model={"hidden": [4]})

    obs = np.full((6, 6), 2)
    with config(0).build() as algo:
        algo.save(tmp_path / "saved")
        features = algo.network.encoder([obs[None, None]])
    for again in (
        lambda: tfrl.restore(tmp_path / "saved", env=config(0).env, model={"hidden": [4]}),
        lambda: start_from(tmp_path / "saved", config(1)),
    ):
        with again() as algo:
            np.testing.assert_array_equal(algo.network.encoder([obs[None, None]]), features)


@pytest.mark.parametrize(("layer", "is_under_xla"), [(Convolution, False), (PatchProduct, True)])
def test_only_a_convolution_s_gradient_leaves_xla(layer, is_under_xla):
    layer, x = layer(2, 3), tf.ones([1, 5, 5, 1])
    layer(x)

    def step(i):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x))
        return {"sum": tf.reduce_sum(tape.gradient(loss, layer.kernel.value))}, ()

    compiled = Compiled(lambda _: repeat(step, 2)[0])
    assert compiled(x)["sum"] == 9 * 9 * 2
    assert compiled._concrete.function_def.attr["_XlaMustCompile"].b == is_under_xla


@given(
    st.sampled_from(["mlp", "gru"]),
    st.integers(1, 5),
    st.integers(0, 2**32),
    st.lists(st.sampled_from([True] * 4 + [False]), min_size=4, max_size=25),
)
def test_replay_of_single_frames_gives_back_the_stacks(model, depth, seed, arrives):
    task, random = (
        Task(box(depth, 1, dtype=np.int64, high=10**6), spaces.Discrete(2)),
        np.random.default_rng(seed),
    )
    config = tiny("dqn", model, num_envs_per_worker=2, replay_capacity=60, n_step=1)
    replay = Replay(0, 0, ReplaySpec(config.replace(stacked_frames=True), 1), task, 1)
    # Frame t of environment e is 2t + e, so the newest frame says which row a stack is.
    is_first = random.random((5 * len(arrives) + 1, 2)) < 0.2
    is_first[0], times = True, np.arange(len(is_first))[:, None]
    starts = np.maximum.accumulate(np.where(is_first, times, 0))
    stacks = np.maximum(times[..., None] - np.arange(depth)[::-1], starts[..., None])
    stacks = (2 * stacks + np.arange(2)[:, None])[..., None]
    for number in np.flatnonzero(arrives):
        rows = slice(5 * number, 5 * number + 6)
        fragment = Fragment.zeros(task, 6, 2, 1)._replace(
            obs=(stacks[rows],), is_first=is_first[rows]
        )
        if replay.add(fragment, (0, number + 1)):
            (drawn,) = replay.sample(200, 0).windows.obs
            np.testing.assert_array_equal(drawn, stacks[np.divmod(drawn[:, :, -1, 0], 2)])
            assert (np.diff(drawn[:, :, -1, 0], axis=0) == 2).all()


def test_100_000_steps_of_atari_take_less_than_a_gigabyte_and_other_arrays_are_refused():
    task, config = (
        Task(box(4, 84, 84), spaces.Discrete(2)),
        tfrl.DQNConfig(wrappers="atari", seed=0),
    )
    spec = ReplaySpec(resolve(config, task).config, 1)
    assert spec.config.replay_capacity == 100_000
    assert 0.7e9 < Replay(0, 0, spec, task, 1).nbytes < 0.72e9
    fragment = Fragment.zeros(task, 17, spec.streams, 1)
    fragment.obs[0][:, :, 0] = 1
    with pytest.raises(tfrl.DataError, match="stacked_frames=false"):
        Replay(0, 0, ReplaySpec(spec.config.replace(replay_capacity=1000), 1), task, 1).add(
            fragment, (0, 0)
        )


class Spot(gym.Env):
    """Pays 1 for naming the half of a noisy picture that has a bright spot, if it is shown."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=7, is_shown=True):
        self.observation_space, self.is_shown = box(side, side, 1), is_shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random, side = self.np_random, self.observation_space.shape[0]
        obs, self.half = random.integers(0, 2, (side, side, 1), np.uint8), random.integers(2)
        size = max(side // 9, 1)
        row, column = random.integers(side - size), (side - 2 * size) if self.half else size
        obs[row : row + size, column : column + size] |= 30 * self.is_shown
        return obs, {}

    def step(self, action):
        return (
            np.zeros(self.observation_space.shape, np.uint8),
            float(action == self.half),
            True,
            False,
            {},
        )


@pytest.mark.thorough_except("7-True", "7-False")
@pytest.mark.slow
@pytest.mark.parametrize(("side", "is_shown"), [(7, True), (36, True), (7, False)])
def test_ppo_learns_from_pictures_and_its_export_agrees(side, is_shown, tmp_path):
    config = tfrl.PPOConfig(env=Spot, env_config={"side": side, "is_shown": is_shown}, seed=0)
    with config.replace(train_batch_size=512).build() as algo:
        for _ in range(8):
            algo.train()
        policy = tfrl.load_policy(algo.export(tmp_path))
    score = tfrl.evaluate(policy, 1000, env=lambda _: Spot(side, is_shown), seed=0)
    assert score["episode_reward_mean"] == pytest.approx(1 if is_shown else 0.5, abs=0.08)


@pytest.mark.parametrize(("shape", "expected"), [((84, 84, 4), "1"), ((10, 10, 4), None)])
def test_only_frames_ask_for_onednn(shape, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TF_NUM_INTRAOP_THREADS": "1"})
    runtime.prepare(tiny(), Task(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)))
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected
