"""A run's directory: its config, metrics, TensorBoard events and checkpoints."""

import contextlib
import json
import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import filelock

from tfrl import files
from tfrl.configs import plain, text
from tfrl.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

CONFIG, METRICS, CHECKPOINTS, _LOCK = "config.yaml", "metrics.jsonl", "checkpoints", ".lock"
BEST = "best"


def to_json(result: Mapping[str, Any]) -> str:
    """One line of strict JSON, which has no NaN: a mean of nothing is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in result.items()
    }
    return json.dumps(finite)


class RunDirectory:
    """Claims a directory for one training process, until the `with` block ends or it dies."""

    def __init__(self, path: str | Path, resume: bool) -> None:
        self.path = Path(path).expanduser()
        self._cleanup = contextlib.ExitStack()
        self._is_new = not self.path.exists()
        if self.path.is_file():
            raise ConfigError(f"`run_dir` {self.path} is a file; give a directory.")
        is_run = (self.path / METRICS).exists() or (self.path / CHECKPOINTS).exists()
        if is_run and not resume:
            raise ConfigError(
                f"{self.path} already holds a run. Continue it with --resume, or choose another "
                "--run_dir."
            )
        if not is_run and (self.path / CONFIG).exists():
            raise ConfigError(
                f"{self.path / CONFIG} exists, and training would overwrite it. Move it, or choose "
                "another --run_dir."
            )
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._cleanup.enter_context(filelock.FileLock(self.path / _LOCK, timeout=0))
            except filelock.Timeout:
                raise CheckpointError(f"Another process is training in {self.path}.") from None

    def begin(
        self, algorithm: "Algorithm", iteration: int, timesteps: int
    ) -> dict[str, Any] | None:
        """Writes the config, and drops what was logged after the point that training resumes from.

        Gives the last result that stays.
        """
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._is_new = False
        algorithm.keep_best(self.path / BEST)
        with files.writing(self.path):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            with files.replacing(self.path / CONFIG) as file:
                file.write(text.dump(plain.to_plain(algorithm.config)).encode())
            self._metrics = self._cleanup.enter_context((self.path / METRICS).open("ab", 0))
            last = self._rewind(iteration)
            self._events = EventFileWriter(str(self.path), max_queue_size=1000, flush_secs=5)
            self._cleanup.callback(self._events.close)
            if iteration:  # Tells TensorBoard to drop the same.
                restart = SessionLog(status=SessionLog.START)
                self._events.add_event(Event(step=timesteps + 1, session_log=restart))
        return last

    def log(self, result: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=int(result["timesteps_total"]))
        for key, value in result.items():
            if isinstance(value, int | float) and math.isfinite(value):
                event.summary.value.add(tag=key, simple_value=value)
        with files.writing(self.path / METRICS):
            self._metrics.write(to_json(result).encode() + b"\n")
            self._events.add_event(event)

    def save(self, algorithm: "Algorithm", iteration: int) -> None:
        """Adds a checkpoint, and only then removes the oldest."""
        saved = algorithm.save(self.path / CHECKPOINTS / f"{iteration:08d}")
        # Any with a higher number are from before a resume that had to pass over them.
        older = [p for p in files.numbered(saved.parent) if int(p.name) <= iteration]
        for directory in older[: -algorithm.config.keep_checkpoints]:
            shutil.rmtree(directory, ignore_errors=True)

    def _rewind(self, iteration: int) -> dict[str, Any] | None:
        size, last = 0, None
        with (self.path / METRICS).open("rb") as file:
            for line in file:
                try:
                    result = json.loads(line)
                    if result["training_iteration"] > iteration or not line.endswith(b"\n"):
                        break
                except (ValueError, KeyError, TypeError):
                    break
                size, last = size + len(line), result
        self._metrics.truncate(size)
        return last and {key: math.nan if value is None else value for key, value in last.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
        if self._is_new:  # Training never began: leave nothing behind.
            with contextlib.suppress(OSError):
                (self.path / _LOCK).unlink(missing_ok=True)
                self.path.rmdir()
