"""A queue as a service: its readers, and their acknowledgements."""

from contextlib import suppress

import numpy as np

from replaybank.protocol.errors import InvalidRequest, OutOfSpace
from replaybank.protocol.rows.chunk import Chunk

from ..core.buffer import SampleRequest
from ..core.deliveries import Turn
from ..core.readers.fields import Reply
from ..core.tables.queue import Queue, joined
from ..persistence.records import Kind
from .buffer_service import ANYBODY, BufferService
from .waiters import Caller


class QueueService(BufferService):
    @property
    def queue(self) -> Queue:
        assert self.buffer.queue is not None
        return self.buffer.queue

    async def sample(self, wanted: SampleRequest, caller: Caller, turn: Turn = ANYBODY) -> Reply:
        """Reader 0 has nobody to repeat its request, so its batch is not kept."""
        reader, sequence, ahead = turn
        if ahead:
            raise InvalidRequest(f"buffer '{self.buffer.name}' is a queue, so it has no prefetch: open it again")

        def obstacle() -> str | None:
            self.buffer.readers.require_open(reader)
            return None if self.queue.repeat(reader, sequence) else self.buffer.why_not_sample(wanted)

        if reader and reader not in self.queue.leases and self.queue.leases:
            self.quota.check_new_reader()
        if obstacle():
            self._acknowledge(reader, sequence - 1, closing=False)
            await self.waiters.until_clear("sample", wanted, obstacle, caller)
        caller.check_room(self.buffer.reply_bytes(wanted.batch_size))
        reply = self.queue.repeat(reader, sequence) or self._take(wanted, reader, sequence)
        self.waiters.wake()
        return reply

    def close_reader(self, reader: int, sequence: int) -> None:
        self._acknowledge(reader, sequence, closing=True)
        super().close_reader(reader, sequence)

    def acknowledge_revocably(self, reader: int, sequence: int) -> None:
        if reader in self.queue.leases:
            self.journal.write_message(Kind.ACKNOWLEDGE, {"reader": reader, "sequence": sequence, "revocable": True})
            self.queue.acknowledge_revocably(reader, sequence)

    def tick(self) -> None:
        super().tick()
        for reader in self.queue.expired():
            with suppress(OutOfSpace):
                self._acknowledge(reader, 0, closing=True)
        self.queue.drop_old_revocable()
        self.quota.settle(self.buffer)

    def _store(self, chunk: Chunk, writer: int, sequence: int) -> Reply:
        if self.buffer.is_clogged:
            self._drop_stale_rows()
        return super()._store(chunk, writer, sequence)

    def _acknowledge(self, reader: int, sequence: int, *, closing: bool) -> None:
        if reader in self.queue.leases or (closing and reader in self.queue.revocable):
            self.journal.write_message(Kind.ACKNOWLEDGE, {"reader": reader, "sequence": sequence, "closing": closing})
            self.queue.acknowledge(reader, sequence, closing=closing)
            self.waiters.wake()

    def _drop_stale_rows(self) -> None:
        """By taking all the others for no reader, which leaves them at the front."""
        self._take(SampleRequest(self.buffer.size + 1, min_version=self.buffer.starved_bound), None, 0)

    def _take(self, wanted: SampleRequest, reader: int | None, sequence: int) -> Reply:
        plan = self.buffer.plan_take(wanted)
        taking = {"count": wanted.batch_size, "min_version": wanted.min_version, "reader": reader, "sequence": sequence}
        self.journal.write_message(Kind.TAKE, taking)
        self.buffer.take(plan, reader, sequence)
        if reader is not None:
            self.history.note_batch(np.concatenate([part["ids"] for part in plan.parts]))
        return joined(plan.parts)
