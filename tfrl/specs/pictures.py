"""Which fields of an observation are pictures, and how their axes lie. NumPy only."""

from typing import NamedTuple

import numpy as np

from tfrl.specs.spaces import Field
from tfrl.specs.task import Task

FRAME_SIDE = 36  # The least that the Nature network takes. A smaller picture is a grid.
MAX_SYMBOLS = 256
_BOARD_SIDE = 5  # The least of a grid of symbols.


class Picture(NamedTuple):
    field: Field
    axes: tuple[int, int]  # Of the height and the width. All others count as channels.

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width = (self.field.shape[axis] for axis in self.axes)
        return height, width, self.field.size // (height * width)

    @property
    def is_frame(self) -> bool:
        return min(self.shape[:2]) >= FRAME_SIDE and not self.field.is_discrete


def can_stack(task: Task) -> bool:
    return len(task.obs.fields) == 1 and len(task.obs.fields[0].shape) > 1


def symbols(field: Field) -> tuple[int, int] | None:
    """The lowest value and the number of values, for a field of a few whole numbers."""
    if field.is_discrete:
        low, high = field.starts.min(), (field.starts + field.counts).max() - 1
    elif field.dtype.kind in "biu":
        low, high = field.space.low.min(), field.space.high.max()
    else:
        return None
    count = int(high) - int(low) + 1
    return (int(low), count) if count <= MAX_SYMBOLS else None


def image_axes(field: Field) -> tuple[int, int] | None:
    """Of an array of bytes or a large one. Users' own encoders rely on exactly this rule."""
    shape, is_bytes = field.shape, field.dtype == np.uint8
    if field.is_discrete or not 2 <= len(shape) <= 4:
        return None
    height = len(shape) - 2 - _channels_last(shape)
    is_large = min(shape[height : height + 2]) >= 8
    is_image = is_bytes and is_large if len(shape) == 2 else is_bytes or is_large
    return (height, height + 1) if is_image else None


def find(field: Field, channels_first: bool | None, is_plain: bool = False) -> Picture | None:
    """`channels_first` is None where the shape should tell. A board of symbols is a picture too,
    and may have many planes, unless the encoder takes only plain ones."""
    shape = field.shape
    if not 2 <= len(shape) <= 4 or (field.is_discrete and (is_plain or not symbols(field))):
        return None
    if len(shape) > 2 and channels_first is not None:
        height = len(shape) - 3 + channels_first
        return Picture(field, (height, height + 1))
    if is_plain:
        return Picture(field, axes) if (axes := image_axes(field)) else None
    is_planes = len(shape) > 2 and shape[-3] != shape[-2] == shape[-1] > 4  # As in (17, 8, 8).
    is_square = len(shape) > 2 and shape[-3] == shape[-2] > 4  # As in (8, 8, 17).
    height = len(shape) - 2 - (is_square or (_channels_last(shape) and not is_planes))
    picture = Picture(field, (height, height + 1))
    is_board = symbols(field) and min(picture.shape[:2]) >= _BOARD_SIDE
    return picture if is_board or image_axes(field) else None


def _channels_last(shape: tuple[int, ...]) -> bool:
    """Frames are stacked in front. Colours come last unless that axis is plainly a side."""
    return len(shape) > 2 and (shape[-1] <= 4 or shape[-1] <= shape[-3])
