"""Environments stepped on several cores, with the results that one process would give."""

import contextlib
import functools
import multiprocessing.connection
import os
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from tfrl.base import reaper
from tfrl.base.errors import Error, WorkerError
from tfrl.base.global_random import Stream
from tfrl.base.imports import Imports
from tfrl.configs.common import OnlineConfig
from tfrl.envs.batch import EnvBatch, LoopBatch
from tfrl.envs.making import EnvContext, EnvMaker, close_env, make_envs
from tfrl.specs.task import Task

_COLUMNS = "reward", "is_first", "is_last", "terminated", "costs"
_BEAT_S = 0.1
_CLOSE_WAIT_S = 5.0
_STUCK_AFTER_SIGTERM_S = 15.0  # By then the driver has given up its iteration.
_IN_ONE = "To keep them all in this process, set num_env_processes=1."


class Share:
    """Some of the environments, in whichever process holds them."""

    def __init__(self, envs: Sequence[Any], report: Callable[[], None] | None = None) -> None:
        self.envs, self._report = [_Reporting(x, report) if report else x for x in envs], report
        self.batch: Any = None  # Until it begins.

    def begin(self, *args: Any) -> Any:
        self.batch = LoopBatch(self.envs, *args)
        return self._rows()

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> Any:
        if active:
            self.batch.step(actions, active)
        return self._rows()

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        call = (lambda each: each.call(fn)) if self._report else fn
        return self.batch.foreach(call) if self.batch else list(map(call, self.envs))

    def _rows(self) -> Any:
        batch = self.batch
        return [*batch.obs, *(getattr(batch, name) for name in _COLUMNS)], batch.take_episodes()


class Process:
    """A `Share` in a new interpreter. `multiprocessing` would run the user's script again there."""

    def __init__(
        self,
        make_envs: Callable[[], Sequence[Any]],
        size: int,
        timeout_s: float = 120.0,
        start_timeout_s: float = 600.0,
        kind: type = Share,
    ) -> None:
        """`timeout_s` is for each call to one environment, from the first answer on."""
        self.size, self._unanswered = size, 0
        self._limit = "worker_start_timeout_s", start_timeout_s
        self._later_limit = "worker_timeout_s", timeout_s
        imports, pickled = Imports.here(), cloudpickle.dumps((make_envs, kind))
        paths = os.pathsep.join([*imports.paths, str(Path(__file__).parents[2])])
        self._pipe, theirs = multiprocessing.connection.Pipe()
        with theirs:
            code = f"import {__name__} as m; m.serve({theirs.fileno()})"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env=os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "-1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the driver, which must first save.
            )
        reaper.watch([-self._process.pid])
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)
        self._send((imports, pickled))

    def send(self, method: str, *args: Any) -> None:
        self._send((method, args))
        self._unanswered += 1

    def receive(self) -> Any:
        """The answer to the newest call. An interruption may have left older ones unread."""
        try:
            while self._unanswered:
                self._wait()
                if (answer := self._pipe.recv()) is not None:  # Or it only shows progress.
                    self._unanswered -= 1
        except (EOFError, OSError):
            self.close()
            answer = WorkerError(
                f"A process that steps environments ended with status {self._process.returncode}. "
                + _IN_ONE
            )
        self._limit = self._later_limit
        if isinstance(answer, Exception):
            raise answer
        return answer

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        self.send("foreach", cloudpickle.dumps(fn))
        return self.receive()

    def close(self) -> None:
        self._send(None)  # A simulator that the driver has forked holds the pipe open.
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_WAIT_S)
        self._kill()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` says that it has died.
            self._pipe.send(message)

    def _wait(self) -> None:
        # Counted in short waits, so that the time for which a job is suspended is left out.
        (setting, limit), waits = self._limit, 0
        while self._pipe.closed or not self._poll.poll(1000 * _BEAT_S):
            if self._process.poll() is not None:  # A simulator may still hold its end of the pipe.
                raise EOFError
            if (waits := waits + 1) * _BEAT_S > limit + _BEAT_S:
                self._kill()
                raise WorkerError(
                    f"A process that steps environments made no progress for {limit:g} s, and was "
                    f"ended. If your environment can take that long, raise `{setting}`."
                )

    def _kill(self) -> None:
        """With its group, which holds whatever its environments have started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class _Server:
    """The other end of a `Process`."""

    def __init__(self, pipe: multiprocessing.connection.Connection) -> None:
        self._pipe = pipe
        self._heard_at: float | None = None  # When the driver last had news, if it is waiting.

    def run(self, share: Any) -> None:
        def foreach(pickled: bytes) -> list[Any]:
            return share.foreach(cloudpickle.loads(pickled))

        methods: dict[str, Any] = {"begin": share.begin, "step": share.step, "foreach": foreach}
        with contextlib.suppress(EOFError, ConnectionError):
            while call := self._pipe.recv():
                self._heard_at = time.monotonic()
                try:
                    self._pipe.send(methods[call[0]](*call[1]))
                except Error as error:
                    self._pipe.send(error)
                except Exception:
                    frames = traceback.format_exc()
                    self._pipe.send(WorkerError(f"An environment's process failed: {frames}"))
                self._heard_at = None

    def report(self) -> None:
        if time.monotonic() - (self._heard_at or 0) > _BEAT_S:
            self._pipe.send(None)
            self._heard_at = time.monotonic()

    def on_sigterm(self, *_: Any) -> None:
        """A scheduler signals every process of a job, and the driver needs this one to finish its
        iteration. So it ends only if it is stuck."""

        def end_if_stuck(then: float | None) -> None:
            if then and then == self._heard_at:
                os.killpg(0, signal.SIGKILL)

        timer = threading.Timer(_STUCK_AFTER_SIGTERM_S, end_if_stuck, [self._heard_at])
        timer.daemon = True
        timer.start()


class _Reporting:
    """Shows progress before each call, since a row of many slow environments is long."""

    def __init__(self, env: Any, report: Callable[[], None]) -> None:
        self.env, self._report = env, report

    def reset(self, **options: Any) -> Any:
        self._report()
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        self._report()
        return self.env.step(action)

    def call(self, fn: Callable[[Any], Any]) -> Any:
        self._report()
        return fn(self.env)


def serve(descriptor: int) -> None:
    """Answers calls until the driver says to stop, or dies."""
    os.set_inheritable(descriptor, False)
    server = _Server(pipe := multiprocessing.connection.Connection(descriptor))
    signal.signal(signal.SIGTERM, server.on_sigterm)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    imports, pickled = pipe.recv()
    imports.adopt()
    with Stream(0):  # This imports modules, which may draw.
        make, kind = cloudpickle.loads(pickled)
    server.run(kind(envs := make(), server.report))
    for env in envs:
        close_env(env)


def share_out(
    maker: EnvMaker,
    contexts: Sequence[EnvContext],
    count: int,
    config: OnlineConfig,
    cleanup: contextlib.ExitStack,
    kind: type = Share,
) -> tuple[int, list[Process]]:
    """Among `count` processes: how many of the first are this one's to make, and the others."""
    own, *others = np.array_split(range(len(contexts)), min(count, len(contexts)))
    timeouts, processes = (config.worker_timeout_s, config.worker_start_timeout_s), []
    for share in others:
        theirs = [contexts[i] for i in share]
        make = functools.partial(make_envs, maker, theirs, config.imports, config.seed)
        processes.append(Process(make, len(share), *timeouts, kind))
        cleanup.callback(processes[-1].close)
    return len(own), processes


class ParallelBatch(EnvBatch):
    """The first environments are this process's own, and it steps them while the others work."""

    def __init__(
        self,
        envs: Sequence[Any],
        processes: Sequence[Process],
        task: Task,
        seed: int,
        info_metrics: Sequence[str],
    ) -> None:
        ends = np.cumsum([len(envs), *(process.size for process in processes)]).tolist()
        super().__init__(task, ends[-1], info_metrics)
        self._own, self._processes = Share(envs), processes
        self._parts = [slice(a, b) for a, b in zip([0, *ends], ends, strict=False)]
        self._call("begin", [(task, seed + part.start, info_metrics) for part in self._parts])

    def step(self, actions: Sequence[np.ndarray], active: Sequence[int]) -> None:
        self.calls += len(active)
        calls = [
            (
                [x[part] for x in actions],
                [i - part.start for i in active if part.start <= i < part.stop],
            )
            for part in self._parts
        ]
        self._call("step", calls)

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self._own.foreach(fn) + [x for each in self._processes for x in each.foreach(fn)]

    def restart_first(self, seed: int) -> None:
        self._drop(0)
        self._own.batch.restart_first(seed)

    def _call(self, method: str, args: Sequence[tuple[Any, ...]]) -> None:
        for process, its_args in zip(self._processes, args[1:], strict=True):
            process.send(method, *its_args)
        answers = [getattr(self._own, method)(*args[0]), *(p.receive() for p in self._processes)]
        whole = [*self.obs, *(getattr(self, name) for name in _COLUMNS)]
        for part, (columns, episodes) in zip(self._parts, answers, strict=True):
            for column, values in zip(whole, columns, strict=True):
                column[part] = values
            self._finished += episodes
