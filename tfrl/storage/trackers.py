"""MLflow and Weights & Biases, behind one interface. Each reads its own environment variables."""

import contextlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

STEP = "timesteps_total"


class MLflow:
    def __init__(self, run: Path, record: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The sender tries again.
        import mlflow

        self._entities, self._client = mlflow.entities, mlflow.MlflowClient()
        active = mlflow.start_run(record, run_name=None if record else run.name)
        self.record, self._known = active.info.run_id, active.data.params
        with contextlib.suppress(Exception):  # The record exists, and must not be made again.
            mlflow.end_run("RUNNING")  # The client needs no active run, and exiting would end it.

    def describe(self, settings: Mapping[str, Any]) -> None:
        known, kinds = self._known, self._entities
        values = {_mlflow_name(key): str(value)[:6000] for key, value in settings.items()}
        # A parameter cannot change, so one that a resume changed is a tag.
        tags = [kinds.RunTag(f"resumed.{k}", x) for k, x in values.items() if known.get(k, x) != x]
        params = [kinds.Param(key, x) for key, x in values.items() if key not in known]
        self._client.log_batch(self.record, params=params, tags=tags)

    def log(self, results: Sequence[Mapping[str, float]]) -> None:
        now, metric = int(time.time() * 1000), self._entities.Metric
        rows = [metric(_mlflow_name(k), x[k], now, int(x[STEP])) for x in results for k in x]
        self._client.log_batch(self.record, rows)

    def finish(self, export: Path | None, is_whole: bool) -> None:
        if export:
            self._client.log_artifacts(self.record, str(export), "export")
        self._client.set_terminated(self.record, "FINISHED" if is_whole else "KILLED")


def _mlflow_name(key: str) -> str:
    return re.sub(r"[^\w\-. /]|\.\.+|^[./]|/$", "_", key)[:240]


class WandB:
    def __init__(self, run: Path, record: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DIR", str(run))
        import wandb

        name = None if record or "WANDB_NAME" in os.environ else run.name
        # This process is not the one that trains, so its output and its load say nothing.
        quiet = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
        self._run = wandb.init(id=record, name=name, resume="allow", settings=quiet)
        self._run.define_metric("*", step_metric=STEP)
        self.record = self._run.id

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def log(self, results: Sequence[Mapping[str, float]]) -> None:
        for result in results:
            self._run.log(dict(result))

    def finish(self, export: Path | None, is_whole: bool) -> None:
        if export:
            self._run.log_artifact(str(export), f"export-{self.record}", "model")
        self._run.finish(0 if is_whole else 1)


TRACKERS: dict[str, Any] = {"mlflow": MLflow, "wandb": WandB}
