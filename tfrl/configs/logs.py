"""Settings that say where logged episodes are, and how to read them."""

import os
from collections.abc import Mapping
from typing import Any

import pydantic

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs.base import Count, Settings

ONE_COLUMN = ("reward", "time", "action_prob", "action_logp")
FLAGS = ("terminated", "truncated", "start")
ROLES = ("obs", "action", *ONE_COLUMN, "episode", *FLAGS, "next_obs", "ignore")
_OPTIONS = ("categories", "time_format", "drop")
_DROPS = ["gaps"], ["skips"], ["gaps", "skips"], ["skips", "gaps"]


def checked_columns(columns: Any) -> dict[str, Any]:
    """The `columns` setting as plain values."""
    if not isinstance(columns, Mapping):
        raise ConfigError(
            f"`columns` is {columns!r}, but should be a mapping such as {{obs: [Stock, Sold], "
            "action: Order, reward: Margin}, with a space after each colon."
        )

    def names(key: str, value: Any, may_nest: bool) -> Any:
        if isinstance(value, Mapping) and value and may_nest:
            return {str(part): names(key, x, False) for part, x in value.items()}
        is_list = not isinstance(value, str | Mapping) and hasattr(value, "__len__")
        found = list(value) if is_list and key not in (*ONE_COLUMN, "time_format") else [value]
        if not all(isinstance(x, str) or type(x) is int for x in found):
            raise ConfigError(
                f"`columns.{key}` is {value!r}, but should be a name"
                f"{'' if key in ONE_COLUMN else ' or a list of names'}. Put a name such as "
                "'on' or '1.5' in quotes."
            )
        if len(set(found)) < len(found) or not (found or key in ("ignore", "drop")):
            raise ConfigError(f"`columns.{key}` is {value!r}. List each name once.")
        return [str(x) for x in found] if is_list else str(value)

    result = {}
    for key, value in columns.items():
        if key not in ROLES + _OPTIONS:
            hint = suggest(key, ROLES + _OPTIONS)
            hint = "Put a space after each colon." if ":" in str(key) else hint
            raise ConfigError(f"`columns` has no key {key!r}. {hint}")
        if value is True and key == "terminated":  # Every row is a whole episode.
            result[key] = value
        elif value is not None:
            result[key] = names(key, value, key in ("obs", "action", "next_obs", "categories"))
    if not isinstance(result.get("categories", {}), dict):
        raise ConfigError("`columns.categories` should look like {Order: [none, small, large]}.")
    if result.get("drop", []) not in ([], "gaps", "skips", *_DROPS):
        raise ConfigError(f"`columns.drop` is {result['drop']!r}; give gaps, skips or both.")
    return result


class DataSettings(Settings):
    """The offline algorithms learn from these, and DQN and SAC can start their replay with them."""

    data: Any = None
    """The logged episodes: a file, a folder, a glob, a list of those, or a `tfrl.Episodes`."""
    columns: dict[str, Any] = pydantic.Field(default_factory=dict)
    """What each column is, as in `{obs: [Stock, Sold], action: Order, reward: Margin}`."""
    episode_length: Count | None = None
    """Splits a log that marks no episodes."""
    actions_in_input_normalized: bool = False
    """Says that logged actions are scaled to [-1, 1]."""
    clip_actions: bool = False
    """Clips logged actions to their space, instead of refusing them."""

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _check_columns(cls, value: Any) -> Any:
        return checked_columns({} if value is None else value)

    @pydantic.field_validator("data")
    @classmethod
    def _paths(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            return tuple(map(os.fspath, paths)) if paths is value else os.fspath(value)
        if not (value is None or hasattr(value, "require_finished")):
            raise ValueError("should be a path, a list of paths or a tfrl.Episodes")
        return value
