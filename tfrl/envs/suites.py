"""Well-known suites of environments, whose ids work without an import."""

import contextlib
import importlib
import importlib.util
import pkgutil
import re
import sys
from types import ModuleType
from typing import NamedTuple

from tfrl.base import registry
from tfrl.base.errors import ConfigError, suggest
from tfrl.envs.games import FromRegistry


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
    _Suite(
        r"(Fetch|PointMaze|AntMaze|Hand|AdroitHand|FrankaKitchen).*-v\d+",
        "gymnasium_robotics",
        "gymnasium-robotics",
    ),
)
_GAMES = (
    _Suite(r"(atari|butterfly|classic|sisl)/.+", "pettingzoo", "pettingzoo"),
    _Suite(r"mpe2?/.+", "mpe2", "mpe2"),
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
    # Without it, POPGym leaves them out in silence.
    if name.startswith("popgym-Labyrinth") and not importlib.util.find_spec("mazelib"):
        raise ConfigError(f"{name} needs the module mazelib. Run `pip install mazelib`.")


def find_game(name: str) -> FromRegistry | None:
    """A maker for an id of PettingZoo's, or one that was given to `pettingzoo.register`."""
    own = [_imported(suite, name) for suite in _GAMES if re.fullmatch(suite.ids, name)]
    library = sys.modules.get("pettingzoo")
    # The simultaneous form is the faster one.
    specs = getattr(library, "aec_registry", {}) | getattr(library, "parallel_registry", {})
    wanted = re.sub(r"_v(?=\d+$)", "-v", name)
    versions = [x for x in specs.values() if wanted in (x.id, x.id.rpartition("-v")[0])]
    if versions:
        return FromRegistry(name, max(versions, key=lambda spec: spec.version or 0))
    if own:
        hint = suggest(name, specs, most=0) if specs else "Run `pip install -U pettingzoo`."
        raise ConfigError(f"PettingZoo has no environment {name!r}. {hint}".strip())
    return None


def require_games(module: str) -> None:
    """Imports a module of PettingZoo's or MPE2's, or says what to install."""
    package, family = module.split(".")[:2]
    _imported(_Suite("", package, package), module)
    try:
        registry.import_module(module)
    except ImportError as error:
        if family == "mpe":
            raise ConfigError(f"{module}: {error}") from None
        raise ConfigError(f"{module}: {error}. Run `pip install '{package}[{family}]'`.") from None
    except ConfigError:  # Each release has only the newest version of a game.
        parent = registry.import_module(stem := module.rpartition(".")[0])
        known = (x.name for x in pkgutil.iter_modules(parent.__path__, f"{stem}."))
        raise ConfigError(f"There is no module {module}. {suggest(module, known)}") from None


def _imported(suite: _Suite, name: str) -> ModuleType:
    try:
        return importlib.import_module(suite.module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{name} needs the module {error.name}. Run `pip install {suite.packages}`."
        ) from None
