"""One config on several seeds, each an ordinary run in a process of its own."""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

from tfrl.base import files, machine, reaper
from tfrl.base.errors import ConfigError
from tfrl.configs import plain, text
from tfrl.storage import migrations
from tfrl.storage.run_directory import SEEDS, claiming
from tfrl.training import run
from tfrl.training.signals import Interrupted, Signals

MAX_SEEDS = 1000
_TO_SAVE_S = 60.0  # From SIGTERM, until a seed's process is taken for stuck.


@dataclasses.dataclass
class Seed:
    number: int
    path: Path
    settings: dict[str, Any]  # As a file holds them.
    options: dict[str, Any]  # For `tfrl.train`.
    status: str = "waiting"  # Then running, and then done, stopped or failed.
    result: Mapping[str, Any] | None = None
    error: str = ""

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")


def parse(words: Sequence[Any]) -> list[int]:
    numbers = [str(word).strip() for word in words]
    if not (0 < len(numbers) <= MAX_SEEDS and all(x.isdecimal() and len(x) < 19 for x in numbers)):
        raise ConfigError(
            f"`seeds` is {','.join(numbers)[:200]!r}, but should be up to {MAX_SEEDS:,} whole "
            "numbers, as in --seeds=1,2,3."
        )
    if len(set(map(int, numbers))) < len(numbers):
        raise ConfigError(f"`seeds` is {','.join(numbers)}, which names a seed twice.")
    return [int(number) for number in numbers]


def stored(directory: str | Path) -> dict[str, Any]:
    """The seeds, settings and limits that `directory` was last started with; none if it is new."""
    if not (path := Path(directory).expanduser() / SEEDS).exists():
        return {}
    values = text.read(path)
    kinds = {"seeds": list, "settings": dict, "limits": dict}
    if not all(isinstance(values.get(key), kind) for key, kind in kinds.items()):
        raise ConfigError(f"{path} is damaged: it should have `seeds`, `settings` and `limits`.")
    return values | {
        "seeds": parse(values["seeds"]),
        "settings": migrations.given(values["settings"]),
    }


def train(
    directory: Path,
    seeds: Sequence[Seed],
    record: Mapping[str, Any],
    resume: bool,
    show: Callable[[Seed], None],
) -> None:
    """Runs as many at a time as the cores allow. `show` gets each seed that has news."""
    workers = max(plain.from_plain(x.settings).workers for x in seeds)
    at_once = min(max(machine.cores() // (1 + workers), 1), len(seeds))
    waiting, running = list(seeds), dict[Any, tuple[Seed, Any]]()
    with claiming(directory, SEEDS, resume), Signals(is_patient=True) as signals:
        files.write_text(directory / SEEDS, text.dump({"format_version": 1, **record}))
        with signals.interruptible(), _ending(running):
            while running or (waiting and not signals.received):
                while waiting and len(running) < at_once and not signals.received:
                    reader, process = _start(seed := waiting.pop(0), machine.cores() // at_once)
                    running[reader], seed.status = (seed, process), "running"
                    show(seed)
                for reader in connection.wait(list(running), 0.2):
                    show(_hear(reader, running))
                for seed, process in running.values() if signals.received else ():
                    if seed.status == "running":
                        seed.status = "stopped"
                        process.terminate()  # It saves a checkpoint first.
    if signals.received:
        raise Interrupted(signals.received)


@contextlib.contextmanager
def _ending(running: dict[Any, tuple[Seed, Any]]) -> Iterator[None]:
    try:
        yield
    finally:
        for reader, (_, process) in running.items():
            reader.close()
            process.terminate()
            process.join(_TO_SAVE_S)
            process.kill()
            process.join()


def _start(seed: Seed, cores: int) -> tuple[Any, Any]:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process: Any = context.Process(target=_train, args=(seed, cores, writer))
    process.start()
    writer.close()
    reaper.watch([process.pid], _TO_SAVE_S)
    return reader, process


def _hear(reader: Any, running: dict[Any, tuple[Seed, Any]]) -> Seed:
    seed, process = running[reader]
    try:
        kind, value = reader.recv()
        setattr(seed, kind, value)
    except (EOFError, OSError):
        process.join()
        del running[reader]
        if seed.error or (process.exitcode and seed.status == "running"):
            seed.status = "failed"
            seed.error = seed.error or f"Its process ended with status {process.exitcode}."
        seed.status = "done" if seed.status == "running" else seed.status
    return seed


def _train(seed: Seed, cores: int, parent: Any) -> None:
    """In the seed's own process. If the parent dies, the run is stopped and saved."""
    os.setpgrp()  # Ctrl-C reaches it once, through the parent.
    os.set_inheritable(parent.fileno(), False)
    os.environ[machine.CORES] = str(cores)
    with seed.log.open("a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    logging.getLogger("tfrl").setLevel(logging.INFO)
    logging.getLogger("tfrl").addHandler(logging.StreamHandler())
    try:
        result = run.train(
            plain.from_plain(seed.settings),
            run_dir=seed.path,
            resume=True,
            callback=lambda result: parent.send(("result", result)),
            **seed.options,
        )
        parent.send(("result", result))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)
    except Exception as error:
        parent.send(("error", f"{type(error).__name__}: {error}"))
        raise
