"""Sends a run to its trackers, each from a process of its own that follows `metrics.jsonl`.

So training never waits for one, and what a tracker has missed is still on the disk. A record holds
exactly the first rows of that file. After any failure, the tracker itself is asked how many.
"""

import contextlib
import hashlib
import importlib.util
import itertools
import json
import logging
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import filelock

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError, check_version
from tfrl.configs import plain, sharing, text
from tfrl.storage.run_directory import CONFIG, METRICS, SEARCH, SEEDS
from tfrl.storage.trackers import ITERATION, SECONDS, TRACKERS, Row, Tracker

_WAIT_S = 10.0  # For the trackers, once training has ended. They then go on by themselves...
_LINGER_S = 300.0  # ...for this long.
_EVERY_S, _ROWS = 2.0, 200  # Between two sendings, and the most in one.
_LONGEST_PAUSE_S = 30.0  # After failures.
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
            # Importing tfrl has already loaded this module, which runpy would warn of.
            python = [sys.executable, "-P", "-Wignore::RuntimeWarning:runpy", "-m", __name__]
            command = [*python, name, str(self._run), str(iterations)]
            with files.writing(self._run), (self._run / f"{name}.log").open("a") as log:
                self._senders[name] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *exception: object) -> None:
        self.end(is_whole=not failure)

    def end(self, is_whole: bool) -> None:
        ending = {"export": self.export and str(self.export.absolute()), "is_whole": is_whole}
        for sender in self._senders.values():
            with contextlib.suppress(OSError), sender.stdin:
                sender.stdin.write(json.dumps(ending).encode() + b"\n")
        # Among seeds, the next would be kept waiting.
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


def catch_up(names: Sequence[str], run: Path, is_whole: bool) -> None:
    """Sends what the trackers still lack of a run that has ended."""
    if (
        names
        and (run / METRICS).exists()
        and (lines := (run / METRICS).read_bytes().split(b"\n")[:-1])
    ):
        last = int(_numbers(lines[-1])[ITERATION])
        trackers = Tracking([x for x in names if _state(run / f"{x}.json")["sent"] != last], run)
        trackers.begin(last)
        trackers.end(is_whole)


def _state(path: Path) -> dict[str, Any]:
    """The run's record, an export that is still to send, and the last row of a finished record."""
    if not path.exists():
        return {"format_version": 1, "record": None, "sent": 0}
    state = json.loads(path.read_text())
    check_version(state["format_version"], 1, path)
    return state


class _Sender:
    def __init__(self, name: str, run: Path, iterations: int) -> None:
        self._run, self._file, self._resumed_at = run, run / f"{name}.json", iterations
        self._state = self._saved = _state(self._file)
        self._tracker: Tracker = TRACKERS[name](run)
        self._is_open = False
        self._offset, self._line = 0, b""  # The end of the last line that was sent, and that line.

    def send(self) -> None:
        """All that is new."""
        was_open, self._is_open = self._is_open, False  # Until this has succeeded.
        if not was_open:
            self._open()
        self._note()
        while lines := self._next_lines():
            self._tracker.log([_numbers(line) for line in lines])
            self._offset, self._line = self._offset + sum(map(len, lines)), lines[-1]
        self._is_open = True

    def finish(self, export: str | None, is_whole: bool) -> None:
        self._note(export=export or self._state.get("export"))
        self.send()
        self._is_open = False
        self._tracker.finish(_versions(self._state["export"]), is_whole)
        last = _numbers(self._line or b"{}")
        self._note(sent=last.get(ITERATION, 0), seconds=last.get(SECONDS), export=None)
        if self._saved["record"] != self._state["record"]:  # A resume would start another.
            raise CheckpointError(f"{self._file} does not name the record yet.")

    def _open(self) -> None:
        """Goes on in the run's record, or else starts one that gets every row.

        No tracker can take rows back, and a resume after a kill replaces those past its checkpoint.
        """
        state, tracker = self._state, self._tracker
        if record := state["record"]:
            noted = {ITERATION: state["sent"], SECONDS: state.get("seconds") or math.nan}
            goes_on = self._seek(tracker.open(record, noted if state["sent"] else None))
        elif (record := tracker.given) and _claim(record, self._run):
            last = tracker.open(record, {})
            goes_on = last is not None and ITERATION not in last
        else:
            goes_on = False
        if not goes_on:
            tracker.leave(is_superseded=bool(state["record"]))
            record, self._offset, self._line = tracker.create(), 0, b""
        self._note(record=record, sent=0, seconds=None)
        tracker.describe(_settings(self._run))

    def _seek(self, last: Row | None) -> bool:
        """Moves past a record's `last` row. False if that is not one of the run's."""
        self._offset, self._line = 0, b""
        if last is None or ITERATION not in last:
            return last is not None
        while lines := self._next_lines():
            for line in lines:
                self._offset, self._line = self._offset + len(line), line
                if (row := _numbers(line))[ITERATION] != last[ITERATION]:
                    continue
                # Its time tells it from a row that a resume put in its place.
                if math.isnan(seconds := last.get(SECONDS, math.nan)):
                    return SECONDS not in row or row[ITERATION] <= self._resumed_at
                return math.isclose(seconds, row.get(SECONDS, math.nan))
        return False

    def _next_lines(self) -> list[bytes]:
        with (self._run / METRICS).open("rb") as file:
            file.seek(self._offset - len(self._line))
            if file.read(len(self._line)) != self._line:
                raise CheckpointError(f"A resume has rewritten {METRICS}.")
            lines = itertools.islice(file, _ROWS)
            return list(itertools.takewhile(lambda line: line.endswith(b"\n"), lines))

    def _note(self, **changes: Any) -> None:
        """A full disk does not hold up the rows: the next call writes what this one could not."""
        self._state = self._state | changes
        try:
            if self._state != self._saved:
                files.write_text(self._file, json.dumps(self._state))
                self._saved = self._state
        except CheckpointError as error:
            _log.warning("%s", error)


def _numbers(line: bytes) -> Row:
    return {key: x for key, x in json.loads(line).items() if isinstance(x, int | float)}


def _settings(run: Path) -> dict[str, Any]:
    values = sharing.shared(text.read(run / CONFIG))
    if values.get("ray_address"):  # It may hold a password or a token.
        values["ray_address"] = sharing.WITHHELD
    return plain.dotted(values)


def _versions(export: str | None) -> dict[str, Path]:
    """A team's export is a directory of policies, whose earlier versions are not this run's."""
    if not (export and (path := Path(export)).is_dir()):
        return {}
    team = {x.name: found[-1] for x in path.iterdir() if (found := files.numbered(x))}
    return team or {"": path}


def _claim(record: str, run: Path) -> bool:
    """Whether `run` may have a record that the environment names, as it does to every run there."""
    if any((run.parent / name).exists() for name in (SEEDS, SEARCH)):
        return False
    link = Path(tempfile.gettempdir(), f"tfrl-{hashlib.sha256(record.encode()).hexdigest()[:32]}")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(run)  # Of runs that start together, one succeeds.
    return link.readlink() == run


def _follow(name: str, run: Path, iterations: int) -> None:
    """Until the trainer has ended or died, and the tracker has everything."""
    ending: dict[str, Any] = {"export": None, "is_whole": False}
    has_ended = threading.Event()

    def wait() -> None:
        ending.update(json.loads(sys.stdin.readline() or "{}"))
        has_ended.set()
        time.sleep(_LINGER_S)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
    with filelock.FileLock(run / f".{name}.lock"):  # An earlier sender may still be at work.
        sender, pause = _Sender(name, run, iterations), _EVERY_S
        while True:
            is_last = has_ended.is_set()
            try:
                if is_last:
                    return sender.finish(**ending)
                sender.send()
                pause = _EVERY_S
            except Exception as error:  # Each tracker has errors of its own.
                _log.warning("%s: %r", time.ctime(), error)
                pause = min(2 * pause, _LONGEST_PAUSE_S)
            if is_last:
                time.sleep(pause)
            elif has_ended.wait(pause):
                pause = _EVERY_S / 2


if __name__ == "__main__":
    _follow(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
