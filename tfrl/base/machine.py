"""What this process may use of the machine."""

import contextlib
import functools
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CORES = "TFRL_CORES"  # Set for a run that shares the machine with other seeds or trials.
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory() -> int:
    """The machine's memory in bytes, or less where a container or `ulimit -v` says so."""
    caps = [psutil.virtual_memory().total]
    for (cap,) in (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")):
        caps.append(cap)
    if hasattr(psutil, "RLIMIT_AS"):
        caps.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(cap for cap in caps if cap > 0)


def cores() -> int:
    """Those that it may run on, or fewer where a container's quota says so."""
    if (share := os.environ.get(CORES, "")).isdecimal():
        return max(int(share), 1)
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = *_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([own, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for this process's control group and each above it that has a limit.

    Version 2 of control groups has the `controller` "".
    """
    own = Path()
    with contextlib.suppress(OSError):
        for _, names, path in (x.split(":", 2) for x in _OWN_GROUPS.read_text().splitlines()):
            own = Path(path.lstrip("/")) if controller in names.split(",") else own
    for group in (own, *own.parents):
        with contextlib.suppress(OSError, ValueError):  # No such group, or "max".
            texts = [(_GROUPS / controller / group / name).read_text() for name in files]
            yield [int(word) for text in texts for word in text.split()]


@functools.cache
def features() -> frozenset[str]:
    """The processor's instruction sets, where Linux lists them."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return frozenset(line.partition(":")[2].split())
    return frozenset()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Importing and tracing make many objects that stay. Each look for garbage among TensorFlow's
    million takes a third of a second."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def has_loaded_cuda() -> bool:
    with contextlib.suppress(OSError):
        return b"/libcuda.so" in Path("/proc/self/maps").read_bytes()
    return False


def share_gpus() -> None:
    """By default TensorFlow takes all of a card's memory, and a second process finds it full."""
    import tensorflow as tf

    for gpu in tf.config.list_physical_devices("GPU"):
        # It has started already, or the user has divided the card.
        with contextlib.suppress(RuntimeError, ValueError):
            if "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ:
                tf.config.experimental.set_memory_growth(gpu, True)
