"""A run's results on disk: `metrics.jsonl`, and the same as TensorBoard events."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.base import files

SUPERSEDED = "metrics.superseded.jsonl"  # Rows whose work a resume did again, and damaged ones.
_log = logging.getLogger("tfrl")


def _to_json(result: Mapping[str, Any]) -> str:
    """One line of strict JSON, which has no NaN: a mean of nothing is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in result.items()
    }
    return json.dumps(finite)


class _Records:
    """A file that grows by whole records or not at all, even as the disk fills."""

    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        self.path, self.file = path, cleanup.enter_context(path.open("ab", 0))

    def write(self, record: bytes) -> None:
        with files.writing(self.path):
            size = self.file.seek(0, os.SEEK_END)
            try:
                while record:  # A write may take only a part, and raise nothing.
                    record = record[self.file.write(record) :]
            except OSError:
                self.file.truncate(size)
                raise


class Logs:
    """Sets aside what was logged after the point that training resumes from, and goes on."""

    def __init__(
        self, metrics: Path, iteration: int, timesteps: int, cleanup: contextlib.ExitStack
    ) -> None:
        # Not TensorBoard's own writer, whose thread would meet a full disk out of our sight.
        from tensorboard.summary.writer.record_writer import RecordWriter

        has_results = metrics.exists() and metrics.stat().st_size
        self.kept = _rewind(metrics, iteration)  # The last result that stays.
        self._metrics = _Records(metrics, cleanup)
        seconds, rest = divmod(time.time_ns(), 10**9)  # TensorBoard reads in the order of names.
        events = metrics.parent / f"events.out.tfevents.{seconds}.{rest:09d}"
        self._events = RecordWriter(_Records(events, cleanup))
        self._event(file_version="brain.Event:2")
        if has_results:  # Tells TensorBoard to drop the same.
            self._event(step=timesteps + 1, session_log={"status": "START"})

    def add(self, result: Mapping[str, Any]) -> None:
        self._metrics.write(_to_json(result).encode() + b"\n")
        scalars = [
            {"tag": key, "simple_value": value}
            for key, value in result.items()
            if isinstance(value, int | float) and math.isfinite(value)
        ]
        self._event(step=int(result["timesteps_total"]), summary={"value": scalars})

    def sync(self) -> None:
        with files.writing(self._metrics.path):
            os.fsync(self._metrics.file.fileno())

    def _event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _rewind(metrics: Path, iteration: int) -> dict[str, Any] | None:
    """Leaves only the whole results up to `iteration`, and gives the last."""
    size, last, count, lines = 0, None, 0, 0  # Up to the last result that stays.
    with metrics.open("ab+") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if result := _kept(line, iteration):
                size, last, count, lines = size + len(line), result, count + 1, number
        if size < file.tell():
            file.seek(0)
            _set_aside([x for x in file if not _kept(x, iteration)], metrics.with_name(SUPERSEDED))
        if count == lines:
            file.truncate(size)
        else:  # Damage in the middle must not take the later results with it.
            _log.warning("Damaged lines of %s are left out: %d.", metrics, lines - count)
            file.seek(0)
            with files.replacing(metrics) as mended:
                mended.writelines(line for line in file if _kept(line, iteration))
    return last and {key: math.nan if value is None else value for key, value in last.items()}


def _set_aside(lines: list[bytes], path: Path) -> None:
    with path.open("ab") as file:
        file.writelines(line.removesuffix(b"\n") + b"\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    _log.info("%d results that no checkpoint leads to are now in %s.", len(lines), path)


def _kept(line: bytes, iteration: int) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        result = json.loads(line)
        if result["training_iteration"] <= iteration and line.endswith(b"\n"):
            return result
    return None
