"""Checkpoints: a JSON manifest and the arrays that it names. No pickle, and no TensorFlow.

Replacing the manifest is the one step that commits a save, so a directory always holds a whole
checkpoint or none.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import operator
import re
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError, check_version
from tfrl.configs import text
from tfrl.specs.roles import Role, Team
from tfrl.specs.task import Task
from tfrl.storage import migrations

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{8}\.npz")
_REPLAY = re.compile(r"plan/\d+/")  # The arrays of each shard.
MAX_MANIFEST_BYTES = 64 << 20
_log = logging.getLogger("tfrl")


class DamagedError(CheckpointError):
    """Unlike a version from the future, a reason to try an older checkpoint."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: dict[str, Any]  # Plain values: reading them imports nothing.
    task: Task
    state: dict[str, Any]
    arrays_file: Path
    team: Team = dataclasses.field(default_factory=dict)  # Then `task` is its first policy's.
    skips_replay: bool = False
    as_written: dict[str, Any] = dataclasses.field(default_factory=dict)  # Before any migration.

    def arrays(self, group: str) -> dict[str, np.ndarray]:
        """The arrays of `model`, `learner`, `plan` or `average`."""
        try:
            with zipfile.ZipFile(self.arrays_file) as archive:
                members = archive.infolist()
                if sum(m.file_size for m in members) > self.arrays_file.stat().st_size or any(
                    m.compress_type != zipfile.ZIP_STORED for m in members
                ):
                    raise ValueError("it is compressed, and could expand without limit")
                named = {
                    m.filename.removesuffix(".npy"): _array(archive, m)
                    for m in members
                    if m.filename.startswith(f"{group}/")
                    and not (self.skips_replay and _REPLAY.match(m.filename))
                }
            named = migrations.arrays(named, self.as_written)
            return {name.removeprefix(f"{group}/"): array for name, array in named.items()}
        except Exception as error:  # Damage shows in too many ways to list.
            raise DamagedError(f"{self.arrays_file} is damaged: {error}") from None

    @contextlib.contextmanager
    def fitting(self, config: Mapping[str, Any]) -> Iterator[None]:
        """If its weights do not fit the plain `config`'s model, names the settings that differ."""
        try:
            yield
        except ConfigError as error:
            old, new = self.config.get("model", {}), config.get("model", {})
            keys = old if old.get("name") == new.get("name") else ["name"]
            changes = "".join(
                f"`model.{key}` was {old.get(key)}, and is now {new.get(key)}. "
                for key in keys
                if old.get(key) != new.get(key)
            )
            raise ConfigError(
                f"{self.path} has another model than this run. {changes}{error}"
            ) from None


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def write(
    directory: Path,
    config: dict[str, Any],
    task: Task,
    state: Mapping[str, Any],
    groups: Mapping[str, Mapping[str, np.ndarray]],
    team: Team | None = None,
) -> None:
    arrays: Any = {f"{g}/{name}": x for g, group in groups.items() for name, x in group.items()}
    arrays_file = directory / f"arrays-{uuid.uuid4().hex[:8]}.npz"
    with files.writing(f"the checkpoint {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        with files.replacing(arrays_file) as file:
            np.savez(file, **arrays)
        manifest = {
            "format_version": FORMAT_VERSION,
            "config": text.dump(config).split("\n"),  # YAML keeps infinities and numbers as keys.
            **task.to_json(),
            **({"team": [x.to_json() | team[x].to_json() for x in team]} if team else {}),
            "state": state,
            "arrays": arrays_file.name,
            "arrays_sha256": files.digest(arrays_file),
        }
        data = json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode()
        if len(data) > MAX_MANIFEST_BYTES:  # It could not be read back.
            arrays_file.unlink()
            raise CheckpointError(
                f"Cannot write the checkpoint {directory}: its manifest is past the limit of "
                f"{MAX_MANIFEST_BYTES:,} bytes. Lower `metrics_window`, or give each large Box one "
                "bound for all of its elements."
            )
        with files.replacing(directory / MANIFEST) as file:
            file.write(data)
        for old in directory.iterdir():
            if old.name not in (arrays_file.name, MANIFEST) and is_part(old):
                old.unlink()


def holds_replay(directory: Path) -> bool:
    for file in (x for x in directory.iterdir() if _ARRAYS.fullmatch(x.name)):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            if any(map(_REPLAY.match, archive.namelist())):
                return True
    return False


def rewrite(directory: Path, **state: Any) -> None:
    """Writes a checkpoint again without its replay, and with these values in its state."""
    saved = dataclasses.replace(_read(directory), skips_replay=True)
    groups = {name: saved.arrays(name) for name in ("model", "learner", "plan", "average")}
    write(directory, saved.config, saved.task, saved.state | state, groups, saved.team)


def is_part(file: Path) -> bool:
    """Whether a save, whole or cut short, could have left a file of this name."""
    name = file.name.removesuffix(files.PARTIAL)
    return name == MANIFEST or bool(_ARRAYS.fullmatch(name))


def candidates(path: Path) -> list[Path]:
    """`path` if it is a checkpoint, or else the checkpoints of the run there, newest first."""
    if (path / MANIFEST).exists():
        return [path]
    numbered = files.numbered(path / "checkpoints") or files.numbered(path)
    return [directory for directory in reversed(numbered) if (directory / MANIFEST).exists()]


def read(path: str | Path) -> Checkpoint:
    """A checkpoint, or a run's newest whole one. A damaged one is named and never partly loaded."""
    path = Path(path).expanduser()
    found = candidates(path)
    if not found:
        reason = "holds no checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {reason}. Give a run directory, or one from `algo.save`.")
    for directory in found[:-1]:
        try:
            return _read(directory)
        except DamagedError as error:
            _log.warning("%s Using the checkpoint before it.", error)
    return _read(found[-1])


def _read(directory: Path) -> Checkpoint:
    source = directory / MANIFEST
    try:
        manifest = json.loads(files.read_at_most(source, MAX_MANIFEST_BYTES))
        check_version(manifest["format_version"], FORMAT_VERSION, source)
        if manifest.pop("sha256") != _digest(manifest):
            raise ValueError("its checksum does not match")
        if not _ARRAYS.fullmatch(manifest["arrays"]):
            raise ValueError(f"it names the file {manifest['arrays']!r}")
        parse = functools.partial(text.parse, "\n".join(manifest["config"]), source)
        config = migrations.config(as_written := dict(migrations.values(parse)))
        task, state = Task.from_json(manifest), dict(manifest["state"])
        team = {Role.from_json(x): Task.from_json(x) for x in manifest.get("team", ())}
        if not 0 <= operator.index(state["tally"]["timesteps"]) < 2**63:
            raise ValueError("its count of steps is impossible")
        source = directory / manifest["arrays"]
        if files.digest(source) != manifest["arrays_sha256"]:
            raise ValueError("its checksum does not match")
    except CheckpointError:
        raise
    except Exception as error:  # Damage shows in too many ways to list.
        raise DamagedError(f"{source} is damaged: {type(error).__name__}: {error}.") from None
    return Checkpoint(directory, config, task, state, source, team, as_written=as_written)


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
