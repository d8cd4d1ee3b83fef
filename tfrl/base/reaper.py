"""Ends the processes that this one started, if it dies first, as it does on SIGKILL.

The file is also the script that watches: `reaper.py GRACE PARENT PID...`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

_EVERY_S = 0.2


def watch(pids: Iterable[int], grace_s: float = 3.0) -> None:
    """Once this process has died, sends these SIGTERM, and after `grace_s` kills what is left of
    them and their descendants. As for `kill`, a negative id stands for a leader and its group.

    The watcher ends by itself when they have all ended.
    """
    if ids := [str(pid) for pid in pids]:
        subprocess.run(
            [sys.executable, "-P", __file__, str(grace_s), str(os.getpid()), *ids],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A signal to this process's group must not reach it.
            check=False,
        )


@contextlib.contextmanager
def watching_children() -> Iterator[None]:
    """Watches the processes that the block starts, such as a simulator."""
    before = _children()
    try:
        yield
    finally:
        watch(_children() - before)


def _children() -> set[int]:
    """Of this thread. Only Linux lists them."""
    with contextlib.suppress(OSError):
        return set(map(int, Path("/proc/thread-self/children").read_bytes().split()))
    return set()


def _runs(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main(grace_s: float, parent_id: int, ids: list[int]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler signals every process of a job.
    # Looked up now: psutil then refuses to signal a stranger that has come by the same number.
    parent, watched = list[psutil.Process](), list[psutil.Process]()
    for pid in (parent_id, *map(abs, ids)):
        with contextlib.suppress(psutil.Error):
            (parent if pid == parent_id else watched).append(psutil.Process(pid))
    if os.fork():  # The caller goes on, with no child to wait for.
        return
    while any(map(_runs, parent)):
        if not any(map(_runs, watched)):
            return
        time.sleep(_EVERY_S)
    family = list(watched)
    for process in watched:
        with contextlib.suppress(psutil.Error):
            family += process.children(recursive=True)
            process.terminate()
    until = time.monotonic() + grace_s
    while any(map(_runs, family)) and time.monotonic() < until:
        time.sleep(_EVERY_S)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for group in (-pid for pid in ids if pid < 0):
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), [int(pid) for pid in sys.argv[3:]])
