"""Each task is learned with a memory, and not by the same settings without one."""

import pytest
from gymnasium.spaces import Discrete

import tfrl
from tests.helpers import CART_POLE, Toy
from tfrl.configs.plain import CONFIGS

pytestmark = pytest.mark.slow


def recall(name, model, steps):
    model = {"name": model} | ({} if model == "mlp" else {"use_prev_action": False})
    config = CONFIGS[name](env="tfrl/Recall-v0", model=model, num_workers=0, seed=0, xla=False)
    return tfrl.train(config, stop_return=0.8, stop_steps=steps)


@pytest.mark.thorough_except("a2c-gtrxl", "impala-gtrxl")
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("ppo", "dnc"),
        pytest.param("pg", "gru", marks=pytest.mark.thorough),
        ("a2c", "gtrxl"),
        ("a3c", "lstm"),
        ("impala", "gtrxl"),
        pytest.param("dqn", "lstm", marks=pytest.mark.thorough),
        ("apex", "gtrxl"),
        pytest.param("sac", "gru", marks=pytest.mark.thorough),
    ],
)
def test_recall_is_learned_with_a_memory(name, model):
    learned = recall(name, model, 100_000)
    assert learned["episode_reward_mean"] >= 0.8


def test_recall_is_not_learned_without_a_memory():
    assert recall("ppo", "mlp", 30_000)["episode_reward_mean"] < 0.45


def test_the_main_job_and_its_control(tmp_path):
    config = tfrl.PPOConfig(env=CART_POLE, model="gtrxl", seed=0)
    result = tfrl.train(config, stop_return=150, stop_steps=100_000, export_dir=tmp_path)
    assert result["episode_reward_mean"] >= 150
    assert tfrl.evaluate(tmp_path, episodes=10, seed=0)["episode_reward_mean"] >= 150
    control = tfrl.train(config.replace(model="mlp"), stop_return=100, stop_steps=60_000)
    assert control["episode_reward_mean"] < 100


def test_the_defaults_single_out_one_distant_step():
    class Repeat(Toy):
        """Pays for naming the observation of 20 steps ago."""

        def observe(self):
            self.seen = [*(self.seen if self.t else []), super().observe()]
            return self.seen[-1]

        def reward(self, action):
            return float(self.t > 20 and action == self.seen[-22]) / 20  # The last is new.

    space = {"obs": Discrete(4), "action": Discrete(4), "length": 40}
    config = tfrl.PPOConfig(env=Repeat, env_config=space, model="lru", seed=0, xla=False)
    learned = tfrl.train(config, stop_return=0.7, stop_steps=100_000)
    assert learned["episode_reward_mean"] >= 0.7
    control = tfrl.train(config.replace(model="mlp", num_epochs=2), stop_steps=20_000)
    assert control["episode_reward_mean"] < 0.35
