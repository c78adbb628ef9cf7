"""The rows of a buffer whose schema is known, with their blocks, links and priorities."""

import math
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import PREFIX_BYTES

from ..blueprint import Blueprint
from ..selectors.versions import VersionGate
from ..selectors.weighted import Draw, Priorities, draw_uniformly, with_defaults
from ..settings import Settings
from .breaks import Chaining
from .pool import Pool
from .ring import Ring
from .streams import ENDS_EPISODE, NO_ROW, STOPS_RETURN, Streams, Windows


def total_rewards(rewards: Array) -> Array:
    """Each row's, summed over the agents."""
    if rewards.ndim == 1:
        return rewards.astype(np.float64)
    return rewards.reshape(len(rewards), math.prod(rewards.shape[1:])).sum(axis=1, dtype=np.float64)


class Store:
    """The live rows are the numbers `[head, end)`, and a row's id is `base` plus its number.

    Nothing here refuses: input is checked before, and no pool is asked to hold more than `pool_limit` bytes.
    """

    def __init__(self, blueprint: Blueprint, base: int, pool_limit: int) -> None:
        self.blueprint = blueprint
        self.schema = blueprint.schema
        self.settings = blueprint.settings
        self.slots = blueprint.slots
        self.base = base
        self.pool_limit = pool_limit
        self.streams = Streams(self.slots, self.settings.sequences)
        self.head = self.end = 0
        self.priority_changes = 0  # Those that replaying the appends would not repeat.
        self.clear()

    @property
    def size(self) -> int:
        return self.end - self.head

    @property
    def drawable(self) -> int:
        return self.priorities.drawable if self.priorities else self.size

    @property
    def finished_rows(self) -> int:
        """Those that can be drawn under no bound on the version."""
        return self.gate.finished_rows if self.gate else self.drawable

    @property
    def full(self) -> bool:
        return self.size == self.slots or self.has_evicted

    @property
    def stored_bytes(self) -> int:
        return self.size * self.blueprint.row_bytes + sum(pool.used_bytes for pool in self.pools)

    @property
    def raw_bytes(self) -> int:
        varying = sum(pool.referenced_bytes for pool in self.pools if not pool.group.frame_bytes)
        return self.size * self.schema.raw_bytes + varying

    def clear(self) -> None:
        """New arrays, so that the system gets the old ones' memory back."""
        self.ring = Ring(self.slots, self.schema.width)
        words = self.ring.rows.view(np.int32)
        self.pools = [Pool(group, words[:, group.start : group.stop], self.pool_limit) for group in self.schema.groups]
        self.priorities = Priorities(self.slots, *self.settings.mass_rule) if self.blueprint.weighted else None
        self.gate = VersionGate(self.priorities) if self.priorities and self.blueprint.version else None
        self.streams.clear()
        self.chaining = Chaining()
        self.max_priority = 1.0
        self.has_evicted = False
        self.head = self.end

    def retune(self, settings: Settings) -> None:
        changed, self.settings = settings.mass_rule != self.settings.mass_rule, settings
        if changed and self.priorities:
            self.priorities.alpha, self.priorities.eps = settings.mass_rule
            self.priorities.refresh(self.slots_of(self.head, self.end))

    def append(self, chunk: Chunk) -> None:
        """Of a chunk larger than the ring, the last rows stay."""
        first = self.end
        slots = self.place(chunk)
        windows = self._link(chunk, first)
        if self.priorities:
            self._prioritize(self.priorities, chunk.priorities, slots, windows)

    def place(self, chunk: Chunk) -> Array:
        """Puts the rows in the ring, neither linked nor drawable yet, and returns the slots of those that stay."""
        first, end = self.end, self.end + len(chunk)
        self.evict_to(end - self.slots)
        kept = min(max(self.head, first), end)
        self.ring.store(kept, chunk.rows[kept - first :])
        slots = self.slots_of(kept, end)
        for pool, table in zip(self.pools, chunk.blocks, strict=True):
            pool.acquire(slots, 0, pool.references.shape[1], table)
        self.end = end
        return slots

    def open(self, slots: Array, versions: Array | None = None) -> None:
        """Makes rows drawable. A window's version is its oldest step's."""
        if self.gate:
            if versions is None and self.settings.sequences:
                paths = self.windows(slots)
                versions = self.versions_of(np.where(paths >= 0, paths, slots[:, None])).min(axis=1)
            self.gate.open(slots, self.versions_of(slots) if versions is None else versions)
        elif self.priorities:
            self.priorities.open(slots)

    def is_finished(self, slots: Array) -> Array:
        assert self.priorities is not None
        return self.gate.is_finished(slots) if self.gate else self.priorities.is_open[slots]

    def unfinished_windows(self, lanes: Array) -> Array:
        """The ids of the windows that wait for more steps of these streams."""
        slots = self.streams.waiting_windows(lanes, self.head)
        return self.ids_of(slots[~self.is_finished(slots)])

    def finish_windows(self, ids: Array) -> None:
        """Makes them drawable as they are. If their streams go on after all, they grow."""
        slots = (ids[self.holds(ids)] - self.base) % self.slots
        self._give_default_priority(slots)
        self.open(slots)

    def ends_of(self, chunk: Chunk) -> Array:
        """For each row, the bits ENDS_EPISODE and STOPS_RETURN."""
        ended, stopped = self.blueprint.flags.read_ends(chunk.column, len(chunk))
        return np.asarray(ended.all(axis=1) * ENDS_EPISODE | stopped * STOPS_RETURN, np.uint8)

    def evict_to(self, head: int) -> None:
        if head > self.head:
            if self.priorities or self.pools:
                slots = self.slots_of(self.head, min(head, self.end))
                if drawing := self.gate or self.priorities:
                    drawing.close(slots)
                for pool in self.pools:
                    pool.release(slots)
            self.head, self.has_evicted = head, True

    def head_within(self, max_bytes: int) -> int:
        """The least head at which the rows take at most `max_bytes`. The newest row always stays."""
        stored = self.stored_bytes
        if stored <= max_bytes:
            return self.head
        count = (stored - max_bytes) * self.size // stored + 8
        while True:
            count = min(2 * count, self.size - 1)
            slots = self.slots_of(self.head, self.head + count)
            freed = sum((pool.freed_by(slots) for pool in self.pools), np.full(count, self.blueprint.row_bytes))
            needed = int(np.searchsorted(freed.cumsum(), stored - max_bytes)) + 1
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
        self.priority_changes += applied
        return applied

    def overwrite(self, ids: Array, chunk: Chunk) -> int:
        """Replaces the chunk's fields in the live rows among `ids`. For a repeated id the last row wins."""
        live = np.flatnonzero(self.holds(ids))[::-1]
        slots, last = np.unique((ids[live] - self.base) % self.slots, return_index=True)
        blocks = chunk.blocks_by_kind
        for name, source in chunk.schema.columns.items():
            target, start = self.schema.columns[name], PREFIX_BYTES + source.offset
            pool = next((pool for pool in self.pools if target in pool.group.columns), None)
            if pool:
                places = [(offset // 4 - pool.group.start) for offset in (target.offset, target.offset + target.size)]
                pool.release(slots, *places)
            self.ring.rows[slots, target.offset : target.offset + target.size] = chunk.rows[
                live[last], start : start + source.size
            ]
            if pool:
                pool.acquire(slots, places[0], places[1], blocks[pool.group.frame_bytes])
        return len(live)

    def export(self, slots: Array) -> Chunk:
        """The rows as an append would bring them, with their priorities and a stream for each linked run."""
        chunk = Chunk(self.schema, np.empty((len(slots), PREFIX_BYTES + self.schema.width), np.uint8))
        chunk.rows[:, PREFIX_BYTES:] = self.ring.rows[slots]
        chunk.priorities[:] = self.priorities_of(slots)
        chunk.streams[:] = self.streams.keys_of(slots)
        for pool in self.pools:
            references = chunk.references(pool.group)
            numbers = references.flatten()
            chunk.blocks += (pool.export(numbers),)
            references[:] = numbers.reshape(references.shape)
        return chunk

    def rows_in(self, size: int) -> int:
        """About how many rows take `size` bytes, and at least one."""
        return max(size * self.size // max(self.stored_bytes, 1), 1)

    def holds(self, ids: Array) -> Array:
        return (ids >= self.base + self.head) & (ids < self.base + self.end)

    def slots_of(self, start: int, stop: int) -> Array:
        start, stop = start % self.slots, start % self.slots + stop - start
        return np.arange(start, stop) if stop <= self.slots else np.arange(start, stop) % self.slots

    def ids_of(self, slots: Array) -> Array:
        return self.ring.numbers(slots, self.head, self.base)

    def windows(self, slots: Array) -> Array:
        """The slots of the window that starts at each of `slots`, padded with -1."""
        sequences = self.settings.sequences
        assert sequences is not None
        return self.streams.follow(slots, sequences.length, across=sequences.episodes == "across")

    def column(self, name: str, slots: Array) -> Array:
        """One field of the rows in `slots`, which may have any shape. Slot -1 gives zeros."""
        column = self.schema.columns[name]
        out = np.empty(slots.size * column.size, np.uint8)
        self.ring.gather(slots.reshape(-1), np.array([(column.offset, column.size, 0)]), out)
        return out.view(column.dtype).reshape(slots.shape + column.shape)

    def versions_of(self, slots: Array) -> Array:
        assert self.blueprint.version is not None
        return self.column(self.blueprint.version, slots).reshape(slots.shape).astype(np.int64)

    def priorities_of(self, slots: Array) -> Any:
        """NaN where there is none."""
        prioritized = self.priorities and self.settings.kind == "prioritized"
        return self.priorities.values[slots] if self.priorities and prioritized else np.full(len(slots), np.nan)

    def _link(self, chunk: Chunk, first: int) -> Windows | None:
        count, blueprint = len(chunk), self.blueprint
        keys = chunk.streams
        if not np.count_nonzero(keys):
            self.streams.pass_over(first, first + count)
            return None
        rewards = total_rewards(chunk.column(blueprint.reward)) if blueprint.reward else np.zeros(count)
        return self.streams.link(keys.copy(), self.ends_of(chunk), rewards, first, self.head)

    def _prioritize(self, priorities: Priorities, given: Array, slots: Array, windows: Windows | None) -> None:
        filled = with_defaults(given, self.max_priority)
        self.max_priority = max(self.max_priority, filled.item(filled.argmax()))
        if self.settings.sequences:
            priorities.values[slots] = np.nan  # Unless an update comes first, it is set when the window is whole.
            slots, completers = windows or (slots[:0], slots[:0])
            by_row = completers != NO_ROW
            self._prioritize_windows(slots[by_row], given[completers[by_row]], filled[completers[by_row]])
            self._give_default_priority(slots[~by_row])
        else:
            priorities.values[slots] = filled[len(given) - len(slots) :]
        self.open(slots)

    def _prioritize_windows(self, slots: Array, given: Array, filled: Array) -> None:
        assert self.priorities is not None
        was_updated, is_given = ~np.isnan(self.priorities.values[slots]), ~np.isnan(given)
        # The last checkpoint may hold the value that is replaced here, and recovery lays that over the appends.
        self.priority_changes += int(np.count_nonzero(was_updated & is_given))
        is_new = is_given | ~was_updated
        self.priorities.values[slots[is_new]] = filled[is_new]

    def _give_default_priority(self, slots: Array) -> None:
        assert self.priorities is not None
        lacking = slots[np.isnan(self.priorities.values[slots])]
        self.priorities.values[lacking] = self.max_priority
        self.priority_changes += len(lacking)
