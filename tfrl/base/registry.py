"""From names to users' environments and classes, and back."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tfrl.base.errors import ConfigError, suggest
from tfrl.base.global_random import Stream

BUILT_IN_MODELS: dict[str, str | None] = {}  # Each one's core, from the table in `tfrl.api`.
ENVS: dict[str, Callable[..., Any]] = {}
MODELS: dict[str, type] = {}


def register_env(name: str, fn: Callable[..., Any]) -> None:
    """Registers an environment, so that `env=name` works in this process and on workers.

    Args:
      name: The name to register.
      fn: A function that takes an `EnvContext` and returns a new environment.

    Raises:
      ConfigError: The name is invalid, or `fn` is not callable.
    """
    _check_name(name)
    if not callable(fn):
        raise ConfigError(f"register_env needs a callable that makes the environment, not {fn!r}.")
    ENVS[name] = fn


def register_model(name: str, cls: type) -> None:
    """Registers a core or an encoder under a name, in this process and on workers.

    Args:
      name: The name to use as `model` or `model.encoder`. It wins over a built-in core's.
      cls: The class of a Keras layer.

    Raises:
      ConfigError: The name is invalid or is `mlp`, or `cls` is not a class.
    """
    _check_name(name)
    if name == "mlp":
        raise ConfigError("'mlp' is the built-in model with no core; choose another name.")
    if not isinstance(cls, type):
        raise ConfigError(f"register_model needs a Keras layer's class, not {cls!r}.")
    MODELS[name] = cls


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name or ":" in name:
        raise ConfigError(f"A registered name is text without a colon, not {name!r}.")


def import_module(name: str) -> ModuleType:
    """Imports a user's module, which may be in the working directory."""
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) or name.endswith(".py"):
        raise ConfigError(f"{name!r} is not a module's name: write `a.b` for the file a/b.py.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()
    try:
        with Stream(0):  # What a module draws as it is imported is the same in every process.
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module lacks one of its own imports.
        raise ConfigError(
            f"There is no module {name!r}. Install it, or run from the directory that holds it."
        ) from None


def find(reference: str, *, may_import: bool = True) -> Any:
    """What `module:name` stands for."""
    module, colon, path = reference.partition(":")
    if not colon:
        raise ConfigError(f"{reference!r} should have the form module:name.")
    if not may_import and module not in sys.modules:
        raise ConfigError(
            f"This policy uses {reference}, and loading a policy imports nothing by itself. If you "
            f"trust that module, import it first; on the command line, add --import={module}."
        )
    found: Any = import_module(module) if may_import else sys.modules[module]
    for part in path.split("."):
        # Not getattr where importing is barred: lazy modules import on attribute access.
        if not (hasattr(found, part) if may_import else part in getattr(found, "__dict__", ())):
            public = (name for name in dir(found) if not name.startswith("_"))
            raise ConfigError(f"{module} has no {path!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def find_model(name: str | type, kind: str = "model", *, may_import: bool = True) -> Any:
    """The class of a custom core, or of the `kind` encoder."""
    if not isinstance(name, str):
        return name
    if name not in MODELS and name.lower().endswith((".keras", ".h5", ".hdf5")):
        raise ConfigError(
            f"{name} is a file. A core is a Keras layer's class, named as module:Class. Only "
            "`model.encoder` takes a file, which must be in the .keras format."
        )
    if ":" in name:
        found = find(name, may_import=may_import)
        if not isinstance(found, type):
            raise ConfigError(f"{name} is not a class; a model is a subclass of a Keras layer.")
        return found
    if name not in MODELS:
        known = [x for x in [*(BUILT_IN_MODELS if kind == "model" else ()), *MODELS] if x != name]
        raise ConfigError(
            f"Unknown {kind} {name!r}. {suggest(name, known)} One of your own is named as "
            "module:Class, or must be registered first, as by --import=module."
        )
    return MODELS[name]


def name_of(thing: Any) -> str | None:
    """A name by which a class or function can be found again, if there is one."""
    module, path = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    try:
        if find(f"{module}:{path}", may_import=False) is thing:
            return f"{module}:{path}"
    except ConfigError:
        pass
    return next((name for name, known in [*ENVS.items(), *MODELS.items()] if known is thing), None)
