"""The memories that only a learner has. Workers lack them, so they are carried along here."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.models.ensemble import Ensemble
from tfrl.specs.fragment import Fragment


class Memories:
    def __init__(self, model: Ensemble, envs: int, compiled: Callable[..., Any]) -> None:
        def advance(x: Fragment) -> tf.Tensor:
            _, states = model.unroll_others((x.obs, x.reward, x.is_first, x.action), x.state)
            return tf.concat(states, 1)

        self.states = np.zeros([envs, model.state_size - model.actor.state_size], np.float32)
        self._advance = compiled(advance)

    def joined(self, fragment: Fragment) -> Fragment:
        """`fragment` with their state before each column, after the actor's."""
        count, size = self.states.shape
        if not (count and size):
            return fragment
        ids, left = fragment.env_id % count, np.arange(fragment.width)
        fragment = fragment._replace(state=np.pad(fragment.state, [(0, 0), (0, size)]))
        while len(left):  # Each pass takes every environment's earliest column that is left.
            _, firsts = np.unique(ids[left], return_index=True)
            columns, left = left[firsts], np.delete(left, firsts)
            fragment.state[columns, -size:] = self.states[ids[columns]]
            padded = np.resize(columns, min(count, fragment.width))  # One shape.
            rows = fragment.columns(padded).map_rows(lambda x: x[:-1])
            self.states[ids[columns]] = self._advance(rows).numpy()[: len(columns)]
        return fragment
