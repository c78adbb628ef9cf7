"""Rows on their way from the server: one block of bytes that holds each field's values together."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .schema import Column, Schema, decode_schema

# A smaller column is copied, so that keeping it does not keep the whole reply alive.
_VIEW_BYTES = 2**18


class Placed(NamedTuple):
    column: Column
    start: int
    leading: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def place_columns(schema: Schema, count: int) -> tuple[list[Placed], int]:
    """Where each column of a reply starts, and the size of them all."""
    placed, start = [], 0
    for column in schema.columns.values():
        placed.append(Placed(column, start, (count,)))
        start += count * column.size
    return placed, start


def read_columns(reply: dict[str, Any]) -> tuple[Schema, dict[str, Array]]:
    """A reply's values by field name."""
    schema, data = decode_schema(reply["schema"]), reply["columns"]
    values = {}
    for column, start, leading in place_columns(schema, len(reply["ids"]))[0]:
        values[column.name] = owned(np.ndarray(leading + column.shape, column.dtype, data, start))
    return schema, values


def owned(view: Array) -> Array:
    return view if view.nbytes >= _VIEW_BYTES and view.flags.writeable else view.copy()
