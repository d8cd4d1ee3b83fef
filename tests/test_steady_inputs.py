"""An input that hardly moved in training cannot swing the policy."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, shake, tiny
from tfrl.models.normalizer import Normalizer
from tfrl.models.pictures import Pixels
from tfrl.specs.spaces import Layout
from tfrl.storage import migrations

RANDOM = np.random.default_rng(0)


def fitted(values):
    normalizer = Normalizer(())
    for part in np.array_split(np.float32(values), 2):
        normalizer.update(tf.constant(part), tf.ones(len(part)))
    normalizer.update(tf.constant([77.0]), tf.zeros(1))  # Masked.
    return lambda x: float(normalizer(tf.constant(x, tf.float32)))


@pytest.mark.parametrize(
    ("values", "moved", "most"),
    [
        (np.full(1000, 0.95), 0.9501, 0),
        (np.zeros(1000), -0.001, 0),
        (RANDOM.normal(0.95, 1e-5, 1000), 0.951, 0.3),
        (np.append(np.full(999, 0.95), 0.9501), 0.96, 0.51),
        (np.append(np.full(19_999, 0.95), 0), 0.94, 0.11),
    ],
)
def test_a_small_move_stays_small(values, moved, most):
    standardised = fitted(values)
    assert abs(standardised(moved) - standardised(np.median(values))) <= most


@pytest.mark.parametrize(("mean", "std", "deviations"), [(5, 1, 6), (0, 1e-4, 6), (1000, 2, 2)])
def test_an_input_that_varied_is_standardised(mean, std, deviations):
    standardised = fitted(RANDOM.normal(mean, std, 4000))
    assert standardised(mean + deviations * std) == pytest.approx(deviations, rel=0.1)


def test_a_constant_channel_of_a_picture_is_held_too():
    layout = Layout(spaces.Box(0, 1, (8, 8, 2)), "obs")
    pixels = Pixels(tfrl.MLPConfig().pictures_in(layout)[0], True)
    frames = np.float32(np.stack([RANDOM.random((9, 8, 8)), np.full((9, 8, 8), 0.95)], -1))
    pixels.update(tf.constant(frames), tf.ones(9))
    moved = np.abs(pixels(frames + np.float32(0.001)) - pixels(frames)).max((0, 1, 2))
    assert moved[0] > 0 == moved[1]


class SetPoint(Toy):
    def __init__(self):
        super().__init__({"action": spaces.Box(-9, 9, (1,))})

    def observe(self):
        return np.float32([self.np_random.uniform(-1, 1), 0.95])


@pytest.mark.slow
def test_a_run_names_such_an_input_and_its_policy_ignores_a_move(tmp_path, caplog):
    model = tfrl.GRUConfig(hidden=[8], units=8, shortcut=True)
    config = tiny("a2c", model, env=SetPoint)
    tfrl.train(config, run_dir=tmp_path, stop_steps=60)
    assert "in training: obs[1] (0.95). " in caplog.text

    def second_action(policy, obs):
        state = policy.act([0.1, 0.95], explore=False)[1]
        return policy.act(obs, state, explore=False)[0]

    with tfrl.restore(tmp_path) as algo:
        shake(algo)
        usual = second_action(algo.policy, [0.2, 0.95])
        assert second_action(algo.policy, [0.2, 0.9501]) == usual
        assert second_action(algo.policy, [0.3, 0.95]) != usual
        # Weights from before ranges were kept act as they did.
        algo.set_weights({k: x for k, x in algo.get_weights().items() if "range" not in k})
        assert abs(second_action(algo.policy, [0.2, 0.9501]) - usual) > 0.01


def test_self_plays_stored_opponents_gain_empty_ranges():
    variables = {"a": np.zeros(2), "b/range/seen": np.zeros((2, 2)), "c": np.zeros(())}
    widened = migrations.vectors_with_statistics(np.float32([[5, 6, 7]]), variables)
    assert widened.tolist() == [[5, 6, 1, 1, 0, 0, 7]]
    assert migrations.vectors_with_statistics(widened, variables) is widened
