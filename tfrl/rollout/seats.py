"""Sampling games. Each agent has a seat, which fills a column of its own."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.configs.common import OnlineConfig
from tfrl.envs.tables import GameBatch, Move, Row
from tfrl.models.actor import Actor
from tfrl.ops.compiling import Compiled
from tfrl.ops.weights import prefixed
from tfrl.rollout.samplers import Filled, Sampler, act_on, require_finite
from tfrl.rollout.spec import Sample
from tfrl.specs.fragment import Fragment

_AGAINST_THE_PAST = 0.5  # The share of self-play's games. In the rest, both sides are the learner.


class Seats:
    """One policy's agents in all of a worker's games.

    A column gets a row only on its agent's turns, so no row and no step of a memory is idle.
    """

    def __init__(self, actor: Actor, count: int, sampler: Sampler) -> None:
        self._task, self._actor, self._sampler = actor.task.full, actor, sampler
        self._length = sampler.config.rollout_fragment_length
        self._rows = Fragment.zeros(self._task, self._length + 1, count, actor.state_size)
        self._states, self._at = actor.initial_state(count), np.full(count, -1)
        self._noise = np.zeros((count, actor.noise_size), np.float32)  # Of each one's last action.
        self._width = np.zeros((), int)  # It grows when more act at once than ever before.
        self._act: dict[int, Compiled] = {}
        self.filled: list[Fragment] = []  # Single columns, in order of time.

    def add(self, column: int, row: Row) -> None:
        rows, t = self._rows, self._at[column] + 1
        now = t, column
        for array, leaf in zip(rows.obs, row.obs, strict=True):
            array[now] = leaf
        rows.reward[now], rows.terminated[now] = row.reward, row.terminated
        rows.is_first[now], rows.is_last[now] = row.is_first, row.is_last
        rows.action[now], rows.log_prob[now], rows.mask[now] = 0, 0, not row.is_last
        self._at[column] = t % self._length
        if t == self._length:
            self.filled.append(rows.columns([column]))
            own = slice(column, column + 1)
            rows.map_rows(lambda x: np.copyto(x[0, own], x[t, own]))
            rows.state[column] = self._states[column]

    def end(self, column: int) -> None:
        """Makes the newest row, which has not been acted on, its episode's last."""
        now = self._at[column], column
        self._rows.is_last[now], self._rows.mask[now] = True, False

    def act(self, columns: Sequence[int], may_wait: bool) -> list[Any]:
        """Each column's action on its newest row."""
        rows, sampler, count = self._rows, self._sampler, len(columns)
        if count > self._width:
            self._width[...] = min(max(count, 2 * int(self._width), sampler.rows.size), rows.width)
        if (width := int(self._width)) not in self._act:
            self._act[width] = sampler.compiled(functools.partial(act_on, self._actor))
        which = np.resize(columns, width)
        now = self._at[which], which
        obs = [array[now] for array in rows.obs]
        self._task.check(obs, may_wait=may_wait)
        signals = sampler.random.random((width, 2 + self._actor.noise_size), np.float32)
        signals[:, 0], signals[:, 1] = rows.reward[now], rows.is_first[now]
        if sampler.noise.is_searching.any():
            fresh = signals[:, 2:]
            both = np.stack([np.where(signals[:, 1:2], fresh, self._noise[which]), fresh])
            sampler.noise.hold(both, sampler.random, which)
            signals[:, 2:], self._noise[which[:count]] = both[1], both[1, :count]
        outputs = self._act[width](self._states[which], signals, *obs)
        state, chosen, *leaves = (x.numpy()[:count] for x in outputs)
        now, chosen = (now[0][:count], which[:count]), require_finite(chosen)
        self._states[now[1]] = state
        rows.log_prob[now], rows.action[now] = chosen[:, 0], chosen[:, 1:]
        return self._task.action.members(leaves)

    def arrays(self) -> dict[str, np.ndarray]:
        """All of its state; not copies."""
        own = {"states": self._states, "at": self._at, "noise": self._noise, "width": self._width}
        return own | self._rows.arrays()


class GameSampler(Sampler):
    """Seat s of game i fills the column `s * games + i` of its policy."""

    rows: GameBatch

    def __init__(
        self,
        config: OnlineConfig,
        actors: Mapping[str, Actor],
        opponent: Actor | None,
        rows: GameBatch,
        random: np.random.Generator,
    ) -> None:
        super().__init__(config, rows, random)
        self._seats = {
            role.name: Seats(actors[role.name], rows.size * role.seats, self)
            for role in rows.rules.team
        }
        self._past = Seats(opponent, rows.size * 2, self) if opponent else None
        # For each game: the seat that the past copy has or -1, and the match that it began in.
        self._opponents, self._matches = np.full((2, rows.size), -1)
        for i, move in enumerate(rows.moves):
            self._record(i, move)

    def run(self, active: Sequence[int], sample: Sample) -> Filled:
        for _ in range(self.config.rollout_fragment_length):
            actions = self._actions(active)
            self.steps += 1
            began = time.perf_counter()
            self.rows.step(actions)
            sample.env_seconds += time.perf_counter() - began
            for i in active:
                self._record(i, move := self.rows.moves[i])
                self._count(i, move, sample)
        filled = [(name, x) for name, seats in self._seats.items() for x in seats.filled]
        for seats in filter(None, [*self._seats.values(), self._past]):
            seats.filled.clear()  # Nothing is learned from the past copy's moves.
        return filled

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        for row in self.rows.moves[0].waiting:
            self._seats_of(0, row).end(row.seat * self.rows.size)
        self._record(0, self.rows.cut_first())
        with super().lending():
            yield
        self._record(0, self.rows.moves[0])

    def carried(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._arrays().items()}

    def carry_on(self, carried: Mapping[str, np.ndarray]) -> None:
        for name, array in self._arrays().items():
            array[...] = carried[name]

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {"opponents": self._opponents, "matches": self._matches}
        for i, seats in enumerate(filter(None, [*self._seats.values(), self._past])):
            arrays |= prefixed(str(i), seats.arrays())
        return arrays

    def _actions(self, active: Sequence[int]) -> dict[int, dict[Any, Any]]:
        """For each game, from one call to each policy."""
        asked: dict[Seats, list[tuple[int, Row]]] = {}
        for i in active:
            for row in self.rows.moves[i].waiting:
                asked.setdefault(self._seats_of(i, row), []).append((i, row))
        actions: dict[int, dict[Any, Any]] = {i: {} for i in active}
        for seats, rows in asked.items():
            columns = [row.seat * self.rows.size + i for i, row in rows]
            chosen = seats.act(columns, may_wait=not self.rows.takes_turns)
            for (i, row), action in zip(rows, chosen, strict=True):
                actions[i][row.policy, row.seat] = action
        return actions

    def _seats_of(self, i: int, row: Row) -> Seats:
        if self._past and row.seat == self._opponents[i]:
            return self._past
        return self._seats[row.policy]

    def _record(self, i: int, move: Move) -> None:
        if move.is_reset and self._past:
            is_against = self.random.random() < _AGAINST_THE_PAST
            self._opponents[i] = self.random.integers(2) if is_against else -1
            self._matches[i] = self.match
        for row in move.rows:
            self._seats_of(i, row).add(row.seat * self.rows.size + i, row)

    def _count(self, i: int, move: Move, sample: Sample) -> None:
        sample.steps += not move.is_reset
        sample.reward += move.reward
        if episode := move.episode:
            sample.episodes.append(episode)
            if self._opponents[i] >= 0:
                (role,) = self.rows.rules.team
                lead = episode.reward - 2 * episode.agents.get(role.agents[self._opponents[i]], 0.0)
                sample.outcomes.append((int(self._matches[i]), 0.5 + 0.5 * float(np.sign(lead))))
