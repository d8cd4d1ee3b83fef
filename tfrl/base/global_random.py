"""Private streams for the global generators of `np.random` and `random`.

A stream takes their place for a call, so that whatever draws from them or seeds them in that call
affects nothing else. It happens at every step of every environment. The generators' `get_state`
and `set_state` would take ten times a CartPole step, so their bytes are copied instead.
"""

import ctypes
import random
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tfrl.base import random_state

# NumPy's bit generator and its spare normal draw, then Python's state and its spare normal draw.
State = tuple[Any, bytes, bytes, float | None]


def _memory(thing: object, start: int, stop: int) -> memoryview:
    return memoryview((ctypes.c_char * (stop - start)).from_address(id(thing) + start)).cast("B")


def _words(generator: random.Random) -> memoryview:
    """The fields of its base class, which are plain numbers."""
    return _memory(generator, object.__basicsize__, random.Random.__mro__[1].__basicsize__)


def _spare_normal(generator: np.random.RandomState) -> memoryview:
    """NumPy draws normals in pairs, and keeps a flag and the second outside the bit generator."""
    marked, fields = np.random.RandomState(0), struct.Struct("id")
    marked.set_state(marked.get_state(legacy=False) | {"has_gauss": 1, "gauss": np.pi})
    whole = _memory(marked, 0, type(marked).__basicsize__).tobytes()
    start = whole.index(fields.pack(1, np.pi))
    return _memory(generator, start, start + fields.size)


_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.normal.__self__  # type: ignore[attr-defined]
_WORDS, _SPARE = _words(_PYTHON), _spare_normal(_NUMPY)
_get_bits, _set_bits = np.random.get_bit_generator, np.random.set_bit_generator  # type: ignore[attr-defined]


def current() -> State:
    """The bit generator is not a copy, so `install` another state before anything draws."""
    return _get_bits(), _SPARE.tobytes(), _WORDS.tobytes(), _PYTHON.gauss_next


def install(state: State) -> None:
    _set_bits(state[0])
    _, _SPARE[:], _WORDS[:], _PYTHON.gauss_next = state


class Stream:
    """Inside its block, the global generators are its own. The next block goes on from there."""

    def __init__(self, *key: int) -> None:
        """With no `key`, it is seeded by the operating system."""
        bits = np.random.MT19937([len(key), *key] if key else None)
        python = random.Random(bits.random_raw(4).tobytes())
        self.state: State = bits, bytes(len(_SPARE)), _words(python).tobytes(), None

    def __enter__(self) -> None:
        self._outer = current()
        install(self.state)

    def __exit__(self, *exception: object) -> None:
        self.state = current()
        install(self._outer)

    def seeds(self, call: Callable[[], object]) -> bool:
        """Whether `call` seeds either generator. A call to `random.gauss` looks the same."""
        # Seeding drops NumPy's `seed_seq`, and Python's spare normal. So it is given both.
        old, spare, words, gauss = self.state
        bits, mark = type(old)(0), 0.0 if gauss is None else gauss
        bits.state = old.state
        self.state = bits, spare, words, mark
        with self:
            call()
            if is_marked := _PYTHON.gauss_next is mark:
                _PYTHON.gauss_next = gauss
        return not is_marked or bits.seed_seq is None or self.state[0] is not bits

    def to_json(self) -> list[Any]:
        with self:
            return [random_state.get_state(generator) for generator in (_NUMPY, _PYTHON)]

    def restore(self, saved: list[Any]) -> None:
        with self:
            for generator, state in zip((_NUMPY, _PYTHON), saved, strict=True):
                random_state.set_state(generator, state)
