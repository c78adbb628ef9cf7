"""The rows of a buffer whose schema is known, with their links and priorities."""

from contextlib import suppress

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.roles import Roles, episode_ends
from replaybank.protocol.schema import Schema

from .pool import Pool
from .ring import Ring
from .selectors import Draw, Priorities, draw_uniformly
from .settings import Settings
from .streams import Streams, Windows


def bytes_per_row(settings: Settings, schema: Schema | None) -> int:
    return (schema.width if schema else 0) + Streams.BYTES_PER_SLOT + settings.weighted * Priorities.BYTES_PER_SLOT


def slot_count(settings: Settings, schema: Schema | None) -> int:
    if settings.max_bytes is None:
        return settings.capacity
    return min(settings.capacity, settings.max_bytes // bytes_per_row(settings, schema))


class Store:
    """The live rows are the numbers `[head, end)`. Once made, nothing here can fail: input is checked before."""

    def __init__(self, settings: Settings, schema: Schema, base: int, pool_limit: int) -> None:
        """No pool may be asked to hold more than `pool_limit` bytes."""
        self.base = base
        self.pool_limit = pool_limit
        self.settings = settings
        self.schema = schema
        self.roles = Roles(settings.roles)
        self.roles.check(schema)
        self.first_only = self._first_only()
        self._flags = self._episode_flags()
        reward = schema.columns.get(self.roles.name("reward"))
        self.reward = reward.name if reward and not reward.pooled else None
        self.row_bytes = bytes_per_row(settings, schema)
        self.slots = slot_count(settings, schema)
        if self.slots < (least := settings.sequences.length if settings.sequences else 1):
            raise InvalidRequest(f"max_bytes={settings.max_bytes} cannot hold {least} rows of {self.row_bytes} bytes")
        self.streams = Streams(self.slots, settings.sequences)
        self.head = self.end = 0
        self.clear()

    @property
    def size(self) -> int:
        return self.end - self.head

    @property
    def drawable(self) -> int:
        return self.priorities.drawable if self.priorities else self.size

    @property
    def full(self) -> bool:
        return self.size == self.slots or self._has_evicted

    @property
    def stored_bytes(self) -> int:
        return self.size * self.row_bytes + sum(pool.used_bytes for pool in self.pools)

    @property
    def raw_bytes(self) -> int:
        return self.size * self.schema.raw_bytes + sum(
            p.referenced_bytes for p in self.pools if not p.group.frame_bytes
        )

    def clear(self) -> None:
        """New arrays, so that the system gets the old ones' memory back."""
        self.ring = Ring(self.slots, self.schema.width)
        references = self.ring.rows.view(np.int32)
        self.pools = [
            Pool(group, references[:, group.start : group.stop], self.pool_limit) for group in self.schema.groups
        ]
        self._has_evicted = False
        self.priorities = Priorities(self.slots, *self.settings.mass_rule) if self.settings.weighted else None
        self.streams.clear()
        self.max_priority = 1.0
        self.head = self.end

    def retune(self, settings: Settings) -> None:
        changed, self.settings = settings.mass_rule != self.settings.mass_rule, settings
        if changed and self.priorities:
            self.priorities.alpha, self.priorities.eps = settings.mass_rule
            self.priorities.refresh(self.slots_of(self.head, self.end))

    def append(self, chunk: Chunk) -> None:
        """Of a chunk larger than the ring, the last rows stay."""
        first, end = self.end, self.end + len(chunk)
        self.evict_to(end - self.slots)
        kept = max(self.head, first)
        self.ring.store(kept, chunk.rows[kept - first :])
        for pool, sheet in zip(self.pools, chunk.sheets, strict=True):
            pool.acquire(self.slots_of(kept, end), 0, pool.references.shape[1], sheet)
        windows = self._link(chunk, first)
        self.end = end
        if self.priorities:
            self._prioritize(self.priorities, chunk.priorities, self.slots_of(kept, end), windows)

    def evict_to(self, head: int) -> None:
        if head > self.head:
            if self.priorities or self.pools:
                slots = self.slots_of(self.head, min(head, self.end))
                if self.priorities:
                    self.priorities.close(slots)
                for pool in self.pools:
                    pool.release(slots)
            self.head, self._has_evicted = head, True

    def head_within(self, max_bytes: int) -> int:
        """The least head at which the rows take at most `max_bytes`. The newest row always stays."""
        stored = self.stored_bytes
        if stored <= max_bytes:
            return self.head
        count = (stored - max_bytes) * self.size // stored + 8
        while True:
            count = min(2 * count, self.size - 1)
            slots = self.slots_of(self.head, self.head + count)
            freed = np.cumsum(sum((pool.freed_by(slots) for pool in self.pools), np.full(count, self.row_bytes)))
            needed = int(np.searchsorted(freed, stored - max_bytes)) + 1
            if needed <= count or count == self.size - 1:
                return self.head + min(needed, count)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        if self.priorities:
            return self.priorities.draw(rng, count)
        return draw_uniformly(rng, self.head, self.size, self.slots, count)

    def update_priorities(self, ids: Array, priorities: Array) -> int:
        assert self.priorities is not None
        applied, largest = self.priorities.update(ids, priorities, self.base, self.head, self.end)
        self.max_priority = max(self.max_priority, largest)
        return applied

    def slots_of(self, start: int, stop: int) -> Array:
        return np.arange(start, stop) % self.slots

    def column(self, name: str, slots: Array) -> Array:
        """One field of the rows in `slots`, which may have any shape. Slot -1 gives zeros."""
        column = self.schema.columns[name]
        out = np.empty(slots.size * column.size, np.uint8)
        self.ring.gather(slots.reshape(-1), np.array([(column.offset, column.size, 0)]), out)
        return out.view(column.dtype).reshape(slots.shape + column.shape)

    def _link(self, chunk: Chunk, first: int) -> Windows | None:
        count = len(chunk)
        if not chunk.streams[0]:
            self.streams.pass_over(first, first + count)
            return None
        ends, rewards = np.zeros(count, bool), np.zeros(count)
        if self._flags:
            ends = episode_ends([chunk.column(name) for name in self._flags])
            if self.reward:
                rewards = chunk.column(self.reward).reshape(count, -1).sum(axis=1, dtype=np.float64)
        return self.streams.link(chunk.streams.copy(), ends, rewards, first, self.head)

    def _prioritize(self, priorities: Priorities, given: Array, slots: Array, windows: Windows | None) -> None:
        largest = np.fmax(np.fmax.accumulate(given), self.max_priority)
        self.max_priority = largest.item(-1)
        if self.settings.sequences and windows:
            priorities.values[slots] = np.nan  # Unless an update comes first, it is set when the window is whole.
            slots, completers = windows
            chosen = np.where(np.isnan(given[completers]), priorities.values[slots], given[completers])
            priorities.values[slots] = np.fmin(chosen, largest[completers])
        else:
            priorities.values[slots] = np.fmin(given, largest)[len(given) - len(slots) :]
        priorities.open(slots)

    def _first_only(self) -> tuple[str, ...]:
        names = self.settings.sequences.first_only if self.settings.sequences else ()
        for name in names:
            if not self.schema.under(name):
                raise InvalidRequest(f"first_only names '{name}', which is not among {', '.join(self.schema.fields)}")
        return tuple(field for name in names for field in self.schema.under(name))

    def _episode_flags(self) -> list[str]:
        sequences = self.settings.sequences
        if sequences and (sequences.episodes != "across" or sequences.stride > 1):
            return self.roles.flags(self.schema, "a sequence buffer that heeds episode ends")
        with suppress(InvalidRequest):  # Without them a stream is one endless episode, and n-step says so.
            return self.roles.flags(self.schema, "")
        return []
