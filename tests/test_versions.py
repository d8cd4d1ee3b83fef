"""tfrl beside a TensorFlow or a Keras that is not the one that it was made with."""

import os

import keras
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, cli, tiny
from tests.promises import stored
from tfrl.ops import tf_private

RELEASE = stored.RELEASES[-1]


@pytest.mark.parametrize("path", ["run", "exports/saved_model"])
def test_an_untried_tensorflow_gets_no_xla_flag_and_no_private_call(path, monkeypatch):
    monkeypatch.setattr(tf_private, "IS_TESTED_VERSION", False)
    monkeypatch.setattr(tf.compat.v1.Session, "_make_callable_from_options", None)
    monkeypatch.setenv("XLA_FLAGS", "")
    policy = tfrl.load_policy(RELEASE / path)
    stored.assert_acts_as_recorded(policy, stored.recorded(RELEASE)[path])
    tiny().build().stop()
    assert os.environ["XLA_FLAGS"] == ""


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "command"),
    [("jax", "train --env=CartPole-v1 --stop_steps=1"), ("none", "evaluate --policy=run")],
)
def test_another_backend_is_refused_with_the_setting(backend, command, tmp_path):
    (tmp_path / "run").symlink_to(RELEASE / "run")
    done = cli(command, tmp_path, env={"KERAS_BACKEND": backend})
    assert done.returncode == 2 and "KERAS_BACKEND=tensorflow" in done.stderr
    assert "Traceback" not in done.stderr


def test_mixed_precision_is_refused_with_the_setting():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        with pytest.raises(tfrl.ConfigError, match=r"mixed_float16.*set_dtype_policy"):
            tiny().build()
    finally:
        keras.config.set_dtype_policy("float32")


def test_keras_s_image_layout_does_not_change_a_model():
    def shapes():
        with tiny(env=Toy, env_config={"obs": spaces.Box(0, 255, (9, 9, 3), "uint8")}).build() as a:
            return {name: x.shape for name, x in a.get_weights().items()}

    usual = shapes()
    keras.config.set_image_data_format("channels_first")
    try:
        assert shapes() == usual
    finally:
        keras.config.set_image_data_format("channels_last")
