"""A memory of your own, with an auxiliary loss.

python examples/custom_core.py
tfrl train --env=tfrl/Recall-v0 --model=examples.custom_core:Traces --stop_return=0.9
"""

import keras
import numpy as np
import tensorflow as tf

import tfrl


class Traces(keras.layers.Layer):
    """Fading sums of the inputs, each fading at a learned rate."""

    def __init__(self, units=32, sparsity=1e-3, **kwargs):
        super().__init__(**kwargs)
        self.units, self.sparsity = units, sparsity
        self.project = keras.layers.Dense(units)

    def build(self, inputs_shape):
        self.project.build(inputs_shape)
        start = keras.initializers.Constant(np.linspace(0, 4, self.units))
        self.keep = self.add_weight((self.units,), start, name="keep")

    def initial_state(self, batch_size):
        return tf.zeros([batch_size, self.units])

    def call(self, inputs, is_first, state):
        """Maps [T, B, F] inputs, [T, B] flags and a state to [T, B, D] outputs and a state."""
        keep = tf.sigmoid(self.keep)

        def step(trace, now):
            projected, first = now
            return projected + tf.where(first[:, None], 0.0, keep * trace)

        traces = tf.scan(step, (self.project(inputs), is_first), state)
        # Added to the algorithm's loss, and reported as learner/model_loss.
        self.add_loss(self.sparsity * tf.reduce_mean(tf.abs(traces)))
        return tf.tanh(traces), traces[-1]


if __name__ == "__main__":
    tfrl.testing.check_core(Traces)
    config = tfrl.PPOConfig(env="tfrl/Recall-v0", model=Traces, num_workers=2)
    result = tfrl.train(config, stop_return=0.9, stop_steps=100_000, export_dir="serving/traces")
    print(result["episode_reward_mean"], result["learner/model_loss"])
