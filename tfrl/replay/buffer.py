"""Replay of sequences: one preallocated ring of rows for each agent of each environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import psutil

from tfrl.base import random_state
from tfrl.base.errors import ConfigError
from tfrl.base.schedules import value_at
from tfrl.configs.off_policy import ReplaySettings
from tfrl.replay import frames
from tfrl.replay.priorities import SumTree
from tfrl.specs.fragment import Fragment
from tfrl.specs.pictures import can_stack
from tfrl.specs.roles import Role
from tfrl.specs.task import Task

_MAX_SHARE = 0.9  # Of a sequence's priority; its mean error is the rest (Kapturowski et al. 2019).
_LOGGED = -(2**62)  # No worker has such a number, so its first sample makes a break.
_COLUMNS = ("reward", "is_first", "is_last", "terminated", "action")
_NOT_BY_ROW = {"recent_errors", "state", "written", "pending"}


@dataclasses.dataclass(frozen=True)
class ReplaySpec:
    config: ReplaySettings
    state_size: int
    role: Role | None = None

    @property
    def seats(self) -> int:
        """That share the capacity. Any more, where agents are unnamed, get as much again each."""
        return len(self.role.agents) if self.role else 1

    @property
    def streams(self) -> int:
        return self.config.envs_per_sampler * self.config.num_samplers * self.seats

    @property
    def ring_rows(self) -> int:
        """Rows in one stream: whole fragments."""
        length = self.config.rollout_fragment_length
        return self.config.replay_capacity // self.streams // length * length


class ReplayBatch(NamedTuple):
    windows: Fragment  # [window_rows, N]
    importance: np.ndarray  # [N], at most 1.
    keys: np.ndarray  # [2, N]: each window's stream, and the count of rows written before it.
    generator: Any  # Its state afterwards, for a checkpoint.


class Replay:
    """Holds each row once, and a memory's state only where a window may start.

    A *stream* is the rows of one seat of one environment, in order, so a window can span
    fragments. A window starts at each multiple of `sequence_length`. It can be drawn from when its
    last row is written until its first is overwritten, and never if it has a break inside it.
    """

    def __init__(self, index: int, launch: int, spec: ReplaySpec, task: Task, shards: int) -> None:
        """Takes the workers whose own index leaves `index` when divided by `shards`."""
        self._spec, self._config, self._task = spec, (config := spec.config), task
        workers = [worker for worker in config.worker_indices if worker % shards == index]
        self._workers = {worker: i for i, worker in enumerate(workers)}
        self._envs, self._stride = config.envs_per_sampler, config.sequence_length
        self._ring, self._a_seat = spec.ring_rows, len(workers) * self._envs  # Streams.
        self._alpha = config.priority_alpha if config.prioritized_replay else 0
        self.random = np.random.default_rng([config.seed or 0, 3, launch])
        self._numbers = np.full(len(workers), -1)  # Of each worker's last piece.
        self._largest = np.ones(())  # Error so far: what a window without one starts at.
        self._arrays, self._tree = dict[str, np.ndarray](), SumTree(1)
        self._make_room(spec.seats * self._a_seat)

    def _make_room(self, streams: int) -> None:
        """For so many in all. What is stored stays."""
        before, priorities = self._arrays, self._tree.values
        shapes = _shapes(self._spec, self._task, streams)
        self._arrays = arrays = {name: np.zeros(*layout) for name, layout in shapes.items()}
        for name, array in before.items():
            arrays[name][: len(array)] = array
        self._tree = SumTree(streams * self._ring // self._stride)
        self._tree.set(np.arange(len(priorities)), priorities)
        self._obs = [array for name, array in arrays.items() if name.startswith("obs")]
        self._written, self._pending = arrays["written"], arrays["pending"]
        self._frames = None
        if self._config.stacked_frames:
            self._frames = frames.Frames(arrays["frames"], arrays["frames_back"])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values()) + self._tree.nbytes

    def add(self, fragment: Fragment, origin: tuple[int, int], errors: Any = None) -> int:
        """Stores a worker's piece, and gives `filled()`.

        `errors`, `[T, B]`, are first TD errors; without them, windows start at the top priority.
        """
        (index, number), envs = origin, self._envs
        worker = self._workers[index]
        if number != self._numbers[worker] + 1:  # A new worker, or a lost sample: a break.
            own = np.arange(len(self._written)) % self._a_seat // envs == worker
            self._pending[own] = self._written[own]
            if self._frames and not fragment.is_first[0].all():  # The next stacks lack frames.
                self._pending[own] += -(-self._frames.depth // self._stride) * self._stride
        self._numbers[worker] = number
        seat, env = np.divmod(fragment.env_id - index * envs, envs * self._config.num_samplers)
        streams = seat.astype(int) * self._a_seat + worker * envs + env
        while streams.max() >= len(self._written):
            _require_memory(self._spec, self._task, 2 * len(self._written))
            self._make_room(2 * len(self._written))
        left = np.arange(fragment.width)
        while len(left):  # Each pass takes every stream's earliest column that is left.
            firsts = np.unique(streams[left], return_index=True)[1]
            which = slice(None) if len(firsts) == fragment.width else left[firsts]
            own_errors = None if errors is None else errors[:, which]
            self._write(streams[which], fragment.columns(which), own_errors)
            left = np.delete(left, firsts)
        return self.filled()

    def add_logged(self, fragment: Fragment) -> None:
        """Stores the next round of logged steps, with a column for every stream."""
        self._numbers[:] = _LOGGED
        self._write(np.arange(fragment.width), fragment, None)

    def _write(self, which: np.ndarray, fragment: Fragment, errors: Any) -> None:
        """One column to each of the streams `which`."""
        streams, length = which[:, None], len(fragment.reward) - 1
        rows = self._written[streams] + np.arange(length)
        self._tree.set(self._slots(streams, rows[:, :: self._stride]).ravel(), 0)

        pairs = [(self._arrays[name], x) for name, x in _columns(fragment, self._task).items()]
        if self._frames:
            (stacks,), is_first = fragment.obs, fragment.is_first
            frames.require_stacks(stacks, is_first)
            self._frames.write(streams, rows, stacks[:-1].swapaxes(0, 1), is_first[:-1].T)
        else:
            pairs += zip(self._obs, fragment.obs, strict=True)
        for array, column in pairs:
            array[streams, rows % self._ring] = column[:-1].swapaxes(0, 1)
        if "state" in self._arrays:
            self._arrays["state"][self._slots(which, rows[:, 0])] = fragment.state
        recent = self._arrays["recent_errors"]
        recent[streams, rows % recent.shape[1]] = self._largest if errors is None else errors.T
        self._written[which] += length

        spare = self._written[streams] - self._pending[streams] - self._config.window_rows
        whole = np.arange(0, spare.max() + 1, self._stride) <= spare  # Windows that now are.
        if whole.any():
            column, count = np.nonzero(whole)
            keys = np.stack([which[column], self._pending[which[column]] + count * self._stride])
            self._pending[which] += whole.sum(1) * self._stride
            self.update(keys, recent[keys[0], self._learned_rows(keys) % recent.shape[1]])

    def filled(self) -> int:
        """The rows written so far, or 0 while no window can be drawn."""
        return 0 if self._tree.is_empty() else int(self._written.sum())

    def sample(self, count: int, timesteps: int) -> ReplayBatch:
        slots = self._tree.draw(count, self.random)
        streams, first = np.divmod(slots * self._stride, self._ring)
        ahead = np.arange(self._config.window_rows)[:, None]
        rows = streams * self._ring + (first + ahead) % self._ring

        def take(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1, *array.shape[2:]).take(rows, 0)

        states, size = self._arrays.get("state"), self._spec.state_size
        newest = self._written[streams] - 1
        keys = np.stack([streams, newest - (newest - first) % self._ring])
        columns = {name: take(self._arrays[name]) for name in _COLUMNS}
        obs = tuple(map(take, self._obs))
        if self._frames:
            obs = (self._frames.read(streams, keys[1] + ahead),)
        windows = Fragment(
            obs=obs,
            **columns,
            log_prob=np.zeros(rows.shape, np.float32),
            mask=~columns["is_last"],
            extras={name: take(self._arrays[name]) for name in self._task.extras},
            state=np.zeros((count, size), np.float32) if states is None else states[slots],
            env_id=streams,
        )
        priorities = self._tree.values[slots]
        beta = value_at(self._config.priority_beta, timesteps)
        importance = (priorities.min() / priorities) ** beta
        return ReplayBatch(windows, importance, keys, self.get_generator())

    def later_obs(self, field: int, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A field of the observation, from a random later row of each one's episode."""
        ring, firsts = self._ring, np.flatnonzero(self._arrays["is_first"])
        firsts, origins = np.r_[firsts, 2**62], streams * ring
        places = origins + rows % ring
        following = firsts[np.searchsorted(firsts, places, "right")]
        wrapped = firsts[np.searchsorted(firsts, origins)] + ring  # Past the end of the ring.
        ends = np.where(following < origins + ring, following, wrapped)
        left = np.minimum(ends - places, self._written[streams] - rows) - 1
        ahead = np.minimum(1 + self.random.integers(np.maximum(left, 1)), left)
        return self._obs[field][streams, (rows + ahead) % ring]

    def get_generator(self) -> Any:
        return random_state.get_state(self.random)

    def set_generator(self, state: Any) -> None:
        random_state.set_state(self.random, state)

    def update(self, keys: np.ndarray, errors: np.ndarray) -> None:
        """Sets the priorities of windows still here, from TD errors `[sequence_length, N]`."""
        present = keys[1] >= self._written[keys[0]] - self._ring
        keys, errors = keys[:, present], errors[:, present]
        real = ~self._arrays["is_last"][keys[0], self._learned_rows(keys) % self._ring]
        errors = np.where(real & np.isfinite(errors), np.minimum(errors, 1e6), 0)
        mean = errors.sum(0) / np.maximum(real.sum(0), 1)
        error = _MAX_SHARE * errors.max(0) + (1 - _MAX_SHARE) * mean
        self._largest[...] = error.max(initial=self._largest)
        self._tree.set(self._slots(*keys), real.any(0) * (error + 1e-6) ** self._alpha)

    def contents(self) -> dict[str, np.ndarray]:
        """Everything that `load` needs, less the rows that were never written; not copies."""
        return self._views(int(self._written.max()))

    def load(self, contents: Mapping[str, np.ndarray]) -> int:
        """Takes another replay's contents if they fit, and gives `filled()`."""
        role, streams = self._spec.role, len(contents.get("written", ()))
        while role and role.patterns and streams > len(self._written):
            self._make_room(2 * len(self._written))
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
        for name in views.keys() - _NOT_BY_ROW:
            views[name] = views[name][:, :rows]
        if "state" in views and rows is not None:
            by_stream = views["state"].reshape(len(views["reward"]), self._ring // self._stride, -1)
            views["state"] = by_stream[:, : -(-rows // self._stride)]
        counters = {"largest": self._largest, "numbers": self._numbers}
        return views | counters | {"priorities": self._tree.values}

    def _slots(self, streams: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return (streams * self._ring + starts % self._ring) // self._stride

    def _learned_rows(self, keys: np.ndarray) -> np.ndarray:
        return keys[1] + self._config.burn_in_rows + np.arange(self._stride)[:, None]


def require_room(spec: ReplaySpec, task: Task, machines: float = 1) -> None:
    """Refuses a replay that memory cannot hold, before any of it is made."""
    config, capacity = spec.config, spec.config.replay_capacity
    if config.stacked_frames and not can_stack(task):
        raise ConfigError(
            f"`stacked_frames` needs one array with the frames along its first axis, not "
            f"{task.obs.space}. Leave it out."
        )
    least = spec.streams * (config.window_rows + 2 * config.rollout_fragment_length)
    if capacity < least:
        raise ConfigError(
            f"`replay_capacity` ({capacity}) must be at least {least}, to hold a window of "
            f"{config.window_rows} steps for each of a policy's {spec.streams} agents in all games."
        )
    _require_memory(spec, task, spec.streams, machines)


def _require_memory(spec: ReplaySpec, task: Task, streams: int, machines: float = 1) -> None:
    config, capacity = spec.config, spec.config.replay_capacity
    shapes = _shapes(spec, task, streams).values()
    needed = sum(np.prod(shape, dtype=float) * np.dtype(dtype).itemsize for shape, dtype in shapes)
    needed += 4.3 * capacity / config.sequence_length  # Priorities.
    free = psutil.virtual_memory().available * machines
    if needed > free:
        raise ConfigError(
            f"Replay of {capacity:,} steps needs {needed:,.0f} bytes ({needed / 1e9:.1f} GB), and "
            f"{free / 1e9:.1f} GB of memory is free for it. Lower `replay_capacity` to "
            f"{int(0.8 * capacity * free / needed):,} or less."
        )


def _columns(fragment: Fragment, task: Task) -> dict[str, np.ndarray]:
    """What is stored of each row, besides its observation."""
    own = {name: getattr(fragment, name) for name in _COLUMNS}
    return own | {name: fragment.extras[name] for name in task.extras}


def _shapes(spec: ReplaySpec, task: Task, streams: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Each array's shape and type."""
    config, ring, like = spec.config, spec.ring_rows, Fragment.zeros(task, 0, 0, 0)
    columns = dict(zip((field.name for field in task.obs.fields), like.obs, strict=True))
    columns = ({} if config.stacked_frames else columns) | _columns(like, task)
    shapes = {name: ((streams, ring, *x.shape[2:]), x.dtype) for name, x in columns.items()}
    if config.stacked_frames:
        shapes |= frames.shapes(task.obs.fields[0], streams, ring)
    if config.model.has_memory:
        shapes["state"] = ((streams * ring // config.sequence_length, spec.state_size), np.float32)
    # Errors wait here until the windows that they belong to are whole.
    waiting = config.window_rows + config.rollout_fragment_length
    shapes["recent_errors"] = (streams, waiting), np.float32
    # Each stream's cursors: the rows written, and the start of its next window.
    return shapes | dict.fromkeys(["written", "pending"], ((streams,), np.int64))
