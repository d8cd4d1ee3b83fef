"""What the stored runs with pictures name. Neither class may be renamed."""

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tests.helpers import Toy


class Views(Toy):
    """tfrl's own encoders would take `board` for a picture, and `planes` for channels first."""

    def __init__(self, config=None):
        obs = {"board": spaces.Box(0, 3, (5, 5), np.int64)}
        obs |= {"screen": spaces.Box(0, 255, (2, 1, 3), np.uint8)}
        if config and config.get("planes"):
            obs |= {"planes": spaces.Box(0, 255, (6, 5, 5), np.uint8)}
        super().__init__({"obs": spaces.Dict(obs), "action": spaces.Box(-1, 1, (1,))})


class Corners(keras.layers.Layer):
    """The first and the last few numbers of each input, which any other order would change."""

    def call(self, inputs):
        flat = [tf.reshape(x, [-1, int(np.prod(x.shape[1:]))]) for x in tf.nest.flatten(inputs)]
        return tf.concat([part for x in flat for part in (x[:, :3], x[:, -3:])], 1)
