"""Observations that are stacks of the last few frames, stored as one frame for each row."""

from typing import Any

import numpy as np

from tfrl.base.errors import DataError
from tfrl.specs.spaces import Field


def shapes(field: Field, streams: int, ring: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The ring of frames is longer, so that the oldest rows keep the frames before them."""
    depth, *frame = field.shape
    return {
        "frames": ((streams, ring + depth - 1, *frame), field.dtype),
        "frames_back": ((streams, ring), np.min_scalar_type(depth)),
    }


class Frames:
    """A row's `frames_back` is how many of the frames before its own belong to its stack.

    The oldest of those fills the rest, as an episode's first frame does.
    """

    def __init__(self, frames: np.ndarray, frames_back: np.ndarray) -> None:
        self._frames, self._back = frames, frames_back
        self.depth = frames.shape[1] - frames_back.shape[1] + 1

    def write(
        self, streams: np.ndarray, rows: np.ndarray, stacks: np.ndarray, is_first: np.ndarray
    ) -> None:
        """`streams` is `[B, 1]`, `rows` `[B, T]` counts of rows, and the rest `[B, T, ...]`."""
        ring = self._back.shape[1]
        before = self._back[streams, (rows[:, :1] - 1) % ring].astype(int)
        starts = np.maximum.accumulate(np.where(is_first, rows, rows[:, :1] - 1 - before), 1)
        self._back[streams, rows % ring] = np.minimum(rows - starts, self.depth - 1)
        self._frames[streams, rows % self._frames.shape[1]] = stacks[:, :, -1]

    def read(self, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        back = self._back[streams, rows % self._back.shape[1]][..., None]
        places = rows[..., None] - np.minimum(np.arange(self.depth)[::-1], back)
        return self._frames[streams[..., None], places % self._frames.shape[1]]


def require_stacks(stacks: np.ndarray, is_first: np.ndarray) -> None:
    """Raises unless `[T + 1, B, depth, ...]` observations can be put together from their frames."""
    moves_on = (stacks[1:, :, :-1] == stacks[:-1, :, 1:]).reshape(*is_first[1:].shape, -1).all(-1)
    firsts = stacks[is_first]
    if not ((moves_on | is_first[1:]).all() and (firsts == firsts[:, -1:]).all()):
        raise DataError(
            "The observations are not stacks of the last few frames, padded with an episode's "
            "first. If the environment reuses its array, have it return a copy. Otherwise set "
            "stacked_frames=false."
        )
