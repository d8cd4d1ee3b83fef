"""Losses as pure functions. Each maps `[T, B]` to `[T, B]`, so that the caller can mask it."""

import tensorflow as tf


def clipped_surrogate(
    ratio: tf.Tensor, advantages: tf.Tensor, clip: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """PPO's policy loss (Schulman et al. 2017, eq. 7, negated), and 1 where it clipped."""
    bounded = tf.clip_by_value(ratio, 1 - clip, 1 + clip)
    loss = -tf.minimum(ratio * advantages, bounded * advantages)
    return loss, tf.cast(ratio != bounded, tf.float32)


def ratio_and_kl(log_prob: tf.Tensor, old_log_prob: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The probability ratio, and an unbiased estimate of KL(old, new) that is never negative."""
    log_ratio = tf.clip_by_value(log_prob - old_log_prob, -20.0, 20.0)  # Keeps the ratio finite.
    ratio = tf.exp(log_ratio)
    return ratio, ratio - 1 - log_ratio


def actor_critic(
    policy_loss: tf.Tensor,
    value_error: tf.Tensor,
    entropy: tf.Tensor,
    *,
    vf_loss_coeff: float,
    entropy_coeff: tf.Tensor,
) -> dict[str, tf.Tensor]:
    """Adds the value's squared error and the entropy bonus to a policy loss, and names each."""
    vf_loss = tf.square(value_error)
    loss = policy_loss + vf_loss_coeff * vf_loss - entropy_coeff * entropy
    return {"loss": loss, "policy_loss": policy_loss, "vf_loss": vf_loss, "entropy": entropy}


def huber(size: tf.Tensor) -> tf.Tensor:
    """Of an absolute error: quadratic below 1, and linear above."""
    return tf.where(size < 1, 0.5 * size * size, size - 0.5)


def masked_mean(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(mask > 0, x, 0.0)) / tf.maximum(tf.reduce_sum(mask), 1.0)


def masked_means(terms: dict[str, tf.Tensor], mask: tf.Tensor) -> dict[str, tf.Tensor]:
    """In one reduction, since each would be three kernels."""
    stacked = tf.stack([tf.broadcast_to(term, mask.shape) for term in terms.values()])
    sums = tf.reduce_sum(tf.where(mask > 0, stacked, 0.0), (1, 2))
    return dict(zip(terms, tf.unstack(sums / tf.maximum(tf.reduce_sum(mask), 1.0)), strict=True))


def moments(x: tf.Tensor, mask: tf.Tensor, epsilon: float = 1e-8) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean, and a standard deviation that is safe to divide by."""
    unit = tf.where(tf.reduce_max(tf.abs(x)) > 1e15, 2.0**70, 1.0)  # Keeps the squares finite.
    mean = masked_mean(x / unit, mask)
    return mean * unit, tf.sqrt(masked_mean(tf.square(x / unit - mean), mask)) * unit + epsilon


def explained_variance(values: tf.Tensor, targets: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """1 for a perfect value, 0 for one no better than a constant or where no target differs."""
    unexplained, total = (moments(x, mask, 0.0)[1] for x in (targets - values, targets))
    return tf.where(total > 0, 1 - tf.square(unexplained / total), 0.0)
