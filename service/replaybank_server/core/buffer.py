"""One buffer as callers see it: a name, ids, and a table once the schema is known."""

import bisect
import copy
import secrets
from typing import Any

import numpy as np

from replaybank.protocol.arrays import NO_NUMBERS, Array
from replaybank.protocol.errors import NotFound
from replaybank.protocol.limits import MAX_SHARDS, SHARD_ID_BITS
from replaybank.protocol.messages import Info, Rows
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.schema import Schema

from .readers.reader import check_reply_size, check_row_count
from .receipts import Receipts, RequestId
from .settings import Settings
from .tables.kinds import Design
from .tables.table import COUNTERS, State, Table


class Buffer:
    """`generation` is another after each clear and restore, and for each buffer that has had the name.

    `made_by` is the request that gave it its name.
    """

    def __init__(self, name: str, settings: Settings, made_by: RequestId, base: int | None = None) -> None:
        self.name = name
        self.settings = settings
        self.made_by = made_by
        # Ids stay below 2**52, so they are exact in JSON. Two buffers' ranges all but never meet.
        shard = settings.shard[0] if settings.shard else secrets.randbelow(MAX_SHARDS)
        self.base = shard << SHARD_ID_BITS | secrets.randbits(SHARD_ID_BITS - 1) if base is None else base
        self.generation = self.base
        self.table: Table | None = None
        self.schema: Schema | None = None
        self.receipts = Receipts()
        self.interrupted = NO_NUMBERS  # Streams, until there is a table to tell.
        self._undone_from: int | None = None  # After a restore: ids from here on may have named other rows before.
        self._packer: Packer | None = None

    @property
    def size(self) -> int:
        return self.table.size if self.table else 0

    @property
    def counters(self) -> dict[str, int]:
        return self.table.counters if self.table else dict.fromkeys(COUNTERS, 0)

    @property
    def episode_count(self) -> int:
        return self.table.store.streams.episode_count if self.table else 0

    def streams_in_episodes(self) -> Array:
        return self.table.store.streams.in_episodes() if self.table else self.interrupted

    def install(self, table: Table) -> None:
        self.table, self.schema = table, table.store.schema
        self.interrupt(self.interrupted)
        self.interrupted = NO_NUMBERS

    def interrupt(self, names: Array) -> None:
        """These streams' episodes began in another buffer, so this one does not count them."""
        if self.table:
            self.table.store.streams.interrupt(names[~np.isin(names, self.table.store.streams.names)])
        else:
            self.interrupted = np.union1d(self.interrupted, names)

    def retune(self, settings: Settings) -> None:
        self.settings = settings
        if self.table:
            self.table.retune(settings)

    def copy_for(self, design: Design) -> "Buffer":
        """See `Table.copy_for`."""
        assert self.table is not None
        buffer = copy.copy(self)
        buffer.settings, buffer.table = design.settings, self.table.copy_for(design.settings, design.blueprint)
        return buffer

    def clear(self, request: RequestId) -> None:
        self.receipts.record(request)
        self.generation, self._undone_from = self.generation + 1, None
        if self.table:
            self.table.clear()

    def go_back(self, generation: int, made_by: RequestId) -> None:
        """For one that was just restored."""
        self.generation, self.made_by = generation, made_by
        self._undone_from = self.base + self.counters["appended"]
        if self.table:
            self.table.go_back(generation)

    def without_undone(self, ids: Array, generation: int | None) -> Array:
        """For ids that were seen in that generation, if it is known. Those of rows that a restore undid become -1."""
        if self._undone_from is None or generation in (None, self.generation):
            return ids
        return np.where(ids < self._undone_from, ids, -1)

    def pack(self, schema: Schema, values: dict[str, Any]) -> Chunk:
        """Does for a plain client what ours does itself."""
        if self._packer is None or self._packer.schema is not schema:
            self._packer = Packer(schema)
        return self._packer.pack_chunk(values)

    def numbers_of(self, ids: Array) -> Array:
        check_row_count(len(ids))
        gone = ~self.table.holds(ids - self.base) if self.table else np.ones(len(ids), bool)
        if gone.any():
            raise NotFound(f"buffer '{self.name}' holds no row with id {ids[gone][0]}; it may have been evicted")
        return ids - self.base

    def numbers_at(self, positions: Array | slice) -> Array:
        size = self.size
        if isinstance(positions, slice):
            chosen = range(size)[positions]
            check_row_count(len(chosen))
            positions = np.arange(len(chosen)) * (chosen.step if len(chosen) > 1 else 1) + chosen.start
        check_row_count(len(positions))
        outside = (positions < -size) | (positions >= size)
        if outside.any():
            raise NotFound(f"buffer '{self.name}' has {size} rows, so none at position {positions[outside][0]}")
        return self.table.numbers_at(positions % max(size, 1)) if self.table else positions

    def read(self, numbers: Array, limit: int) -> Rows:
        if self.table is None:
            return {"schema": None, "columns": np.zeros(0, np.uint8), "blocks": [], "per_row": {"ids": numbers}}
        check_reply_size(len(numbers), len(numbers) * self.table.store.schema.raw_bytes, limit)
        return self.table.read(numbers, limit)

    def nearest_row(self, row_id: int) -> tuple[int, int | None, int | None]:
        """The id of the first row from that one on, or of the newest, and those of its neighbours in its stream."""
        table = self.table
        if table is None or not table.size:
            raise NotFound(f"buffer '{self.name}' holds no rows")

        def number_at(position: int) -> int:
            return table.numbers_at(np.array([position])).item()

        number = number_at(bisect.bisect_left(range(table.size - 1), row_id - self.base, key=number_at))
        neighbours = table.store.neighbours(number, table.first_linked)
        before, after = (None if other is None else self.base + other for other in neighbours)
        return self.base + number, before, after

    def describe(self) -> Info:
        table, settings, schema = self.table, self.settings, self.schema
        store, has_ratio = table.store if table else None, settings.samples_per_insert is not None
        return {
            "name": self.name,
            **settings.describe(),
            "generation": self.generation,
            "slack": settings.slack_in_force if has_ratio else None,
            "balance": 0.0 if has_ratio else None,
            "schema": schema.describe() if schema else None,
            "frames": schema.stacks if schema else None,
            "size": self.size,
            "drawable": 0,
            "unacknowledged": None,
            "first_id": self.base + (table.numbers_at(np.zeros(1, np.int64)).item() if table else 0),
            "max_priority": (table.max_priority if table else 1.0) if settings.has_priorities else None,
            "bytes": {
                "stored": store.stored_bytes if store else 0,
                "raw": store.raw_bytes if store else 0,
                "in_files": store.file_bytes if store else 0,
            },
            "blocks": store.blocks if store else 0,
            "counters": self.counters,
            **(table.describe() if table else {}),
        }

    def state(self) -> State:
        """Everything but the settings and the rows."""
        return {
            "generation": self.generation,
            "receipts": self.receipts.state(),
            "interrupted": self.interrupted,
            "table": self.table.state() if self.table else None,
        }

    def restore(self, state: State) -> None:
        self.generation, self.interrupted = state["generation"], state["interrupted"]
        self.receipts.restore(state["receipts"])
        if self.table and state["table"]:
            self.table.restore(state["table"])
