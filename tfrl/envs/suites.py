"""Well-known suites of environments, whose ids work without an import."""

import contextlib
import importlib
import re
from types import ModuleType
from typing import NamedTuple

from tfrl.base import registry
from tfrl.base.errors import ConfigError


class _Suite(NamedTuple):
    ids: str  # A pattern.
    module: str
    packages: str


_ATARI = _Suite(r"ALE/.+|.+NoFrameskip-v\d", "ale_py", "ale-py opencv-python-headless")
_SUITES = (
    _ATARI,
    _Suite(r"(MiniGrid|BabyAI)-.+", "minigrid", "minigrid"),
    _Suite(r"MinAtar/.+", "minatar.gym", "minatar"),
    _Suite(r"popgym-.+", "popgym", "popgym"),
)
_registered: set[str] = set()


def is_atari(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(_ATARI.ids, name.rpartition(":")[2]))


def register(name: str) -> None:
    """Registers the suite that the id `name` belongs to, if there is one."""
    if re.fullmatch(r"[A-Za-z]+-v[04]", name):  # Perhaps an old id of Atari, such as Pong-v4.
        with contextlib.suppress(ImportError):
            importlib.import_module(_ATARI.module)
    for suite in _SUITES:
        if re.fullmatch(suite.ids, name) and suite.module not in _registered:
            module = _imported(suite, name)
            if suite.module == "minatar.gym":  # The others register when they are imported.
                module.register_envs()
            _registered.add(suite.module)


def require_games(module: str) -> None:
    """Imports a module of PettingZoo's or MPE2's, or says what to install."""
    package, family = module.split(".")[:2]
    _imported(_Suite("", package, package), module)
    try:
        registry.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{module}: {error}. Run `pip install '{package}[{family}]'`.") from None


def _imported(suite: _Suite, name: str) -> ModuleType:
    try:
        return importlib.import_module(suite.module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{name} needs the module {error.name}. Run `pip install {suite.packages}`."
        ) from None
