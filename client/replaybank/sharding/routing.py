"""Which shard holds a row, and putting several shards' rows together."""

from typing import Any

import numpy as np

from ..protocol.arrays import Array
from ..protocol.errors import Conflict
from ..protocol.limits import SHARD_ID_BITS
from ..protocol.messages import PriorityUpdate
from ..protocol.rows.replies import Decoded


def route(ids: Array, shards: int) -> dict[int, Array]:
    """Where among `ids` are those of each shard. An id's upper bits name its shard."""
    owners = (ids >> SHARD_ID_BITS) % shards
    routes = {shard: chosen for shard in range(shards) if len(chosen := np.flatnonzero(owners == shard))}
    return routes or {0: np.arange(0)}


def split_update(update: PriorityUpdate, shards: int) -> dict[int, PriorityUpdate]:
    return {
        shard: {**update, "ids": update["ids"][chosen], "priorities": update["priorities"][chosen]}
        for shard, chosen in route(update["ids"], shards).items()
    }


def join_rows(parts: list[Decoded], places: Array) -> Decoded:
    """The parts' rows, each at its position in `places`."""
    first = parts[0]
    if first.layout is None:
        return first
    if any(part.layout is None or part.layout.schema.fields != first.layout.schema.fields for part in parts):
        raise Conflict("the shards took different schemas from their first appends: declare one in create(schema=)")
    values = {name: _joined([part.values[name] for part in parts], places) for name in first.values}
    per_row = {name: _joined([part.per_row[name] for part in parts], places) for name in first.per_row}
    return Decoded(first.layout._replace(rows=len(places)), values, per_row, first.reply)


def _joined(parts: list[Any], places: Array) -> Any:
    if isinstance(parts[0], list):
        rows = [row for part in parts for row in part]
        return [rows[i] for i in np.argsort(places)]
    joined, start = np.empty((len(places), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        joined[places[start : start + len(part)]] = part
        start += len(part)
    return joined
