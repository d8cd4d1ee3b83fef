"""Fitted Q evaluation (Le et al. 2019) of an undiscounted return, cross-fitted and debiased.

A network learns the policy's values on half of the episodes. Its errors on the other half are then
added back, each weighted by how much more often than the log the policy would take that step
(Kallus and Uehara 2020). So the estimate is a mean over episodes, whose spread includes the fit's
error. The weights are those that cancel any error which is linear in the network's own features.
"""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.estimation.log import Log
from tfrl.models.twin_q import layer_norm
from tfrl.ops import weights
from tfrl.ops.compiling import Compiled, repeat
from tfrl.ops.optimizer import FlatAdam

_SPLITS = 2  # Into halves, each with a network of its own.
_WIDTH, _BATCH, _LR, _CALL = 128, 128, 2e-3, 100
_BLOCK = 4096  # Rows whose features are held at a time.
_RIDGE = 0.01  # Pulls the weights towards 1.
_FAINT = 0.1  # The mean square under which a mix of the features counts for little.


class Fit(NamedTuple):
    """Each is `[splits, N]`, and from the network that did not learn on that row."""

    q: np.ndarray  # Of the logged action.
    value: np.ndarray  # Of the policy's.
    weights: np.ndarray


class Networks(keras.layers.Layer):
    """Several, which take `[count, rows, inputs]` in one product."""

    def __init__(self, count: int, inputs: int) -> None:
        super().__init__()
        self.kernels, self.biases = [], []
        for size, width in (inputs, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 1):
            start = keras.initializers.RandomNormal(0.0, size**-0.5 * (width > 1))
            self.kernels.append(self.add_weight((count, size, width), start))
            self.biases.append(self.add_weight((count, 1, width), "zeros"))
        self.built = True

    def call(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The values, and the features of both hidden layers after a constant one."""
        features = [tf.ones_like(x[..., :1])]
        for kernel, bias in zip(self.kernels[:-1], self.biases[:-1], strict=True):
            features.append(x := tf.nn.relu(layer_norm(x @ kernel + bias)))
        return (x @ self.kernels[-1] + self.biases[-1])[..., 0], tf.concat(features, -1)


def fit(log: Log, states: np.ndarray, taken: np.ndarray, chosen: np.ndarray, seed: int) -> Fit:
    """`taken` is the logged actions' features, and `chosen` those of the policy's draws."""
    random = np.random.default_rng([seed, 3])
    # Values are learned relative to the log's own at that step, which is often most of them.
    to_go = log.returns[log.episode] - log.so_far(log.rewards) + log.rewards
    level = (np.bincount(log.t, to_go) / np.bincount(log.t))[log.t]
    unit = (to_go - level).std() or 1.0
    rewards = (log.rewards + log.after(level) - level) / unit
    # No value is beyond the extremes of the rewards, times the most or the fewest steps left.
    left = np.stack([log.t.max() - log.t + 1, log.lengths.min() - log.t]).clip(1)
    reach = np.concatenate([left * log.rewards.min(), left * log.rewards.max()])
    bounds = (np.stack([reach.min(0), reach.max(0)], 1) - level[:, None]) / unit
    halves = np.array([random.permutation(log.count) % 2 == 0 for _ in range(_SPLITS)])
    is_trained = np.concatenate([halves, ~halves])[:, log.episode]
    with weights.seeded(seed):
        networks = Networks(len(is_trained), states.shape[1] + taken.shape[1])
    _train(networks, log, (states, taken, chosen, rewards, bounds), is_trained, random)
    q, value, shares = _read(networks, log, states, taken, chosen)

    def held_out(each: np.ndarray) -> np.ndarray:
        return np.where(is_trained[:_SPLITS], each[_SPLITS:], each[:_SPLITS])

    return Fit(level + unit * held_out(q), level + unit * held_out(value), held_out(shares))


def by_episode(log: Log, found: Fit) -> np.ndarray:
    """`[splits, episodes]`, whose mean is the estimate."""
    return found.value[:, log.starts] + log.totals((found.weights * errors(log, found)).T).T


def errors(log: Log, found: Fit) -> np.ndarray:
    return log.rewards + log.after(found.value.T).T - found.q


def effective_episodes(log: Log, shares: np.ndarray) -> float:
    """Kish's number, of the episodes' weights or of the steps', whichever is less. An episode's
    steps count as the root of their number, since their errors are partly independent."""
    of_episodes = np.sqrt(log.totals(np.square(shares)))
    kish = [max(x.sum(), 0) ** 2 / np.square(x).sum() for x in (of_episodes, shares)]
    return float(min(kish[0], kish[1] / np.sqrt(log.lengths.mean())))


def _train(
    networks: Networks, log: Log, data: Any, is_trained: np.ndarray, random: np.random.Generator
) -> None:
    optimizer = FlatAdam(networks, None)
    states, taken, chosen, rewards, bounds = data

    def learn(now: Any, later: Any, paid: Any, ends: Any, lr: Any) -> Any:
        def step(i: tf.Tensor) -> Any:
            target = paid[i] + tf.clip_by_value(
                networks.call(later[i])[0], *tf.unstack(ends[i], axis=-1)
            )
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(networks.call(now[i])[0] - target))
            return optimizer.apply(weights.flatten(tape.gradient(loss, optimizer.weights)), lr), ()

        return repeat(step, _CALL)[0]

    compiled, own = Compiled(learn), [np.flatnonzero(each) for each in is_trained]
    # A value takes about a hundred updates to move back one step.
    updates = np.clip(
        max(100 * np.quantile(log.lengths, 0.9), log.size / 40),
        300,
        16_000,
    )
    for lr in np.linspace(_LR, 0, round(updates / _CALL), endpoint=False, dtype=np.float32):
        rows = np.stack([random.choice(each, (_CALL, _BATCH)) for each in own], 1)
        after, draw = (rows + 1) % log.size, random.integers(chosen.shape[1], size=rows.shape)
        now = np.concatenate([states[rows], taken[rows]], -1)
        later = np.concatenate([states[after], chosen[after, draw]], -1)
        ends = bounds[after] * ~log.is_last[rows, None]
        compiled(now, later, np.float32(rewards[rows]), np.float32(ends), lr)


def _read(
    networks: Networks, log: Log, states: np.ndarray, taken: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each network's Q, value and weight at every row."""
    count = networks.biases[0].shape[0]
    run = Compiled(lambda x: networks.call(tf.tile(x[None], [count, 1, 1])), xla=False)
    blocks = np.array_split(np.arange(log.size), -(-log.size // _BLOCK))

    def at(rows: np.ndarray, actions: np.ndarray) -> list[np.ndarray]:
        """Values and features, as the mean over the draws of `[rows, D, F]` actions."""
        padding = (0, len(blocks[0]) - len(rows)), (0, 0)
        each = (run(np.pad(np.hstack([states[rows], x]), padding)) for x in actions.swapaxes(0, 1))
        return [np.mean(parts, 0)[:, : len(rows)] for parts in zip(*each, strict=True)]

    q, value, shares = np.zeros((3, count, log.size))
    size = 2 * _WIDTH + 1
    (spread, flow), lack = np.zeros((2, count, size, size)), np.zeros((count, size))
    for rows in blocks:
        after = (rows + 1) % log.size
        q[:, rows], own = at(rows, taken[rows, None])
        value[:, after], next_ones = at(after, chosen[after])
        lack += (next_ones.sum(1, dtype=float) - own.sum(1, dtype=float)) / log.size
        own, next_ones = own.astype(float), next_ones * ~log.is_last[rows, None]
        spread += own.mT @ own / log.size
        flow += (own - next_ones).mT @ own / log.size
    # The longer an episode, the larger the error of a value that a small imbalance lets through.
    factors = _balancing(spread, flow, lack[..., None], _RIDGE / log.size / log.lengths.mean())
    for rows in blocks:
        shares[:, rows] = 1 + (at(rows, taken[rows, None])[1] @ factors)[..., 0]
    return q, value, shares


def _balancing(spread: np.ndarray, flow: np.ndarray, lack: np.ndarray, ridge: float) -> np.ndarray:
    """Factors on the features, for weights under which as much of each feature enters the policy's
    steps as leaves the logged ones. With weights of 1, the mean of each falls short by `lack`."""
    sizes, axes = np.linalg.eigh(spread)
    whiten = axes / np.sqrt(np.maximum(sizes[:, None], 0) + _FAINT)
    flow, lack = whiten.mT @ flow @ whiten, whiten.mT @ lack
    return whiten @ np.linalg.solve(flow.mT @ flow + ridge * np.eye(flow.shape[1]), flow.mT @ lack)
