"""Sends a run to its trackers, each from a process of its own that follows `metrics.jsonl`.

So training never waits for one, and what a tracker has missed is still on the disk.
"""

import contextlib
import importlib.util
import itertools
import json
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import filelock

from tfrl.base import files
from tfrl.base.errors import ConfigError, check_version
from tfrl.configs import plain, text
from tfrl.storage.run_directory import CONFIG, METRICS
from tfrl.storage.trackers import TRACKERS

_WAIT_S = 10.0  # For the trackers, once training has ended. They then go on by themselves...
_LINGER_S = 300.0  # ...for this long.
_LAST_TRIES = 3
_EVERY_S, _RESULTS = 2.0, 200  # Between two sendings, and the most in one.
_SECRET = re.compile(r"(?i)api_?key|token(?!s|iz)|secret|passw|credential")
_log = logging.getLogger("tfrl")


def require_installed(names: Sequence[str]) -> None:
    for name in (name for name in names if not importlib.util.find_spec(name)):
        raise ConfigError(f"`tracking` names {name}, which is not installed: `pip install {name}`.")


class Tracking:
    def __init__(self, names: Sequence[str], run: Path) -> None:
        self._names, self._run, self._senders = names, run.absolute(), dict[str, Any]()
        self.export: Path | None = None

    def begin(self, iterations: int) -> None:
        """Once the run's files say where it goes on from."""
        for name in dict.fromkeys(self._names):
            command = [sys.executable, "-P", "-m", __name__, name, str(self._run), str(iterations)]
            with files.writing(self._run), (self._run / f"{name}.log").open("a") as log:
                self._senders[name] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *exception: object) -> None:
        if self._senders and self.export and _holds_secrets(self.export):
            _log.warning(
                "The export is not sent to a tracker, because it records a secret from "
                "`env_config` or `wrappers`. Give the secret in an environment variable instead."
            )
            self.export = None
        ending = {"export": self.export and str(self.export.absolute()), "is_whole": not failure}
        for sender in self._senders.values():
            with contextlib.suppress(OSError), sender.stdin:
                sender.stdin.write(json.dumps(ending).encode() + b"\n")
        # Among seeds, the next would be kept waiting. A trial must wait, as Ray ends its senders.
        until = time.monotonic() + _WAIT_S * (multiprocessing.parent_process() is None)
        for name, sender in self._senders.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                sender.wait(max(until - time.monotonic(), 0))
            if sender.poll() != 0:
                state = (
                    "Sending goes on in the background" if sender.poll() is None else "It failed"
                )
                _log.warning(
                    "%s does not have all of this run yet. %s; see %s. Resuming sends the rest.",
                    *(name, state, self._run / f"{name}.log"),
                )


class _Sender:
    def __init__(self, name: str, run: Path, iterations: int) -> None:
        self._name, self._run, self._file = name, run, run / f"{name}.json"
        state: Any = {"format_version": 1, "record": None, "sent": 0}
        self._state: Any = json.loads(self._file.read_text()) if self._file.exists() else state
        check_version(self._state["format_version"], 1, self._file)
        self._state["sent"] = min(self._state["sent"], iterations)  # Later ones were dropped.
        self._offset, self.tracker, self._is_described = 0, None, False

    def send(self) -> None:
        """All that is new."""
        if not self.tracker:
            self.tracker = TRACKERS[self._name](self._run, self._state["record"])
            self._save(record=self.tracker.record)
        if not self._is_described:
            self.tracker.describe(plain.dotted(_without_secrets(text.read(self._run / CONFIG))))
            self._is_described = True
        with (self._run / METRICS).open("rb") as file:
            file.seek(self._offset)
            while lines := [x for x in itertools.islice(file, _RESULTS) if x.endswith(b"\n")]:
                results = [
                    {key: x for key, x in result.items() if isinstance(x, int | float)}
                    for result in map(json.loads, lines)
                    if result["training_iteration"] > self._state["sent"]
                ]
                if results:
                    self.tracker.log(results)
                    self._save(sent=results[-1]["training_iteration"])
                self._offset += sum(map(len, lines))
                file.seek(self._offset)

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        files.write_text(self._file, json.dumps(self._state))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: "<hidden>" if _SECRET.search(str(key)) else _without_secrets(x)
            for key, x in value.items()
        }
    if isinstance(value, list | tuple):
        return [_without_secrets(x) for x in value]
    return re.sub(r"://[^/@\s]+@", "://<hidden>@", value) if isinstance(value, str) else value


def _holds_secrets(export: Path) -> bool:
    descriptions = (json.loads(path.read_bytes()) for path in export.rglob("tfrl.json"))
    settings = [[about["env_config"], about.get("wrappers")] for about in descriptions]
    return _without_secrets(settings) != settings


def _follow(name: str, run: Path, iterations: int) -> None:
    """Until the trainer says that it has ended, or dies."""
    ending, has_ended = {"export": None, "is_whole": False}, threading.Event()

    def wait() -> None:
        ending.update(json.loads(sys.stdin.readline() or "{}"))
        has_ended.set()
        time.sleep(_LINGER_S)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
    with filelock.FileLock(run / f".{name}.lock"):  # An earlier sender may still be at work.
        sender, pause = _Sender(name, run, iterations), _EVERY_S
        last_tries = _LAST_TRIES
        while last_tries:
            last_tries -= (is_last := has_ended.is_set())
            try:
                sender.send()
                if is_last and sender.tracker:
                    export = ending["export"] and Path(ending["export"])
                    return sender.tracker.finish(export, ending["is_whole"])
                pause = _EVERY_S
            except Exception as error:  # Each tracker has errors of its own.
                print(f"{time.ctime()}: {error!r}", flush=True)
                pause = min(2 * pause, 60)
            time.sleep(1) if is_last else has_ended.wait(pause)
    sys.exit(1)


if __name__ == "__main__":
    _follow(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
