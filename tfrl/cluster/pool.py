"""Actors that may fail. All of tfrl's fault handling is here."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from tfrl.base.errors import WorkerError
from tfrl.cluster.hosts import Failure, Hosts

_log = logging.getLogger("tfrl")
_MAX_BACKOFF_S = 60.0
_CLOSE_WAIT_S = 5.0


@dataclasses.dataclass(frozen=True)
class FaultPolicy:
    """Named as the settings are, since errors quote them."""

    ignore_worker_failures: bool
    max_worker_retries: int
    worker_timeout_s: float
    worker_start_timeout_s: float


@dataclasses.dataclass(eq=False)
class Call:
    """A call on an actor. Once `done`, it has either a `value` or a `failure`."""

    index: int
    method: str
    handle: Any
    is_work: bool = True  # Its success shows that the actor is healthy.
    may_raise: bool = False  # What it raises is the caller's problem, not the actor's.
    done: bool = False
    value: Any = None
    failure: Failure | None = None


@dataclasses.dataclass(eq=False)
class _Slot:
    """A place for one actor, through all of its replacements."""

    process: Any = None
    calls: collections.deque[Call] = dataclasses.field(default_factory=collections.deque)
    launch: int = -1
    retry_at: float | None = None  # Set while it is down.
    started: bool = False
    healthy: bool = False
    failures: int = 0  # In a row.
    heartbeat: object = None
    changed_at: float = 0.0  # When the heartbeat last changed, or the start began.
    checked_at: float = 0.0


class Pool:
    """Keeps one actor running for each index: `factory(index, launch, *args)`.

    | What happens | Result |
    | --- | --- |
    | An actor raises | `WorkerError`, or with `ignore_worker_failures` a retry with back-off |
    | Its process is lost, or makes no progress | It is replaced |
    | Every actor has used up its retries | `WorkerError` |

    Nothing happens between calls to `poll`, so one thread drives a pool.
    """

    def __init__(
        self,
        hosts: Hosts,
        indices: Iterable[int],
        factory: Callable[..., Any],
        args: tuple[Any, ...],
        faults: FaultPolicy,
        *,
        name: str = "Worker",
        first_launch: int = 0,
        is_light: bool = False,
    ) -> None:
        """Light actors mostly wait, and reserve no CPU."""
        self.hosts, self._factory, self._args = hosts, factory, args
        self._faults, self._name, self._is_light = faults, name, is_light
        self.next_launch, self.restarts = first_launch, 0
        self._slots = {index: _Slot() for index in indices}
        self._standing: list[tuple[str, tuple[Any, ...]]] = []  # Made again on each new actor.
        self._error: Exception | None = None
        for index in self._slots:
            self._start(index)

    @property
    def num_healthy(self) -> int:
        return sum(slot.healthy for slot in self._slots.values())

    def running(self) -> list[int]:
        return [index for index, slot in self._slots.items() if slot.started]

    def local_actor(self, index: int) -> Any:
        """The actor itself, where the hosts are this process."""
        return getattr(self._slots[index].process, "actor", None) if self._slots else None

    def launch(self, index: int) -> int:
        return self._slots[index].launch

    def wait_for_start(self) -> None:
        """Returns once every actor has started or failed."""
        while any(not s.started and not s.failures for s in self._slots.values()):
            self.poll()

    def submit(self, index: int, method: str, *args: Any, **kind: Any) -> Call:
        slot = self._slots[index]
        call = Call(index, method, self.hosts.call(slot.process, method, *args), **kind)
        slot.calls.append(call)
        return call

    def wait(self, calls: Iterable[Call]) -> None:
        for call in calls:
            while not call.done:
                self.poll()

    def drain(self) -> None:
        """Takes in every call that has finished, without waiting."""
        waiting = None
        while waiting != (waiting := [len(slot.calls) for slot in self._slots.values()]):
            self.poll(0)

    def broadcast(self, method: str, *args: Any, remember: bool) -> list[Any]:
        """Calls every running actor, and with `remember` every later one as it starts."""
        self.wait_for_start()
        shared = tuple(self.hosts.share(arg) for arg in args)
        calls = [
            self.submit(i, method, *shared, is_work=False, may_raise=True) for i in self.running()
        ]
        self.wait(calls)
        for call in calls:
            if call.failure and not call.failure.lost:
                raise self._as_error(call.index, call.failure) from call.failure.cause
        if remember:
            self._standing.append((method, shared))
            # A replacement that is on its way may wait long for a node, so nothing waits for it.
            reached = {call.index for call in calls if not call.failure}
            for index, slot in self._slots.items():
                if index not in reached and slot.retry_at is None:
                    self.submit(index, method, *shared, is_work=False)
        return [call.value for call in calls if not call.failure]

    def poll(self, timeout: float = 0.1) -> None:
        """Waits up to `timeout` for calls to finish, and deals with whatever has failed."""
        if self._error:
            raise self._error
        heads = {slot.calls[0].handle: slot for slot in self._slots.values() if slot.calls}
        if not heads:
            time.sleep(timeout)
        for handle in self.hosts.wait(list(heads), timeout) if heads else ():
            self._finish(heads.pop(handle), self.hosts.result(handle))
        for slot in heads.values():
            self._watch(slot)
        for index, slot in self._slots.items():
            if slot.retry_at is not None and time.monotonic() >= slot.retry_at:
                self.restarts += 1
                self._start(index)

    def close(self) -> None:
        """Lets each actor close what it holds, within a few seconds, and ends it."""
        slots = [slot for slot in self._slots.values() if slot.process is not None]
        self._slots, self._error = {}, WorkerError("This algorithm has been stopped.")
        try:
            for slot in slots:
                self.hosts.interrupt(slot.process)
            closing = [self.hosts.call(slot.process, "close") for slot in slots]
            deadline = time.monotonic() + _CLOSE_WAIT_S
            while closing and (left := deadline - time.monotonic()) > 0:
                done = self.hosts.wait(closing, left)
                closing = [handle for handle in closing if handle not in done]
        finally:
            for slot in slots:
                self.hosts.kill(slot.process)

    def _start(self, index: int) -> None:
        slot = self._slots[index]
        slot.process = slot.process or self.hosts.spawn(self._is_light)
        slot.launch, slot.retry_at = self.next_launch, None
        slot.changed_at = time.monotonic()
        self.next_launch += 1
        self.submit(index, "start", self._factory, index, slot.launch, *self._args, is_work=False)
        for method, args in self._standing:
            self.submit(index, method, *args, is_work=False)

    def _finish(self, slot: _Slot, value: Any) -> None:
        call = slot.calls[0]
        if isinstance(value, Failure) and (value.lost or not call.may_raise):
            self._fail(call.index, value)
            return
        slot.calls.popleft()
        call.done, call.handle = True, None
        call.value, call.failure = (None, value) if isinstance(value, Failure) else (value, None)
        slot.started, slot.changed_at = True, time.monotonic()
        if call.is_work:
            slot.healthy, slot.failures = True, 0

    def _watch(self, slot: _Slot) -> None:
        """The deadline is on progress, not on a call: a slow worker is fine, a stuck one is not."""
        now, faults = time.monotonic(), self._faults
        if now - slot.checked_at < min(faults.worker_timeout_s / 8, 1.0):
            return
        slot.checked_at = now
        if slot.started and (heartbeat := self.hosts.heartbeat(slot.process)) != slot.heartbeat:
            slot.heartbeat, slot.changed_at = heartbeat, now
        setting = "worker_timeout_s" if slot.started else "worker_start_timeout_s"
        if now - slot.changed_at > (limit := getattr(faults, setting)):
            problem = "made no progress for" if slot.started else "did not start within"
            self._fail(
                slot.calls[0].index, Failure(f"it {problem} {limit:g} s (`{setting}`).", True)
            )

    def _fail(self, index: int, failure: Failure) -> None:
        slot = self._slots[index]
        while slot.calls:  # From their callers' side, these are simply lost.
            call = slot.calls.popleft()
            call.done, call.handle, call.failure = True, None, failure._replace(lost=True)
        slot.started = slot.healthy = False
        slot.failures += 1
        if not (failure.lost or self._faults.ignore_worker_failures):
            self._error = self._as_error(index, failure)
            raise self._error from failure.cause
        if all(s.failures > self._faults.max_worker_retries for s in self._slots.values()):
            self._error = WorkerError(
                f"Every {self._name.lower()} has failed, and {self._faults.max_worker_retries} "
                f"retries each have not helped. {self._name} {index} failed last: {failure.message}"
            )
            raise self._error from failure.cause
        # After one exception the process is probably sound, and reusing it saves its start-up.
        if failure.lost or slot.failures > 1:
            if not failure.lost:
                self.hosts.wait([self.hosts.call(slot.process, "close")], 1.0)
            self.hosts.kill(slot.process)
            slot.process = None
        delay = min(0.5 * (2 ** min(slot.failures - 1, 10) - 1), _MAX_BACKOFF_S)
        slot.retry_at = time.monotonic() + delay
        detail = failure.message if slot.failures == 1 else failure.message.partition("\n")[0]
        _log.warning("%s %d failed, and restarts in %g s: %s", self._name, index, delay, detail)

    def _as_error(self, index: int, failure: Failure) -> Exception:
        if failure.kind:
            return failure.kind(failure.message)
        return WorkerError(f"{self._name} {index} failed: {failure.message}")
