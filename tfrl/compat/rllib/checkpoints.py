"""tfrl's checkpoints in RLlib's layout, with the RLlib config beside each."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tfrl.base import files
from tfrl.base.errors import CheckpointError
from tfrl.compat.rllib import keys, lacking, unused_keys
from tfrl.configs import plain, text
from tfrl.storage import checkpoint, migrations

CONFIG = "rllib_config.yaml"
_NUMBERED = re.compile(r"checkpoint_([0-9]+)")


class Saved(str):
    """A path, as `save` gave up to RLlib 2.6, with the `.checkpoint.path` of later versions."""

    @property
    def checkpoint(self) -> SimpleNamespace:
        return SimpleNamespace(path=str(self))

    def __getattr__(self, name: str) -> Any:
        raise lacking.attribute("saved path", name, ["checkpoint"])


def numbered(directory: str | Path, iteration: int) -> Path:
    return Path(directory).expanduser() / f"checkpoint_{iteration:06d}"


def read(source: Any) -> checkpoint.Checkpoint:
    """The checkpoint at `source`, or the one with the highest number in it."""
    path = Path(getattr(source, "path", source)).expanduser()  # Tune's `Checkpoint` has a path.
    inside = {
        int(match[1]): child
        for child in path.glob("checkpoint_*")
        if (match := _NUMBERED.fullmatch(child.name)) and checkpoint.candidates(child)
    }
    path = inside[max(inside)] if inside else path
    marks = ("rllib_checkpoint.json", "algorithm_state.pkl", "*.tune_metadata")
    folder = path.parent if path.is_file() else path
    found = (any(folder.glob(within + mark)) for mark in marks for within in ("", "checkpoint_*/"))
    if not checkpoint.candidates(path) and any(found):
        raise CheckpointError(
            f"{path} is one of RLlib's checkpoints, which tfrl cannot read: they are pickles of "
            "other networks. Train again, or clone its logged episodes with `--algo=bc`."
        )
    return checkpoint.read(path)


def write_config(directory: Path, config: Mapping[str, Any]) -> None:
    values = {"format_version": text.FORMAT_VERSION, "config": storable(config)}
    with files.writing(f"the checkpoint {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        with files.replacing(directory / CONFIG) as file:
            file.write(text.dump(values).encode())


def read_config(directory: Path) -> dict[str, Any]:
    """An object that a file cannot hold has left a marker, as in tfrl's own configs."""
    if not (source := directory / CONFIG).exists():
        raise CheckpointError(
            f"{directory} has no {CONFIG}. Use `tfrl.restore`, or build an algorithm and call its "
            "`restore`."
        )
    values = migrations.values(functools.partial(text.read, source))
    if not isinstance(values.get("config"), dict):
        raise CheckpointError(f"{source} is damaged: it has no `config`.")
    return migrations.without_retired(values["config"])


def storable(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The config as plain values."""
    values = {}
    for key, value in config.items():
        name = keys.RENAMED.get(f"{prefix}{key}", f"{prefix}{key}")
        is_unused = unused_keys.why_no_effect(name) or unused_keys.refusal(name)
        if name in ("policies", "policy_mapping_fn", "policies_to_train"):
            continue  # The checkpoint's own config holds what they came to.
        if name == "evaluation_config" and hasattr(value, "to_dict"):  # A builder.
            value = value.to_dict()
        if name in keys.GROUPS and isinstance(value, Mapping):
            values[key] = storable(value, f"{name}.")
        elif not is_unused or isinstance(value, bool):  # An unused object must not bar loading.
            values[key] = plain.as_plain(value, isinstance(value, Mapping))
    return values
