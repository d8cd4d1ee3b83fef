"""RLlib's builder style. A builder only collects keys, which are translated like any dict's."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from tfrl.base.errors import ConfigError, suggest
from tfrl.compat.rllib import defaults, keys, lacking, unused_keys
from tfrl.compat.rllib.defaulted import Defaulted
from tfrl.compat.rllib.translate import KNOWN, Translation, translate
from tfrl.configs import plain
from tfrl.configs.common import Config

BUILDERS: dict[str, type["AlgorithmConfig"]] = {}
CLASSES: dict[str, Any] = {}  # What each builds. `algorithm.py`, a layer above, fills this in.
_MERGED = keys.GROUPS | {"env_config"}  # Setting one of these updates it.
_log = logging.getLogger("tfrl")


class NamedClass(str):
    """Tune takes an algorithm's name, and scripts call its class. This serves as both."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return CLASSES[self.lower()](*args, **kwargs)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (CLASSES[self.lower()],)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, CLASSES[self.lower()])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(CLASSES[self.lower()], name)


class AlgorithmConfig:
    """Any key may go to any of the methods, under any of its names, or be set as an attribute."""

    algo: ClassVar[str]
    _given: dict[str, Any]  # As they were spelt, since Tune's users look their own keys up.
    _reported: set[str]

    def __init_subclass__(cls) -> None:
        BUILDERS.setdefault(cls.algo, cls)

    def __init__(self) -> None:
        if not hasattr(type(self), "algo"):
            raise ConfigError("Start from one algorithm's config, such as PPOConfig().")
        vars(self).update(_given={"model": {}, "env_config": {}}, _reported=set())

    def update_from_dict(self, values: Mapping[str, Any]) -> Self:
        for key, value in values.items():
            if key in _MERGED and isinstance(value, Mapping):
                old = self._given.get(key)
                is_search = "grid_search" in value or not isinstance(old, Mapping)
                value = dict(value) if is_search else {**old, **value}  # type: ignore[dict-item]
            self[key] = value
        return self

    def _set(self, **values: Any) -> Self:
        return self.update_from_dict(values)

    rollouts = env_runners = training = learners = resources = experimental = _set
    evaluation = exploration = offline_data = reporting = debugging = fault_tolerance = _set
    api_stack = rl_module = multi_agent = checkpointing = python_environment = _set

    def environment(self, env: Any = None, **values: Any) -> Self:
        return self._set(**values) if env is None else self._set(env=env, **values)

    def framework(self, framework: Any = None, **values: Any) -> Self:
        return self._set(framework=framework, **values)

    def callbacks(self, callbacks_class: Any = None, **values: Any) -> Self:
        # RLlib stores a function given for one hook under such a key.
        hooks = {f"callbacks_{name}": value for name, value in values.items()}
        return self._set(callbacks=callbacks_class, **hooks)

    def validate(self) -> None:
        """Raises a `ConfigError` for whatever `build` would refuse in the settings."""
        self.to_tfrl()

    def to_tfrl(self) -> Config:
        """The same as one of tfrl's own configs, for `tfrl.train`.

        Callbacks stay behind, as do `evaluation_config`'s `env` and `explore`.
        """
        translation = self.translate(self.algo)
        config = translation.config()
        self.report(translation)
        return config

    @property
    def algo_class(self) -> NamedClass:
        return NamedClass(self.algo.upper())

    def build(self, env: Any = None, logger_creator: Any = None, use_copy: bool = True) -> Any:
        """The algorithm always gets a copy of this config."""
        return self.algo_class(self, env, logger_creator)

    build_algo = build

    def translate(self, algo: str, model: Any = None) -> Translation:
        return translate(algo, self._given, model)

    def report(self, translation: Translation) -> None:
        """Warns of each key that has no effect, once however often the config is used."""
        for notice in translation.notices:
            if notice not in self._reported:
                self._reported.add(notice)
                _log.warning(notice)

    def to_dict(self) -> dict[str, Any]:
        """The keys that were set, and RLlib's main defaults. Any other key can be read from it."""
        named = {_name(key) for key in self._dotted()}
        usual = {k: v for k, v in keys.DEFAULTS[self.algo].items() if _name(k) not in named}
        other = self.copy()
        groups = {key: other[key] for key in keys.GROUPS & self._given.keys()}
        return Defaulted(_copied(usual | self._given) | groups, other.__getitem__)

    def _dotted(self) -> dict[str, Any]:
        inner = {
            f"{group}.{key}": value
            for group, part in self._given.items()
            if group in keys.GROUPS and isinstance(part, Mapping)
            for key, value in part.items()
        }
        return self._given | inner

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        """Takes a whole config, in which two names for one setting must agree."""
        if not isinstance(values, Mapping):
            raise ConfigError(f"`config` should be a dict or a builder, not {values!r}.")
        builder = cls()
        builder._given.update(_copied(dict(values)))
        return builder

    @classmethod
    def of(cls, given: Any) -> "AlgorithmConfig":
        """A builder as it is, or one from a dict or None."""
        return given if isinstance(given, AlgorithmConfig) else cls.from_dict(given or {})

    @staticmethod
    def overrides(**values: Any) -> dict[str, Any]:
        return values

    def copy(self, copy_frozen: bool | None = None) -> Self:
        other = copy.copy(self)
        vars(other).update(_given=_copied(self._given), _reported=set(self._reported))
        return other

    def __getitem__(self, key: str) -> Any:
        name = _name(key)
        if name in _MERGED:
            part = self._given.setdefault(name, {})
            if name in keys.GROUPS and type(part) is dict:
                self._given[name] = Defaulted(part, lambda inner: self[f"{name}.{inner}"])
            return self._given[name]
        for source in (self._dotted(), defaults.of(self.algo)):
            for other in _spellings(name, source):
                return source[other]
        if field := plain.CONFIGS[self.algo].model_fields.get(name):
            return field.get_default(call_default_factory=True)
        if not (name in KNOWN or unused_keys.why_no_effect(str(name))):
            raise KeyError(f"There is no setting {key!r}. {suggest(key, KNOWN)}")
        return None

    def __setitem__(self, key: str, value: Any) -> None:
        for other in _spellings(_name(key), self._given):
            del self._given[other]
        for other in _spellings(_name(key), self._dotted()):  # Those inside a group.
            group, _, inner = other.partition(".")
            self._given[group] = {k: v for k, v in self._given[group].items() if k != inner}
        # These end in an underscore only because Python has a use for the words.
        self._given[key.rstrip("_") if key in ("lambda_", "input_") else key] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def keys(self) -> Iterable[str]:
        return self.to_dict().keys()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self.to_dict().items()

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        try:
            value = self[key]
        except KeyError:
            return default
        return default if value is None else value

    def __getattr__(self, key: str) -> Any:
        if "_given" not in vars(self) or key.startswith("__"):
            raise AttributeError(key)
        try:
            return self[key]
        except KeyError:
            known = [*dir(self), *KNOWN, *plain.CONFIGS[self.algo].model_fields]
            raise lacking.attribute(type(self).__name__, key, known) from None

    __setattr__ = __setitem__


def _name(key: str) -> str:
    return keys.RENAMED.get(key, key)


def _spellings(name: str, among: Iterable[str]) -> list[str]:
    return [key for key in among if _name(key) == name]


def _copied(value: Any) -> Any:
    """Copies dicts and lists, but not what users keep in them."""
    if type(value) in (dict, Defaulted):
        return {key: _copied(item) for key, item in value.items()}
    return list(value) if type(value) is list else value


class PGConfig(AlgorithmConfig):
    algo = "pg"


class A2CConfig(AlgorithmConfig):
    algo = "a2c"


class A3CConfig(AlgorithmConfig):
    algo = "a3c"


class PPOConfig(AlgorithmConfig):
    algo = "ppo"


class IMPALAConfig(AlgorithmConfig):
    algo = "impala"


class DQNConfig(AlgorithmConfig):
    algo = "dqn"


class ApexDQNConfig(AlgorithmConfig):
    algo = "apex"


class SACConfig(AlgorithmConfig):
    algo = "sac"


class DTConfig(AlgorithmConfig):
    algo = "dt"


class BCConfig(AlgorithmConfig):
    algo = "bc"
