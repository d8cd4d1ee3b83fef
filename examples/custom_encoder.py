"""An encoder of your own, in front of any memory.

python examples/custom_encoder.py
tfrl train --env=CartPole-v1 --set=model.encoder=examples.custom_encoder:Fourier --stop_return=150
"""

import keras
import tensorflow as tf

import tfrl


class Fourier(keras.layers.Layer):
    """The observation, with sines of learned projections of it."""

    def __init__(self, features=16, **kwargs):
        super().__init__(**kwargs)
        self.project = keras.layers.Dense(features)

    def build(self, obs_shape):
        self.project.build(obs_shape)

    def call(self, obs):
        """Maps [N, ...] standardised float32, nested like the space, to [N, F]."""
        return tf.concat([obs, tf.sin(self.project(obs))], -1)


if __name__ == "__main__":
    model = tfrl.GRUConfig(encoder=Fourier, encoder_kwargs={"features": 8})
    config = tfrl.PPOConfig(env="tfrl/StatelessCartPole-v0", model=model, num_workers=2)
    result = tfrl.train(config, stop_return=150, stop_steps=200_000, export_dir="serving/fourier")
    print(result["episode_reward_mean"])
