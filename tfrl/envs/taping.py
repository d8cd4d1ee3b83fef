"""Recording what passes through wrappers, and playing it again to a copy of one of them."""

import contextlib
import copy
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfrl.envs.games import is_game

_METHODS = "reset", "step", "observe"
# What a game tells through attributes.
REWARDS = "rewards", "_cumulative_rewards"
_SHOWN = *REWARDS, "agents", "agent_selection", "terminations", "truncations", "infos"


class Call(NamedTuple):
    method: str
    args: Any
    kwargs: Any
    result: Any  # A copy of what was returned, as it was then.
    places: Any  # The objects that held it.
    shown: dict[str, Any]  # A game's attributes afterwards.


@contextlib.contextmanager
def taped(env: Any) -> Iterator[list[Call]]:
    """Lists the calls to `env`, which keeps its place and its class."""
    calls: list[Call] = []

    def recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = copy.deepcopy((args, kwargs))
            returned = method(*args, **kwargs)
            result = copy.deepcopy(returned)
            calls.append(Call(name, *given, result, _places(returned), _shown(env, _SHOWN)))
            return returned

        return call

    names = [name for name in _METHODS if hasattr(type(env), name) and name not in vars(env)]
    vars(env).update({name: recording(name, getattr(env, name)) for name in names})
    try:
        yield calls
    finally:
        for name in names:
            del vars(env)[name]


def _shown(env: Any, names: Sequence[str]) -> dict[str, Any]:
    return copy.deepcopy({x: getattr(env, x) for x in names if is_game(env) and hasattr(env, x)})


class Snapshot:
    """A wrapper's own state, with that of its functions' closures, and without what it wraps."""

    def __init__(self, wrapper: Any, beneath: Sequence[Any]) -> None:
        self._shared = [wrapper, *beneath]
        self._state = self._pickled()

    def is_outdated(self) -> bool:
        return self._pickled() != self._state

    def _pickled(self) -> bytes:
        shared = self._shared

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, thing: Any) -> int | None:
                if isinstance(thing, type) and not any(thing is x for x in shared):
                    shared.append(thing)  # Loading a class by value would change it.
                return next((i for i, x in enumerate(shared) if x is thing), None)

        def can_copy(value: Any) -> bool:
            with contextlib.suppress(Exception):
                Pickler(io.BytesIO()).dump(value)
                return True
            return False

        own = {name: x if can_copy(x) else _Inert() for name, x in vars(shared[0]).items()}
        Pickler(file := io.BytesIO()).dump(own)
        return file.getvalue()

    def replay(self, episodes: Sequence[tuple[list[Call], list[Call]]], reusing: bool) -> list[Any]:
        """What a new copy of the wrapper gives a policy in the last of `episodes`.

        Each is the calls to the wrapper, and those that it made. It gets new arrays, unless it is
        `reusing` the very ones that it got then.
        """
        wrapper, inner, *others = self._shared
        twin, tape = object.__new__(type(wrapper)), _Tape(inner, reusing)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return [twin, tape, *others][index]

        vars(twin).update(Unpickler(io.BytesIO(self._state)).load())
        results: list[Any] = []
        for asked, answered in episodes:
            tape.load(answered)
            results = []
            for call in asked:
                result = getattr(twin, call.method)(*copy.deepcopy(call.args), **call.kwargs)
                if call.method != "observe":  # A wrapper may well report statistics in `info`.
                    result = result[:-1] if isinstance(result, tuple) else _shown(twin, REWARDS)
                results.append(copy.deepcopy(result))
        return results


class _Inert(contextlib.nullcontext):
    """Stands for a lock, a file or a connection, which a copy of the wrapper must not use."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: None


class _Tape:
    """Stands for an environment. A method gives its recorded results, and then repeats the last."""

    def __init__(self, env: Any, reusing: bool) -> None:
        self._taped, self._reusing = env, reusing

    def load(self, calls: Sequence[Call]) -> None:
        self._left = {name: [x for x in calls if x.method == name] for name in _METHODS}

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            return getattr(self._taped, name)
        left = self._left[name]
        call = left.pop(0) if len(left) > 1 else left[0]
        result, shown = copy.deepcopy((call.result, call.shown))
        if name != "observe":
            vars(self).update(shown)
        return lambda *_, **__: _written(call.places, result) if self._reusing else result


def _places(value: Any) -> tuple[Any, dict[Any, Any]]:
    """`value` itself, and the same for each of its parts."""
    parts: Any = enumerate(value) if isinstance(value, tuple) else ()
    parts = value.items() if isinstance(value, dict) else parts
    return value, {key: _places(part) for key, part in parts}


def _written(places: tuple[Any, dict[Any, Any]], value: Any) -> Any:
    """`value`, written into the arrays, lists and dicts of `places`."""
    target, parts = places
    written = {key: _written(part, value[key]) for key, part in parts.items()}
    if isinstance(target, dict):
        target.clear()
        target.update(written)
    elif isinstance(target, list):
        target[:] = value
    elif isinstance(target, np.ndarray) and target.flags.writeable:
        target[...] = value
    return target
