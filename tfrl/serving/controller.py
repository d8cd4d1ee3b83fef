"""A user's own rule for acting, where a policy is expected."""

import contextlib
import inspect
import numbers
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.base import registry
from tfrl.base.errors import ConfigError, DataError
from tfrl.specs.task import Task


def find_controller(source: Any) -> Any:
    """The callable that `source` is, or names as `module:callable`; None if it is a policy."""
    if not isinstance(source, str):
        return source if callable(source) else None
    if not re.fullmatch(r"[\w.-]+:[\w.]+", source) or Path(source).exists():
        return None
    if not callable(found := registry.find(source)):
        raise ConfigError(f"{source} is not a function or a class, so it cannot be a controller.")
    return found


class Controller:
    """Calls `rule(obs)` for an action. A class gets a new instance for each episode."""

    def __init__(self, rule: Any, task: Task) -> None:
        self._rule, self._layout = rule, task.action
        try:
            inspect.signature(rule).bind(*(() if isinstance(rule, type) else (None,)))
        except TypeError as error:
            raise ConfigError(
                "A controller is a function of one observation, or a class with no arguments whose "
                f"instances are, but {rule!r} is not: {error}."
            ) from None

    def seed(self, seed: int | None) -> None:
        """Whatever is random in a controller is its own to seed."""

    def act(self, obs: Any, state: Any, *, reward: Any = None, **options: Any) -> tuple[Any, Any]:
        for name, value in options.items():
            if value is not None and value is not False:
                raise ConfigError(f"`{name}` is for a trained policy, not for a controller.")
        leaves, state = self.wanted(obs, state)
        with _blaming():
            for field, leaf in zip(self._layout.fields, leaves, strict=True):
                field.check(leaf)
        fields = zip(self._layout.fields, leaves, strict=True)
        bounded = [x if f.is_discrete else x.clip(f.space.low, f.space.high) for f, x in fields]
        return self._layout.member(bounded), state

    def wanted(self, obs: Any, state: Any) -> tuple[list[np.ndarray], Any]:
        """The fields of the rule's action, in or out of the space, and its state."""
        if state is None:
            state = self._rule() if isinstance(self._rule, type) else self._rule
        action = state(obs)
        if self._layout.space.shape == (1,) and isinstance(action, numbers.Real):
            action = [action]
        with _blaming():
            return self._layout.flatten(action), state


@contextlib.contextmanager
def _blaming() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"The controller's {error}") from None
