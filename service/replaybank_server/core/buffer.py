"""One buffer as callers see it: ids, counters, and when it may be sampled or appended to."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array, require_prioritized
from replaybank.protocol.errors import InvalidRequest, NotFound
from replaybank.protocol.limits import MAX_BATCH_ROWS, MAX_REPLY_BYTES, MAX_SHARDS, SHARD_ID_BITS, format_size
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.schema import Schema

from .deliveries import Readers
from .readers.fields import Reply, check_reply_size, read_rows, read_windows
from .readers.n_step import NStep
from .receipts import Receipts
from .selectors.versions import NO_FLOOR
from .settings import Settings
from .storage.store import Store
from .tables.limiter import Limiter
from .tables.queue import Plan, Queue

COUNTERS = ("appended", "sampled", "evicted", "updated", "stale", "overwritten", "passed_over", "unused", "cuts")


class SampleRequest(NamedTuple):
    """A sample's options, and the most bytes that its reply may hold."""

    batch_size: int
    n_step: int = 1
    gamma: float | None = None
    min_version: int | None = None
    reply_limit: int = MAX_REPLY_BYTES


class Buffer:
    """There is no store until the schema is known. Recovery changes a buffer through the same methods as requests."""

    def __init__(self, name: str, settings: Settings, base: int | None = None) -> None:
        self.name = name
        self.settings = settings
        # Ids stay below 2**52, so they are exact in JSON. Two buffers' ranges all but never meet.
        shard = settings.shard[0] if settings.shard else secrets.randbelow(MAX_SHARDS)
        self.base = shard << SHARD_ID_BITS | secrets.randbits(SHARD_ID_BITS - 1) if base is None else base
        self.store: Store | None = None
        self.queue = Queue() if settings.kind == "queue" else None
        self.limiter = Limiter(settings)
        self.receipts = Receipts()
        self.readers = Readers()
        self.counters = dict.fromkeys(COUNTERS, 0)
        self._rng = _generator(settings)
        self._starved = False  # Whether a sample has lacked rows since the last append.
        self.starved_bound: int | None = None  # The lowest `min_version` that one of those had.
        self._packer: Packer | None = None
        self._checked: tuple[SampleRequest, NStep | None] | None = None  # A learner asks for the same again and again.

    @property
    def schema(self) -> Schema | None:
        return self.store.schema if self.store else None

    @property
    def head(self) -> int:
        return self.store.head if self.store else 0

    @property
    def end(self) -> int:
        return self.store.end if self.store else 0

    @property
    def size(self) -> int:
        return self.end - self.head + (self.queue.front_rows if self.queue else 0)

    @property
    def is_clogged(self) -> bool:
        """Whether a queue is full of rows that are too old for its reader, and keep out the new ones."""
        return self.starved_bound is not None and self.end - self.head >= self.settings.capacity

    @property
    def priority_changes(self) -> int:
        return self.store.priority_changes if self.store and self.settings.kind == "prioritized" else 0

    def retune(self, settings: Settings) -> None:
        if settings.seed != self.settings.seed:
            self._rng = _generator(settings)
        if settings.samples_per_insert != self.settings.samples_per_insert or self._needs_new_warm_up(settings):
            self._restart_ratio(settings)
        self.settings, self.limiter.slack = settings, settings.slack_in_force
        if self.store:
            self.store.retune(settings)

    def pack(self, schema: Schema, values: dict[str, Any]) -> Chunk:
        """Does for a plain client what ours does itself."""
        if self._packer is None or self._packer.schema is not schema:
            self._packer = Packer(schema)
        return self._packer.pack_chunk(values)

    def why_not_append(self) -> str | None:
        """Never a reason at the same time as `why_not_sample` has one, so both sides cannot wait at once."""
        settings, store = self.settings, self.store
        if store is None:
            return None
        if self.queue:
            if self.is_clogged:
                return None
            if store.size >= settings.capacity or (self.size >= settings.capacity and not self._starved):
                return f"the queue holds {self.size} of {settings.capacity} rows"
            if settings.max_bytes and store.stored_bytes >= settings.max_bytes and not self._starved:
                return f"the queue holds its max_bytes of {format_size(settings.max_bytes)}"
            return None
        reason = self.limiter.why_not_append()
        return None if reason is None or self._starved or self._lack(1) else reason

    def append(self, chunk: Chunk) -> None:
        assert self.store is not None
        head = self.store.head
        self.store.append(chunk)
        self.limiter.appended += len(chunk)
        if self.limiter.warm_up is None:
            self._end_warm_up_if_due(len(chunk), self.store.head - head)
        self.counters["appended"] += len(chunk)
        self.counters["evicted"] += 0 if self.queue else self.store.head - head
        self._starved, self.starved_bound = False, None

    def evict_to(self, head: int) -> None:
        if self.store and head > self.store.head:
            self.counters["evicted"] += head - self.store.head
            self.store.evict_to(head)

    def clear(self, request: int = 0) -> None:
        """The receipt keeps a repeat of `request` from dropping the rows that came since."""
        self.receipts.record(request, 1, self.end, 0)
        self._restart_ratio(self.settings)
        if self.queue:
            self.queue.clear()
        if self.store:
            self.store.clear()

    def check_sample(self, wanted: SampleRequest) -> NStep | None:
        """Raises if no wait can make the sample possible."""
        if self._checked is None or self._checked[0] != wanted:
            self._check_options(wanted)
            if self.store is None:
                return None
            n_step = None if wanted.gamma is None else NStep(self.store.blueprint, wanted.n_step, wanted.gamma)
            self._checked = wanted, n_step
        if wanted.n_step > 1 and self.store and self.store.streams.unlinked_end > self.store.head:
            raise InvalidRequest(
                f"n_step needs consecutive steps, but buffer '{self.name}' holds rows without a stream: "
                "add them with a writer or append(stream=)"
            )
        return self._checked[1]

    def why_not_sample(self, wanted: SampleRequest) -> str | None:
        self.check_sample(wanted)
        self._apply_version_floor(wanted)
        if lack := self._lack(wanted.batch_size, wanted.min_version):
            self._starved = True
            if wanted.min_version is None:
                return lack
            if self.starved_bound is None or wanted.min_version < self.starved_bound:
                self.starved_bound = wanted.min_version
            return f"{lack} of version {wanted.min_version} or later"
        return self.limiter.why_not_sample()

    def sample(self, wanted: SampleRequest, count: int) -> Reply:
        """Call straight after `why_not_sample` or `report`."""
        store, n_step = self.store, self.check_sample(wanted)
        assert store is not None
        draw = store.draw(self._rng, count)
        read = read_windows if self.settings.sequences else n_step.read if n_step else read_rows
        reply = read(store, draw.slots, wanted.reply_limit)
        reply["probabilities"], reply["least_probability"] = draw.probabilities, draw.least_probability
        reply["drawable"] = store.drawable
        self.counters["sampled"] += count
        self.limiter.sampled += count * self.settings.window_length
        return reply

    def take_back(self, rows: int) -> None:
        """So many sampled rows or windows never reached a learner."""
        self.counters["unused"] += rows
        self.limiter.sampled -= rows * self.settings.window_length

    def report(self, wanted: SampleRequest, max_priority: float) -> Reply:
        """What a client needs to split its batches over shards. The shards share their default priority."""
        self.check_sample(wanted)
        self._apply_version_floor(wanted)
        store = self.store
        if store is None:
            return {"mass": 0.0, "least_mass": 0.0, "drawable": 0, "full": False, "max_priority": max_priority}
        store.max_priority = max(store.max_priority, max_priority)
        tree = store.priorities.tree if store.priorities else None
        return {
            "mass": tree.total if tree else store.size,
            "least_mass": tree.least if tree else 1.0,
            "drawable": store.drawable,
            "full": store.full and wanted.min_version is None,
            "max_priority": store.max_priority,
        }

    def plan_take(self, wanted: SampleRequest) -> Plan:
        assert self.queue is not None and self.store is not None
        return self.queue.plan(self.store, wanted.batch_size, wanted.min_version, wanted.reply_limit)

    def take(self, plan: Plan, reader: int | None, sequence: int) -> None:
        """Hands a queue's rows to `reader`, or with None sets them aside for the next batch."""
        assert self.queue is not None and self.store is not None
        self.store.evict_to(plan.head)
        self.queue.take(plan, reader, sequence)
        self.counters["passed_over"] += plan.passed_over
        self.counters["sampled"] += 0 if reader is None else sum(len(part["ids"]) for part in plan.parts)

    def update_priorities(self, ids: Array, priorities: Array) -> Reply:
        self.require_priorities()
        return self._tally("updated", ids, self.store.update_priorities(ids, priorities) if self.store else 0)

    def overwrite(self, ids: Array, chunk: Chunk) -> Reply:
        assert self.store is not None
        return self._tally("overwritten", ids, self.store.overwrite(ids, chunk))

    def get(self, ids: Array, limit: int, *, details: bool = False) -> Reply:
        gone = ~self.store.holds(ids) if self.store else np.ones(len(ids), bool)
        if gone.any():
            raise NotFound(f"buffer '{self.name}' holds no row with id {ids[gone][0]}; it may have been evicted")
        return self.at(ids - (self.base + self.head), limit, details=details)

    def at(self, positions: Array | slice, limit: int, *, details: bool = False) -> Reply:
        """`details` adds each row's priority and the number of its stream."""
        size, store = self.end - self.head, self.store
        if isinstance(positions, slice):
            chosen = range(size)[positions]
            check_reply_size(len(chosen), self.reply_bytes(len(chosen)), limit)
            positions = np.arange(len(chosen)) * (chosen.step if len(chosen) > 1 else 1) + chosen.start
        check_reply_size(len(positions), self.reply_bytes(len(positions)), limit)
        outside = (positions < -size) | (positions >= size)
        if outside.any():
            raise NotFound(f"buffer '{self.name}' has {size} rows, so none at position {positions[outside][0]}")
        if store is None:
            return {"schema": None, "ids": positions}
        slots = (positions % max(size, 1) + store.head) % store.slots
        extra = {"priorities": store.priorities_of(slots), "streams": store.streams.runs_of(slots)} if details else {}
        return read_rows(store, slots, limit) | extra

    def reply_bytes(self, rows: int) -> int:
        return rows * self.store.schema.raw_bytes if self.store else 0

    def require_priorities(self) -> None:
        require_prioritized(self.name, self.settings.kind)

    def _restart_ratio(self, settings: Settings) -> None:
        self.limiter = Limiter(settings)
        self.readers.forget_batches()

    def _needs_new_warm_up(self, settings: Settings) -> bool:
        store, needed = self.store, settings.min_size or 1
        is_raised = needed > (self.settings.min_size or 1)
        return is_raised and store is not None and store.finished_rows < needed and not store.full

    def _end_warm_up_if_due(self, appended: int, evicted: int) -> None:
        """Of the append that reaches `min_size`, or fills the buffer, the ratio counts the steps beyond that."""
        store, settings = self.store, self.settings
        assert store is not None
        surplus = store.finished_rows - (settings.min_size or 1)
        if surplus >= 0 or store.full:
            stride = settings.sequences.stride if settings.sequences else 1
            self.limiter.warm_up = self.limiter.appended - min(max(surplus, 0) * stride + evicted, appended)

    def _tally(self, counter: str, ids: Array, applied: int) -> Reply:
        self.counters[counter] += applied
        self.counters["stale"] += len(ids) - applied
        return {"applied": applied, "stale": len(ids) - applied}

    def _check_options(self, wanted: SampleRequest) -> None:
        settings, store = self.settings, self.store
        if wanted.n_step > 1 and wanted.gamma is None:
            raise InvalidRequest(f"n_step={wanted.n_step} needs gamma, which has no default: pass gamma=0.99, say")
        if wanted.gamma is not None and (settings.sequences or self.queue):
            kind = "is a queue" if self.queue else "hands out sequences"
            raise InvalidRequest(f"buffer '{self.name}' {kind}, so it takes neither n_step nor gamma")
        if store and settings.sequences and not store.blueprint.runs_across_episodes:
            store.blueprint.flags.require_clear("a window", but_for="continues")
        if self.queue and wanted.batch_size > settings.capacity:
            raise InvalidRequest(f"a batch of {wanted.batch_size} is more than the queue holds: {settings.capacity}")
        rows = wanted.batch_size * settings.window_length
        check_reply_size(rows, self.reply_bytes(rows), wanted.reply_limit)
        if wanted.batch_size * wanted.n_step > MAX_BATCH_ROWS:
            raise InvalidRequest(f"batch_size times n_step is over the limit of {MAX_BATCH_ROWS:,}")
        if wanted.min_version is not None and store and not store.blueprint.version:
            name = store.blueprint.roles.require("version", "min_version")
            raise InvalidRequest(f"min_version needs '{name}' to be one integer, not {store.schema.fields[name]}")

    def _apply_version_floor(self, wanted: SampleRequest) -> None:
        if self.store and (gate := self.store.gate):
            gate.move_floor(NO_FLOOR if wanted.min_version is None else wanted.min_version)
            self.counters["passed_over"] += gate.passed_over
            gate.passed_over = 0

    def _lack(self, batch_size: int, min_version: int | None = None) -> str | None:
        store, settings = self.store, self.settings
        needed = settings.min_size or min(batch_size, settings.capacity)
        present = store.drawable if store else 0
        if store and self.queue:
            present = self.queue.available(store, needed, min_version)
        elif store and present < needed and store.full:
            # Not every row starts a window, and a full buffer will never hold many more that do.
            needed = min(needed, max(store.finished_rows, 1))
        if present < needed:
            return f"it has {present} of {needed} {'windows' if settings.sequences else 'rows'}"
        if store and store.priorities and store.priorities.tree.total == 0:
            return "every row has priority 0"
        return None


def _generator(settings: Settings) -> np.random.Generator:
    return np.random.default_rng(None if settings.seed is None else [settings.seed, *(settings.shard or ())])
