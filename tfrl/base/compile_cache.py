"""The directory in which XLA keeps compiled programs between runs.

It is no setting of a config, since a config travels with a checkpoint and a cache holds code.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import shlex
import tempfile
from pathlib import Path

from tfrl.base import files, machine

VARIABLE = "TFRL_COMPILE_CACHE"
MOST_BYTES, _ROOM = 2**29, 2**25  # A model's programs take about 4 MB.
_FLAG = "--tf_xla_persistent_cache_directory="
_ENTRIES = "xla_compile_cache__*"


def use() -> None:
    """Turns the cache on for this process and its children. TensorFlow reads that as it starts."""
    given, flags = os.environ.get(VARIABLE), os.environ.get("TF_XLA_FLAGS", "")
    if given is None and in_use():  # A parent's, or the user's own.
        return
    flags = re.sub(rf'{_FLAG}("(\\.|[^"])*"|\S*)', "", flags).strip()
    if given:
        with files.writing(f"the compile cache {given}"):
            flags += _flag(Path(given).expanduser().absolute())
    elif given is None:
        with contextlib.suppress(OSError, RuntimeError):  # No home, or a full or read-only one.
            home = Path(os.environ.get("XDG_CACHE_HOME", ""))
            root = (home if home.is_absolute() else Path.home() / ".cache") / "tfrl" / "compiled"
            root.mkdir(0o700, parents=True, exist_ok=True)
            flags += _flag(root.resolve()) if _is_private(root.resolve()) else ""
    if flags or "TF_XLA_FLAGS" in os.environ:
        os.environ["TF_XLA_FLAGS"] = flags.strip()


def _flag(root: Path) -> str:
    """Raises unless there is room. XLA fails a call whose program it cannot store."""
    _shrink(root)
    (directory := root / _build_key()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as probe:  # Free space says nothing of a quota.
        probe.write(bytes(_ROOM))
    quoted = str(directory).replace("\\", "\\\\").replace('"', '\\"')  # XLA splits at spaces.
    return f' {_FLAG}"{quoted}"'


def in_use() -> Path | None:
    flags = shlex.split(os.environ.get("TF_XLA_FLAGS", ""))
    return next((Path(x.removeprefix(_FLAG)) for x in flags if x.startswith(_FLAG)), None)


def clear(directory: Path) -> None:
    for entry in directory.glob(f"{_ENTRIES}.pb"):
        with contextlib.suppress(OSError):
            entry.unlink()


def _is_private(root: Path) -> bool:
    """Whoever may write to a directory above it could put another in its place, unless that one
    is sticky. A user's own group is the user."""
    user, own = os.geteuid(), root.stat()
    for each in (parent.stat() for parent in root.parents):
        writers = 0o002 if each.st_gid == user else 0o022
        if each.st_uid not in (0, user) or (each.st_mode & writers and not each.st_mode & 0o1000):
            return False
    return own.st_uid == user and not own.st_mode & 0o022


def _shrink(root: Path) -> None:
    """Deletes the programs that were read least recently. Other runs may be doing the same."""
    entries = []
    for entry in root.glob(f"*/{_ENTRIES}"):
        with contextlib.suppress(OSError):
            status = entry.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry))
    total = 0
    for _, size, entry in sorted(entries, reverse=True):
        if (total := total + size) > MOST_BYTES:
            with contextlib.suppress(OSError):
                entry.unlink()


def _build_key() -> str:
    """XLA's own key leaves out what the code was compiled by and for."""
    names = "tensorflow", "tensorflow-cpu", "tf-nightly"
    builds = [x.version for name in names for x in importlib.metadata.distributions(name=name)]
    is_known = machine.features() and not Path("/proc/driver/nvidia").exists()
    hardware = sorted(machine.features()), "" if is_known else platform.node()
    key = repr((platform.machine(), hardware, builds, os.environ.get("XLA_FLAGS")))
    return hashlib.sha256(key.encode()).hexdigest()[:16]
