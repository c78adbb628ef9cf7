"""One buffer as callers see it: ids, checks, counters and when it may be sampled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array, checked_priorities
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.errors import InvalidRequest, NotFound
from replaybank.protocol.limits import MAX_BATCH_ROWS, MAX_REPLY_BYTES
from replaybank.protocol.packer import Packer
from replaybank.protocol.roles import Roles
from replaybank.protocol.schema import PREFIX_BYTES, Schema

from .episodes import describe_episodes
from .n_step import NStep
from .reading import Reply, check_reply_size, read_rows, read_windows
from .settings import Settings
from .store import Store


class Wanted(NamedTuple):
    """A sample's options, and the most bytes that its reply may hold."""

    batch_size: int
    n_step: int
    gamma: float | None
    reply_limit: int


class Buffer:
    """A row's id is `base` plus its number. There is no store until the schema is known.

    Whatever can fail happens in `prepare` and the `check_` and `why_not_` methods, which change nothing.
    """

    def __init__(self, name: str, settings: Settings, base: int) -> None:
        self.name = name
        self.settings = settings
        self.base = base
        self.roles = Roles(settings.roles)
        self.store: Store | None = None
        self.counters = dict.fromkeys(("appended", "sampled", "evicted", "updated", "stale"), 0)
        self._rng = np.random.default_rng(settings.seed)
        self._packer: Packer | None = None
        self._checked: tuple[Wanted, NStep | None] | None = None  # A learner asks for the same again and again.

    @property
    def schema(self) -> Schema | None:
        return self.store.schema if self.store else None

    @property
    def end(self) -> int:
        return self.store.end if self.store else 0

    def retune(self, settings: Settings) -> None:
        if settings.seed != self.settings.seed:
            self._rng = np.random.default_rng(settings.seed)
        self.settings = settings
        if self.store:
            self.store.retune(settings)

    def pack(self, schema: Schema, values: dict[str, Any]) -> Chunk:
        """Does for a plain client what ours does itself."""
        if self._packer is None or self._packer.schema is not schema:
            self._packer = Packer(schema)
        return self._packer.pack_chunk(values)

    def prepare(self, chunk: Chunk) -> Chunk:
        """A chunk with rows, checked, under the buffer's schema or the one that it would give the buffer."""
        schema = self.schema or chunk.schema.with_float_reward(self.roles.name("reward"))
        if chunk.schema.encoded != schema.encoded:
            check_reply_size(len(chunk), chunk.raw_bytes, MAX_REPLY_BYTES)
            sent, chunk = chunk, self.pack(schema, chunk.unpack())
            chunk.rows[:, :PREFIX_BYTES] = sent.rows[:, :PREFIX_BYTES]
        given = chunk.priorities
        given = given[given == given]
        if len(given):
            self.require_priorities()
            checked_priorities(given, len(given))
        streamed = np.count_nonzero(chunk.streams)
        if streamed != len(chunk) and (streamed or self.settings.sequences):
            raise InvalidRequest(f"buffer '{self.name}' needs a stream for each row: use a writer or append(stream=)")
        if streamed and self.store:
            self.store.streams.check_room(chunk.streams, self.store.head)
        return chunk

    def append(self, chunk: Chunk) -> None:
        assert self.store is not None
        head = self.store.head
        self.store.append(chunk)
        if self.settings.max_bytes and self.store.pools:
            self.store.evict_to(self.store.head_within(self.settings.max_bytes))
        self.counters["appended"] += len(chunk)
        self.counters["evicted"] += self.store.head - head

    def clear(self) -> None:
        if self.store:
            self.store.clear()

    def check_sample(self, wanted: Wanted) -> NStep | None:
        """Raises if no wait can make the sample possible."""
        if self._checked is None or self._checked[0] != wanted:
            sequences = self.settings.sequences
            if wanted.n_step > 1 and wanted.gamma is None:
                raise InvalidRequest(f"n_step={wanted.n_step} needs gamma, which has no default: pass gamma=0.99, say")
            if sequences and wanted.gamma is not None:
                raise InvalidRequest(f"buffer '{self.name}' hands out sequences, so it takes neither n_step nor gamma")
            self._check_reply_size(wanted.batch_size * (sequences.length if sequences else 1), wanted.reply_limit)
            if wanted.batch_size * wanted.n_step > MAX_BATCH_ROWS:
                raise InvalidRequest(f"batch_size times n_step is over the limit of {MAX_BATCH_ROWS:,}")
            if self.schema is None:
                return None
            n_step = None if wanted.gamma is None else NStep(self.schema, self.roles, wanted.n_step, wanted.gamma)
            self._checked = wanted, n_step
        if wanted.n_step > 1 and self.store and self.store.streams.unlinked_end > self.store.head:
            raise InvalidRequest(
                f"n_step needs consecutive steps, but buffer '{self.name}' holds rows without a stream: "
                "add them with a writer or append(stream=)"
            )
        return self._checked[1]

    def why_not_sample(self, wanted: Wanted) -> str | None:
        self.check_sample(wanted)
        store, settings = self.store, self.settings
        needed = settings.min_size or min(wanted.batch_size, settings.capacity)
        if store and store.full:
            needed = 1  # Not every row starts a window, and a full buffer will never hold more of them.
        if store is None or store.drawable < needed:
            return f"it has {store.drawable if store else 0} of {needed} {'windows' if settings.sequences else 'rows'}"
        if store.priorities and store.priorities.tree.total == 0:
            return "every row has priority 0"
        return None

    def sample(self, wanted: Wanted) -> Reply:
        store, n_step = self.store, self.check_sample(wanted)
        assert store is not None
        draw = store.draw(self._rng, wanted.batch_size)
        read = read_windows if self.settings.sequences else n_step.read if n_step else read_rows
        reply = read(store, draw.slots, wanted.reply_limit)
        reply["probabilities"], reply["least_probability"] = draw.probabilities, draw.least_probability
        reply["drawable"] = store.drawable
        self.counters["sampled"] += wanted.batch_size
        return reply

    def update_priorities(self, ids: Array, priorities: Array) -> Reply:
        self.require_priorities()
        applied = self.store.update_priorities(ids, priorities) if self.store else 0
        self.counters["updated"] += applied
        self.counters["stale"] += len(ids) - applied
        return {"applied": applied, "stale": len(ids) - applied}

    def get(self, ids: Array, limit: int) -> Reply:
        first_id = self.base + (self.store.head if self.store else 0)
        gone = (ids < first_id) | (ids >= self.base + self.end)
        if gone.any():
            raise NotFound(f"buffer '{self.name}' holds no row with id {ids[gone][0]}; it may have been evicted")
        return self.at(ids - first_id, limit)

    def at(self, positions: Array | slice, limit: int) -> Reply:
        size = self.store.size if self.store else 0
        if isinstance(positions, slice):
            chosen = range(size)[positions]
            self._check_reply_size(len(chosen), limit)
            positions = np.arange(len(chosen)) * (chosen.step if len(chosen) > 1 else 1) + chosen.start
        self._check_reply_size(len(positions), limit)
        outside = (positions < -size) | (positions >= size)
        if outside.any():
            raise NotFound(f"buffer '{self.name}' has {size} rows, so none at position {positions[outside][0]}")
        if self.store is None:
            return {"schema": None, "ids": positions}
        return read_rows(self.store, (positions % max(size, 1) + self.store.head) % self.store.slots, limit)

    def require_priorities(self) -> None:
        if self.settings.kind != "prioritized":
            raise InvalidRequest(
                f"buffer '{self.name}' is {self.settings.kind}: for priorities create it as kind='prioritized'"
            )

    def describe(self) -> Reply:
        store = self.store
        size = store.size if store else 0
        return {
            "name": self.name,
            **self.settings.describe(),
            "schema": store.schema.describe() if store else None,
            "size": size,
            "drawable": store.drawable if store else 0,
            "first_id": self.base + self.end - size,
            "max_priority": (store.max_priority if store else 1.0) if self.settings.kind == "prioritized" else None,
            "bytes": {
                "stored": store.stored_bytes if store else 0,
                "raw": store.raw_bytes if store else 0,
            },
            "blocks": sum(pool.blocks for pool in store.pools) if store else 0,
            "counters": dict(self.counters),
        }

    def describe_episodes(self, fields: Sequence[str]) -> Reply:
        if self.store is None:
            return {"count": 0, "recent": 0, "return": None, "length": None, "steps": 0, "fields": {}}
        return describe_episodes(self.store, fields)

    def _check_reply_size(self, rows: int, limit: int) -> None:
        check_reply_size(rows, rows * self.schema.raw_bytes if self.schema else 0, limit)
