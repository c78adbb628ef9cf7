"""Rows on their way from the server: one block of bytes that holds each field's values together."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..blocks.frames import decode_frames
from ..messages import Blocks
from ..schema.schema import Column, Group, Schema

# A smaller column is copied, so that keeping it does not keep the whole reply alive.
VIEW_BYTES = 2**18


class Layout(NamedTuple):
    """So many `rows` or, with a `length`, windows of rows. `first_only` fields have no time axis."""

    schema: Schema
    rows: int
    length: int = 0
    first_only: tuple[str, ...] = ()


class Placed(NamedTuple):
    column: Column
    start: int
    shape: tuple[int, ...]

    def view(self, data: Array) -> Array:
        return np.ndarray(self.shape, self.column.dtype, data, self.start)


@functools.lru_cache(maxsize=256)
def place_columns(layout: Layout) -> tuple[dict[str, Placed], int]:
    """Where each column of a reply starts, and the size of them all."""
    placed, start = {}, 0
    for name, column in layout.schema.columns.items():
        leading = (layout.rows, layout.length) if layout.length and name not in layout.first_only else (layout.rows,)
        placed[name] = Placed(column, start, leading + column.shape)
        start += math.prod(leading) * column.size
    return placed, start


def read_blocks(group: Group, blocks: Blocks, numbers: dict[str, Array]) -> dict[str, Any]:
    """The values of a group's fields, from the `numbers` that stand for them in the columns."""
    data, index = blocks["data"], blocks["index"]
    if blocks["coding"] == "raw":
        frames = data.reshape(-1, group.frame_bytes)
        used = np.concatenate([numbers[column.name].reshape(-1) for column in group.columns])
        in_order = np.array_equal(used, np.arange(1, len(frames) + 1))
    elif blocks["coding"] == "lz4":
        frames, in_order = decode_frames(data, index, group.frame_bytes), False
    else:
        starts = np.concatenate([[0], index.cumsum(dtype=np.int64)])
        return {column.name: values_at(data, starts, numbers[column.name], column) for column in group.columns}
    return {column.name: frames_at(frames, numbers[column.name], column, in_order=in_order) for column in group.columns}


def frames_at(frames: Array, numbers: Array, column: Column, *, in_order: bool = False) -> Array:
    """A column of images. Number 0 is a blank frame. With `in_order`, `frames` is ours and is used once, in turn."""
    assert column.stack is not None
    shape, flat = numbers.shape[:-1] + column.field.shape, numbers.reshape(-1)
    if not len(frames) or not len(flat):
        return np.zeros(shape, np.uint8)
    if in_order:
        chosen = owned(frames[flat[0] - 1 : flat[-1]])
    else:
        chosen = frames.take(flat - 1, axis=0)
        if not flat.all():
            chosen[flat == 0] = 0
    return column.stack.join(chosen).reshape(shape)


def values_at(data: Array, starts: Array, numbers: Array, column: Column) -> list[Any]:
    """A column of variable length, as a list of rows or of windows. Number 0 is the empty value."""
    if numbers.ndim > 1:
        return [values_at(data, starts, window, column) for window in numbers]
    view, read = data.data, column.field.from_bytes
    bounds = zip(starts[np.maximum(numbers - 1, 0)].tolist(), starts[numbers].tolist(), strict=True)
    return [read(view[start:stop]) for start, stop in bounds]


def owned(view: Array) -> Array:
    return view if view.nbytes >= VIEW_BYTES and view.flags.writeable else view.copy()
