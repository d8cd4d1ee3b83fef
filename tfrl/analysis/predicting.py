"""Whether the past says something about what follows that the present observation does not.

Three small networks learn to predict the reward and the change of the observation: from the present
step, from the last few too, and from the whole episode. They are scored on other episodes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

RECENT = 4  # Steps.
_WIDTH, _BATCH, _STEPS = 64, 128, 2000
_HELD_OUT = 4  # One part in so many.


class Steps(NamedTuple):
    obs: np.ndarray  # [N + 1, F]
    actions: np.ndarray  # [N, A]
    rewards: np.ndarray


class Errors(NamedTuple):
    """For the reward and then each element of the observation, the share of variance left over."""

    present: np.ndarray
    recent: np.ndarray
    whole: np.ndarray


def errors(episodes: Sequence[Steps]) -> Errors:
    parts = [np.concatenate(x) for x in zip(*map(_rows, episodes), strict=True)]
    *inputs, targets = ((x - x.mean(0)) / (x.std(0) + 1e-8) for x in parts)
    lengths = [len(episode.rewards) for episode in episodes]
    # Neighbouring steps are alike, so whole episodes are held out, or else long stretches.
    blocks = np.repeat(np.arange(len(lengths)), lengths)
    blocks = blocks if len(lengths) >= 4 * _HELD_OUT else np.arange(len(blocks)) // 100
    is_held = blocks % _HELD_OUT == 1
    x = np.concatenate(inputs, 1).clip(-10, 10).astype("f4")
    kinds = np.repeat(np.arange(3), [part.shape[1] for part in inputs])
    visible = (kinds <= np.arange(3)[:, None]).astype("f4")  # [3, inputs]
    predicted = _fit(x[~is_held], targets[~is_held].astype("f4"), visible, x[is_held])
    missed = np.square(predicted - targets[is_held])
    # A few rare events, such as collisions, would otherwise decide.
    return Errors(*np.minimum(missed, 100).mean(1))


def _rows(episode: Steps) -> tuple[np.ndarray, ...]:
    obs, actions, length = episode.obs[:-1], episode.actions, len(episode.rewards)
    steps = np.arange(length)[:, None]
    recent = []
    for lag in range(1, RECENT + 1):
        then, exists = np.maximum(steps[:, 0] - lag, 0), steps >= lag
        recent += [(obs[then + exists[:, 0]] - obs[then]), actions[then] * exists, exists]
    means = [np.cumsum(x, 0) / (steps + 1) for x in (obs, actions)]
    whole = [np.broadcast_to(obs[0], obs.shape), *means]
    targets = [episode.rewards[:, None], np.diff(episode.obs, axis=0)]
    return tuple(
        np.concatenate(x, 1, dtype=float) for x in ([obs, actions], recent, whole, targets)
    )


def _fit(x: np.ndarray, y: np.ndarray, visible: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """`[3, N, targets]` for `asked`. The three networks differ only in the inputs that they see."""
    # A small first layer, so that an input of no use stays unused.
    scales, widths = [0.3 * visible[0].sum() ** -0.5, _WIDTH**-0.5, 0], [_WIDTH, _WIDTH, y.shape[1]]
    layers = [
        keras.layers.EinsumDense(
            "nki,kio->nko",
            (3, width),
            "relu" if scale else None,
            "ko",
            keras.initializers.RandomNormal(stddev=scale, seed=seed),
        )
        for seed, (scale, width) in enumerate(zip(scales, widths, strict=True))
    ]
    model = keras.Sequential([keras.layers.Lambda(lambda rows: rows[:, None] * visible), *layers])
    rate = keras.optimizers.schedules.PolynomialDecay(6e-3, _STEPS, 0.0)
    optimizer = keras.optimizers.Adam(rate, 0.0, 0.99, 1e-12, weight_decay=0.1)  # So RMSprop.
    model.compile(optimizer, "mse", steps_per_execution=_STEPS, jit_compile=True)
    order = np.random.default_rng(0).integers(len(x), size=(_STEPS, _BATCH))
    batches = tf.data.Dataset.from_tensor_slices(order)
    batches = batches.map(lambda i: (tf.gather(x, i), tf.gather(y, i)[:, None]))
    model.fit(batches, shuffle=False, verbose=0)
    return model(asked).numpy().swapaxes(0, 1)
