"""A summary of each logged step's past, from a GRU that learns to predict what follows.

It predicts the logged action, the policy's, the reward, the episode's end and the observation's
change. A second pass of the same layers does so without the memory. If that is as good on held-out
episodes, the memory is left out, since it would only make the values noisier.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.configs.models import MLPConfig
from tfrl.estimation.log import Log
from tfrl.estimation.simulation import World, pool_of
from tfrl.estimation.support import Bins
from tfrl.models.encoder import Encoder
from tfrl.models.mlp import MLP
from tfrl.models.recurrent import GRU
from tfrl.ops import weights
from tfrl.ops.compiling import Compiled, repeat
from tfrl.ops.distributions import Categorical
from tfrl.ops.losses import masked_mean
from tfrl.ops.optimizer import FlatAdam

_UNITS, _WIDTH, _ROWS, _LONGEST = 32, 64, 512, 128
_LR, _MOST_UPDATES, _PATIENCE = 3e-3, 1500, 250
# The memory counts if it lowers a loss by this much, and by so many standard errors. What only the
# logger remembers does not change what an action leads to.
_LEAST_GAINS = {"logged": math.inf, "chosen": 0.02, "reward": 0.003, "end": 0.02, "change": 0.01}
_ERRORS = 3


class Summary(NamedTuple):
    features: np.ndarray  # [N, F]
    usual: np.ndarray  # [N, action_size]: how likely the logger was to act as the policy's draw 0.
    surprise: np.ndarray  # [N]: minus the logarithm of that chance for the logged action.
    as_world: Callable[[], World]


class Rows(NamedTuple):
    """`[T, B, ...]`. `obs` has one more row."""

    obs: Any
    is_first: Any
    clock: Any
    past: Any  # The last step's action and reward.
    action: Any
    bins: Any  # Of the logged action's elements, and then of the policy's.
    outcome: Any  # The reward, and whether the episode ends.


class Predictor(keras.layers.Layer):
    def __init__(self, log: Log, bins: Bins, length: int) -> None:
        super().__init__()
        self.exists, self.encoder = bins.exists, Encoder(log.task.obs, True, MLPConfig())
        some = np.arange(min(log.size, 2**24 // log.task.obs.width + 2))
        obs = [leaf[some, None] for leaf in log.obs]
        self.encoder.update(obs, tf.ones([len(some), 1]))
        seen = self.encoder(obs).numpy()[:, 0]
        changes = np.diff(seen, axis=0)[~log.is_last[some[:-1]]]
        self.unit = (changes.std(0) if len(changes) else np.zeros_like(seen[0])) + 1e-3
        self.embed = MLP([_WIDTH] * (seen.shape[1] > _WIDTH), "relu")
        self.write, self.core = MLP([_WIDTH], "relu"), GRU(_UNITS)
        self.choices = MLP([_WIDTH], "relu", 2 * self.exists.size, "zeros")
        self.outcomes = MLP([_WIDTH, _WIDTH], "relu", 2 + seen.shape[1], "zeros")
        # Units start out keeping things for 1 to `length` steps (Tallec and Ollivier 2018).
        self.keeps = np.linspace(0, math.log(length), _UNITS)
        self.built = True

    def call(self, rows: Rows, state: tf.Tensor) -> dict[str, tf.Tensor]:
        """`losses` and `usual` are `[T, B, 2, ...]`: without the memory, and with it."""
        seen = self.encoder(rows.obs)
        now = tf.concat([self.embed(seen[:-1]), rows.clock], -1)
        memory = self.core(self.write(tf.concat([now, rows.past], -1)), rows.is_first, state)[0]
        # As if every step were an episode's first, so that both passes are equally deep.
        alone = self.write(tf.concat([now, tf.zeros_like(rows.past)], -1))
        alone = tf.reshape(alone, [1, -1, _WIDTH])
        alone = self.core(alone, tf.ones(alone.shape[:2], bool), tf.zeros([alone.shape[1], _UNITS]))
        passes = (tf.reshape(alone[0], memory.shape), 0.0), (memory, 1.0)
        x = tf.stack([tf.concat([now, x, flag + 0 * x[..., :1]], -1) for x, flag in passes], 2)

        size = len(self.exists)
        logits = tf.reshape(self.choices(x), [*x.shape[:3], 2 * size, -1])
        log_p = tf.nn.log_softmax(Categorical(logits, np.tile(self.exists, (2, 1))).logits)
        hot = tf.one_hot(rows.bins[:, :, None], self.exists.shape[1])
        usual = tf.reduce_sum(hot[..., size:, :] * log_p[..., :size, :], -1)
        guess = self.outcomes(tf.concat([x, tf.stack([rows.action] * 2, 2)], -1))
        change = tf.clip_by_value(tf.stop_gradient(seen[1:] - seen[:-1]) / self.unit, -5.0, 5.0)
        goes_on = tf.cast(rows.outcome[:, :, None, 1:] <= 0, tf.float32)
        parts = (
            *tf.split(-tf.reduce_sum(hot * log_p, -1), 2, -1),
            *tf.split(tf.square(guess[..., :2] - rows.outcome[:, :, None]), 2, -1),
            goes_on * tf.square(guess[..., 2:] - change[:, :, None]),
        )
        losses = tf.stack([tf.reduce_mean(part, -1) for part in parts], -1)
        outcome = tf.concat([guess[:, :, 1, :2], seen[:-1] + self.unit * guess[:, :, 1, 2:]], -1)
        return {"losses": losses, "usual": usual, "now": now, "memory": memory, "outcome": outcome}


def summarize(log: Log, bins: Bins, featured: Callable[..., np.ndarray], seed: int) -> Summary:
    """`featured` gives the features of actions."""
    length = min(2 ** math.ceil(math.log2(np.quantile(log.lengths, 0.9))), _LONGEST)
    width, random = _ROWS // length, np.random.default_rng([seed, 2])
    flat, grid = _rows(log, bins, featured(log.actions)), log.streams(4 * width)
    grid = np.pad(grid, [(0, -len(grid) % length), (0, 0)], constant_values=-1)
    held_from = log.starts[-math.ceil(log.count / 5)]  # A row.
    origins = np.flatnonzero(log.t[:held_from] % length == 0)

    def windows(rows: np.ndarray) -> Rows:
        more = np.concatenate([rows, rows[-1:] + 1]) % log.size
        return Rows([leaf[more] for leaf in flat.obs], *(x[rows % log.size] for x in flat[1:]))

    with weights.seeded(seed):
        model = Predictor(log, bins, length)
        model.call(tf.nest.map_structure(tf.constant, windows(grid[:1, :1])), tf.zeros([1, _UNITS]))
    model.core.bias.assign(np.r_[model.keeps, np.zeros(2 * _UNITS)])
    optimizer = FlatAdam(model, 1.0)
    run = Compiled(lambda rows, state: model.call(rows, state))

    def learn(drawn: Rows, states: tf.Tensor, masks: tf.Tensor) -> Any:
        def step(i: tf.Tensor) -> Any:
            rows = tf.nest.map_structure(lambda x: tf.gather(x, i, axis=1), drawn)
            with tf.GradientTape() as tape:
                losses = tf.reduce_sum(model.call(rows, states[i])["losses"], (-2, -1))
                loss = masked_mean(losses, tf.gather(masks, i, axis=1))
            gradient = weights.flatten(tape.gradient(loss, optimizer.weights, None, "zero"))
            return optimizer.apply(gradient, tf.constant(_LR)), ()

        return repeat(step, count)[0]

    def read() -> dict[str, np.ndarray]:
        """The model's outputs for every row."""
        found: dict[str, np.ndarray] = {}
        state = np.zeros((grid.shape[1], _UNITS), np.float32)
        for rows in np.split(grid, len(grid) // length):
            outputs = run(windows(rows), state)
            for name, tensor in ((k, x) for k, x in outputs.items() if k != "outcome"):
                whole = found.setdefault(name, np.empty((log.size, *tensor.shape[2:]), np.float32))
                whole[rows[rows >= 0]] = tensor.numpy()[rows >= 0]
            state = outputs["memory"][-1]
        return found

    compiled, best, best_at, least = Compiled(learn), dict[str, np.ndarray](), 0, math.inf
    count = int(np.clip(2**22 // (_ROWS * log.task.obs.width), 1, 25))  # Updates in a call.
    memory, done = np.zeros((log.size, _UNITS), np.float32), 0
    while done < min(_MOST_UPDATES, best_at + _PATIENCE):
        for _ in range(calls := math.ceil(max(25, log.size / 500) / count)):
            first = random.choice(origins, (count, width))
            rows = first + np.arange(length)[:, None, None]  # [T, count, B]
            compiled(windows(rows), memory[first - 1], np.float32(rows < held_from))
        found, done = read(), done + calls * count
        memory, loss = found["memory"], found["losses"][held_from:].mean(0).min(0).sum()
        if loss < least - 1e-3 or not best:
            best, best_at, least = found, done, loss

    remembers = _gains(log, best["losses"], log.episode[held_from])
    features = np.concatenate([best["now"], *[best["memory"]] * remembers], 1)
    usual, losses = (best[name][:, int(remembers)] for name in ("usual", "losses"))
    as_world = functools.partial(_as_world, model, flat, memory, log, featured)
    return Summary(features, usual, losses[:, 0] * log.task.action_size, as_world)


def _as_world(
    model: Predictor, flat: Rows, memory: np.ndarray, log: Log, featured: Callable[..., np.ndarray]
) -> World:
    def one_step(rows: np.ndarray) -> Rows:
        obs = [np.stack([leaf[rows]] * 2) for leaf in flat.obs]
        return Rows(obs, *(x[rows][None] for x in flat[1:]))

    def predict(rows: Rows, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = model.call(rows, state)
        return outputs["outcome"][0], outputs["memory"][0]

    def go_on(rows: np.ndarray, t: int, actions: np.ndarray, state: Any) -> tuple[Any, Any, Any]:
        step, action = one_step(rows), featured(actions)[None]
        hidden, last = state or (np.zeros((len(rows), _UNITS), np.float32), 0 * action)
        past = np.concatenate([last, step.past[..., -1:]], -1)
        clock = np.broadcast_to(flat.clock[longest + t], step.clock.shape)
        outcome, hidden = run(step._replace(clock=clock, past=past, action=action), hidden)
        return outcome.numpy(), hidden.numpy(), (hidden, action)

    run, longest = Compiled(predict, xla=False), log.starts[log.lengths.argmax()]
    blocks = np.array_split(pool := pool_of(log), math.ceil(len(pool) / (4 * _ROWS)))
    given = (tf.nest.map_structure(tf.constant, (one_step(x), memory[x - 1])) for x in blocks)
    return World(np.concatenate([predict(*x)[0] for x in given]), memory[pool], go_on)


def _gains(log: Log, losses: np.ndarray, held_from: int) -> bool:
    """Whether the memory lowers any one loss on the episodes from `held_from` on."""
    gains = log.totals(losses[:, 0] - losses[:, 1])[held_from:] / log.lengths.mean()
    error = gains.std(0) / math.sqrt(max(len(gains) - 1, 1))
    return bool((gains.mean(0) > np.maximum([*_LEAST_GAINS.values()], _ERRORS * error)).any())


def _rows(log: Log, bins: Bins, taken: np.ndarray) -> Rows:
    """As `[N, ...]`."""

    def standard(x: np.ndarray) -> np.ndarray:
        return np.clip((x - x.mean()) / (x.std() or 1.0), -10, 10)

    def floats(*columns: Sequence[Any] | np.ndarray) -> np.ndarray:
        return np.column_stack(columns).astype(np.float32)

    # A value changes most sharply just before the time limit.
    left, paid = log.t.max() - log.t, standard(log.rewards)
    clock = floats(log.t == 0, standard(left), *(np.exp(-left / x) for x in (1, 4, 16)))
    both = np.hstack([bins.logged, bins.chosen]).astype(np.int32)
    outcome = floats(paid, 2 * log.is_last)
    return Rows(log.obs, log.t == 0, clock, log.before(floats(taken, paid)), taken, both, outcome)
