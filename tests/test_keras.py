"""A policy as a Keras layer, and a Keras model as the encoder."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import tiny, train_until_update
from tests.serving import models
from tfrl.configs import plain
from tfrl.configs.stored_model import StoredModel, stored
from tfrl.models.encoder import Encoder
from tfrl.models.keras_encoder import rebuilt
from tfrl.serving.export import export_network
from tfrl.serving.live import live_policy
from tfrl.specs.spaces import Layout

pytestmark = pytest.mark.slow


@pytest.mark.thorough_except("lstm")
@pytest.mark.parametrize("name", ["lstm", "gtrxl", "dt", "mlp"])
def test_the_layer_acts_as_the_policy_inside_a_function(name, tmp_path):
    config = models.config_of(name)
    network, env = models.random_network(config), models.env_of(config)
    live = live_policy(network, config)
    exported = tfrl.load_policy(export_network(network, config, tmp_path))
    layout = live.description.task.obs
    for policy in live, exported:
        layer, (obs, _) = policy.as_keras(), env.reset(seed=0)
        step, state, own, reward = tf.function(layer), None, None, None
        for _ in range(4):
            batch = layout.nest([np.stack([x, x]) for x in layout.flatten(obs)])
            found, state = step(batch, state, reward and tf.constant([reward] * 2))
            action, own = policy.act(obs, own, reward=reward)
            for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(action), strict=True):
                assert a.numpy()[1] == pytest.approx(np.asarray(b), abs=1e-4)
            assert state.numpy()[1] == pytest.approx(own, abs=1e-4)
            obs, reward, *_ = env.step(action)
            reward = float(reward)
        assert not layer.trainable_weights and network.trainable_weights


def test_the_layer_goes_into_a_model_a_loop_and_its_export(tmp_path):
    config = models.config_of("gru")
    network = models.random_network(config)
    policy = tfrl.load_policy(export_network(network, config, tmp_path / "policy"))
    layer, rng = policy.as_keras(), np.random.default_rng(0)
    obs, state = keras.Input((2,)), keras.Input((layer.state_size,))
    model = keras.Model([obs, state], layer(keras.layers.Rescaling(0.5)(obs), state))
    seen = rng.normal(size=(3, 1, 2)).astype("f4")
    _, before = policy.act(seen[0, 0])
    action, after = policy.act(seen[1, 0], before)
    model.export(str(tmp_path / "own"), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "own"))
    for call in model, model.predict_on_batch, loaded.serve:
        assert np.asarray(call([2 * seen[1], before[None]])[0])[0] == pytest.approx(
            action, abs=1e-5
        )

    @tf.function(autograph=False, jit_compile=True)
    def last_state(steps):
        def step(state, t):
            return layer(steps[t], state, is_first=t == 0)[1]

        return tf.foldl(step, tf.range(3), tf.zeros([1, layer.state_size]))

    expected = policy.act(seen[2, 0], after)[1]
    assert last_state(tf.constant(seen)).numpy()[0] == pytest.approx(expected, abs=1e-5)


def pretrained():
    keras.utils.set_random_seed(0)
    scale = keras.layers.Normalization()
    scale.adapt(np.random.default_rng(0).normal(1, 3, (50, 4)))
    inner = keras.Sequential([keras.layers.Dense(6, "relu"), keras.layers.BatchNormalization()])
    obs = keras.Input((4,))
    hidden = keras.layers.Dropout(0.5)(inner(keras.layers.Pipeline([scale])(obs)))
    model = keras.Model(obs, keras.ops.tanh(hidden) * 2 + hidden)
    model.compile("adam", "mse")
    model.fit(np.ones((8, 4)), np.ones((8, 6)), verbose=0)
    return model


def features(network, obs):
    return network.encoder([tf.constant(obs[None])]).numpy()[0]


@pytest.mark.parametrize(
    ("algo", "is_frozen", "is_file"), [("ppo", True, True), ("dqn", False, False)]
)
def test_a_keras_model_is_the_encoder_and_outlives_its_file(tmp_path, algo, is_frozen, is_file):
    model, file = pretrained(), tmp_path / "secret-name.keras"
    model.save(file)
    obs = np.random.default_rng(1).normal(size=(5, 4)).astype("f4")
    before, settings = model(obs).numpy(), {"encoder": str(file) if is_file else model}
    settings |= {"encoder_kwargs": {"trainable": False}} if is_frozen else {}
    config = tiny(algo, {"name": "gru", **settings}, env="CartPole-v1")
    with config.build() as run:
        assert features(run.network, obs) == pytest.approx(before, abs=1e-5)
        train_until_update(run)
        after, expected = features(run.network, obs), run.policy.act(obs[0])[1]
        statistics = [x for k, x in run.get_weights().items() if k.endswith("moving_mean")]
        run.save(tmp_path / "saved")
    assert np.allclose(after, before, atol=1e-5) == is_frozen
    assert np.array_equal(statistics[0], model.layers[2].layers[1].moving_mean)
    assert np.array_equal(model(obs), before)
    file.unlink()
    version = tfrl.export(tmp_path / "saved", tmp_path / "out")
    assert not any(b"secret" in x.read_bytes() for x in version.rglob("*") if x.is_file())
    for source in "saved", "out":
        assert tfrl.load_policy(tmp_path / source).act(obs[0])[1] == pytest.approx(
            expected, abs=1e-5
        )
    with tfrl.restore(tmp_path / "saved") as run:
        assert features(run.network, obs) == pytest.approx(after, abs=1e-5)
    with pytest.raises(tfrl.ConfigError, match="weights"):  # A new run must not start at random.
        plain.from_plain(plain.to_plain(config)).build()


def test_an_architecture_that_holds_code_or_names_a_file_is_refused(tmp_path):
    def text(layer):
        return stored(keras.Sequential([keras.Input((4,)), layer])).architecture

    dense = json.loads(text(keras.layers.Dense(2)))

    def changed(**config):
        layers = dense["config"]["layers"]
        own = [layers[0], layers[1] | {"config": layers[1]["config"] | config}]
        return json.dumps(dense | {"config": dense["config"] | {"layers": own}})

    for architecture in (
        text(keras.layers.Lambda(lambda x: x)),
        text(keras.layers.IntegerLookup(vocabulary=[1])),
        changed(
            activation={"module": "keras.utils", "class_name": "function", "config": "get_file"}
        ),
        changed(kernel_initializer={"module": "pathlib", "class_name": "Path", "config": {}}),
    ):
        with pytest.raises(tfrl.ConfigError, match="runs no stored code"):
            rebuilt(StoredModel(architecture))
    assert rebuilt(StoredModel(changed(units=3))).output_shape == (None, 3)


def test_keys_that_the_model_does_not_take_are_encoded_as_usual():
    space = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3))
    named = keras.Model({"a": (x := keras.Input((2,), name="a"))}, 2 * x)
    for model in named, keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(2)]):
        encoder = Encoder(Layout(space, "obs"), False, tfrl.MLPConfig(encoder=model))
        found = encoder([tf.constant([[[1.0, 2.0]]]), tf.constant([[1]], tf.int64)])
        assert found.numpy().tolist() == [[[2, 4, 0, 1, 0]]]


def test_a_wrong_encoder_is_named(tmp_path):
    narrow = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    for settings, message in [
        ({"encoder": narrow}, "must map a batch of Box"),
        ({"encoder": narrow, "encoder_kwargs": {"units": 3}}, "only `trainable`"),
        ({"encoder": keras.Sequential([keras.layers.Dense(2)])}, "keras.Input"),
        ({"encoder": tmp_path / "gone.keras"}, "gone.keras cannot be read"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            tiny(model={"name": "mlp", **settings}, env="CartPole-v1").build()
