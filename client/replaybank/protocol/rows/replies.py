"""A reply's rows as arrays. It may come in parts: from several shards, or from a queue's redelivered batches."""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..errors import Conflict
from .columns import Layout, layout_of, owned, read_columns

_PER_ROW = ("ids", "probabilities", "discounts", "step_ids", "agents_valid", "priorities", "streams")


class Rows(NamedTuple):
    layout: Layout | None  # None from a buffer that has no schema yet.
    values: dict[str, Any]
    notes: dict[str, Array]  # The reply's other arrays with one entry for each row.


def read_rows(reply: dict[str, Any]) -> Rows:
    """With `parts`, their rows in order, or each at its position in `places`."""
    if "parts" not in reply:
        notes = {name: owned(reply[name]) for name in _PER_ROW if name in reply}
        layout = None if reply["schema"] is None else layout_of(reply)
        return Rows(layout, read_columns(layout, reply) if layout else {}, notes)
    parts, places = list(map(read_rows, reply["parts"])), reply.get("places")
    layouts = [part.layout for part in parts if part.layout]
    if any(layout.schema.fields != layouts[0].schema.fields for layout in layouts):
        raise Conflict("the shards took different schemas from their first appends: declare one in create(schema=)")
    values = {name: _joined([part.values[name] for part in parts], places) for name in parts[0].values}
    notes = {name: _joined([part.notes[name] for part in parts], places) for name in parts[0].notes}
    return Rows(layouts[0]._replace(rows=len(notes["ids"])), values, notes)


def _joined(parts: list[Any], places: Array | None) -> Any:
    if isinstance(parts[0], list):
        rows = [row for part in parts for row in part]
        return rows if places is None else [rows[i] for i in np.argsort(places)]
    if places is None:
        return np.concatenate(parts)
    joined, start = np.empty((len(places), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        joined[places[start : (start := start + len(part))]] = part
    return joined
