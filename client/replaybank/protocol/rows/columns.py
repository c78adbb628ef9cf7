"""Rows on their way from the server: one block of bytes that holds each field's values together."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..blocks.frames import decode_frames
from ..messages import Blocks
from ..recycling import recycled_bytes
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
    if blocks["coding"] == "values":
        starts = np.concatenate([[0], index.cumsum(dtype=np.int64)])
        return {column.name: values_at(data, starts, numbers[column.name], column) for column in group.columns}
    if blocks["coding"] == "lz4":
        frames = decode_frames(data, index, group.frame_bytes)
    else:
        frames = data.reshape(-1, group.frame_bytes)
    if "in_place" not in blocks:
        return {column.name: frames_at(frames, numbers[column.name], column) for column in group.columns}
    values, rest = {}, blocks["in_place"].reshape(-1, group.frame_bytes)
    for column in group.columns:
        flat = numbers[column.name].reshape(-1)
        chosen, rest = owned(rest[: len(flat)]), rest[len(flat) :]
        if len(frames):
            lacking = np.flatnonzero(flat)
            chosen[lacking] = frames[flat[lacking] - 1]
        values[column.name] = _as_field(chosen, numbers[column.name], column)
    return values


def frames_at(frames: Array, numbers: Array, column: Column) -> Array:
    """A column of large values. Number 0 is a blank frame."""
    flat = numbers.reshape(-1)
    if not len(frames) or not len(flat):
        return np.zeros(numbers.shape[:-1] + column.field.shape, column.field.dtype)
    chosen = recycled_bytes(len(flat) * frames.shape[1]).reshape(len(flat), -1)
    frames.take(flat - 1, axis=0, out=chosen, mode="wrap")
    if not flat.all():
        chosen[flat == 0] = 0
    return _as_field(chosen, numbers, column)


def _as_field(frames: Array, numbers: Array, column: Column) -> Array:
    assert column.stack is not None
    return (
        column.stack.join(frames).reshape(-1).view(column.field.dtype).reshape(numbers.shape[:-1] + column.field.shape)
    )


def values_at(data: Array, starts: Array, numbers: Array, column: Column) -> list[Any]:
    """A column of variable length, as a list of rows or of windows. Number 0 is the empty value."""
    if numbers.ndim > 1:
        return [values_at(data, starts, window, column) for window in numbers]
    view, read = data.data, column.field.from_bytes
    bounds = zip(starts[np.maximum(numbers - 1, 0)].tolist(), starts[numbers].tolist(), strict=True)
    return [read(view[start:stop]) for start, stop in bounds]


def owned(view: Array) -> Array:
    return view if view.nbytes >= VIEW_BYTES and view.flags.writeable else view.copy()
