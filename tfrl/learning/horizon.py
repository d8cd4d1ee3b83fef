"""Finds how far ahead an action matters, and weighs advantages by that.

There are three values, at three discounts, as in AMAGO (Grigsby et al. 2024). The first advantage
and the two differences between neighbours are *bands*: what an action earns now, soon and late.
Their sum is the advantage at `gamma`. A band that the action has no effect on only adds noise.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.base.schedules import value_at
from tfrl.learning.batch import Batch, Scalars, real_steps, successors, unroll
from tfrl.models.ensemble import Ensemble
from tfrl.ops import losses, returns
from tfrl.ops.compiling import Tensors
from tfrl.specs.fragment import Fragment

BANDS = "now", "soon", "late"
_FOLLOW = 0.05  # A batch's share in a band's signal.
_CHANCE = 0.25  # A signal below this is what chance would give.
_FLOOR = 0.25  # The signal that every band is given credit for.
# Keeps every action alive, so that a habit can still be broken where it is wrong. It also sets how
# often a trained policy slips, so it falls later on: some tasks need a thousand steps with no slip.
BARRIER = ((0, 0.003), (1_500_000, 0.003), (1_600_000, 0.0005))
_FEATURES = 512  # The most that `signals` reads, since its cost is cubic. The memory's come first.
_IDLE_VALUE = 0.05  # The weight of a value that no advantage rests on at present.


def _rungs(gamma: float, lam: float) -> list[tuple[float, float]]:
    """Each value's discount and lambda."""
    return [(min(gamma, 0.5), min(lam, 0.5)), (min(gamma, 0.99), lam), (gamma, 1.0)]


def with_advantages(
    model: Ensemble, fragment: Fragment, settings: Scalars, gamma: float, lam: float
) -> tuple[Batch, Tensors, Tensors]:
    """The T steps with their targets, metrics of those, and what `adapt` needs."""
    network = model.actor
    outputs: Any = unroll(model, fragment)[0]
    mask, rewards = real_steps(fragment), fragment.learned_reward[1:]
    rungs, width = _rungs(gamma, lam), fragment.width
    gammas, lams = np.repeat(np.array(rungs, "f4"), width, 0).T
    units = tf.repeat([network.reward_scale(discount) for discount, _ in rungs], width)
    # The three go side by side through one loop, which compiles in a third of the time.
    values, after = tf.concat(outputs.values, 1), successors(fragment)
    after = tf.concat([tf.where(after < 0, -1, after + i * width) for i in range(3)], 0)
    paid, terminated, ended = (
        tf.tile(x[1:], [1, 3])
        for x in (fragment.learned_reward, fragment.terminated, fragment.is_last)
    )
    advantages, sums = returns.gae(
        paid / units,
        values[:-1],
        values[1:],
        terminated,
        ended,
        gamma=gammas,
        lam=lams,
        successors=after,
    )
    targets = dict(zip(BANDS, tf.split(sums, 3, 1), strict=True))
    targets["reward"] = rewards / network.reward_scale(0.0)
    each = [(x - losses.masked_mean(x, mask)) * mask for x in tf.split(advantages * units, 3, 1)]
    bands = [each[0], each[1] - each[0], each[2] - each[1]]
    mixed = bands[0] + settings["horizon/soon"] * bands[1] + settings["horizon/late"] * bands[2]
    targets |= {"advantage": losses.standardize(mixed, mask), "value": targets["late"]}
    metrics = {
        "advantage_std": losses.moments(each[1], mask, 0.0)[1],
        "explained_variance": losses.explained_variance(
            outputs.values[1][:-1], targets["soon"], mask
        ),
    }
    policy = outputs.policy
    chosen = tf.one_hot(tf.cast(fragment.action, tf.int32), policy.choices)
    evidence = {
        "features": outputs.features[:-1, :, :_FEATURES],
        "scores": (chosen - tf.nn.softmax(policy.logits))[:-1],  # The log-probability's gradient.
        "bands": tf.stack(bands),
    }
    return Batch(fragment.map_rows(lambda x: x[:-1]), mask, targets, settings), metrics, evidence


def terms(outputs: Any, batch: Batch, actions: Any, vf_loss_coeff: float) -> Tensors:
    """All of the loss but the policy's own and the entropy's.

    Predicting the reward teaches the memory without the noise of a policy gradient.
    """
    value_loss = tf.add_n(
        [
            batch.settings[f"horizon/{band}_value"] * tf.square(values - batch.targets[band])
            for band, values in zip(BANDS, outputs.values, strict=True)
        ]
    )
    expected = tf.reduce_sum(outputs.rewards * actions.raw_features(batch.rows.action), -1)
    reward_loss = tf.square(expected - batch.targets["reward"])
    barrier = batch.settings["horizon/barrier"] * outputs.policy.surprise()
    loss = vf_loss_coeff * value_loss + reward_loss + barrier
    return {"loss": loss, "vf_loss": value_loss, "reward_loss": reward_loss}


def first_state() -> dict[str, float]:
    """Numbers for a checkpoint. Those under `horizon/` are settings of the next update."""
    state = {"horizon/soon": 0.3, "horizon/late": 0.1}
    state |= {f"horizon/{band}_value": 1 / len(BANDS) for band in BANDS}
    return state | {f"signal/{band}": 0.0 for band in BANDS}


def settings(state: dict[str, float], timesteps: int) -> dict[str, float]:
    weights = {key: x for key, x in state.items() if key.startswith("horizon/")}
    return weights | {"horizon/barrier": value_at(BARRIER, timesteps)}


def adapt(state: dict[str, float], features: Any, scores: Any, bands: Any) -> None:
    """Each band gets a share of the advantage's spread that goes with its signal. No band outweighs
    an earlier one, so the mix is that of a discount: it never prefers a later reward."""
    bands = np.asarray(bands, np.float64)
    spreads = bands.std((1, 2))
    if not (np.isfinite(spreads).all() and spreads.all() and np.isfinite(features).all()):
        return
    found = signals(features, scores, bands / spreads[:, None, None])
    for band, signal in zip(BANDS, found, strict=True):
        state[f"signal/{band}"] += _FOLLOW * (signal - state[f"signal/{band}"])
    wanted = np.array([max(state[f"signal/{x}"] - _CHANCE, 0.0) for x in BANDS])
    wanted += _FLOOR * spreads[0] / spreads
    weights = np.maximum.accumulate(wanted[::-1])[::-1].clip(None, wanted[0]) / wanted[0]
    state["horizon/soon"], state["horizon/late"] = map(float, weights[1:])
    # The values share the memory, so one that is not needed must not drown the policy's gradient.
    uses = -np.diff(weights, append=0) * bands.cumsum(0).std((1, 2))
    for band, use in zip(BANDS, uses / uses.sum(), strict=True):
        state[f"horizon/{band}_value"] = max(float(use), _IDLE_VALUE)


def signals(features: Any, scores: Any, bands: np.ndarray) -> list[float]:
    """For each band, `[T, B]`, how well different columns agree on its policy gradient.

    It is the gradient of the policy's last layer, on whitened features, so that rare situations
    count. Where actions have no effect on a band, the result has a mean of 0 and a deviation of 1.
    """
    length, width = bands.shape[1:]
    rows = np.concatenate([features, np.ones((length, width, 1), "f4")], -1)
    rows = rows.reshape(length * width, -1)
    moments = (rows.T @ rows).astype(np.float64)
    moments += 1e-3 * moments.diagonal().mean() * np.eye(len(moments))
    white = rows @ np.linalg.inv(np.linalg.cholesky(moments)).T.astype("f4")
    white = white.reshape(length, width, -1).transpose(1, 2, 0)
    scores, found = np.reshape(scores, (length, width, -1)), []
    for band in bands.astype("f4"):
        gradients = (white @ (scores * band[..., None]).swapaxes(0, 1)).reshape(width, -1)
        products = (gradients @ gradients.T).astype(np.float64)
        np.fill_diagonal(products, 0)
        found.append(float(products.sum() / np.sqrt(2 * np.square(products).sum() + 1e-300)))
    return found
