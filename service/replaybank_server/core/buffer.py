"""One buffer: its settings, its rows and their priorities."""

import functools
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array, checked_priorities
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.columns import place_columns
from replaybank.protocol.errors import InvalidRequest, NotFound
from replaybank.protocol.limits import MAX_BATCH_ROWS, format_size
from replaybank.protocol.schema import Schema

from .ring import Ring
from .selectors import Priorities, draw_uniformly
from .settings import Settings

Reply = dict[str, Any]


class Buffer:
    """The live rows are the numbers `[head, end)`, and a row's id is `base` plus its number.

    Whatever can fail happens in the `check_` methods and `prepare`, which change nothing.
    """

    def __init__(self, name: str, settings: Settings, base: int) -> None:
        self.name = name
        self.settings = settings
        self.base = base
        self.head = self.end = 0
        self.max_priority = 1.0
        self.counters = dict.fromkeys(("appended", "sampled", "evicted", "updated", "stale"), 0)
        self.schema: Schema | None = None
        self._rng = np.random.default_rng(settings.seed)
        self._priorities: Priorities | None = None

    @property
    def size(self) -> int:
        return self.end - self.head

    @property
    def drawable(self) -> int:
        return self._priorities.drawable if self._priorities else self.size

    def bytes_per_row(self, schema: Schema | None) -> int:
        prioritized = self.settings.kind == "prioritized"
        return (schema.width if schema else 0) + prioritized * Priorities.BYTES_PER_SLOT

    def lay_out(self, schema: Schema) -> None:
        """Makes empty storage for `schema`."""
        settings = self.settings
        ring = Ring(settings.capacity, schema.width)
        if settings.kind == "prioritized":
            self._priorities = Priorities(ring.slots, settings.alpha, settings.eps)
        self._ring, self.schema = ring, schema

    def retune(self, settings: Settings) -> None:
        if settings.seed != self.settings.seed:
            self._rng = np.random.default_rng(settings.seed)
        self.settings = settings
        priorities = self._priorities
        if priorities and (priorities.alpha, priorities.eps) != (settings.alpha, settings.eps):
            priorities.alpha, priorities.eps = settings.alpha, settings.eps
            priorities.refresh(self._slots(self.head, self.end))

    def prepare(self, chunk: Chunk) -> Chunk:
        """`chunk`, checked, under the buffer's schema or the one that it would give the buffer."""
        schema = self.schema or chunk.schema.with_float_reward("reward")
        if chunk.schema.encoded != schema.encoded:
            chunk = chunk.converted(schema)
        given = chunk.priorities
        given = given[given == given]
        if len(given):
            self.require_priorities()
            checked_priorities(given, len(given))
        return chunk

    def append(self, chunk: Chunk) -> None:
        """Stores a prepared chunk. Of one larger than the capacity, the last rows stay."""
        count = len(chunk)
        end = self.end + count
        self._evict_to(end - self.settings.capacity)
        first = max(self.head, self.end)
        skipped = first - self.end
        self._ring.store(first, chunk.rows[skipped:])
        if self._priorities and count:
            given = chunk.priorities
            largest = np.fmax(np.fmax.accumulate(given), self.max_priority)
            self.max_priority = largest.item(-1)
            slots = self._slots(first, end)
            self._priorities.values[slots] = np.fmin(given, largest)[skipped:]
            self._priorities.open(slots)
        self.end = end
        self.counters["appended"] += count

    def clear(self) -> None:
        self.head = self.end
        self.max_priority = 1.0
        if self.schema:
            self.lay_out(self.schema)

    def why_not_sample(self, batch_size: int) -> str | None:
        needed = self.settings.min_size or min(batch_size, self.settings.capacity)
        if self.drawable < needed:
            return f"it has {self.drawable} of {needed} rows"
        if self._priorities and self._priorities.tree.total == 0:
            return "every row has priority 0"
        return None

    def sample(self, batch_size: int) -> Reply:
        if self._priorities:
            draw = self._priorities.draw(self._rng, batch_size)
        else:
            draw = draw_uniformly(self._rng, self.head, self.size, self._ring.slots, batch_size)
        self.counters["sampled"] += batch_size
        reply = self._read(draw.slots)
        reply["probabilities"], reply["least_probability"] = draw.probabilities, draw.least_probability
        reply["drawable"] = self.drawable
        return reply

    def update_priorities(self, ids: Array, priorities: Array) -> Reply:
        self.require_priorities()
        applied = 0
        if self._priorities:
            applied, largest = self._priorities.update(ids, priorities, self.base, self.head, self.end)
            self.max_priority = max(self.max_priority, largest)
        self.counters["updated"] += applied
        self.counters["stale"] += len(ids) - applied
        return {"applied": applied, "stale": len(ids) - applied}

    def get(self, ids: Array, limit: int) -> Reply:
        gone = (ids < self.base + self.head) | (ids >= self.base + self.end)
        if gone.any():
            raise NotFound(f"buffer '{self.name}' holds no row with id {ids[gone][0]}; it may have been evicted")
        return self.at(ids - (self.base + self.head), limit)

    def at(self, positions: Array | slice, limit: int) -> Reply:
        if isinstance(positions, slice):
            chosen = range(self.size)[positions]
            self.check_reply_size(len(chosen), limit)
            positions = np.arange(len(chosen)) * (chosen.step if len(chosen) > 1 else 1) + chosen.start
        self.check_reply_size(len(positions), limit)
        outside = (positions < -self.size) | (positions >= self.size)
        if outside.any():
            raise NotFound(f"buffer '{self.name}' has {self.size} rows, so none at position {positions[outside][0]}")
        if self.schema is None:
            return {"schema": None, "ids": positions}
        return self._read((positions % max(self.size, 1) + self.head) % self._ring.slots)

    def require_priorities(self) -> None:
        if self.settings.kind != "prioritized":
            raise InvalidRequest(
                f"buffer '{self.name}' is {self.settings.kind}: for priorities create it as kind='prioritized'"
            )

    def check_reply_size(self, rows: int, limit: int) -> None:
        size = rows * self.schema.raw_bytes if self.schema else 0
        if rows > MAX_BATCH_ROWS or size > limit:
            raise InvalidRequest(
                f"{rows:,} rows ({format_size(size)}) are over the limit of {MAX_BATCH_ROWS:,} rows "
                f"or {format_size(limit)} for one reply in this format"
            )

    def describe(self) -> Reply:
        return {
            "name": self.name,
            **self.settings.describe(),
            "schema": self.schema.describe() if self.schema else None,
            "size": self.size,
            "drawable": self.drawable,
            "first_id": self.base + self.head,
            "max_priority": self.max_priority if self.settings.kind == "prioritized" else None,
            "bytes": {
                "stored": self.size * self.bytes_per_row(self.schema),
                "raw": self.size * self.schema.raw_bytes if self.schema else 0,
            },
            "counters": dict(self.counters),
        }

    def _slots(self, start: int, stop: int) -> Array:
        return np.arange(start, stop) % self._ring.slots

    def _evict_to(self, head: int) -> None:
        if head > self.head:
            if self._priorities:
                self._priorities.close(self._slots(self.head, min(head, self.end)))
            self.counters["evicted"] += head - self.head
            self.head = head

    def _read(self, slots: Array) -> Reply:
        assert self.schema is not None
        spans, size = _spans(self.schema, len(slots))
        columns = np.empty(size, np.uint8)
        self._ring.gather(slots, spans, columns)
        ids = (slots - self.head) % self._ring.slots + (self.base + self.head)
        return {"schema": self.schema.encoded, "columns": columns, "ids": ids}


@functools.lru_cache(maxsize=256)
def _spans(schema: Schema, count: int) -> tuple[Array, int]:
    placed, size = place_columns(schema, count)
    return np.array([(column.offset, column.size, start) for column, start, _ in placed]), size
