"""What a reader is, and the gathering that all of them share. `choice` lists them."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_BATCH_ROWS, format_size
from replaybank.protocol.messages import Rows
from replaybank.protocol.rows.columns import Layout, place_columns

from ..storage import ring
from ..storage.extents import Unread
from ..storage.pool import Pool
from ..storage.store import Store


class Reader:
    """Gives each row's own fields, and subclasses more. `limit` is the most bytes that a reply may hold.

    It serves one kind of request for as long as that is repeated.
    """

    steps = 1  # In a reply, for each drawn row.

    def __init__(self, store: Store, limit: int) -> None:
        self.store = store
        self.limit = limit

    def check(self) -> None:
        """Raises if the rows that are stored now cannot be read this way."""

    def read(self, slots: Array) -> Rows:
        return self.gather(Layout(self.store.schema, len(slots)), slots)

    def gather(self, layout: Layout, slots: Array, others: tuple[str, ...] = (), other_slots: Any = None) -> Rows:
        """The fields in `others` come from `other_slots`, and the rest from `slots`."""
        store, (spans, other_spans, size) = self.store, _spans(layout, others)
        columns = np.empty(size, np.uint8)
        ring.gather(store.rows, slots, spans, columns)
        if others:
            ring.gather(store.rows, other_slots, other_spans, columns)
        blocks = [self._blocks(pool, layout, columns) for pool in store.pools]
        per_row = {"ids": store.ids_of(slots)}
        return {"schema": store.schema.encoded, "columns": columns, "blocks": blocks, "per_row": per_row}

    def _blocks(self, pool: Pool, layout: Layout, columns: Array) -> Unread:
        placed = place_columns(layout)[0]
        first, last = (placed[pool.group.columns[end].name] for end in (0, -1))
        references = columns[first.start : last.start + last.view(columns).nbytes].view(np.int32)
        if not pool.group.frame_bytes:
            check_reply_size(layout.rows, int(pool.sizes(references).sum(dtype=np.int64)), self.limit)
        return Unread(pool.group.frame_bytes, pool.export(references), references)


def check_reply_size(rows: int, size: int, limit: int) -> None:
    check_row_count(rows)
    if size > limit:
        raise InvalidRequest(
            f"{rows:,} rows ({format_size(size)}) are over the limit of {format_size(limit)} for one reply "
            "in this format"
        )


def check_row_count(rows: int) -> None:
    if rows > MAX_BATCH_ROWS:
        raise InvalidRequest(f"{rows:,} rows are over the limit of {MAX_BATCH_ROWS:,} rows for one reply")


@functools.lru_cache(maxsize=256)
def _spans(layout: Layout, others: Collection[str]) -> tuple[Array, Array, int]:
    placed, size = place_columns(layout)
    spans = np.array([(column.offset, column.size, start) for column, start, _ in placed.values()])
    is_other = np.array([name in others for name in placed])
    return spans[~is_other], spans[is_other], size
