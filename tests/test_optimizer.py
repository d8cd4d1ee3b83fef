import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrl.models.mlp import MLP
from tfrl.ops.optimizer import FlatAdam
from tfrl.ops.weights import flatten


@pytest.mark.parametrize(("clip", "betas"), [(None, (0.9, 0.999)), (0.5, (0.8, 0.95))])
def test_its_steps_are_those_of_kerass_adam(clip, betas):
    (model := MLP([3], outputs=2)).build((None, 4))
    own, random = FlatAdam(model, clip, betas), np.random.default_rng(0)
    vector = keras.Variable(flatten(own.weights))
    theirs = keras.optimizers.Adam(0.01, *betas, global_clipnorm=clip)
    for gradient in random.normal(size=(20, own.size)).astype(np.float32):
        own.apply(tf.constant(gradient), tf.constant(0.01))
        theirs.apply([tf.constant(gradient)], [vector])
    np.testing.assert_allclose(flatten(own.weights), vector.numpy(), atol=1e-6)

    (wide := MLP([3], dtype="float64")).build((None, 4))
    FlatAdam(wide, clip).apply(tf.ones([15]), tf.constant(0.01))
    np.testing.assert_allclose(wide.biases[0].numpy(), -0.01, rtol=1e-3)

    before = flatten(own.weights).numpy()
    assert own.apply(tf.fill([own.size], np.nan), tf.constant(0.01))["skipped"] == 1
    np.testing.assert_array_equal(flatten(own.weights), before)
