"""An RLlib config as flat keys, each of which must be accounted for before the end."""

import contextlib
import numbers
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from tfrl.base.errors import ConfigError
from tfrl.compat.rllib import keys, unused_keys

GUIDE = "docs/migrating-from-rllib.md"
_GROUP_NAMES = {"Q_model": "q_model_config"} | dict.fromkeys(
    ("model_config", "model_config_dict", "_model_config", "policy_model", "policy_model_config"),
    "model",
)


def flat_items(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys as they were spelt, without those whose value means "not set"."""
    for name, value in config.items():
        key = f"{prefix}{_GROUP_NAMES.get(name, name)}"
        if key == "evaluation_config" and hasattr(value, "to_dict"):  # A builder.
            value = value.to_dict()
        if key in keys.GROUPS and isinstance(value, Mapping) and "grid_search" not in value:
            yield from flat_items(value, f"{key}.")
        elif value is None:
            if key in keys.NONE_MEANS:
                yield key, value
        elif not (key in keys.MINUS_ONE_IS_UNSET and _same(value, -1)):
            yield key, value


class Refusals(list[str]):
    """What cannot be honoured. They are gathered, so that one round of edits can fix them all."""

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.extend(str(error).splitlines())

    def raise_any(self) -> None:
        if self:
            raise ConfigError("\n".join(dict.fromkeys(self)))


class Keys:
    """The keys that are still to be translated, under one name each, over RLlib's defaults.

    A value that is refused gives way to a usable one, so that the other keys are still checked.
    """

    def __init__(self, config: Mapping[str, Any], algo: str) -> None:
        self._defaults = {keys.RENAMED.get(key, key): x for key, x in keys.DEFAULTS[algo].items()}
        self._allowed = keys.ALLOWED.get(algo, ())
        self.left = dict(self._defaults)
        self.spelling: dict[str, str] = {}  # Of those that were given.
        self.refusals = Refusals()
        self._unused: dict[str, list[str]] = {}
        config = self._one_model(config)
        for key, value in sorted(flat_items(config), key=lambda item: item[1] is None):
            with self.refusals.gathered():
                self._read(key, value)

    def _one_model(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """RLlib saves a whole `model` for SAC too, but builds the policy from another group."""
        own = config.get("policy_model_config") or config.get("policy_model")
        if not (isinstance(own, Mapping) and isinstance(model := config.get("model"), Mapping)):
            return config
        beaten = [k for k in model if own.get(k) is not None and not _same(own[k], model[k])]
        for key in beaten:
            self.report(f"model.{key}", "`policy_model_config` sets it too, and wins")
        return {**config, "model": {key: x for key, x in model.items() if key not in beaten}}

    def _read(self, key: str, value: Any) -> None:
        name, meant = keys.RENAMED.get(key, key), keys.NONE_MEANS[key] if value is None else value
        if isinstance(value, Mapping) and "grid_search" in value:
            raise ConfigError(f"`{key}` is a search space, which needs Ray Tune. See {GUIDE}.")
        if key in keys.GROUPS:
            raise ConfigError(f"`{key}` should be a dict, not {reprlib.repr(value)}.")
        if name not in self._allowed and (rule := unused_keys.refusal(name)):
            if not asks_nothing(meant, rule[0]):
                raise ConfigError(
                    f"`{key}` is {reprlib.repr(value)}, which is not supported: {rule[1]}."
                )
        elif why := unused_keys.why_no_effect(name):
            self.report(key, why)
        else:
            self._add(name, key, meant, is_none=value is None)

    def _add(self, name: str, key: str, value: Any, is_none: bool) -> None:
        """A saved config holds several names for one thing: None, or a default, gives way."""
        if name in self.spelling:
            if _same(value, self.left[name]):
                return
            if _same(value, self._defaults.get(name)) or (is_none and self.is_changed(name)):
                self.report(key, f"`{self.spelling[name]}` names the same setting, and wins")
                return
            if self.is_changed(name):
                raise ConfigError(
                    f"`{self.spelling[name]}` is {self.left[name]!r} and `{key}` is {value!r}, but "
                    "they name one setting; keep one."
                )
            self.report(self.spelling[name], f"`{key}` names the same setting, and wins")
        self.left[name], self.spelling[name] = value, key

    def is_changed(self, name: str) -> bool:
        return name in self.left and not _same(self.left[name], self._defaults.get(name))

    def take(self, name: str, default: Any = None) -> Any:
        return self.left.pop(name, default)

    def take_number(self, name: str, default: Any = None) -> Any:
        """For a value that is computed with before a config can check it."""
        if name not in self.left:
            return default
        value = self.take(name)
        if isinstance(value, bool) or not (
            isinstance(value, numbers.Real) and 0 <= float(value) < 2**53
        ):
            self.refuse(name, value, "should be a number that is 0 or more")
            usual = self._defaults.get(name, default)
            return usual if isinstance(usual, numbers.Real) else 1
        return value

    def take_flag(self, name: str, default: Any = None) -> Any:
        value = self.take(name, default)
        # RLlib read its files as YAML 1.1, in which these are flags too.
        words = {"yes": True, "on": True, "no": False, "off": False}
        value = words.get(value.lower(), value) if isinstance(value, str) else value
        if value not in (True, False, default):
            self.refuse(name, value, "should be true or false")
            return default
        return value

    def take_dict(self, name: str) -> dict[str, Any]:
        value = self.take(name, {})
        if not isinstance(value, Mapping):
            self.refuse(name, value, "should be a dict")
            return {}
        return dict(value)

    def take_widths(self, name: str, default: list[int] | None = None) -> list[int]:
        widths = self.take(name, default)
        if not isinstance(widths, list | tuple):
            self.refuse(name, widths, "should be a list of widths")
            return []
        return list(widths)

    def drop(self, name: str, why: str) -> None:
        """Reports that a key has no effect, unless it only repeats a default."""
        if self.is_changed(name):
            self.report(self.spelling[name], why)
        self.left.pop(name, None)

    def report(self, key: str, why: str) -> None:
        self._unused.setdefault(why, []).append(key)

    def refuse(self, name: str, value: Any, problem: str) -> None:
        key = self.spelling.get(name, name)
        self.refusals.append(f"`{key}` is {reprlib.repr(value)}, but {problem}.")

    def notices(self) -> list[str]:
        return [
            f"No effect here: {', '.join(f'`{key}`' for key in dict.fromkeys(names))} ({why})."
            for why, names in self._unused.items()
        ]


def asks_nothing(value: Any, harmless: tuple[Any, ...]) -> bool:
    return any(_same(value, option) for option in harmless)


def _same(a: Any, b: Any) -> bool:
    equal = a == b
    return getattr(equal, "shape", ()) == () and bool(equal)  # An array has no one answer.
