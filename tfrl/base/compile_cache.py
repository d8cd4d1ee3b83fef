"""The directory in which XLA keeps compiled programs between runs.

It is no setting of a config, since a config travels with a checkpoint and a cache holds code.
"""

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import platform
import shlex
import shutil
from pathlib import Path

from tfrl.base import files, machine

VARIABLE = "TFRL_COMPILE_CACHE"
MOST_BYTES = 2**30  # A model's programs take about 4 MB.
_FLAG = "--tf_xla_persistent_cache_directory="
_ENTRIES = "xla_compile_cache__*"


def use() -> None:
    """Turns the cache on for this process and its children, unless TensorFlow has started."""
    given = os.environ.get(VARIABLE)
    if given == "" or not (root := Path(given).expanduser().absolute() if given else _own_root()):
        return
    _shrink(root)
    if not in_use():
        with files.writing(f"the compile cache {root}"):
            (directory := root / _build_key()).mkdir(parents=True, exist_ok=True)
        quoted = str(directory).replace("\\", "\\\\").replace('"', '\\"')  # XLA splits at spaces.
        flags = os.environ.get("TF_XLA_FLAGS", "")
        os.environ["TF_XLA_FLAGS"] = f'{flags} {_FLAG}"{quoted}"'.strip()


def in_use() -> Path | None:
    flags = shlex.split(os.environ.get("TF_XLA_FLAGS", ""))
    return next((Path(x.removeprefix(_FLAG)) for x in flags if x.startswith(_FLAG)), None)


def clear(directory: Path) -> None:
    for entry in directory.glob(_ENTRIES):
        with contextlib.suppress(OSError):
            entry.unlink()


def _own_root() -> Path | None:
    """None where a run could not write there, or where somebody else could."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME", ""))
        root = (home if home.is_absolute() else Path.home() / ".cache") / "tfrl" / "compiled"
        root.mkdir(0o700, parents=True, exist_ok=True)
        root = root.resolve()
        has_room = shutil.disk_usage(root).free > MOST_BYTES and os.access(root, os.W_OK)
        if _is_private(root):
            return root if has_room else None
    except (OSError, RuntimeError):  # No home, or one that is read-only.
        return None
    logging.getLogger("tfrl").info("Others can write to %s, so compiled code is not kept.", root)
    return None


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
    builds = sorted(
        f"{d.name} {d.version}"
        for d in importlib.metadata.distributions()
        if d.name.startswith(("tensorflow", "tf-", "tf_"))
    )
    processor = sorted(machine.features()) or platform.node()
    key = repr((platform.machine(), processor, builds, os.environ.get("XLA_FLAGS")))
    return hashlib.sha256(key.encode()).hexdigest()[:16]
