import numpy as np
import pytest
from gymnasium.spaces import Discrete

import tfrl
from tests.helpers import Toy, tiny
from tfrl.algos import horizon
from tfrl.storage import checkpoint
from tfrl.training.evaluator import SAMPLED_SCORE, SCORE


def adapted(matters):
    """The state after batches in which the action moves only the bands that `matters` marks."""
    random, state = np.random.default_rng(0), horizon.first_state()
    for _ in range(80):
        features = random.normal(size=(16, 32, 4)).astype("f4")
        scores = np.eye(2, dtype="f4")[random.integers(2, size=(16, 32))] - 0.5
        effect = np.multiply.outer(matters, scores[..., 0] * features[..., 0])
        bands = (random.normal(size=(3, 16, 32)) + effect) * np.reshape([1, 3, 9], (3, 1, 1))
        horizon.adapt(state, features, scores, bands)
    return state


def test_a_band_is_kept_if_it_or_a_later_one_depends_on_the_action():
    now, soon, late = (adapted(matters) for matters in np.eye(3))
    assert now["horizon/soon"] < 0.05 and now["horizon/now_value"] > 0.8
    assert soon["horizon/soon"] == 1 and soon["horizon/late"] < 0.2
    assert late["horizon/soon"] == late["horizon/late"] == late["horizon/late_value"] == 1
    assert abs(late["signal/now"]) < 0.4 and late["signal/late"] > 3


def test_each_value_has_the_targets_of_its_own_discount():
    """Episodes of four steps that pay 1 each, and values that start at zero."""
    env_config = {"length": 4, "truncate": False, "reward": 1.0}
    config = tiny(model="gru", env=Toy, env_config=env_config, normalize_rewards=False)
    with config.build() as algo:
        fragment = algo.plan.gather(4)[0].fragment
        settings = {"horizon/soon": 1.0, "horizon/late": 1.0}
        batch, _, _ = horizon.with_advantages(algo.network, fragment, settings, algo.config)
    for band, decay in zip(horizon.BANDS, [0.5 * 0.5, 0.99 * 0.9, 0.999], strict=True):
        expected = np.cumsum(decay ** np.arange(4))[::-1]
        np.testing.assert_allclose(batch.targets[band][:4, 0], expected, rtol=1e-5)
    standardized = (expected - expected.mean()) / expected.std()  # At full weights, the longest.
    np.testing.assert_allclose(batch.targets["advantage"][:4, 0], standardized, atol=1e-4)


def test_the_best_checkpoint_goes_by_the_better_way_of_playing(tmp_path):
    class Varied(Toy):
        def reward(self, action):
            return float(self.t > 1 and action != self.actions[-2])

    env_config = {"obs": Discrete(1), "length": 20}
    config = tiny("a2c", env=Varied, env_config=env_config, evaluation_interval=1, compile=False)
    result = tfrl.train(config, run_dir=tmp_path, stop_steps=1)
    state = checkpoint.read(tmp_path / "best").state
    assert result[SCORE] == 0 and state["is_sampled"]
    assert state["score"] == result[SAMPLED_SCORE] == pytest.approx(9.5, abs=2)
