"""A recurrent `TFModelV2` after its port. docs/migrating-from-rllib.md shows it before.

python -m examples.rllib.ported_model
"""

import keras
import tensorflow as tf

from tfrl.compat.rllib import ModelCatalog, PPOConfig


class MyRNN(keras.layers.Layer):
    def __init__(self, cell_size=64, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(64, activation="relu")
        self.cell = keras.layers.GRUCell(cell_size)

    def build(self, inputs_shape):
        self.dense.build(inputs_shape)
        self.cell.build((None, self.dense.units))

    def initial_state(self, batch_size):
        return tf.zeros([batch_size, self.cell.units])

    def call(self, inputs, is_first, state):
        def step(hidden, now):
            features, first = now
            return self.cell(features, [tf.where(first[:, None], 0.0, hidden)])[0]

        outputs = tf.scan(step, (self.dense(inputs), is_first), state)
        return outputs, outputs[-1]


def make_config():
    ModelCatalog.register_custom_model("my_rnn", MyRNN)
    model = {"custom_model": "my_rnn", "custom_model_config": {"cell_size": 32}, "max_seq_len": 10}
    return (
        PPOConfig()
        .environment("tfrl/Recall-v0")
        .rollouts(num_rollout_workers=0, num_envs_per_worker=32)
        .training(lr=3e-3, train_batch_size=640, num_sgd_iter=4, model=model)
    )


if __name__ == "__main__":
    with make_config().build() as algo:
        for _ in range(30):
            print(algo.train()["env_runners"]["episode_return_mean"])
