"""Records a policy's decisions, from a thread, so that acting never waits for the disk.

An episode's id and step ride at the end of its state. So nothing is held for an episode, and
another process can go on with it. `tfrl.datasets.readers.decisions` reads the files.
"""

import collections
import itertools
import logging
import math
import multiprocessing.util
import os
import secrets
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tfrl.base import files
from tfrl.datasets.readers import decisions
from tfrl.specs.description import Description
from tfrl.specs.spaces import Field

_EVERY_S, _QUIET_S = 2.0, 3600.0  # Between writes, and between warnings.
# A file is written anew, with more rows, until it is this large or this old.
_FILE_BYTES, _FILE_S = 1 << 18, 3600.0
_WAITING_BYTES, _RECORD_BYTES = 64 << 20, 1500  # What may wait for the disk, and a call's overhead.
_BITS, _MAGIC = 21, -16_411_973.0  # A tag: three parts of an id, two of a step, and this.
_PART = 2**_BITS
_log = logging.getLogger("tfrl")

Place = tuple[float, ...]  # A tag.


class Record(NamedTuple):
    """Rows of one call, to one version. Tuples cost the garbage collector least."""

    about: Description
    version: int | None
    time: float
    places: Sequence[Place]
    obs: Sequence[np.ndarray]
    rewards: Sequence[float]
    told: Any  # Some rows, each with the applied action's fields or None, and its probability.
    actions: Sequence[np.ndarray] | None  # None where episodes end.
    log_probs: np.ndarray | None
    terminated: bool


def untagged(state: Any) -> tuple[Any, Place]:
    """The policy's own state, and the call's place. An episode may have begun without a log."""
    try:
        tag = () if state is None else state[-6:]
        tag = tuple(tag.tolist() if isinstance(tag, np.ndarray) else tag)
        if len(tag) == 6 and tag[5] == _MAGIC:
            return state[:-6], tag
    except (TypeError, ValueError, LookupError):  # The policy will say what is wrong with it.
        pass
    number = secrets.randbits(3 * _BITS)
    name = [number >> shift & _PART - 1 for shift in (2 * _BITS, _BITS, 0)]
    return state, (*name, 0, int(state is not None), _MAGIC)


def tagged(states: np.ndarray, places: Sequence[Place]) -> np.ndarray:
    after = np.empty((len(places), states.shape[1] + 6), np.float32)
    after[:, :-6] = states
    after[:, -6:] = [
        (a, b, c, d + (e + 1) // _PART, (e + 1) % _PART, f) for a, b, c, d, e, f in places
    ]
    return after


class DecisionLog:
    untagged, tagged = staticmethod(untagged), staticmethod(tagged)

    def __init__(self, directory: Path) -> None:
        files.require_writable(directory, "log")
        self._directory = directory.absolute()
        self._writer: _Writer | None = None
        self._starting = threading.Lock()
        pa.array(np.zeros(1))  # Its first call imports much, which a decision should not wait for.

    def add(self, record: tuple[Any, ...]) -> None:
        """Takes the fields of a `Record`."""
        writer = self._writer
        if not writer or writer.pid != os.getpid():  # A forked process lacks the thread.
            writer = self._start()
        writer.add(Record._make(record))

    def _start(self) -> "_Writer":
        with self._starting:
            if not self._writer or self._writer.pid != os.getpid():
                self._writer = _Writer(self._directory)
                weakref.finalize(self, self._writer.stop)  # Also as the interpreter exits.
                # A child of `multiprocessing` ends without that.
                multiprocessing.util.Finalize(self, self._writer.stop, exitpriority=0)
            return self._writer

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()


class _Writer:
    def __init__(self, directory: Path) -> None:
        self.pid, self._directory = os.getpid(), directory
        self._waiting, self._bytes = collections.deque[Record](), 0
        self._wake, self._writing = threading.Event(), threading.Lock()
        self._files: dict[Any, _File] = {}  # By header: those that may still grow.
        self._is_stopped, self._warned = False, -math.inf
        threading.Thread(target=self._run, name="tfrl-log", daemon=True).start()

    def add(self, record: Record) -> None:
        if self._bytes > _WAITING_BYTES:
            self._fail("the disk does not keep up")
            return
        self._waiting.append(record)
        self._bytes += _RECORD_BYTES + len(record.places) * record.about.row_bytes
        if self._bytes > _WAITING_BYTES // 8:
            self._wake.set()

    def _run(self) -> None:
        while not self._is_stopped:
            self._wake.wait(_EVERY_S)
            self._wake.clear()
            self.flush()

    def stop(self) -> None:
        self._is_stopped = True
        self.flush()

    def flush(self) -> None:
        if self.pid != os.getpid():  # These rows are the parent's to write.
            return
        with self._writing:
            self._bytes, groups = 0, collections.defaultdict(list)
            for _ in range(len(self._waiting)):
                record = self._waiting.popleft()
                groups[id(record.about), record.actions is None].append(record)
            try:
                for records in groups.values():
                    header = decisions.header(records[0].about.task)
                    file = self._files.setdefault(header[decisions.HEADER], _File(self._directory))
                    file.add(_table(records).replace_schema_metadata(header))
                for file in self._files.values():
                    file.write()
            except Exception as error:  # Whatever it is, the policy must go on.
                self._fail(getattr(error, "strerror", None) or repr(error))
            self._files = {key: x for key, x in self._files.items() if x.is_open}

    def _fail(self, reason: str) -> None:
        if time.monotonic() - self._warned > _QUIET_S:
            self._warned = time.monotonic()
            message = "Cannot write the decision log %s: %s. Decisions go on, and may be left out."
            _log.warning(message, self._directory, reason)


class _File:
    """It is replaced whole each time that it grows, so it can always be read."""

    def __init__(self, directory: Path) -> None:
        name = f"{time.strftime('%Y-%m-%dT%H-%M-%S', time.gmtime())}-{secrets.token_hex(6)}.parquet"
        self._path, self._began = directory / name, time.monotonic()
        self._table: Any = None
        self._is_written = True

    def add(self, table: Any) -> None:
        self._table = pa.concat_tables([self._table or table[:0], table]).combine_chunks()
        self._is_written = False

    def write(self) -> None:
        if not self._is_written:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            hidden = self._path.with_name(f".{self._path.name}")  # Readers skip such a name.
            with files.replacing(hidden) as file:
                pyarrow.parquet.write_table(self._table, file, use_dictionary=False)
            hidden.replace(self._path)
            self._is_written = True

    @property
    def is_open(self) -> bool:
        size = self._table.nbytes if self._table else 0
        if not self._is_written:  # The disk may have room again soon.
            return size < _WAITING_BYTES // 8
        return size < _FILE_BYTES and time.monotonic() - self._began < _FILE_S


def _table(records: Sequence[Record]) -> Any:
    every: Any = Record(*zip(*records, strict=True))
    about, counts = records[0].about, np.fromiter(map(len, every.places), int)
    flat = itertools.chain.from_iterable
    places = np.fromiter(flat(flat(every.places)), float).astype(np.int64).reshape(-1, 6)
    size, is_end = len(places), records[0].actions is None
    terminated = np.repeat(every.terminated, counts)
    found = {
        "episode": places[:, 0] << 2 * _BITS | places[:, 1] << _BITS | places[:, 2],
        "step": places[:, 3] << _BITS | places[:, 4],
        "time": pa.array(np.repeat(np.multiply(every.time, 1e6), counts).astype(np.int64)).cast(
            pa.timestamp("us", "UTC")
        ),
        "version": pa.array(np.repeat(np.array(every.version, object), counts), pa.int64()),
    }
    for i, field in enumerate(about.task.obs.fields):
        found[field.name] = _column(field, [x[i] for x in every.obs], np.ones(size, bool))
    for i, field in enumerate(about.task.action.fields):
        chosen = [] if is_end else [x[i] for x in every.actions]
        found[field.name] = _column(field, chosen, np.full(size, not is_end))
    probs, told = np.full(size, math.nan if is_end else 1.0), np.full(size, math.nan)
    applied: dict[int, Any] = {}
    for first, record in zip((counts.cumsum() - counts).tolist(), records, strict=True):
        if record.log_probs is not None:
            probs[first : first + len(record.places)] = record.log_probs
        for row, action, chance in record.told:
            told[first + row] = chance
            applied |= {} if action is None else {first + row: action}
    is_sampled = np.repeat([x is not None for x in every.log_probs], counts)
    probs[is_sampled] = about.probabilities(probs[is_sampled])
    found["probability"] = probs
    found["previous_reward"] = np.fromiter(flat(every.rewards), float)
    for i, field in enumerate(about.task.action.fields):
        rows = [x[i][None] for x in applied.values()]
        found[f"previous_{field.name}"] = _column(field, rows, np.isin(range(size), [*applied]))
    found["previous_probability"] = told
    return pa.table(found | {"terminated": terminated, "truncated": is_end & ~terminated})


def _column(field: Field, arrays: Sequence[np.ndarray], is_there: np.ndarray) -> Any:
    """`arrays` hold the rows that are there. A vector or a picture is a flat list."""
    flat = np.concatenate(arrays or [np.zeros(0)]).astype(field.dtype).ravel()
    if not field.shape:
        values = np.zeros(len(is_there), field.dtype)
        values[is_there] = flat
        return pa.array(values, mask=~is_there)
    offsets = np.r_[0, is_there.cumsum() * field.size].astype(np.int64)
    return pa.LargeListArray.from_arrays(offsets, flat, mask=pa.array(~is_there))
