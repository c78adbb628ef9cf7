"""Rows on their way from the server: one block of bytes that holds each field's values together."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .schema import Column, Schema, decode_schema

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
    data = reply["columns"]
    return {name: owned(placed.view(data)) for name, placed in place_columns(layout)[0].items()}


def owned(view: Array) -> Array:
    return view if view.nbytes >= _VIEW_BYTES and view.flags.writeable else view.copy()
