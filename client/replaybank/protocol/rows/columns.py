"""Rows on their way from the server: one block of bytes that holds each field's values together."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..blocks.frames import decode_frames
from ..schema.schema import Column, Schema, decode_schema

# A smaller column is copied, so that keeping it does not keep the whole reply alive.
_VIEW_BYTES = 2**18


class Layout(NamedTuple):
    """So many `rows` or, with a `length`, windows of rows. `first_only` fields have no time axis."""

    schema: Schema
    rows: int
    length: int = 0
    first_only: tuple[str, ...] = ()


class Placed(NamedTuple):
    column: Column
    start: int
    leading: tuple[int, ...]

    def view(self, data: Array) -> Array:
        return np.ndarray(self.leading + self.column.shape, self.column.dtype, data, self.start)


@functools.lru_cache(maxsize=256)
def place_columns(layout: Layout) -> tuple[dict[str, Placed], int]:
    """Where each column of a reply starts, and the size of them all."""
    placed, start = {}, 0
    for name, column in layout.schema.columns.items():
        leading = (layout.rows, layout.length) if layout.length and name not in layout.first_only else (layout.rows,)
        placed[name] = Placed(column, start, leading)
        start += math.prod(leading) * column.size
    return placed, start


def layout_of(reply: dict[str, Any]) -> Layout:
    schema = decode_schema(reply["schema"])
    if "step_ids" not in reply:
        return Layout(schema, len(reply["ids"]))
    return Layout(schema, len(reply["ids"]), reply["step_ids"].shape[1], tuple(reply["first_only"]))


def read_columns(layout: Layout, reply: dict[str, Any]) -> dict[str, Any]:
    """A reply's values by field name."""
    data, placed = reply["columns"], place_columns(layout)[0]
    values: dict[str, Any] = {name: owned(place.view(data)) for name, place in placed.items()}
    for group, table in zip(layout.schema.groups, reply.get("sheets", ()), strict=True):
        if not group.frame_bytes:
            starts = np.concatenate([[0], table["sizes"].cumsum(dtype=np.int64)])
            values |= {c.name: values_at(table["raw"], starts, values[c.name], c) for c in group.columns}
            continue
        if "lz4" in table:
            frames = decode_frames(table["lz4"], table["keys"], group.frame_bytes)
        else:
            frames = table["raw"].reshape(-1, group.frame_bytes)
        numbers = np.concatenate([values[column.name].reshape(-1) for column in group.columns])
        in_order = (
            "raw" in table and len(numbers) == len(frames) and bool((numbers == np.arange(1, len(frames) + 1)).all())
        )
        values |= {c.name: frames_at(frames, values[c.name], c, in_order=in_order) for c in group.columns}
    return values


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
    return view if view.nbytes >= _VIEW_BYTES and view.flags.writeable else view.copy()
