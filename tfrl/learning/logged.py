"""What the learners from logs share."""

import math

import tensorflow as tf

from tfrl.datasets.sampling import Steps
from tfrl.models.ensemble import Ensemble
from tfrl.models.network import Network


def observe(model: Ensemble, steps: Steps) -> None:
    """Sets the normalisers from all of the data."""
    data = steps.episodes
    for rows in steps.blocks():
        rewards = tf.constant(data.rewards[rows, None])
        weights = tf.ones_like(rewards)
        model.observe_inputs([leaf[rows, None] for leaf in steps.obs], rewards, weights)
        if scale := model.valuer.return_scale:
            scale.observe(rewards, data.terminated[rows, None], weights)


def keep_noise(actor: Network, least_std: float) -> None:
    """A policy that is fitted to a narrow log must still explore if it goes on online."""
    if actor.actions.continuous_size:
        actor.head.log_std.assign(tf.maximum(actor.head.log_std, math.log(least_std)))
