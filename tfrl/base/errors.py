"""The errors that tfrl raises on purpose, and help with wording them."""

import contextlib
import difflib
import importlib
import os
import reprlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tfrl.base import machine


class Error(Exception):
    """The base class of the errors that tfrl raises."""


class ConfigError(Error, ValueError):
    """A setting or an argument is invalid."""


class DataError(Error, ValueError):
    """An observation, action, reward or data file is invalid."""


class WorkerError(Error):
    """An environment raised an exception, or workers failed and could not be replaced."""


class CheckpointError(Error):
    """A checkpoint, run directory or export cannot be read or written."""


def suggest(name: object, known: Iterable[str], most: int = 40) -> str:
    """A sentence that offers the nearest of `known`, or else lists `most` of them."""
    by_lower = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower()[:200], by_lower, n=1)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    options = sorted(by_lower.values())
    listed = ", ".join(options[:most]) + ", ..." * (len(options) > most)
    return f"Choose from: {listed}." if most else ""


def check_version(
    found: object, known: int, source: object, error: type[Error] = CheckpointError
) -> None:
    """Refuses a stored format that this tfrl does not know."""
    if found not in range(1, known + 1):
        is_later = isinstance(found, int) and found > known
        raise error(
            f"{source} has format version {reprlib.repr(found)}, and this tfrl reads up to "
            f"{known}. {'Upgrade tfrl' if is_later else 'No tfrl writes that'}."
        )


def require_at_least(**arguments: tuple[Any, int]) -> None:
    """Checks whole numbers, each given as `name=(value, least)`."""
    for name, (value, least) in arguments.items():
        if not hasattr(value, "__index__") or value < least:
            raise ConfigError(f"`{name}` must be a whole number from {least} up, not {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs {module}, which could not be imported ({error}). It comes with tfrl's "
            f"{extra!r} extra: in a clone of tfrl, run `pip install '.[{extra}]'`."
        ) from None


@contextlib.contextmanager
def _without_announcements() -> Iterator[None]:
    """As it loads, TensorFlow writes of oneDNN to standard error, whatever its log level."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3" or "tensorflow" in sys.modules:
        yield
        return
    with os.fdopen(os.dup(2), "wb") as kept, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def require_keras() -> None:
    """Imports Keras, or names the setting of its own that keeps tfrl from using it."""
    fix = "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
    try:
        with machine.without_collecting(), _without_announcements():
            import keras
    except (ImportError, ValueError) as error:  # Its backend is not installed, or is unknown.
        raise ConfigError(f"Keras could not be imported ({error}). {fix}") from None
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ConfigError(f"tfrl needs Keras on TensorFlow, not {backend}. {fix}")
    if others := {keras.config.floatx(), keras.config.dtype_policy().name} - {"float32"}:
        raise ConfigError(
            f"tfrl computes in float32, but Keras is set to {others.pop()}. Set `floatx` in "
            "~/.keras/keras.json, and `keras.config.set_dtype_policy`, to float32."
        )
    machine.share_gpus()
