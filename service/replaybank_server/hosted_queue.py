"""A queue as a service: its readers, and their acknowledgements."""

from contextlib import suppress

import numpy as np

from replaybank.protocol.errors import OutOfSpace

from .core.buffer import Wanted
from .core.queue import Queue, joined
from .core.reading import Reply
from .hosted import Hosted
from .persistence.records import Kind
from .waiters import Caller


class HostedQueue(Hosted):
    @property
    def queue(self) -> Queue:
        assert self.buffer.queue is not None
        return self.buffer.queue

    async def take(self, wanted: Wanted, reader: int, sequence: int, caller: Caller) -> Reply:
        """Reader 0 has nobody to repeat its request, so its batch is not kept."""

        def obstacle() -> str | None:
            if self.queue.repeat(reader, sequence):
                return None
            reason = self.buffer.why_not_sample(wanted)
            if reason and self.buffer.end - self.buffer.head >= self.buffer.settings.capacity:
                self._take(wanted, None, 0)  # Old rows fill the queue, and keep out the new ones that we wait for.
            return reason

        if reader and reader not in self.queue.leases and self.queue.leases:
            self.quota.check_new_reader()
        if obstacle():
            self.acknowledge(reader, sequence - 1, closing=False)
            await self.waiters.until_clear("sample", wanted, obstacle, caller)
        caller.check_room(self.buffer.reply_bytes(wanted.batch_size))
        reply = self.queue.repeat(reader, sequence) or self._take(wanted, reader, sequence)
        self.waiters.wake()
        return reply

    def acknowledge(self, reader: int, sequence: int, *, closing: bool) -> None:
        if reader in self.queue.leases:
            self.journal.write_message(Kind.ACKNOWLEDGE, {"reader": reader, "sequence": sequence, "closing": closing})
            self.queue.acknowledge(reader, sequence, closing=closing)
            self.waiters.wake()

    def tick(self) -> None:
        super().tick()
        for reader in self.queue.expired():
            with suppress(OutOfSpace):
                self.acknowledge(reader, 0, closing=True)
        self.quota.settle(self.buffer)

    def _take(self, wanted: Wanted, reader: int | None, sequence: int) -> Reply:
        if reader is None:  # All the rows that are new enough.
            wanted = wanted._replace(batch_size=self.buffer.size + 1)
        plan = self.buffer.plan_take(wanted)
        taking = {"count": wanted.batch_size, "min_version": wanted.min_version, "reader": reader, "sequence": sequence}
        self.journal.write_message(Kind.TAKE, taking)
        self.buffer.take(plan, reader, sequence)
        if reader is not None:
            self.history.note_batch(np.concatenate([part["ids"] for part in plan.parts]))
        return joined(plan.parts)
