"""A buffer as a service. Every change goes the same way: validate, wait, deduplicate, log, apply."""

from contextlib import suppress

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.schema import Schema

from .core.admission import check_write_back, prepare_append
from .core.buffer import Buffer, Wanted
from .core.description import describe
from .core.quota import Quota
from .core.reading import Reply
from .core.settings import Settings
from .core.update_order import UpdateOrder
from .history import History
from .persistence.appends import append_record
from .persistence.journal import Journal
from .persistence.records import Kind
from .waiters import Caller, Waiters


class Hosted:
    def __init__(self, buffer: Buffer, quota: Quota, journal: Journal) -> None:
        self.buffer = buffer
        self.quota = quota
        self.journal = journal
        self.waiters = Waiters(quota.holder)
        self.history = History(buffer)
        self._update_order = UpdateOrder()
        self.tickets = 0  # Writers that were dealt to shards.

    def resume(self, settings: Settings, schema: Schema | None) -> None:
        buffer = self.buffer
        buffer.settings.require_same_layout(settings, buffer.name)
        if schema and buffer.schema and schema.fields != buffer.schema.fields:
            stored, asked = buffer.schema.fields, schema.fields
            name = next(name for name in stored | asked if stored.get(name) != asked.get(name))
            raise Conflict(f"buffer '{buffer.name}' has field '{name}' as {stored.get(name)}, not {asked.get(name)}")
        store = buffer.store or (self.quota.make_store(buffer, schema) if schema else None)
        if store is not buffer.store or settings.describe() != buffer.settings.describe():
            self.journal.write_settings(settings, store.schema if store else None)
        self.quota.install(buffer, store)
        buffer.retune(settings)
        self.waiters.wake()

    async def append(self, chunk: Chunk, writer: int, sequence: int, caller: Caller) -> Reply:
        """`writer` is 0 for an append that is never repeated."""
        buffer = self.buffer
        if not len(chunk):
            return {"first_id": buffer.base + buffer.end, "count": 0}

        def obstacle() -> str | None:
            return None if buffer.receipts.find(writer, sequence) else self._why_not_append()

        if self._why_not_append() and obstacle():
            prepare_append(buffer, chunk)  # So that a bad request is not kept waiting.
            await self.waiters.until_clear("append", None, obstacle, caller)
        if receipt := buffer.receipts.find(writer, sequence):
            return {"first_id": buffer.base + receipt.first, "count": receipt.rows}
        chunk = prepare_append(buffer, chunk)
        store = buffer.store or self.quota.make_store(buffer, chunk.schema)
        self.quota.check_blocks(store, chunk)
        first, logged = store.end, append_record(store, chunk, writer, sequence) if buffer.settings.durable else []
        self.journal.write(logged, None if buffer.store else chunk.schema)
        if buffer.store is None:
            self.quota.install(buffer, store)
        buffer.append(chunk)
        buffer.receipts.record(writer, sequence, first, len(chunk))
        self._changed()
        return {"first_id": buffer.base + first, "count": len(chunk)}

    async def sample(self, wanted: Wanted, caller: Caller) -> Reply:
        await self.waiters.until_clear("sample", wanted, lambda: self.buffer.why_not_sample(wanted), caller)
        caller.check_room(self.buffer.reply_bytes(wanted.batch_size * self.buffer.settings.window_length))
        reply = self._draw(wanted, wanted.batch_size)
        self.waiters.wake()
        return reply

    def sample_share(self, wanted: Wanted, count: int, max_priority: float) -> Reply:
        """A shard's part of a batch. It never waits: whether the shards together have enough is for the client."""
        report = self.buffer.report(wanted, max_priority)
        return {"report": report} | (self._draw(wanted, count) if count and report["mass"] else {})

    def update_priorities(self, ids: Array, priorities: Array, order: tuple[int, int] | None = None) -> Reply:
        if order:
            current = self._update_order.current(*order, ids)
            ids, priorities = ids[current], priorities[current]
        reply = self.buffer.update_priorities(ids, priorities)
        self.waiters.wake()
        return reply

    async def overwrite(self, ids: Array, chunk: Chunk, caller: Caller) -> Reply:
        await self.waiters.until_clear("update", None, self.journal.log.why_not_write, caller)
        check_write_back(self.buffer, ids, chunk)
        assert self.buffer.store is not None
        self.quota.check_blocks(self.buffer.store, chunk)
        # Recovery applies appends first, so an id that names no row yet must not reach the log.
        live = self.buffer.store.holds(ids)
        if live.any():
            self.journal.write_message(Kind.OVERWRITE, {"ids": np.where(live, ids, -1), "packed": chunk.to_message()})
        reply = self.buffer.overwrite(ids, chunk)
        self._changed()
        return reply

    def clear(self, request: int = 0) -> None:
        if self.buffer.receipts.find(request, 1):
            return
        self.journal.write_message(Kind.CLEAR, {"request": request})
        self.buffer.clear(request)
        self.history.forget_rows()
        self.journal.start_afresh()
        self.quota.settle(self.buffer)
        self.waiters.wake()

    def tick(self) -> None:
        self.history.note()

    def describe(self) -> Reply:
        description = describe(self.buffer)
        description["bytes"] |= {"disk": self.journal.disk_bytes, "unsynced": self.journal.log.unsynced}
        return description | {"rates": self.history.rates(), "waiting": self.waiters.describe()}

    def _draw(self, wanted: Wanted, count: int) -> Reply:
        reply = self.buffer.sample(wanted, count)
        self.history.note_batch(reply["ids"])
        return reply

    def _why_not_append(self) -> str | None:
        return self.buffer.why_not_append() or self.journal.log.why_not_write()

    def _changed(self) -> None:
        buffer, store = self.buffer, self.buffer.store
        if store and store.pools:
            max_bytes = None if buffer.queue else buffer.settings.max_bytes
            if max_bytes and (head := store.head_within(max_bytes)) > store.head:
                buffer.evict_to(head)
                with suppress(OutOfSpace):  # The next append notes the head too.
                    self.journal.write(append_record(store, None) if buffer.settings.durable else [])
            self.quota.settle(buffer)
        self.waiters.wake()
