"""Each task is learned with a memory, and not by the same settings without one."""

import pytest

import tfrl
from tests.helpers import CART_POLE
from tfrl.configs.plain import CONFIGS

pytestmark = pytest.mark.slow


def recall(name, model, steps):
    model = {"name": model} | ({} if model == "mlp" else {"use_prev_action": False})
    config = CONFIGS[name](env="tfrl/Recall-v0", model=model, num_workers=0, seed=0, xla=False)
    return tfrl.train(config, stop_return=0.8, stop_steps=steps)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("ppo", "dnc"),
        ("pg", "gru"),
        ("a2c", "gtrxl"),
        ("a3c", "lstm"),
        ("impala", "gtrxl"),
        ("dqn", "lstm"),
        ("apex", "gtrxl"),
    ],
)
def test_recall_needs_a_memory_and_is_learned_with_one(name, model):
    learned = recall(name, model, 100_000)
    assert learned["episode_reward_mean"] >= 0.8
    assert recall(name, "mlp", learned["timesteps_total"])["episode_reward_mean"] < 0.45


def test_the_main_job_and_its_control(tmp_path):
    config = tfrl.PPOConfig(env=CART_POLE, model="gtrxl", seed=0)
    result = tfrl.train(config, stop_return=150, stop_steps=100_000, export_dir=tmp_path)
    assert result["episode_reward_mean"] >= 150
    assert tfrl.evaluate(tmp_path, episodes=10, seed=0)["episode_reward_mean"] >= 150
    control = tfrl.train(config.replace(model="mlp", xla=False), stop_return=100, stop_steps=60_000)
    assert control["episode_reward_mean"] < 100
