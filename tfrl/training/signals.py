"""Stopping on SIGINT, SIGTERM or a deadline at a point where the run can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_GRACE_S = 10.0


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Signals:
    """Inside the block, a signal is noted. It interrupts only `interruptible` code, and then only
    when it is repeated or ten seconds old: an iteration is given the time to finish."""

    def __init__(self, is_patient: bool = False) -> None:
        """With `is_patient`, a signal's age does not count."""
        self._is_patient = is_patient
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._may_interrupt = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        self._may_interrupt = True
        try:
            yield
        except Interrupted:
            pass
        finally:
            self._may_interrupt = False

    def _handle(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received = number
            if not self._is_patient:
                self._timer = threading.Timer(_GRACE_S, os.kill, (os.getpid(), number))
                self._timer.start()
        elif self._may_interrupt:
            raise Interrupted(number)


def _in_fork() -> None:
    """A simulator that an environment forks must end when it is told to."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if isinstance(getattr(signal.getsignal(number), "__self__", None), Signals):
            is_sigint = number == signal.SIGINT  # Ctrl-C reaches it too, but the run needs it yet.
            signal.signal(number, (lambda *_: None) if is_sigint else signal.SIG_DFL)


os.register_at_fork(after_in_child=_in_fork)


class OutOfTime(BaseException):
    """Not an `Exception`, which the pool would take for a failure of the environment."""


@contextlib.contextmanager
def deadline(seconds: float, may_cut: Callable[[], bool]) -> Iterator[None]:
    """Raises `OutOfTime` inside the block, at the first moment after `seconds` when `may_cut()`."""
    if seconds > threading.TIMEOUT_MAX or threading.current_thread() is not threading.main_thread():
        yield
        return
    done = threading.Event()

    def handle(*_: Any) -> None:
        if may_cut() and not done.is_set():
            done.set()
            raise OutOfTime

    def knock() -> None:  # A signal, since only that reaches an environment that is in a call.
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            wait = 0.1

    previous, thread = signal.signal(signal.SIGURG, handle), threading.Thread(target=knock)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGURG, signal.SIG_DFL if previous is None else previous)
