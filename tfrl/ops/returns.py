"""Value targets and advantages.

Every argument is `[T, B]`. Row `t` is the step taken from `s_t`, and `next_values[t]` is the value
of its true successor: on a truncated row, of the episode's final observation. `terminated` stops
bootstrapping; `truncated` only keeps later rows out. No result carries a gradient.

`successors`, `[B]`, gives for each column the column that continues it in time, or -1. Sums then
run on through that column instead of stopping at row T.
"""

from typing import Any

import tensorflow as tf


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    *,
    gamma: Any,
    lam: Any,
    successors: Any = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes generalised advantage estimates (Schulman et al. 2016).

    Args:
      rewards: `[T, B]`, the reward for each step's action.
      values: `[T, B]`, the value of each step's observation.
      next_values: `[T, B]`, the value of the observation that followed, even after a truncation.
      terminated: `[T, B]`, true where an episode terminated, which stops bootstrapping.
      truncated: `[T, B]`, true where an episode was cut off.
      gamma: The discount factor: a number, or one for each sequence.
      lam: GAE's lambda, in the same form.
      successors: `[B]`, the index of the sequence that continues each one in time, or -1.

    Returns:
      The advantages and the value targets, each `[T, B]` and without a gradient.

    Raises:
      ValueError: The arrays are not all `[T, B]`.
    """
    (rewards, values, next_values), terminated, ended = _checked(
        (rewards, values, next_values), terminated, truncated
    )
    errors = rewards + gamma * tf.where(terminated, 0.0, next_values) - values
    decays = tf.where(ended, 0.0, tf.cast(gamma * lam, tf.float32))
    advantages = _sum_backwards(errors, decays, successors)
    return advantages, advantages + values


def vtrace(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    log_rhos: Any,
    *,
    gamma: float,
    lam: float = 1.0,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes V-trace targets (Espeholt et al. 2018). The first five arguments are as in `gae`.

    Args:
      log_rhos: `[T, B]`, the log importance ratios, log pi(a) - log mu(a).
      gamma: The discount factor.
      lam: Below 1, an advantage looks ahead to a mix of the next target and the next value, so
        that on-policy it equals GAE's.
      clip_rho: The upper limit on the importance weight of a TD error.
      clip_c: The upper limit on the importance weight of a trace.
      clip_pg_rho: The upper limit on the importance weight of an advantage.

    Returns:
      The value targets and the advantages, each `[T, B]`. This is the reverse of `gae`'s order.

    Raises:
      ValueError: The arrays are not all `[T, B]`.
    """
    (rewards, values, next_values, log_rhos), terminated, ended = _checked(
        (rewards, values, next_values, log_rhos), terminated, truncated
    )
    rhos = tf.exp(log_rhos)
    errors = rewards + gamma * tf.where(terminated, 0.0, next_values) - values
    decay = tf.where(ended, 0.0, tf.cast(gamma * lam, tf.float32))
    gaps = _sum_backwards(tf.minimum(rhos, clip_rho) * errors, decay * tf.minimum(rhos, clip_c))
    advantages = tf.minimum(rhos, clip_pg_rho) * (errors + decay * _next(gaps))
    return values + gaps, advantages


def n_step(
    rewards: Any, next_values: Any, terminated: Any, truncated: Any, *, gamma: float, n: int
) -> tf.Tensor:
    """Up to `n` rewards and then a value. A window that ends early is discounted by its length."""
    (rewards, next_values), terminated, ended = _checked(
        (rewards, next_values), terminated, truncated
    )
    one_step = rewards + gamma * tf.where(terminated, 0.0, next_values)
    stops = ended | _next(tf.zeros_like(ended), True)
    targets = one_step
    for _ in range(min(n, rewards.shape[0] or n) - 1):
        targets = tf.where(stops, one_step, rewards + gamma * _next(targets))
    return targets


def _checked(
    numbers: tuple[Any, ...], terminated: Any, truncated: Any
) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
    floats = [tf.stop_gradient(tf.cast(x, tf.float32)) for x in numbers]
    terminated, truncated = tf.cast(terminated, tf.bool), tf.cast(truncated, tf.bool)
    shapes = [x.shape for x in (*floats, terminated, truncated)]
    if not all(s.rank == 2 and s.is_compatible_with(shapes[0]) for s in shapes):
        # [T, B, 1] would broadcast silently.
        raise ValueError(f"Every argument must be [T, B], but their shapes are {shapes}.")
    return floats, terminated, terminated | truncated


def _next(rows: tf.Tensor, fill: Any = 0) -> tf.Tensor:
    """Row `t + 1` in place `t`."""
    return tf.concat([rows[1:], tf.fill(tf.shape(rows[:1]), tf.cast(fill, rows.dtype))], 0)


def _sum_backwards(terms: tf.Tensor, decays: tf.Tensor, successors: Any = None) -> tf.Tensor:
    """x[t] = terms[t] + decays[t] * x[t + 1]."""
    sums = tf.scan(
        lambda later, row: row[0] + row[1] * later,
        (terms, decays),
        tf.zeros_like(terms[0]),
        reverse=True,
    )
    if successors is None:
        return sums
    # How much of its successor's first sum reaches each row.
    reach = tf.math.cumprod(decays, reverse=True) * tf.cast(successors >= 0, tf.float32)
    first, factor, ahead = sums[0], reach[0], tf.maximum(successors, 0)
    for _ in range((terms.shape[1] - 1).bit_length()):  # Each pass doubles the columns covered.
        first += factor * tf.gather(first, ahead)
        factor, ahead = factor * tf.gather(factor, ahead), tf.gather(ahead, ahead)
    return sums + reach * tf.gather(first, tf.maximum(successors, 0))
