"""Appends as log records. They have a fixed layout, so that recovery can join thousands into one chunk.

header | for each table its entry count and data size (2 x i64) | rows | each table's entries and data
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.table import ENTRY, BlockTable
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from ..core.kernels import Bytes, BytesOut, Ints, copy_bytes, kernel
from ..core.receipts import RequestId
from ..core.selectors.prioritized import with_defaults
from ..core.tables.table import Table
from .files.records import Kind, Records, record

_NUMBERS = ("first", "rows", "head", "writer", "sequence")
# `max_priority` is here because the updates that raise it are not logged.
HEADER = np.dtype([*((name, "<i8") for name in _NUMBERS), ("max_priority", "<f8")])
_pack_header = struct.Struct("<5qd").pack


class Appends(NamedTuple):
    headers: Array
    chunk: Chunk


def append_record(table: Table, chunk: Chunk | None, request: RequestId) -> list[Any]:
    """Made before the append is applied. Without a chunk it only notes the head."""
    store, count = table.store, 0 if chunk is None else len(chunk.rows)
    parts: list[Any] = [_pack_header(store.end, count, store.head, *request, table.max_priority)]
    if chunk is None:
        return record(Kind.APPEND, [*parts, bytes(16 * len(store.pools))])
    parts += [struct.pack("<2q", len(blocks.entries), len(blocks.data)) for blocks in chunk.blocks]
    parts.append(chunk.rows.reshape(-1).data)
    for blocks in chunk.blocks:
        parts += blocks.entries.view(np.uint8).data, blocks.data.data
    return record(Kind.APPEND, parts)


def join_appends(records: Records, chosen: Array, schema: Schema) -> Appends:
    """The chosen records as one chunk in which every row has the priority that it got."""
    cursor, stops = records.starts[chosen], records.starts[chosen] + records.sizes[chosen]

    def take(sizes: Any) -> Array:
        nonlocal cursor
        starts, sizes = cursor, np.broadcast_to(sizes, cursor.shape).astype(np.int64)
        cursor = starts + sizes
        if (wrong := (sizes < 0) | (cursor > stops) | (cursor < starts)).any():
            raise records.damage(chosen[wrong.argmax()], "an append does not fit the buffer's schema")
        joined = np.empty(sizes.sum(), np.uint8)
        _concatenate(records.data, starts, sizes, joined)
        return joined

    headers = take(HEADER.itemsize).view(HEADER)
    counts = take(16 * len(schema.groups)).view(np.int64).reshape(len(chosen), -1, 2)
    rows = headers["rows"]
    chunk = Chunk(schema, take(rows * schema.record.itemsize).reshape(-1, schema.record.itemsize))
    for group, (entry_counts, data_sizes) in zip(schema.groups, counts.transpose(1, 2, 0), strict=True):
        table = BlockTable(take(entry_counts * ENTRY.itemsize).view(ENTRY), take(data_sizes))
        earlier = (entry_counts.cumsum() - entry_counts).astype(np.int32)
        keys, references = table.entries["key"], chunk.references(group)
        keys += (keys > 0) * earlier.repeat(entry_counts)
        references += (references > 0) * earlier.repeat(rows)[:, None]
        chunk.blocks += (table,)
    given = chunk.priorities
    given[:] = with_defaults(given, headers["max_priority"].repeat(rows))
    return Appends(headers, chunk)


@kernel
def _concatenate(data: Bytes, starts: Ints, sizes: Ints, joined: BytesOut) -> None:
    at = 0
    for i in range(len(starts)):
        copy_bytes(joined, at, data, starts[i], sizes[i])
        at += sizes[i]
