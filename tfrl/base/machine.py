"""What this process may use of the machine."""

import contextlib
import os
from pathlib import Path

import psutil

CORES = "TFRL_CORES"  # Set for a run that shares the machine with other seeds or trials.
_CONTAINER = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory() -> int:
    """The machine's memory in bytes, or less where a container or `ulimit -v` says so."""
    caps = [psutil.virtual_memory().total]
    for path in _CONTAINER:
        with contextlib.suppress(OSError, ValueError):  # No container, or one with no cap.
            caps.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        caps.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(cap for cap in caps if cap > 0)


def cores() -> int:
    if (share := os.environ.get(CORES, "")).isdecimal():
        return max(int(share), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
