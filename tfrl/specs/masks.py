"""Action masks as environments write them, and random actions that obey one. NumPy only."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.specs.task import MASK_KEY


def flat_mask(mask: Any) -> np.ndarray:
    """One vector, from a mask that is nested like its action. A continuous part's is None."""
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate(
            [np.zeros(0, np.int8), *(flat_mask(x) for x in mask if x is not None)]
        )
    return np.ravel(mask)


def mask_in(holder: Any) -> Any:
    """The mask in an observation or an `info`, or None."""
    return holder.get(MASK_KEY) if isinstance(holder, Mapping) else None


def with_flat_mask(obs: Any) -> Any:
    return obs if (mask := mask_in(obs)) is None else {**obs, MASK_KEY: flat_mask(mask)}


def random_action(space: Any, mask: Any) -> Any:
    """From the space's own generator. Where `mask` allows no choice, it is the first."""
    return space.sample() if mask is None else _draw(space, iter(flat_mask(mask) != 0))


def _draw(space: Any, allowed: Iterator[bool]) -> Any:
    def take(count: int) -> np.ndarray:  # A mask of the wrong size is reported by `Task`.
        return np.fromiter(itertools.chain(allowed, itertools.repeat(1)), np.int8, count)

    if isinstance(space, spaces.Dict):
        return {key: _draw(space[key], allowed) for key in sorted(space, key=str)}
    if isinstance(space, spaces.Tuple):
        return tuple(_draw(part, allowed) for part in space)
    if isinstance(space, spaces.Discrete):
        return space.sample(take(int(space.n)))
    if isinstance(space, spaces.MultiDiscrete):
        legal = [np.flatnonzero(take(count)) for count in space.nvec.ravel()]
        chosen = [space.np_random.choice(each) if each.size else 0 for each in legal]
        return (np.reshape(chosen, space.shape) + space.start).astype(space.dtype)
    drawn = space.sample()
    is_binary = isinstance(space, spaces.MultiBinary)
    return drawn * take(drawn.size).reshape(drawn.shape) if is_binary else drawn
