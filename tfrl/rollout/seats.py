"""One policy's agents in all of a worker's environments. Each seat fills a column of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrl.envs.games import Turn
from tfrl.models.actor import Actor
from tfrl.ops.compiling import Compiled
from tfrl.rollout.samplers import act_on, require_finite
from tfrl.rollout.spec import WorkerSpec
from tfrl.specs.fragment import Fragment


class Seats:
    """A seat gets a row only on its agent's turns, so no row and no step of a memory is idle."""

    def __init__(
        self, actor: Actor, count: int, spec: WorkerSpec, random: np.random.Generator
    ) -> None:
        self.task, self._actor, self._spec, self._random = actor.task.full, actor, spec, random
        self._rows = Fragment.zeros(self.task, spec.fragment_length + 1, count, actor.state_size)
        self._states, self._at = actor.initial_state(count), np.full(count, -1)
        self._width = 0  # Of the compiled `_act`.
        self.filled: list[Fragment] = []  # Single columns, in order of time.

    def add(self, seat: int, turn: Turn, obs: Any) -> None:
        rows, t = self._rows, self._at[seat] + 1
        leaves = self.task.obs.flatten(obs)
        for column, leaf in zip(rows.obs, leaves, strict=True):
            column[t, seat] = leaf
        if turn.is_last:  # The others are checked together, as they are acted on.
            self.task.check([leaf[None] for leaf in leaves], np.zeros(1, bool))
        rows.reward[t, seat], rows.terminated[t, seat] = turn.reward, turn.terminated
        rows.is_first[t, seat], rows.is_last[t, seat] = turn.is_first, turn.is_last
        rows.action[t, seat], rows.log_prob[t, seat], rows.mask[t, seat] = 0, 0, not turn.is_last
        self._at[seat] = t % self._spec.fragment_length
        if t == self._spec.fragment_length:
            self.filled.append(rows.columns([seat]))
            rows.map_rows(lambda x: np.copyto(x[0, seat : seat + 1], x[t, seat : seat + 1]))
            rows.state[seat] = self._states[seat]

    def end(self, seat: int) -> None:
        """Makes the newest row, which has not been acted on, its episode's last."""
        now = self._at[seat], seat
        self._rows.is_last[now], self._rows.mask[now] = True, False

    def act(self, seats: Sequence[int], may_wait: bool) -> list[Any]:
        """Each seat's action on its newest row."""
        rows, spec, count = self._rows, self._spec, len(seats)
        if count > self._width:  # Compiled again only when more act at once than ever before.
            self._width = min(max(count, 2 * self._width, spec.num_envs), rows.width)
            act = functools.partial(act_on, self._actor)
            self._act = Compiled(act, compile=spec.compile, xla=spec.xla)
        which = np.resize(seats, self._width)
        now = self._at[which], which
        obs = [column[now] for column in rows.obs]
        self.task.check(obs, may_wait=may_wait)
        signals = self._random.random((self._width, 2 + self._actor.noise_size), np.float32)
        signals[:, 0], signals[:, 1] = rows.reward[now], rows.is_first[now]
        outputs = self._act(self._states[which], signals, *obs)
        state, chosen, *leaves = (x.numpy()[:count] for x in outputs)
        now, chosen = (now[0][:count], which[:count]), require_finite(chosen)
        self._states[now[1]], rows.log_prob[now], rows.action[now] = (
            state,
            chosen[:, 0],
            chosen[:, 1:],
        )
        return self.task.action.members(leaves)
