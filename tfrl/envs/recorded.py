"""Episodes in flight, kept as what it takes to play them again. No environment is pickled."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.base import random_state
from tfrl.base.errors import DataError
from tfrl.envs.batch import LoopBatch
from tfrl.envs.isolated import Isolated, generators
from tfrl.specs.task import Task


class Rewindable(Isolated):
    """An environment, and the states that its generators had just before its last reset."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.before: dict[str, Any] = {}
        self.rewind_to: Mapping[str, Any] = {}  # At the next reset.

    def reset(self, **options: Any) -> Any:
        saved, self.rewind_to = self.rewind_to, {}
        if saved:
            self.set_states(saved)
        self.before = self.states()
        if "seed" not in options:  # With one, the global generators follow from it.
            if "global" in saved:
                self.stream.restore(saved["global"])
                self.next_seed, self.untried = saved["seeds"]
            self.before |= {
                "global": self.stream.to_json(),
                "seeds": [self.next_seed, self.untried],
            }
        return super().reset(**options)

    def states(self) -> dict[str, Any]:
        return {path: random_state.get_state(x) for path, x in generators(self.env)}

    def set_states(self, states: Mapping[str, Any]) -> None:
        for path, generator in generators(self.env):
            if path in states:
                random_state.set_state(generator, states[path])


class RecordedBatch(LoopBatch):
    """Keeps each environment's generators from before its last reset, and its actions since."""

    isolate = Rewindable

    def _begin(self, task: Task, seed: int, info_metrics: Sequence[str]) -> None:
        super()._begin(task, seed, info_metrics)
        self._seed = seed
        self._was_seeded = [True] * self.size  # Still in the episode that `seed` began.
        self._actions = [bytearray() for _ in self._envs]  # Rows of float64 hold any action.
        self._sums = [self._summed(i, 0) for i in range(self.size)]  # Of the episode's rows.

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        packed = np.hstack([x.reshape(self.size, -1) for x in actions], dtype=np.float64)
        for i in active:
            if self.is_last[i]:
                self._was_seeded[i], self._actions[i], self._sums[i] = False, bytearray(), 0
            else:
                self._actions[i] += packed[i].tobytes()
        super().step(actions, active)
        for i in active:
            self._sums[i] = self._summed(i, self._sums[i])

    def snapshot(self) -> dict[str, np.ndarray]:
        states = [[each.before for each in self._envs], [each.states() for each in self._envs]]
        return {
            "seed": np.array(self._seed),
            "was_seeded": np.array(self._was_seeded),
            "generators": np.array(json.dumps(states).encode()),
            "actions": np.frombuffer(b"".join(self._actions)).reshape(-1, self.task.action_size),
            "lengths": np.array([len(x) // (8 * self.task.action_size) for x in self._actions]),
            "sums": np.array(self._sums),
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Plays a snapshot's episodes again, and raises unless every row comes out the same."""
        before, now = json.loads(saved["generators"].item())
        for each, states in zip(self._envs, before, strict=True):
            each.rewind_to = states
        # Seeded as they first were, in case an environment keeps something from that reset.
        self._begin(self.task, int(saved["seed"]), self.metrics_from.keys)
        lengths, rows = saved["lengths"], np.zeros((self.size, self.task.action_size))
        if later := np.flatnonzero(~saved["was_seeded"]).tolist():
            for i in later:
                self._envs[i].rewind_to = before[i]
            self.is_last[later] = True
            self.step(self._unpacked(rows), later)
        starts = np.cumsum(lengths) - lengths
        for t in range(lengths.max()):
            active = np.flatnonzero(lengths > t)
            rows[active] = saved["actions"][starts[active] + t]
            self.step(self._unpacked(rows), active.tolist())
        self.take_episodes()  # Those that had just ended were counted then.
        for i, total in enumerate(self._sums):
            require_repeated(total == saved["sums"][i], i, lengths[i])
        for each, states in zip(self._envs, now, strict=True):
            each.set_states(states)  # One that they share was used in another order just now.

    def _summed(self, i: int, total: int) -> int:
        for column in (*self.obs, self.reward, self.is_last, self.terminated):
            total = zlib.crc32(column[i].tobytes(), total)
        return total

    def _unpacked(self, rows: np.ndarray) -> list[np.ndarray]:
        fields = self.task.action.fields
        parts = np.split(rows, np.cumsum([field.size for field in fields])[:-1], 1)
        return [x.reshape(-1, *f.shape).astype(f.dtype) for f, x in zip(fields, parts, strict=True)]


def require_repeated(is_same: bool, index: int, steps: int) -> None:
    if not is_same:
        raise DataError(
            f"environment {index} gave other observations or rewards when its {steps} steps were "
            "replayed. An episode must depend only on the actions, the global generators, and "
            "those that it holds, such as `self.np_random`."
        )
