"""What the learners from logs share."""

import math

import tensorflow as tf

from tfrl.datasets.sampling import Steps
from tfrl.models.ensemble import Ensemble
from tfrl.models.network import Network


def observe(model: Ensemble, steps: Steps) -> None:
    """Sets the normalisers from all of the data."""
    for rows in steps.blocks():
        rewards = tf.constant(steps.episodes.rewards[rows, None])
        obs = [leaf[rows, None] for leaf in steps.obs]
        model.observe_inputs(obs, rewards, tf.ones_like(rewards))
    observe_returns(model, steps)


def observe_returns(model: Ensemble, steps: Steps) -> None:
    """Sets the values' unit anew."""
    if scale := model.valuer.return_scale:
        scale.count.assign(0.0)
        for rows in steps.blocks():
            rewards = tf.constant(steps.episodes.rewards[rows, None])
            scale.observe(rewards, steps.episodes.terminated[rows, None], tf.ones_like(rewards))


def keep_noise(actor: Network, least_std: float) -> None:
    """A policy that is fitted to a narrow log must still explore if it goes on online."""
    if actor.actions.continuous_size:
        actor.head.log_std.assign(tf.maximum(actor.head.log_std, math.log(least_std)))
