"""Drops the keys of a Dict observation that nothing reads, before their values are checked."""

from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import spaces

from tfrl.base.errors import ConfigError, suggest
from tfrl.specs.names import match_key, named, names_of


class KeyFilter:
    """Honours `ignore_keys` for one data set, and notes the keys that it meets there."""

    def __init__(self, ignore_keys: Iterable[Any]) -> None:
        self.ignored = [ignore_keys] if isinstance(ignore_keys, str) else list(ignore_keys)
        self._met: dict[Any, None] = {}

    def drop(self, obs: Any) -> Any:
        """A dict or a Dict space without those keys. Anything else is given back."""
        if not (self.ignored and isinstance(obs, Mapping)):
            return obs
        self._met |= dict.fromkeys(obs)
        unwanted = [match_key(key, obs) for key in self.ignored]
        if not (kept := {key: obs[key] for key in obs if key not in unwanted}):
            raise ConfigError(f"ignore_keys is {self.ignored}, which leaves no observation.")
        if not isinstance(obs, spaces.Dict):
            return kept
        return named(spaces.Dict(list(kept.items())), (x for x in names_of(obs) if x in kept))

    def require_met(self, source: str) -> None:
        for key in self.ignored:
            if match_key(key, self._met) not in self._met:
                hint = suggest(key, map(str, self._met)) if self._met else "They have no keys."
                raise ConfigError(
                    f"ignore_keys has {key!r}, which the observations of {source} lack. {hint}"
                )
