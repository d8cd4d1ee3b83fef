"""A user's Keras model as a setting: its architecture as text, so that no file is needed again."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.base.errors import ConfigError

_MAX_BYTES = 768 << 10  # It must fit in a config file.

_TOO_LARGE = "The Keras model's architecture is past the limit of 768 KiB, about 1,000 layers."


@dataclasses.dataclass
class StoredModel:
    architecture: str = dataclasses.field(repr=False)  # Keras's JSON.
    file: str | None = None  # Where a new run finds the first weights...
    weights: Any = dataclasses.field(default=None, repr=False, compare=False)  # ...or these.


def stored(value: Any) -> Any:
    """From a Keras model, a `.keras` file or a stored config's mapping. Others stay as they are."""
    if isinstance(value, Mapping) and "architecture" in value:
        return StoredModel(str(value["architecture"]), value.get("file") and str(value["file"]))
    if hasattr(value, "to_json") and not isinstance(value, type):
        if not value.built:
            raise ConfigError(f"The model {value.name} is not built. Begin it with a keras.Input.")
        return StoredModel(_compact(value.to_json()), None, value.get_weights())
    if not (isinstance(value, str | os.PathLike) and os.fspath(value).lower().endswith(".keras")):
        return value
    path = Path(value).expanduser().absolute()
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
            return StoredModel(_compact(file.read(2 * _MAX_BYTES + 1)), str(path))
    except ConfigError:
        raise
    except Exception as error:  # Damage shows in too many ways to list.
        raise ConfigError(f"{value} cannot be read as a file of `model.save`: {error}") from None


def _compact(text: str | bytes) -> str:
    if len(text) > 2 * _MAX_BYTES:
        raise ConfigError(_TOO_LARGE)
    shared: dict[Any, int] = {}  # Keras's ids are addresses, which differ from process to process.

    def cleaned(values: dict[str, Any]) -> dict[str, Any]:
        if "shared_object_id" in values:
            values["shared_object_id"] = shared.setdefault(values["shared_object_id"], len(shared))
        return {key: x for key, x in values.items() if key != "compile_config"}

    text = json.dumps(json.loads(text, object_hook=cleaned), separators=(",", ":"))
    if len(text) > _MAX_BYTES:
        raise ConfigError(_TOO_LARGE)
    return text
