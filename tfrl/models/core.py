"""The core contract, and what cores share.

A core is a Keras layer with

    initial_state(batch_size) -> state
    call(inputs [T, B, F], is_first [T, B], state) -> (outputs [T, B, D], state)

`state` is any nest of tensors whose first axis is B. `is_first[t]` clears it before step `t`.
Acting is the same call with T = 1. `tfrl.testing.check_core` tests all of this.

A core may also have `inspect(inputs, is_first, state) -> (state, panels)`, for one step. `panels`
maps a kind ("attention" or "cells") and a title to `[B, rows]` between 0 and 1, which
`tfrl inspect` then draws instead of the state.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def pack_state(state: Any) -> tf.Tensor:
    """A state as one float32 vector a row, `[B, S]`."""
    rows = [
        tf.reshape(tf.cast(leaf, tf.float32), [-1, math.prod(leaf.shape[1:])])
        for leaf in tf.nest.flatten(state)
    ]
    return tf.concat(rows, 1)


def unpack_state(vector: tf.Tensor, like: Any) -> Any:
    """The inverse of `pack_state`. `like` is a state of any batch size."""
    leaves = tf.nest.flatten(like)
    parts = tf.split(vector, [math.prod(leaf.shape[1:]) for leaf in leaves], 1)
    shaped = [
        tf.cast(tf.reshape(part, [-1, *leaf.shape[1:]]), leaf.dtype)
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return tf.nest.pack_sequence_as(like, shaped)


def episode_steps(is_first: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    """How many rows of its episode precede each of `[T, B]`, if `before`, `[B]`, precede row 0."""
    rows = np.arange(is_first.shape[0], dtype=np.float32)
    begun = tf.transpose(is_first)[None] & (rows <= rows[:, None, None])  # [T, B, T]
    return rows[:, None] - tf.reduce_max(tf.where(begun, rows, -before[:, None]), -1)


def sinusoids(x: tf.Tensor, frequencies: np.ndarray) -> tf.Tensor:
    angles = x[..., None] * frequencies.astype(np.float32)
    return tf.concat([tf.sin(angles), tf.cos(angles)], -1)


def scan(
    step: Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]],
    inputs: tf.Tensor,
    is_first: tf.Tensor,
    state: Any,
) -> tuple[tf.Tensor, Any]:
    """Runs `step(input, state) -> (output, state)` over time, zeroing state where `is_first`."""

    def advance(now: tf.Tensor, first: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        def clear(leaf: tf.Tensor) -> tf.Tensor:
            return tf.where(tf.reshape(first, [-1] + [1] * (leaf.shape.rank - 1)), 0.0, leaf)

        return step(now, tf.nest.map_structure(clear, state))

    length = inputs.shape[0]
    if length == 1:  # Acting has no loop: that is faster, and converts to every runtime.
        output, state = advance(inputs[0], is_first[0], state)
        return output[None], state

    # A TensorArray's gradient is written a row at a time; a slice's would be a whole sequence.
    rows = tf.TensorArray(inputs.dtype, length).unstack(inputs)

    def body(t: tf.Tensor, outputs: tf.TensorArray, state: Any) -> tuple[Any, ...]:
        output, state = advance(rows.read(t), tf.gather(is_first, t), state)
        return t + 1, outputs.write(t, output), state

    start = (0, tf.TensorArray(tf.float32, length), state)
    _, outputs, state = tf.while_loop(
        lambda t, *_: t < length, body, start, maximum_iterations=length
    )
    return outputs.stack(), state
