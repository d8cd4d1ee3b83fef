"""MLflow and Weights & Biases, behind one interface. Each reads its own environment variables."""

import contextlib
import hashlib
import os
import posixpath
import re
import secrets
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tfrl.configs.sharing import WITHHELD

ITERATION, STEP, SECONDS = "training_iteration", "timesteps_total", "time_total_s"
Row = Mapping[str, float]
_MLFLOW_BATCH = 1000  # The most values in one request.


class Tracker(Protocol):
    """A record is what the tracker calls a run. One is open at a time."""

    given: str | None  # The record that the tracker's environment variable names.

    def open(self, record: str, noted: Row | None) -> Row | None:
        """The last row that the record holds: empty if it has none, None if it cannot go on.

        `noted` is the answer where there is no server to ask.
        """

    def create(self) -> str:
        """Opens a new record, and gives its id."""

    def leave(self, is_superseded: bool) -> None:
        """Closes the open record, if there is one, in favour of another."""

    def describe(self, settings: Mapping[str, Any]) -> None: ...

    def log(self, rows: Sequence[Row]) -> None: ...

    def finish(self, exports: Mapping[str, Path], is_whole: bool) -> None:
        """`exports` are by the name of the policy, which is empty for a single agent."""


class MLflow:
    def __init__(self, run: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The sender tries again.
        import mlflow

        self.given = os.environ.pop("MLFLOW_RUN_ID", None)
        self._mlflow, self._name = mlflow, run.name
        self._run: Any = None

    @property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient()

    def _find(self, record: str) -> Any:
        try:
            found = self._client.get_run(record)
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return found if found.info.lifecycle_stage == "active" else None

    def open(self, record: str, noted: Row | None) -> Row | None:
        self._run = self._find(record)
        return self._run and self._run.data.metrics

    def create(self) -> str:
        parent = self._find(self.given) if self.given else None
        self._run = self._mlflow.start_run(
            experiment_id=parent and parent.info.experiment_id,
            parent_run_id=parent and parent.info.run_id,
            run_name=self._name,
            log_system_metrics=False,  # This process is not the one that trains.
        )
        with contextlib.suppress(Exception):  # The record exists, and must not be made again.
            self._mlflow.end_run("RUNNING")  # Exiting would end an active run.
        return self._run.info.run_id

    def leave(self, is_superseded: bool) -> None:
        if self._run and is_superseded:
            self._client.set_terminated(self._run.info.run_id, "KILLED")

    def describe(self, settings: Mapping[str, Any]) -> None:
        record, known, kinds = self._run.info.run_id, self._run.data, self._mlflow.entities
        values = {mlflow_name(key): str(value)[:6000] for key, value in settings.items()}
        params = [kinds.Param(key, x) for key, x in values.items() if key not in known.params]
        tags = [  # A parameter cannot change, so one that a resume changed is a tag.
            kinds.RunTag(f"resumed.{key}", x)
            for key, x in values.items()
            if x not in (known.tags.get(f"resumed.{key}", known.params.get(key, x)), WITHHELD)
        ]
        self._client.update_run(record, "RUNNING")
        self._client.log_batch(record, params=params, tags=tags, synchronous=True)

    def log(self, rows: Sequence[Row]) -> None:
        """A request holds whole rows where they fit, so that one which fails leaves no half."""
        count = max(_MLFLOW_BATCH // max(map(len, rows)), 1)
        for first in range(0, len(rows), count):
            values = [x for row in rows[first : first + count] for x in self._values(row)]
            self._client.log_batch(self._run.info.run_id, values, synchronous=True)

    def _values(self, row: Row) -> list[Any]:
        # MLflow stores a repeated value once if its time is the same, so that is not the clock's.
        time = self._run.info.start_time + round(1000 * row.get(SECONDS, 0))
        keys = sorted(row, key=lambda key: key in (ITERATION, SECONDS))  # They vouch for the rest.
        metric = self._mlflow.entities.Metric
        return [metric(mlflow_name(key), float(row[key]), time, int(row[STEP])) for key in keys]

    def finish(self, exports: Mapping[str, Path], is_whole: bool) -> None:
        record = self._run.info.run_id
        for name, path in exports.items():
            self._client.log_artifacts(record, str(path), f"export/{name}".rstrip("/"))
        self._client.set_terminated(record, "FINISHED" if is_whole else "KILLED")


def mlflow_name(key: str) -> str:
    """`key` if MLflow allows it. Otherwise it is spelt out, with a hash that keeps it distinct."""
    is_path = posixpath.normpath(key) == key and not key.startswith((".", "/"))
    if is_path and re.fullmatch(r"[\w\-. /]{1,240}", key):
        return key

    def spelt(found: re.Match[str]) -> str:
        is_symbol = found[0] == "%" or unicodedata.category(found[0]).startswith("S")
        return unicodedata.name(found[0], "_").lower() if is_symbol else "_"

    name = re.sub(r"[^\w\-. /]|(?:^|(?<=/))[./]", spelt, key)
    return f"{name[:231]}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:8]}"


class WandB:
    def __init__(self, run: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DIR", str(run))
        import wandb

        self.given = os.environ.pop("WANDB_RUN_ID", None)
        self._sweep = os.environ.pop("WANDB_SWEEP_ID", None)  # It overrides any other id.
        self._wandb, self._name = wandb, os.environ.get("WANDB_NAME", run.name)
        self._run: Any = None
        self._log_read = 0  # Bytes.

    def _start(self, record: str, **about: Any) -> None:
        self.leave(is_superseded=False)
        # This process is not the one that trains, so its output and its load say nothing. The
        # address of a Git remote and uncommitted changes may hold secrets.
        settings = self._wandb.Settings(
            console="off", x_disable_stats=True, x_disable_meta=True, save_code=False, git_remote=""
        )
        if self._sweep and record == self.given:
            settings.sweep_id = self._sweep
        self._run = self._wandb.init(id=record, resume="allow", settings=settings, **about)
        self._log_read = 0

    def open(self, record: str, noted: Row | None) -> Row | None:
        try:
            self._start(record, name=self._name if noted == {} else None)
        except self._wandb.Error as error:
            if "previously created and deleted" in str(error):  # It has no code or class.
                return None
            raise
        if self._run.offline:
            return noted
        # A row's step is its iteration less one. If not, the record has gaps, repeats or others'
        # rows. A summary that lags does no harm, since W&B drops a step that it already has.
        last = {key: x for key, x in dict(self._run.summary).items() if isinstance(x, int | float)}
        return last if last.get("_step", -1) == last.get(ITERATION, 0) - 1 else None

    def create(self) -> str:
        group = os.environ.get("WANDB_RUN_GROUP", self.given)
        self._start(record := secrets.token_hex(6), name=self._name, group=group)
        return record

    def leave(self, is_superseded: bool) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(int(is_superseded))

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._run.define_metric("*", step_metric=STEP)
        self._run.config.update(dict(settings), allow_val_change=True)

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(dict(row), step=int(row[ITERATION]) - 1, commit=True)
        self._require_upload()

    def finish(self, exports: Mapping[str, Path], is_whole: bool) -> None:
        if exports:
            artifact = self._wandb.Artifact(f"export-{self._run.id}", "model")
            for name, path in exports.items():
                artifact.add_dir(str(path), name or None)
            self._run.log_artifact(artifact)
        self._run.finish(0 if is_whole else 1)
        self._require_upload()

    def _require_upload(self) -> None:
        """After an answer such as 403, W&B stops uploading for good, and tells only its log."""
        with Path(self._run.settings.log_internal).open("rb") as log:
            log.seek(self._log_read)
            news, self._log_read = log.read(), log.tell()
        if b"filestream: fatal error" in news:
            raise ConnectionError(f"W&B refused rows; see {log.name}.")


TRACKERS: dict[str, Any] = {"mlflow": MLflow, "wandb": WandB}
