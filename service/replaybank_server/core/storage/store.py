"""A table's rows, with their blocks and their links."""

import math
from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.chunk import NO_PRIORITY, Chunk
from replaybank.protocol.rows.stream_keys import FLAG_BITS
from replaybank.protocol.schema.schema import PREFIX_BYTES

from ..blueprint import Blueprint
from . import ring
from .grouping import Grouping
from .links import LINK, STOPS_RETURN
from .memory import give_back, reserve
from .pool import BYTES_PER_BLOCK, Pool
from .streams import NO_WINDOWS, Streams, Windows

# Where fewer links than one in this many chain, those are chance: `next_obs` is something else, like another's view.
_CHANCE = 16


class Room(NamedTuple):
    """How many rows a store holds, what each costs apart from its blocks, and the most blocks that it is given."""

    slots: int
    row_bytes: int
    most_blocks: int


class Chaining(NamedTuple):
    """How often a row's observation was, and was not, the next observation of the row before."""

    kept: int = 0
    broken: int = 0

    @property
    def shows_breaks(self) -> bool:
        return self.kept > 0 and self.kept * _CHANCE >= self.kept + self.broken


def total_rewards(rewards: Array) -> Array:
    """Each row's, summed over the agents."""
    if rewards.ndim == 1:
        return rewards.astype(np.float64)
    return rewards.reshape(len(rewards), math.prod(rewards.shape[1:])).sum(axis=1, dtype=np.float64)


class Store:
    """The live rows are the numbers `[head, end)`, and a row's id is `base` plus its number. Nothing here refuses.

    Its chunks are placed: see `extents`. Row `n` lies in slot `n % slots` of `rows`. Packing a row's
    fields together makes a draw one run of memory.
    """

    def __init__(self, blueprint: Blueprint, room: Room, base: int) -> None:
        self.blueprint = blueprint
        self.schema = blueprint.schema
        self.room = room
        self.slots = room.slots
        self.base = base
        self.streams = Streams(self.slots, blueprint.sequences)
        self.head = self.end = 0
        self.clear()

    @property
    def size(self) -> int:
        return self.end - self.head

    @property
    def stored_bytes(self) -> int:
        """In memory and in files."""
        return self.size * self.room.row_bytes + self.blocks * BYTES_PER_BLOCK + self.file_bytes

    @property
    def blocks(self) -> int:
        return sum(pool.blocks for pool in self.pools)

    @property
    def file_bytes(self) -> int:
        return sum(pool.file_bytes for pool in self.pools)

    @property
    def index_bytes(self) -> int:
        """The memory that the pools have touched."""
        return sum(pool.handles for pool in self.pools) * BYTES_PER_BLOCK

    @property
    def copied_bytes(self) -> int:
        """About what the rows take in a log."""
        return self.size * (PREFIX_BYTES + self.room.row_bytes) + self.blocks * BYTES_PER_BLOCK

    @property
    def raw_bytes(self) -> int:
        varying = sum(pool.referenced_bytes for pool in self.pools if not pool.group.frame_bytes)
        return self.size * self.schema.raw_bytes + varying

    def clear(self) -> None:
        """New arrays, so that the system gets the old ones' memory back."""
        self.rows = reserve((self.slots, self.schema.width), np.uint8)
        words, limit = self.rows.view(np.int32), self.room.most_blocks
        self.pools = [Pool(group, words[:, group.start : group.stop], limit) for group in self.schema.groups]
        self.streams.clear()
        self.chaining = Chaining()
        self.head = self.end

    def place(self, chunk: Chunk) -> Array:
        """Puts the rows in the ring in place of the oldest, not linked yet. Returns the slots of those that stay."""
        first, end = self.end, self.end + len(chunk.rows)
        if end - self.slots > self.head:
            self.evict_to(end - self.slots)
        kept = min(max(self.head, first), end)
        rows, start = chunk.rows[kept - first :, PREFIX_BYTES:], kept % self.slots
        before_wrap = min(len(rows), self.slots - start)
        self.rows[start : start + before_wrap] = rows[:before_wrap]
        if before_wrap < len(rows):
            self.rows[: len(rows) - before_wrap] = rows[before_wrap:]
        slots = self.slots_of(kept, end)
        for pool, table in zip(self.pools, chunk.blocks, strict=True):
            pool.acquire(slots, 0, pool.references.shape[1], table)
        self.end = end
        return slots

    def link(self, chunk: Chunk, first: int, grouping: Grouping | None) -> Windows:
        """Links the placed rows from number `first` on. Without a `grouping`, none of them has a stream."""
        count, reward, streams = len(chunk.rows), self.blueprint.reward, self.streams
        if grouping is None:
            streams.unlinked_end = first + count
            if streams.has_links:  # Until then the links' pages stay untouched, and cost no memory.
                streams.links[self.slots_of(max(first, self.head), max(first + count, self.head))] = 0
            return NO_WINDOWS
        rewards = total_rewards(chunk.column(reward)) if reward else np.zeros(count)
        return self.streams.link(grouping, chunk.streams, self._ends_of(chunk), rewards, first, self.head)

    def evict_to(self, head: int) -> None:
        if head > self.head:
            for pool in self.pools:
                pool.release(self.slots_of(self.head, min(head, self.end)))
            self.head = head

    def head_within(self, max_bytes: int) -> int:
        """The least head at which the rows take at most `max_bytes`. The newest row always stays."""
        stored = self.stored_bytes
        if stored <= max_bytes:
            return self.head
        count = (stored - max_bytes) * self.size // stored + 8
        while True:
            count = min(2 * count, self.size - 1)
            slots = self.slots_of(self.head, self.head + count)
            freed = sum((pool.freed_by(slots) for pool in self.pools), np.full(count, self.room.row_bytes))
            needed = int(np.searchsorted(freed.cumsum(), stored - max_bytes)) + 1
            if needed <= count or count == self.size - 1:
                return self.head + min(needed, count)

    def overwrite(self, ids: Array, chunk: Chunk) -> None:
        """Replaces the chunk's fields in the live rows among `ids`. For a repeated id the last row wins."""
        live = np.flatnonzero(self.holds(ids))[::-1]
        slots, last = np.unique((ids[live] - self.base) % self.slots, return_index=True)
        tables = chunk.blocks_by_kind
        for name, source in chunk.schema.columns.items():
            target, start = self.schema.columns[name], PREFIX_BYTES + source.offset
            pool = next((pool for pool in self.pools if target in pool.group.columns), None)
            if pool:
                places = [(offset // 4 - pool.group.start) for offset in (target.offset, target.offset + target.size)]
                pool.release(slots, *places)
            values = chunk.rows[live[last], start : start + source.size]
            self.rows[slots, target.offset : target.offset + target.size] = values
            if pool:
                pool.acquire(slots, places[0], places[1], tables[pool.group.frame_bytes])

    def export(self, slots: Array) -> Chunk:
        """The rows as an append would bring them, without priorities. Each chain of linked rows is a stream."""
        chunk = Chunk(self.schema, np.empty((len(slots), PREFIX_BYTES + self.schema.width), np.uint8))
        chunk.rows[:, PREFIX_BYTES:] = self.rows[slots]
        chunk.priorities[:] = NO_PRIORITY
        chunk.streams[:] = self.streams.chains_of(slots) << FLAG_BITS
        for pool in self.pools:
            references = chunk.references(pool.group)
            numbers = references.flatten()
            chunk.blocks += (pool.export(numbers),)
            references[:] = numbers.reshape(references.shape)
        return chunk

    def restore_links(self, slots: Array, chunk: Chunk, saved: Array) -> None:
        """`slots` are those of the chunk's last rows."""
        kept = slice(len(chunk) - len(slots), None)
        self.streams.restore_links(slots, saved.view(LINK)[kept], self._ends_of(chunk)[kept])

    def neighbours(self, number: int, first: int) -> tuple[int | None, int | None]:
        """The rows before and after this one in its stream, among those from number `first` on."""
        if number < first:
            return None, None
        back, ahead = self.streams.links[["previous", "next"]][number % self.slots].item()
        before = number - back if 0 < back <= number - first else None
        after = number + ahead if ahead else None
        return before, after

    def rows_in(self, size: int) -> int:
        """About how many exported rows take `size` bytes, and at least one."""
        return max(size * self.size // max(self.copied_bytes, 1), 1)

    def pool_of(self, frame_bytes: int) -> Pool | None:
        return next((pool for pool in self.pools if pool.group.frame_bytes == frame_bytes), None)

    def give_back_free_slots(self, *others: Array) -> None:
        """Their memory, here and in `others`, which also have an item for each slot."""
        start = self.end % self.slots
        stop = start + self.slots - self.size
        for array in (self.rows, self.streams.links, *others):
            give_back(array, start, min(stop, self.slots))
            give_back(array, 0, stop - self.slots)

    def holds(self, ids: Array) -> Array:
        return (ids >= self.base + self.head) & (ids < self.base + self.end)

    def slots_of(self, start: int, stop: int) -> Array:
        start, stop = start % self.slots, start % self.slots + stop - start
        return np.arange(start, stop) if stop <= self.slots else np.arange(start, stop) % self.slots

    def ids_of(self, slots: Array) -> Array:
        ids = np.empty(slots.shape, np.int64)
        ring.number_slots(slots.ravel(), self.head % self.slots, self.slots, self.base + self.head, ids.ravel())
        return ids

    def column(self, name: str, slots: Array) -> Array:
        """One field of the rows in `slots`, which may have any shape. Slot -1 gives zeros."""
        column = self.schema.columns[name]
        out = np.empty(slots.size * column.size, np.uint8)
        ring.gather(self.rows, slots.reshape(-1), np.array([(column.offset, column.size, 0)]), out)
        return out.view(column.dtype).reshape(slots.shape + column.shape)

    def versions_of(self, slots: Array) -> Array:
        assert self.blueprint.version is not None
        return self.column(self.blueprint.version, slots).reshape(slots.shape).astype(np.int64)

    def state(self) -> dict[str, Any]:
        return {"head": self.head, "end": self.end, "streams": self.streams.state()}

    def _ends_of(self, chunk: Chunk) -> Array:
        """For each row, the bits ENDS_EPISODE and STOPS_RETURN."""
        ended, stopped = self.blueprint.flags.read_ends(chunk.column, len(chunk))
        return ended.all(axis=1).view(np.uint8) | stopped.view(np.uint8) * np.uint8(STOPS_RETURN)
