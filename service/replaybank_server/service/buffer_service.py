"""A buffer as a service. Every change goes the same way: validate, wait, deduplicate, log, apply."""

import logging
from collections import deque
from contextlib import suppress

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from ..core.admission import check_write_back, prepare_append
from ..core.buffer import Buffer, SampleRequest
from ..core.deliveries import Turn
from ..core.quota import Quota
from ..core.readers.fields import Reply
from ..core.settings import Settings
from ..core.stats.description import describe
from ..core.stats.episodes import corrected_returns, rewards_of
from ..core.stats.history import History
from ..core.storage.breaks import Chaining, mark_breaks
from ..core.storage.store import Store
from ..persistence.appends import append_record
from ..persistence.journal import Journal
from ..persistence.records import Kind
from .update_order import UpdateOrder
from .waiters import Caller, Waiters

logger = logging.getLogger("replaybank")

ANYBODY = Turn()
# A stream that is silent for this long may have lost its actor, so its last windows are drawn as they are.
SILENT_SECONDS = 30


class BufferService:
    def __init__(self, buffer: Buffer, quota: Quota, journal: Journal) -> None:
        self.buffer = buffer
        self.quota = quota
        self.journal = journal
        self.waiters = Waiters(quota.holder)
        self.history = History(buffer)
        self._update_order = UpdateOrder()
        self.tickets = 0  # Writers that were dealt to shards.
        self._recent_ends = deque([0], maxlen=SILENT_SECONDS + 1)  # The buffer's end, at each of the last ticks.
        self._silent_before = 0  # Streams whose newest row lies before this one have been dealt with.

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

    async def append(
        self, chunk: Chunk, writer: int, sequence: int, caller: Caller, *, counts_rows: bool = False
    ) -> Reply:
        """`writer` is 0 for an append that is never repeated.

        With `counts_rows`, `sequence` is the number of the writer's rows up to the chunk's last, and those that
        are stored already are left out.
        """
        buffer = self.buffer
        if not len(chunk):
            return {"first_id": buffer.base + buffer.end, "count": 0}

        def new_rows() -> int:
            if counts_rows:
                return buffer.receipts.new_rows(writer, sequence, len(chunk))
            return 0 if buffer.receipts.find(writer, sequence) else len(chunk)

        def obstacle() -> str | None:
            return self._why_not_append() if new_rows() else None

        if self._why_not_append() and obstacle():
            prepare_append(buffer, chunk)  # So that a bad request is not kept waiting.
            await self.waiters.until_clear("append", None, obstacle, caller)
        if not (count := new_rows()):
            receipt = buffer.receipts.last(writer)
            return {"first_id": buffer.base + receipt.first, "count": receipt.rows}
        if count < len(chunk):
            chunk = Chunk(chunk.schema, chunk.rows[-count:], chunk.blocks)
        return self._store(prepare_append(buffer, chunk), writer, sequence)

    def end_streams(self, keys: Array) -> None:
        """No more steps follow in these streams, or only after a cut."""
        if self.buffer.store and self.buffer.settings.pads_windows:
            with suppress(OutOfSpace):  # Their silence will have the same effect.
                self._finish_windows(self.buffer.store.streams.lanes_of(keys))

    def _store(self, chunk: Chunk, writer: int, sequence: int) -> Reply:
        buffer = self.buffer
        store = buffer.store or self.quota.make_store(buffer, chunk.schema)
        self.quota.check_blocks(store, chunk)
        chunk, cuts, chaining = mark_breaks(store, chunk)
        first, logged = store.end, append_record(store, chunk, writer, sequence) if buffer.settings.durable else []
        self.journal.write(logged, None if buffer.store else chunk.schema)
        if buffer.store is None:
            self.quota.install(buffer, store)
        buffer.append(chunk)
        buffer.receipts.record(writer, sequence, first, len(chunk))
        self._note_breaks(store, cuts, chaining)
        self._changed()
        return {"first_id": buffer.base + first, "count": len(chunk)}

    async def sample(self, wanted: SampleRequest, caller: Caller, turn: Turn = ANYBODY) -> Reply:
        buffer, readers = self.buffer, self.buffer.readers

        def obstacle() -> str | None:
            readers.require_open(turn.reader)
            return buffer.why_not_sample(wanted)

        if lost := readers.take_back(turn):
            buffer.take_back(lost)
        await self.waiters.until_clear("sample", wanted, obstacle, caller)
        caller.check_room(buffer.reply_bytes(wanted.batch_size * buffer.settings.window_length))
        reply = self._draw(wanted, wanted.batch_size)
        if turn.reader:
            readers.note_sent(turn, wanted.batch_size)
        self.waiters.wake()
        return reply

    def close_reader(self, reader: int, sequence: int) -> None:
        """The batches that it was sent after `sequence` are taken back."""
        self.buffer.take_back(self.buffer.readers.close(reader, sequence))
        self.waiters.wake()

    def sample_share(self, wanted: SampleRequest, count: int, max_priority: float) -> Reply:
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
        store = self.buffer.store
        assert store is not None
        self.quota.check_blocks(store, chunk)
        # Recovery applies appends first, so an id that names no row yet must not reach the log.
        live = store.holds(ids)
        if live.any():
            self.journal.write_message(Kind.OVERWRITE, {"ids": np.where(live, ids, -1), "packed": chunk.to_message()})
        if live.any() and store.blueprint.reward in chunk.schema.fields and store.streams.has_streams:
            reply = self._overwrite_rewards(ids, chunk)
        else:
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
        if self.buffer.store and self.buffer.settings.pads_windows:
            self._finish_silent_streams(self.buffer.store)

    def describe(self) -> Reply:
        description = describe(self.buffer)
        description["bytes"] |= {"disk": self.journal.disk_bytes, "unsynced": self.journal.log.unsynced}
        return description | {"rates": self.history.rates(), "waiting": self.waiters.describe()}

    def _note_breaks(self, store: Store, cuts: int, chaining: Chaining) -> None:
        counters = self.buffer.counters
        has_begun_to_chain = chaining.kept > 0 and store.chaining.kept == 0
        store.chaining = chaining
        if cuts and not counters["cuts"]:
            logger.warning(
                "buffer '%s' cuts its streams where a row does not follow from the one before, and no flag says that "
                "the episode ended. If observations change between steps on purpose, create it with "
                "roles={'obs': None}",
                self.buffer.name,
            )
        counters["cuts"] += cuts
        if has_begun_to_chain:  # After a crash, the next reset must still be seen as one.
            self.journal.write_tally()

    def _finish_silent_streams(self, store: Store) -> None:
        self._recent_ends.append(store.end)
        silent_before = self._recent_ends[0]
        if silent_before > self._silent_before:
            with suppress(OutOfSpace):  # The next tick tries again.
                self._finish_windows(store.streams.lanes_last_seen(self._silent_before, silent_before))
                self._silent_before = silent_before

    def _finish_windows(self, lanes: Array) -> None:
        store = self.buffer.store
        assert store is not None
        if len(ids := store.unfinished_windows(lanes)):
            self.journal.write_message(Kind.WINDOWS, {"ids": ids})
            store.finish_windows(ids)
            self.waiters.wake()

    def _overwrite_rewards(self, ids: Array, chunk: Chunk) -> Reply:
        store = self.buffer.store
        assert store is not None
        numbers = np.unique(ids[store.holds(ids)]) - store.base
        old_rewards = rewards_of(store, numbers % store.slots)
        reply = self.buffer.overwrite(ids, chunk)
        lasts, returns = corrected_returns(store, numbers, old_rewards)
        if len(lasts):
            store.streams.set_returns(lasts, returns)
            with suppress(OutOfSpace):  # The rows are safe, and the next segment starts with the statistics.
                self.journal.write_message(Kind.RETURNS, {"lasts": lasts, "returns": returns})
        return reply

    def _draw(self, wanted: SampleRequest, count: int) -> Reply:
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
