"""A reply's rows as arrays."""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..messages import Rows
from ..schema.schema import decode_schema
from .columns import VIEW_BYTES, Layout, place_columns, read_blocks


class Decoded(NamedTuple):
    layout: Layout | None  # None from a buffer that has no schema yet.
    values: dict[str, Any]  # By field name.
    per_row: dict[str, Array]
    reply: Rows  # For what it says of the batch as a whole.


def decode_rows(reply: Rows) -> Decoded:
    per_row = {name: array.copy() for name, array in reply["per_row"].items()}
    if reply["schema"] is None:
        return Decoded(None, {}, per_row, reply)
    schema, data = decode_schema(reply["schema"]), reply["columns"]
    layout = Layout(schema, len(per_row["ids"]), reply.get("length", 0), tuple(reply.get("first_only", ())))
    values: dict[str, Any] = {}
    for name, (column, start, shape) in place_columns(layout)[0].items():
        view = np.ndarray(shape, column.dtype, data, start)
        values[name] = view if view.nbytes >= VIEW_BYTES and view.flags.writeable else view.copy()
    for group, blocks in zip(schema.groups, reply["blocks"], strict=True):
        values |= read_blocks(group, blocks, values)
    return Decoded(layout, values, per_row, reply)
