"""A buffer as a service. Every change goes the same way: check, wait, recognise a repeat, log, apply."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from typing import Any

from replaybank.protocol.arrays import Array, no_priorities
from replaybank.protocol.errors import Conflict, InvalidRequest, OutOfSpace, Timeout
from replaybank.protocol.limits import MAX_STREAMS
from replaybank.protocol.messages import Append, Appended, Applied, Info, Rows, ShardReport, Share
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from ...core.admission import admit_rows
from ...core.budget import Quota
from ...core.receipts import RequestId
from ...core.settings import Settings
from ...core.stats.history import History
from ...core.storage.breaks import Marked, mark_breaks
from ...core.storage.grouping import Grouping, group_by_stream
from ...core.tables.kinds import table_type
from ...core.tables.table import SampleRequest, Table
from ...persistence.maintenance import Maintenance
from ..disk_tasks import DiskTasks
from ..waiters import Caller, Waiters
from .block_replies import load_blocks
from .deliveries import Deliveries, Turn

logger = logging.getLogger("replaybank")


class BufferService(ABC):
    """What all kinds of table share. A call that a kind does not have is refused here."""

    takes_whole_appends = False  # Otherwise, of more rows than fit, the last stay.

    def __init__(self, maintenance: Maintenance, quota: Quota, disk_tasks: DiskTasks) -> None:
        self.maintenance = maintenance
        self.journal = maintenance.journal
        self.buffer = self.journal.buffer
        self.quota = quota
        self.waiters = Waiters(quota.holder)
        self.history = History(self.buffer)
        self.tickets = 0  # Writers that were dealt to shards.
        self._disk_tasks = disk_tasks
        self._deliveries = Deliveries()
        self._timed_out: deque[SampleRequest] = deque(maxlen=16)  # Since the last append. They may well ask again.

    @abstractmethod
    async def sample(self, request: SampleRequest, caller: Caller, turn: Turn) -> Rows: ...

    @abstractmethod
    def close_learner(self, learner: int, sequence: int) -> None:
        """The batches that it was sent after number `sequence` never reached it, or were not finished."""

    def close_all_learners(self) -> None:
        """None of them can reach this buffer any more."""

    def acknowledge_revocably(self, learner: int, sequence: int) -> None:
        """The learner is done with that batch, unless it closes within a moment."""

    def end_streams(self, names: Array) -> None:
        """No more steps follow in these streams, or only after a cut."""

    async def sample_share(self, request: SampleRequest, share: Share, caller: Caller) -> ShardReport:
        raise InvalidRequest(f"buffer '{self.buffer.name}' is no shard")

    def update_priorities(
        self, ids: Array, priorities: Array, order: tuple[int, int] | None, before: SampleRequest | None = None
    ) -> Applied:
        """Nothing changes if the sample that the update comes `before` cannot be served."""
        raise no_priorities(self.buffer.name, self.buffer.settings.kind)

    async def overwrite(self, ids: Array, chunk: Chunk, caller: Caller) -> Applied:
        raise InvalidRequest(
            f"buffer '{self.buffer.name}' is a {self.buffer.settings.kind}, whose rows cannot be updated"
        )

    def priority_histogram(self) -> dict[str, Any] | None:
        return None

    async def append(self, chunk: Chunk, message: Append, caller: Caller) -> Appended:
        """`message` says how to recognise a repeat."""
        buffer, rows = self.buffer, len(chunk.rows)
        if not rows:
            return {"first_id": buffer.base + buffer.counters["appended"], "count": 0}
        if self.takes_whole_appends and rows > (capacity := buffer.settings.capacity):
            raise InvalidRequest(
                f"{rows} rows at once are more than {buffer.settings.kind} '{buffer.name}' holds: {capacity}"
            )
        request = RequestId(message.get("writer", 0), message.get("sequence", 0))
        counts_rows, may_hold_nan = message.get("counts_rows", False), message.get("exported", False)

        def obstacle() -> str | None:
            return self._why_not_append() if buffer.receipts.new_rows(request, rows, counts_rows) else None

        may_be_held = (
            buffer.table and buffer.table.why_not_append()
        ) or self.journal.log.written > self.maintenance.hurry_at
        if may_be_held and obstacle():
            admit_rows(buffer, chunk, may_hold_nan)  # So that a bad request is not kept waiting.
            await self.waiters.until_clear("append", None, obstacle, caller)
        if count := buffer.receipts.new_rows(request, rows, counts_rows):
            chunk = admit_rows(buffer, chunk if count == rows else chunk.select(slice(-count, None)), may_hold_nan)
            first = self._store(chunk, request, was_held=bool(may_be_held))
        else:
            first, count = buffer.receipts.latest[request.sender].result
        return {"first_id": buffer.base + first, "count": count}

    async def read(self, numbers: Array, limit: int, caller: Caller) -> Rows:
        if self.buffer.schema:
            caller.check_room_for(len(numbers), self.buffer.schema)
        rows = self.buffer.read(numbers, limit)
        await self._load_blocks(rows, caller)
        return rows

    def resume(self, settings: Settings, schema: Schema | None) -> None:
        """For settings under which the table, if there is one, stays as it is."""
        buffer, table = self.buffer, self.buffer.table
        if table is None and schema:
            table = self.quota.make_table(settings, schema, buffer.base)
        if table is not buffer.table or settings.describe() != buffer.settings.describe():
            self.journal.write_settings(settings, table.store.schema if table else None)
        old = buffer.settings
        if settings.samples_per_insert != old.samples_per_insert or settings.min_size != old.min_size:
            self._deliveries.forget_batches()
        buffer.retune(settings)
        if table and table is not buffer.table:
            buffer.install(table)
        self.settle()

    def check_resume(self, settings: Settings, schema: Schema | None) -> None:
        buffer = self.buffer
        buffer.settings.require_resumable_as(settings, buffer.name)
        if schema and buffer.schema and schema.fields != buffer.schema.fields:
            stored, asked = buffer.schema.fields, schema.fields
            name = next(name for name in stored | asked if stored.get(name) != asked.get(name))
            raise Conflict(f"buffer '{buffer.name}' has field '{name}' as {stored.get(name)}, not {asked.get(name)}")
        if buffer.table is None:
            self.quota.check_new(settings, schema)
        elif settings.describe() != buffer.settings.describe():
            self.quota.design(settings, buffer.table.store.schema, buffer.table.store.index_bytes)

    def clear(self, request: RequestId) -> None:
        if self.buffer.receipts.find(request):
            return
        self.journal.write_clear(request)
        self.buffer.clear(request)
        self.history.forget_rows()
        self._deliveries.forget_batches()
        self.settle()

    def settle(self) -> None:
        """After a change that may have taken or freed memory."""
        table = self.buffer.table
        if table and table.max_bytes and (head := table.store.head_within(table.max_bytes)) > table.store.head:
            table.evict_to(head)
            with suppress(OutOfSpace):  # The next append notes the head too.
                self.journal.write_head(table)
        self.quota.settle(table)
        self.waiters.wake()

    def tick(self) -> None:
        """Call once a second."""
        self.history.note()
        self.buffer.receipts.expire()
        self.quota.settle(self.buffer.table)
        self._disk_tasks.start(self.maintenance, self.waiters)

    def describe(self) -> Info:
        info = self.buffer.describe()
        info["bytes"] |= {"disk": self.maintenance.disk_bytes, "unsynced": self.maintenance.unsynced_bytes}
        return info | {"rates": self.history.rates(), "waiting": self.waiters.describe()}

    @abstractmethod
    def _why_not_sample(self, request: SampleRequest, turn: Turn) -> str | None: ...

    def _why_not_sample_yet(self, request: SampleRequest) -> str:
        """For a buffer that has no table."""
        settings = self.buffer.settings
        table_type(settings).check_options(settings, request)
        return settings.describe_lack(0, settings.rows_needed_for(request.batch_size))

    async def _wait_to_sample(self, request: SampleRequest, turn: Turn, caller: Caller) -> None:
        try:
            await self.waiters.until_clear("sample", request, lambda: self._why_not_sample(request, turn), caller)
        except Timeout:
            if request not in self._timed_out:
                self._timed_out.append(request)
            raise

    def _starved(self) -> list[SampleRequest]:
        """The samples that wait, or have just given up, for lack of rows."""
        table, starved = self.buffer.table, []
        for request in (*self.waiters.conditions("sample"), *self._timed_out):
            with suppress(InvalidRequest):
                if table and table.why_too_few(request):
                    starved.append(request)
        return starved

    def _why_not_append(self) -> str | None:
        """The table never holds writers back while a learner lacks rows, so both sides cannot wait at once."""
        reason = self.buffer.table and self.buffer.table.why_not_append()
        return reason if reason and not self._starved() else self._why_not_write()

    def _why_not_write(self) -> str | None:
        if self.journal.log.written > self.maintenance.hurry_at:
            self._disk_tasks.start(self.maintenance, self.waiters)
        return self.maintenance.why_not_write()

    async def _load_blocks(self, rows: Rows, caller: Caller) -> None:
        if rows["blocks"]:
            await load_blocks(rows, self.journal.log, self.buffer.name, caller)

    def _make_room(self) -> None:
        """For an append that the table had no room for, and that goes ahead for the starved."""

    def _store(self, chunk: Chunk, request: RequestId, *, was_held: bool) -> int:
        """Returns the first row's number."""
        buffer, marked = self.buffer, None
        table = buffer.table or self.quota.make_table(buffer.settings, chunk.schema, buffer.base)
        if chunk.blocks:
            self.quota.check_blocks(table, chunk)
        if grouping := group_by_stream(chunk.streams):
            if len(table.store.streams) + len(grouping.names) > MAX_STREAMS:
                self._release_streams(table, grouping)
            marked = mark_breaks(table.store, chunk, grouping)
            chunk = marked.chunk
        if chunk.blocks:
            chunk = self.journal.write_blocks(table.store, chunk)
        if was_held:
            self._make_room()
        first = table.store.end
        self.journal.write_append(table, chunk, request)
        if is_first := buffer.table is None:
            buffer.install(table)
        table.append(chunk, grouping)
        buffer.receipts.record(request, (first, len(chunk.rows)))
        if marked:
            self._note_breaks(table, marked)
        self._timed_out.clear()
        if chunk.blocks or is_first:
            self.settle()
        self.waiters.wake()
        return first

    def _release_streams(self, table: Table, arriving: Grouping) -> None:
        if len(arriving.names) > MAX_STREAMS:
            raise InvalidRequest(f"one append is over the limit of {MAX_STREAMS:,} streams: send it in parts")
        if len(names := table.store.streams.least_needed(arriving.names)):
            self.end_streams(names)
            self.journal.write_release(names)
            table.store.streams.release(names)

    def _note_breaks(self, table: Table, marked: Marked) -> None:
        has_begun_to_chain = marked.chaining.kept > 0 and table.store.chaining.kept == 0
        table.store.chaining = marked.chaining
        if marked.cuts and not table.counted["cuts"]:
            logger.warning(
                "buffer '%s' cuts its streams where a row does not follow from the one before, and no flag says that "
                "the episode ended. If observations change between steps on purpose, create it with "
                "roles={'obs': None}",
                self.buffer.name,
            )
        table.counted["cuts"] += marked.cuts
        if has_begun_to_chain:  # After a crash, the next reset must still be seen as one.
            self.journal.write_tally()
