"""What every group of settings shares: its types, and errors that say what to change."""

import itertools
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs import text


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):  # Python would take True for 1.
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_a_flag)]
Float = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Natural = Annotated[Int, Field(ge=0, le=2**53)]
Count = Annotated[Int, Field(ge=1, le=2**31 - 1)]
Width = Annotated[Int, Field(ge=1, le=65_536)]
Depth = Annotated[Int, Field(ge=1, le=256)]
Weight = Annotated[Float, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
Fraction = Annotated[Float, Field(ge=0, le=1)]

_Points = tuple[tuple[Natural, Weight], ...]
_NUMBER, _POINTS = pydantic.TypeAdapter(Weight), pydantic.TypeAdapter(_Points)


def _schedule(value: Any) -> Any:
    try:
        if not isinstance(value, list | tuple):
            return _NUMBER.validate_python(value)
        points = _POINTS.validate_python(value)
        if points and all(a[0] < b[0] for a, b in itertools.pairwise(points)):
            return points
    except pydantic.ValidationError:
        pass
    raise ValueError(
        "should be a number that is 0 or more, or a schedule [[step, value], ...] of such numbers "
        "with rising steps"
    )


Schedule = Annotated[float | tuple[tuple[int, float], ...], BeforeValidator(_schedule)]

# Each setting that is gone, with what tfrl now does. Stored configs lose them as they are read.
RETIRED = {
    "join_fragments": "advantages always continue across an environment's fragments",
    "rescale_values": "Q is always learned in units of a typical return",
    "weighted_baseline": "IMPALA always applies the importance weights to its baseline",
}


def refuse_retired(key: str) -> None:
    if key in RETIRED:
        raise ConfigError(f"`{key}` is no longer a setting: {RETIRED[key]}. Remove it.")


class Settings(pydantic.BaseModel):
    """A frozen group of settings that is validated when it is made."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True
    )

    def __init__(self, **values: Any) -> None:
        known = type(self).model_fields
        for key, value in values.items():
            if key not in known:
                refuse_retired(key)
                raise ConfigError(
                    f"{type(self).__name__} has no setting {key!r}. {suggest(key, known)}"
                )
            text.require_small(value, f"`{key}`")
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise ConfigError("\n".join(map(_explain, error.errors()))) from None

    def __setattr__(self, name: str, value: Any) -> None:
        raise _FrozenError(f"A config is frozen; use config.replace({name}=...) for a changed one.")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed.

        Raises:
          ConfigError: A setting is unknown or invalid.
        """
        given = {key: getattr(self, key) for key in self.model_fields_set}
        return type(self)(**{**given, **changes})


class _FrozenError(ConfigError, AttributeError):
    """Both a refused setting and a refused assignment."""


def _explain(problem: Mapping[str, Any]) -> str:
    cause = problem.get("ctx", {}).get("error")
    key = ".".join(map(str, problem["loc"]))
    if isinstance(cause, ConfigError):
        return f"In `{key}`: {cause}" if key else str(cause)
    reason = str(cause) if cause else problem["msg"].removeprefix("Input ")
    if problem["type"] == "missing":
        return f"`{key}` must be given."
    return f"`{key}` is {reprlib.repr(problem['input'])}, but {reason[0].lower()}{reason[1:]}."
