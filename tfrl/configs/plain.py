"""Configs to and from plain values, as files and flags hold them."""

import collections
import logging
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.base import registry
from tfrl.base.errors import ConfigError, check_version, suggest
from tfrl.configs.base import Settings
from tfrl.configs.common import Config
from tfrl.configs.models import MODELS, CustomConfig
from tfrl.configs.stored_model import StoredModel
from tfrl.configs.text import FORMAT_VERSION, MAX_DEPTH, dump, require_small

CONFIGS: dict[str, type[Config]] = {}  # Filled by the table in `tfrl.api`.
_UNSAVED = "<not saved: "
# Arguments of these types are stored as {"<type>": [name, plain value]}, to keep their type.
TYPED = "<type>"
_TYPES: dict[str, Any] = {"Path": Path, "OrderedDict": collections.OrderedDict} | {
    f"numpy.{kind.__name__}": kind for kind in (np.dtype(code).type for code in "?bhilBHILefdU")
}


def to_plain(config: Config) -> dict[str, Any]:
    """Every setting. An object that has no name to be found by leaves a marker."""
    return {"format_version": FORMAT_VERSION, "algo": config.algo, **as_plain(config)}


def as_plain(value: Any, is_argument: bool = False) -> Any:
    """An argument of a user's code must come back as it was, so a name cannot stand for it."""
    if isinstance(value, Settings):
        return {key: as_plain(item, isinstance(item, dict)) for key, item in value}
    if isinstance(value, StoredModel):
        return {"architecture": value.architecture, "file": value.file}
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    # Exact types: a subclass, such as a named tuple, would come back as its base.
    if kind is dict or (isinstance(value, Mapping) and not is_argument):
        return {
            _plain_key(key): as_plain(item, is_argument or isinstance(item, dict))
            for key, item in value.items()
        }
    if kind in (list, tuple):
        return (kind if is_argument else list)(as_plain(item, is_argument) for item in value)
    for name, known in _TYPES.items():
        if kind is known or (known is Path and isinstance(value, Path)):
            bare = (
                str(value)
                if known is Path
                else dict(value)
                if name == "OrderedDict"
                else value.item()
            )
            return {TYPED: [name, as_plain(bare, True)]} if is_argument else as_plain(bare)
    found = callable(value) and not is_argument and registry.name_of(value)
    return found or f"{_UNSAVED}{kind.__name__}>"


def _plain_key(key: Any) -> Any:
    """NumPy's scalars find the same entries as Python's."""
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    key = key.item() if isinstance(key, np.generic) else key
    return (
        key
        if key is None or type(key) in (bool, int, float, str)
        else f"{_UNSAVED}{type(key).__name__}>"
    )


def with_types(value: Any) -> Any:
    """The inverse of `as_plain` for arguments."""
    if type(value) is dict and set(value) == {TYPED}:
        try:
            name, bare = value[TYPED]
            return _TYPES[name](with_types(bare))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ConfigError(f"{reprlib.repr(value)} is not a value that tfrl stores.") from None
    if type(value) is dict:
        return {key: with_types(item) for key, item in value.items()}
    return type(value)(map(with_types, value)) if type(value) in (list, tuple) else value


def from_plain(values: Mapping[str, Any]) -> Config:
    """What an earlier release stored must first go through `migrations.config`."""
    values = dict(values)
    version, algo = values.pop("format_version", FORMAT_VERSION), values.pop("algo", "ppo")
    check_version(version, FORMAT_VERSION, "This config", ConfigError)
    if not isinstance(algo, str) or algo.lower() not in CONFIGS:
        raise ConfigError(f"Unknown algorithm {algo!r}. {suggest(algo, CONFIGS)}")
    cls = CONFIGS[algo.lower()]
    for key, value in values.items():
        require_small(value, f"`{key}`")
    return cls(**{str(key): with_types(value) for key, value in values.items()})


def dotted(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= dotted(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def require_storable(config: Config) -> None:
    """Raises now what would otherwise stop the first checkpoint."""
    dump(to_plain(config))


def is_unsaved(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_UNSAVED)


def refuse_unsaved(value: Any, key: str = "") -> None:
    """Raises if a stored config still holds a marker where an object once was."""
    if isinstance(value, Settings | Mapping):
        for name, item in dict(value).items():
            refuse_unsaved(name, key)
            refuse_unsaved(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_unsaved(item, key)
    elif is_unsaved(value):
        raise ConfigError(
            f"`{key}` was a Python object ({value[len(_UNSAVED) : -1]}) that a file cannot hold. "
            f"Give it again, as {key.split('.')[0]}=..."
        )


def override(values: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """`values` with one dotted key set. Naming another model keeps the settings that it has."""
    if key.count(".") >= MAX_DEPTH:
        raise ConfigError(f"`{key[:40]}...` is past a config's limit of {MAX_DEPTH} levels.")
    values = dict(values)
    head, _, rest = key.partition(".")
    if head == "model":
        model = values.get("model") or {}
        model = model if isinstance(model, Mapping) else {"name": model}
        if rest == "name" or (not rest and isinstance(value, str)):
            return {**values, "model": _renamed(model, value)}
        values["model"] = model
    if rest:
        inner = values.get(head) or {}
        if not isinstance(inner, Mapping):
            raise ConfigError(f"Cannot set `{key}`: `{head}` is {inner!r}, which has no parts.")
        value = _set(inner, rest.split("."), value)
    return {**values, head: value}


def _renamed(model: Mapping[str, Any], name: Any) -> dict[str, Any]:
    dropped = []
    if model.get("name", name) != name:
        fields = MODELS.get(str(name), CustomConfig).model_fields.keys() - {"kwargs"}
        dropped = [key for key in model if key not in fields]
    if dropped:
        message = "The model is now %s, so these settings of %s are left out: %s."
        logging.getLogger("tfrl").warning(
            message, name, model["name"], ", ".join(map(str, dropped))
        )
    return {key: item for key, item in model.items() if key not in dropped} | {"name": name}


def _set(values: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    values = values if isinstance(values, Mapping) else {}
    return {**values, path[0]: _set(values.get(path[0]), path[1:], value)}
