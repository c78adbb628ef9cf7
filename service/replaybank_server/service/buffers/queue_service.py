"""A queue as a service: its learners, and their acknowledgements."""

import asyncio
from contextlib import suppress
from typing import cast

import numpy as np

from replaybank.protocol.errors import Conflict, InvalidRequest, OutOfSpace
from replaybank.protocol.limits import MAX_READERS
from replaybank.protocol.messages import Info, Rows

from ...core.budget import Quota
from ...core.tables.leases import Lease
from ...core.tables.queue import Acknowledgement, QueueTable
from ...core.tables.table import SampleRequest
from ...persistence.maintenance import Maintenance
from ..disk_tasks import DiskTasks
from ..waiters import Caller
from .buffer_service import BufferService
from .deliveries import Turn


class QueueService(BufferService):
    takes_whole_appends = True

    def __init__(self, maintenance: Maintenance, quota: Quota, disk_tasks: DiskTasks) -> None:
        super().__init__(maintenance, quota, disk_tasks)
        self._reading = asyncio.Lock()

    @property
    def table(self) -> QueueTable | None:
        return cast("QueueTable | None", self.buffer.table)

    async def sample(self, request: SampleRequest, caller: Caller, turn: Turn) -> Rows:
        """Asking for a batch acknowledges the one before."""
        if turn.in_flight:
            raise InvalidRequest(f"buffer '{self.buffer.name}' is a queue, so it has no prefetch: open it again")
        rows = None
        while rows is None:
            if self._why_not_sample(request, turn):
                self._acknowledge(turn.learner, turn.sequence - 1, "done")
                await self._wait_to_sample(request, turn, caller)
            if self.buffer.schema and self.buffer.schema.groups:
                async with self._reading:  # Or a learner whose blocks are slow to read would always be overtaken.
                    self.waiters.require_open()
                    rows = None if self._why_not_sample(request, turn) else await self._take(request, caller, turn)
            else:
                rows = await self._take(request, caller, turn)
        rows["generation"], rows["leased"] = self.buffer.generation, True
        self.waiters.wake()
        return rows

    def close_learner(self, learner: int, sequence: int) -> None:
        self._acknowledge(learner, sequence, "closing")
        self._deliveries.close(learner, sequence)
        self.waiters.wake()

    def close_all_learners(self) -> None:
        if self.table:
            self._close(self.table.leases.copy())

    def acknowledge_revocably(self, learner: int, sequence: int) -> None:
        self._acknowledge(learner, sequence, "revocable")

    def tick(self) -> None:
        if self.table:
            self._close({learner: lease for learner, lease in self.table.leases.items() if lease.has_expired})
        super().tick()

    def describe(self) -> Info:
        info = super().describe()
        return info | {"unacknowledged": info["unacknowledged"] or 0}

    def _why_not_sample(self, request: SampleRequest, turn: Turn) -> str | None:
        self._deliveries.require_open(turn.learner)
        if table := self.table:
            return None if self._repeated(table, turn) else table.why_too_few(request)
        return self._why_not_sample_yet(request)

    async def _take(self, request: SampleRequest, caller: Caller, turn: Turn) -> Rows | None:
        """Rows leave the line only once their blocks are read. None if the line has changed meanwhile."""
        table, bound = self.table, request.options.get("min_version")
        assert table is not None
        caller.check_room_for(request.batch_size, table.store.schema)
        if lease := self._repeated(table, turn):
            rows = table.read_lease(lease, request.reply_limit)
            await self._load_blocks(rows, caller)
            return rows
        taking = table.plan_take(request.batch_size, bound)
        rows = table.read_taken(taking, request.reply_limit)
        if rows["blocks"]:
            await self._load_blocks(rows, caller)
            self.waiters.require_open()
            if self._why_not_sample(request, turn) or self._repeated(table, turn):
                return None
            read, taking = taking.numbers, table.plan_take(request.batch_size, bound)
            if not np.array_equal(read, taking.numbers):
                return None
        self.journal.write_take(taking, turn.learner, turn.sequence)
        table.take(taking, turn.learner, turn.sequence)
        self.history.note_batch(rows["per_row"]["ids"], table.store.end)
        return rows

    def _repeated(self, table: QueueTable, turn: Turn) -> Lease | None:
        """The batch that this request got before. None if it is new, and there is room for it."""
        lease = table.leases.get(turn.learner)
        if lease is None and turn.learner and table.leases:
            if len(table.leases) >= MAX_READERS:
                raise OutOfSpace(f"over the limit of {MAX_READERS:,} readers of one queue: close those that are done")
            if self.quota.budget.used > self.quota.budget.limit:
                raise OutOfSpace(
                    f"unacknowledged batches fill the server's --max-memory: close readers of {self.quota.holder}"
                )
        if lease is None or turn.sequence > lease.sequence:
            return None
        if turn.sequence < lease.sequence or lease.is_revocable or not lease.rows:
            raise Conflict(f"batch {turn.sequence} of this reader was acknowledged already")
        return lease

    def _close(self, leases: dict[int, Lease]) -> None:
        for learner, lease in leases.items():
            with suppress(OutOfSpace):  # Once it has expired, each tick tries again.
                self._acknowledge(learner, lease.last_finished, "closing")

    def _acknowledge(self, learner: int, sequence: int, how: Acknowledgement) -> None:
        if self.table and learner in self.table.leases:
            self.journal.write_acknowledgement(learner, sequence, how)
            self.table.acknowledge(learner, sequence, how)
            self.waiters.wake()

    def _make_room(self) -> None:
        """A full queue lets an append in only for learners who find its rows too old. Those rows go."""
        table = self.table
        if table and table.is_clogged:
            bound = min(request.options["min_version"] or 0 for request in self._starved())
            fresh = table.plan_take_all(bound)
            self.journal.write_keep_only(fresh)
            table.keep_only(fresh)
