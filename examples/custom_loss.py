"""PPO with a changed loss.

python examples/custom_loss.py
tfrl train --env=CartPole-v1 --set=learner=examples.custom_loss:HuberPPO --stop_return=150
"""

import tensorflow as tf

import tfrl
from tfrl.algos.ppo import PPOLearner


class HuberPPO(PPOLearner):
    """Fits the value with a Huber loss instead of a squared one."""

    def loss(self, outputs, batch):
        """Every term is [T, B]. `loss` is minimised, and each is reported as learner/<name>."""
        terms = super().loss(outputs, batch)
        error = tf.abs(outputs.value - batch.targets["value"])
        huber = tf.where(error < 0.1, error * error, 0.2 * error - 0.01)
        terms["loss"] += self.config.vf_loss_coeff * (huber - terms["vf_loss"])
        return terms | {"huber": huber}


if __name__ == "__main__":
    config = tfrl.PPOConfig(env="CartPole-v1", learner=HuberPPO, num_workers=2)
    result = tfrl.train(config, stop_return=150, stop_steps=200_000, export_dir="serving/huber")
    print(result["episode_reward_mean"], result["learner/huber"])
