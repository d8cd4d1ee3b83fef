"""The form of the `wrappers` setting."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic

from tfrl.base import registry

ATARI = "atari"
# Those that change no observation and no action.
ONLY_WATCH = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"}
ONLY_WATCH |= {"RecordVideo", "HumanRendering", "RenderCollection"}


def parts(entry: Any) -> tuple[Any, dict[str, Any]]:
    """An entry's name or class, and its arguments."""
    return next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, {})


def _parse(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(map(_entry, value if isinstance(value, list | tuple) else [value]))


def _entry(entry: Any) -> Any:
    is_pair = isinstance(entry, Mapping) and len(entry) == 1
    name, arguments = parts(entry) if is_pair else (entry, {})
    if not (isinstance(name, str) or callable(name)) or not isinstance(arguments or {}, Mapping):
        raise ValueError(
            f"{reprlib.repr(entry)} should be a wrapper's name, or {{name: {{argument: value}}}}"
        )
    name = name if isinstance(name, str) else registry.name_of(name) or name
    return {name: dict(arguments)} if arguments else name


Wrappers = Annotated[
    tuple[Any, ...], pydantic.BeforeValidator(_parse), pydantic.Field(max_length=64)
]


def has_atari(wrappers: Sequence[Any]) -> bool:
    return any(parts(entry)[0] == ATARI for entry in wrappers)


def ends_in_a_stack(wrappers: Sequence[Any]) -> bool:
    """Whether observations are the last few frames, padded with an episode's first."""
    name, arguments = parts(wrappers[-1]) if wrappers else (None, {})
    return name in (ATARI, "FrameStackObservation") and "padding_type" not in arguments
