"""A run's directory: its config, limits, metrics, TensorBoard events and checkpoints."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import filelock

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError
from tfrl.configs import text
from tfrl.storage import checkpoint
from tfrl.storage.checkpoint import MANIFEST, candidates, is_part
from tfrl.storage.logs import Logs

CONFIG, METRICS, CHECKPOINTS, _LOCK = "config.yaml", "metrics.jsonl", "checkpoints", ".lock"
LIMITS, BEST = "limits.yaml", "best"
_SAVED = ".saved"  # Says that the run has had a checkpoint.
SEEDS, SEARCH = "seeds.yaml", "search.json"  # In a directory of several runs.
_log = logging.getLogger("tfrl")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        with files.writing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                cleanup.enter_context(filelock.FileLock(path / _LOCK, timeout=0))
            except filelock.Timeout:
                raise CheckpointError(f"Another process is training in {path}.") from None
        yield


def claiming(path: Path, record: str, resume: bool) -> contextlib.AbstractContextManager[None]:
    """Claims a directory for several runs, which the file `record` in it lists."""
    # If every run failed to start, the corrected command may use the directory again.
    if (path / record).exists() and not resume and any(path.glob(f"*/{CONFIG}")):
        raise ConfigError(
            f"{path} already holds runs. Continue them with --resume, or choose another --run_dir."
        )
    inside = {x.name for x in path.iterdir()} - {_LOCK} if path.is_dir() else set()
    if path.is_file() or (inside and record not in inside):
        raise ConfigError(f"{path} holds something else. Give a new or empty --run_dir.")
    return _locked(path)


class RunDirectory:
    """Claims a directory for one training process, until the `with` block ends or it dies."""

    def __init__(self, path: str | Path, resume: bool) -> None:
        self.path = Path(path).expanduser()
        self._cleanup = contextlib.ExitStack()
        self._is_new = not self.path.exists()
        if self.path.is_file():
            raise ConfigError(f"`run_dir` {self.path} is a file; give a directory.")
        if (self.path / MANIFEST).exists():  # It would be loaded in place of the run's own.
            raise ConfigError(
                f"`run_dir` {self.path} is a checkpoint. Give its run's directory, or start a new "
                "run from it with --init_from."
            )
        for record in (x for x in (SEEDS, SEARCH) if (self.path / x).exists()):
            raise ConfigError(
                f"{self.path} holds several runs, as its {record} says. Choose another --run_dir."
            )
        is_run = (self.path / METRICS).exists() or (self.path / CHECKPOINTS).exists()
        if foreign := self._foreign(is_run):
            raise ConfigError(
                f"{foreign[0]} exists, and training would overwrite it. Move it, or choose another "
                "--run_dir."
            )
        if is_run and not resume:
            raise ConfigError(
                f"{self.path} already holds a run. Continue it with --resume, or choose another "
                "--run_dir."
            )
        if is_run:
            self._require_checkpoints()
        self._cleanup.enter_context(_locked(self.path))

    def _require_checkpoints(self) -> None:
        """A run that died before its first one starts again. One that has lost them must not."""
        folder, metrics = self.path / CHECKPOINTS, self.path / METRICS
        is_lost = not folder.exists() or ((self.path / _SAVED).exists() and not candidates(folder))
        if is_lost and metrics.exists() and metrics.stat().st_size:
            best = self.path / BEST
            weights = f" To begin from its best weights, add --init_from={best}." * best.is_dir()
            raise CheckpointError(
                f"{self.path} has results, but its checkpoints are gone, so it cannot be resumed. "
                f"Put {folder} back, or choose another --run_dir.{weights}"
            )

    def _foreign(self, is_run: bool) -> list[Path]:
        """Files that training would replace or remove, and that no run of tfrl wrote."""
        config = self.path / CONFIG
        if not is_run:
            return [path for path in (config, self.path / LIMITS) if path.exists()]
        if candidates(self.path) or (config.exists() and "format_version" in text.read(config)):
            return []
        # Another program's run, or one that was killed before it wrote its config.
        inside = [x for each in files.numbered(self.path / CHECKPOINTS) for x in each.iterdir()]
        return [x for x in (config, self.path / METRICS, *inside) if x.exists() and not is_part(x)]

    def begin(
        self, config: Mapping[str, Any], limits: Mapping[str, Any], iterations: int, timesteps: int
    ) -> dict[str, Any] | None:
        """Writes the settings, and sets aside whatever is from after the point that training is at.

        Gives the last result that stays.
        """
        self._is_new = False
        with files.writing(self.path):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            self._tidy(iterations)
            for name, values in {LIMITS: limits, CONFIG: config}.items():
                files.write_text(self.path / name, text.dump(dict(values)))
            self._logs = Logs(self.path / METRICS, iterations, timesteps, self._cleanup)
        return self._logs.kept

    def log(self, result: Mapping[str, Any]) -> None:
        self._logs.add(result)

    def save(
        self, write: Callable[[Path], Path], iterations: int, keep: int, is_exact: bool
    ) -> None:
        """Adds a checkpoint, and only then removes the oldest, and the replay of the others.

        If resuming `is_exact`, each keeps its replay, which it could not be resumed without.
        """
        if iterations:  # After a power cut, results must reach as far as this.
            self._logs.sync()
        saved = write(self.path / CHECKPOINTS / f"{iterations:08d}")
        files.sync_directory(saved.parent)
        with files.writing(self.path):
            (self.path / _SAVED).touch()
        for directory in files.numbered(saved.parent)[:-keep]:
            shutil.rmtree(directory, ignore_errors=True)
        for directory in () if is_exact else files.numbered(saved.parent)[:-1]:
            if checkpoint.holds_replay(directory):
                with contextlib.suppress(checkpoint.DamagedError):
                    checkpoint.rewrite(directory)

    def _tidy(self, iteration: int) -> None:
        """Leaves only checkpoints that could be resumed from, so that no other counts as kept."""
        for directory in files.numbered(self.path / CHECKPOINTS):
            if not (directory / MANIFEST).exists():
                _log.warning("%s is not a whole checkpoint, and is removed.", directory)
                shutil.rmtree(directory)
            elif int(directory.name) > iteration:  # The resume had to pass over it.
                aside = directory.with_suffix(".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                directory.rename(aside)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
        if self._is_new:  # Training never began: leave nothing behind.
            with contextlib.suppress(OSError):
                (self.path / _LOCK).unlink(missing_ok=True)
                self.path.rmdir()
