"""Replay of sequences: one preallocated ring of rows for each environment."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from tfrl.base import random_state
from tfrl.base.errors import ConfigError
from tfrl.base.schedules import value_at
from tfrl.replay import frames
from tfrl.replay.priorities import SumTree
from tfrl.specs.fragment import Fragment
from tfrl.specs.pictures import can_stack
from tfrl.specs.task import Task

_MAX_SHARE = 0.9  # Of a sequence's priority; its mean error is the rest (Kapturowski et al. 2019).
_LOGGED = -(2**62)  # No worker has such a number, so its first sample makes a break.
_COLUMNS = ("reward", "is_first", "is_last", "terminated", "action")


@dataclasses.dataclass(frozen=True)
class ReplaySpec:
    capacity: int
    workers: Sequence[int]  # The index of each that samples.
    num_envs: int  # Of each worker.
    fragment_length: int
    burn_in: int
    sequence_length: int
    n_step: int
    state_size: int
    stores_state: bool
    alpha: float
    beta: Any  # A schedule.
    seed: int
    stacked_frames: bool = False
    learned_reward: bool = False  # Whether fragments have one of their own.

    @property
    def window_rows(self) -> int:
        return self.burn_in + self.sequence_length + self.n_step

    @property
    def ring_rows(self) -> int:
        """Rows in one stream: whole fragments."""
        fragments = self.capacity // (self.num_envs * len(self.workers)) // self.fragment_length
        return fragments * self.fragment_length


class ReplayBatch(NamedTuple):
    windows: Fragment  # [window_rows, N]
    importance: np.ndarray  # [N], at most 1.
    keys: np.ndarray  # [2, N]: each window's stream, and the count of rows written before it.
    generator: Any  # Its state afterwards, for a checkpoint.


class Replay:
    """Holds each row once, and a memory's state only where a window may start.

    A *stream* is one environment's rows in order, so a window can span fragments. A window starts
    at each multiple of `sequence_length`. It can be drawn from when its last row is written until
    its first is overwritten, and never if the stream has a break inside it.
    """

    def __init__(self, index: int, launch: int, spec: ReplaySpec, task: Task, shards: int) -> None:
        """Takes the workers whose own index leaves `index` when divided by `shards`."""
        workers = [worker for worker in spec.workers if worker % shards == index]
        self._spec, self._workers = spec, {worker: i for i, worker in enumerate(workers)}
        self._envs, self._stride, self._ring = spec.num_envs, spec.sequence_length, spec.ring_rows
        self._random = np.random.default_rng([spec.seed, 3, launch])
        shapes = _shapes(spec, task, len(workers))
        self._arrays = {name: np.zeros(*layout) for name, layout in shapes.items()}
        arrays = self._arrays
        self._obs = [array for name, array in arrays.items() if name.startswith("obs")]
        self._columns = _column_names(spec)
        self._frames = None
        if spec.stacked_frames:
            self._frames = frames.Frames(arrays["frames"], arrays["frames_back"])
        self._tree = SumTree(len(workers) * self._envs * self._ring // self._stride)
        # For each worker: rows written, the start of its next window, and its last sample's number.
        self._written, self._pending = np.zeros((2, len(workers)), np.int64)
        self._numbers = np.full(len(workers), -1)
        self._largest = np.ones(())  # Error so far: what a window without one starts at.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values()) + self._tree.nbytes

    def add(self, fragment: Fragment, source: tuple[int, int], errors: Any = None) -> int:
        """Stores one round of a worker, and gives `filled()`.

        `errors`, `[T, B]`, are first TD errors; without them, windows start at the top priority.
        """
        worker, length = self._workers[source[0]], len(fragment.reward) - 1
        if source[1] != self._numbers[worker] + 1:  # A new worker, or a lost sample: a break.
            self._pending[worker] = self._written[worker]
            if self._frames and not fragment.is_first[0].all():  # The next stacks lack frames.
                self._pending[worker] += -(-self._frames.depth // self._stride) * self._stride
        self._numbers[worker] = source[1]
        streams = worker * self._envs + np.arange(self._envs)[:, None]
        rows = self._written[worker] + np.arange(length)
        self._tree.set(self._slots(streams, rows[:: self._stride]).ravel(), 0)

        pairs = [(self._arrays[name], getattr(fragment, name)) for name in self._columns]
        if self._frames:
            (stacks,), is_first = fragment.obs, fragment.is_first
            frames.require_stacks(stacks, is_first)
            self._frames.write(streams, rows, stacks[:-1].swapaxes(0, 1), is_first[:-1].T)
        else:
            pairs += zip(self._obs, fragment.obs, strict=True)
        for array, column in pairs:
            array[streams, rows % self._ring] = column[:-1].swapaxes(0, 1)
        if "state" in self._arrays:
            self._arrays["state"][self._slots(streams[:, 0], rows[0])] = fragment.state
        recent = self._arrays["recent_errors"]
        recent[streams, rows % recent.shape[1]] = self._largest if errors is None else errors.T
        self._written[worker] += length

        last_start = self._written[worker] - self._spec.window_rows
        starts = np.arange(self._pending[worker], last_start + 1, self._stride)
        if len(starts):
            self._pending[worker] = starts[-1] + self._stride
            keys = np.stack([x.ravel() for x in np.broadcast_arrays(streams, starts)])
            self.update(keys, recent[keys[0], self._learned_rows(keys) % recent.shape[1]])
        return self.filled()

    def add_logged(self, fragment: Fragment, number: int) -> None:
        """Stores round `number` of logged steps, with a column for every stream."""
        for worker, i in self._workers.items():
            own = fragment.columns(slice(i * self._envs, (i + 1) * self._envs))
            self.add(own, (worker, _LOGGED + number))

    def filled(self) -> int:
        """The rows written so far, or 0 while no window can be drawn."""
        return 0 if self._tree.is_empty() else int(self._written.sum()) * self._envs

    def sample(self, count: int, timesteps: int) -> ReplayBatch:
        slots = self._tree.draw(count, self._random)
        streams, first = np.divmod(slots * self._stride, self._ring)
        rows = (
            streams * self._ring + (first + np.arange(self._spec.window_rows)[:, None]) % self._ring
        )

        def take(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1, *array.shape[2:]).take(rows, 0)

        states, size = self._arrays.get("state"), self._spec.state_size
        newest = self._written[streams // self._envs] - 1
        keys = np.stack([streams, newest - (newest - first) % self._ring])
        columns = {name: take(self._arrays[name]) for name in self._columns}
        extras = {name: columns.pop(name) for name in self._columns[len(_COLUMNS) :]}
        obs = tuple(map(take, self._obs))
        if self._frames:
            obs = (self._frames.read(streams, keys[1] + np.arange(len(rows))[:, None]),)
        windows = Fragment(
            obs=obs,
            **columns,
            log_prob=np.zeros(rows.shape, np.float32),
            mask=~columns["is_last"],
            extras=extras,
            state=np.zeros((count, size), np.float32) if states is None else states[slots],
            env_id=streams,
        )
        priorities = self._tree.values[slots]
        importance = (priorities.min() / priorities) ** value_at(self._spec.beta, timesteps)
        return ReplayBatch(windows, importance, keys, self.get_generator())

    def get_generator(self) -> Any:
        return random_state.get_state(self._random)

    def set_generator(self, state: Any) -> None:
        random_state.set_state(self._random, state)

    def update(self, keys: np.ndarray, errors: np.ndarray) -> None:
        """Sets the priorities of windows still here, from TD errors `[sequence_length, N]`."""
        present = keys[1] >= self._written[keys[0] // self._envs] - self._ring
        keys, errors = keys[:, present], errors[:, present]
        real = ~self._arrays["is_last"][keys[0], self._learned_rows(keys) % self._ring]
        errors = np.where(real & np.isfinite(errors), np.minimum(errors, 1e6), 0)
        mean = errors.sum(0) / np.maximum(real.sum(0), 1)
        error = _MAX_SHARE * errors.max(0) + (1 - _MAX_SHARE) * mean
        self._largest[...] = error.max(initial=self._largest)
        self._tree.set(self._slots(*keys), real.any(0) * (error + 1e-6) ** self._spec.alpha)

    def contents(self) -> dict[str, np.ndarray]:
        """Everything that `load` needs, less the rows that were never written; not copies."""
        return self._views(int(self._written.max()))

    def load(self, contents: Mapping[str, np.ndarray]) -> int:
        """Takes another replay's contents if they fit, and gives `filled()`."""
        # The rings may be whole, or end at the last row that was written.
        for rows in None, int(np.max(contents.get("written", 0))):
            own = self._views(rows)
            if {k: v.shape for k, v in own.items()} == {k: v.shape for k, v in contents.items()}:
                for name, array in own.items():
                    array[...] = contents[name]
                self._tree.set(np.arange(len(self._tree.values)), self._tree.values)
                break
        return self.filled()

    def _views(self, rows: int | None) -> dict[str, np.ndarray]:
        """With each stream cut after so many `rows`."""
        views = dict(self._arrays)
        for name in views.keys() - {"recent_errors", "state"}:
            views[name] = views[name][:, :rows]
        if "state" in views and rows is not None:
            by_stream = views["state"].reshape(len(views["reward"]), self._ring // self._stride, -1)
            views["state"] = by_stream[:, : -(-rows // self._stride)]
        counters = {"written": self._written, "largest": self._largest}
        counters |= {"pending": self._pending, "numbers": self._numbers}
        return views | counters | {"priorities": self._tree.values}

    def _slots(self, streams: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return (streams * self._ring + starts % self._ring) // self._stride

    def _learned_rows(self, keys: np.ndarray) -> np.ndarray:
        return keys[1] + self._spec.burn_in + np.arange(self._stride)[:, None]


def require_room(spec: ReplaySpec, task: Task, machines: int = 1) -> None:
    """Refuses a replay that memory cannot hold, before any of it is made."""
    if spec.stacked_frames and not can_stack(task):
        raise ConfigError(
            f"`stacked_frames` needs one array with the frames along its first axis, not "
            f"{task.obs.space}. Leave it out."
        )
    shapes = _shapes(spec, task, len(spec.workers)).values()
    needed = sum(np.prod(shape, dtype=float) * np.dtype(dtype).itemsize for shape, dtype in shapes)
    needed += 4.3 * spec.capacity / spec.sequence_length  # Priorities.
    free = psutil.virtual_memory().available * machines
    if needed > free:
        raise ConfigError(
            f"Replay of {spec.capacity:,} steps needs {needed:,.0f} bytes "
            f"({needed / 1e9:.1f} GB), and {free / 1e9:.1f} GB of memory is free. Lower "
            f"`replay_capacity` to {int(0.8 * spec.capacity * free / needed):,} or less."
        )


def _column_names(spec: ReplaySpec) -> tuple[str, ...]:
    return _COLUMNS + ("learned_reward",) * spec.learned_reward


def _shapes(spec: ReplaySpec, task: Task, workers: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Each array's shape and type."""
    streams, ring = workers * spec.num_envs, spec.ring_rows
    like = Fragment.zeros(task, 0, 0, 0)
    columns = dict(zip((field.name for field in task.obs.fields), like.obs, strict=True))
    columns = {} if spec.stacked_frames else columns
    columns |= {name: getattr(like, name) for name in _column_names(spec)}
    shapes = {name: ((streams, ring, *x.shape[2:]), x.dtype) for name, x in columns.items()}
    if spec.stacked_frames:
        shapes |= frames.shapes(task.obs.fields[0], streams, ring)
    if spec.stores_state:
        shapes["state"] = ((streams * ring // spec.sequence_length, spec.state_size), np.float32)
    # Errors wait here until the windows that they belong to are whole.
    waiting = spec.window_rows + spec.fragment_length
    return shapes | {"recent_errors": ((streams, waiting), np.float32)}
