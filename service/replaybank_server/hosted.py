"""A buffer as a service: waiting, repeated requests and the memory budget."""

import time
from collections import deque

from replaybank.protocol.arrays import Array
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.errors import Conflict
from replaybank.protocol.schema import Schema

from .core.buffer import Buffer, Wanted
from .core.memory import Budget
from .core.reading import Reply
from .core.settings import Settings
from .core.store import Store, bytes_per_row
from .receipts import Receipts
from .waiters import Caller, Waiters

_RATE_SECONDS = 5


class Hosted:
    def __init__(self, buffer: Buffer, budget: Budget, nonce: str | None) -> None:
        self.buffer = buffer
        self.nonce = nonce  # Of the request that made it.
        self.holder = f"buffer '{buffer.name}'"
        self.waiters = Waiters(self.holder)
        self._budget = budget
        self._receipts = Receipts()
        self._history = deque([(time.monotonic(), dict(buffer.counters))], maxlen=_RATE_SECONDS)

    def claim_memory(self, schema: Schema | None) -> None:
        """Takes the memory of a full buffer from the budget, so that a lack of it shows now and not in hours."""
        settings = self.buffer.settings
        size = settings.capacity * bytes_per_row(settings, schema)
        self._budget.check(self.holder, size)
        if schema:
            self.buffer.store = Store(settings, schema)
        self._budget.assign(self.holder, size)

    def resume(self, settings: Settings, schema: Schema | None) -> None:
        buffer = self.buffer
        buffer.settings.require_same_layout(settings, buffer.name)
        if schema and buffer.schema is None:
            self.claim_memory(schema)
        elif schema and buffer.schema and schema.fields != buffer.schema.fields:
            stored, asked = buffer.schema.describe(), schema.describe()
            name = next(name for name in stored | asked if schema.fields.get(name) != buffer.schema.fields.get(name))
            raise Conflict(f"{self.holder} has field '{name}' as {stored.get(name)}, not {asked.get(name)}")
        buffer.retune(settings)
        self.waiters.wake()

    async def append(self, chunk: Chunk, writer: int, sequence: int, caller: Caller) -> Reply:
        """`writer` is 0 for an append that is never repeated."""
        buffer = self.buffer
        if writer and (receipt := self._receipts.find(writer, sequence)):
            return {"first_id": buffer.base + receipt.first, "count": receipt.rows}
        first = buffer.end
        if len(chunk):
            chunk = buffer.prepare(chunk)
            if buffer.schema is None:
                self.claim_memory(chunk.schema)
            buffer.append(chunk)
            if writer:
                self._receipts.record(writer, sequence, first, len(chunk))
            self.waiters.wake()
        return {"first_id": buffer.base + first, "count": len(chunk)}

    async def sample(self, wanted: Wanted, caller: Caller) -> Reply:
        await self.waiters.until_clear("sample", wanted, lambda: self.buffer.why_not_sample(wanted), caller)
        return self.buffer.sample(wanted)

    def update_priorities(self, ids: Array, priorities: Array) -> Reply:
        reply = self.buffer.update_priorities(ids, priorities)
        self.waiters.wake()
        return reply

    def clear(self) -> None:
        self.buffer.clear()
        self.waiters.wake()

    def tick(self) -> None:
        self._history.append((time.monotonic(), dict(self.buffer.counters)))

    def describe(self) -> Reply:
        since, earlier = self._history[0]
        seconds = max(time.monotonic() - since, 1e-3)
        rates = {name: (count - earlier[name]) / seconds for name, count in self.buffer.counters.items()}
        return {**self.buffer.describe(), "rates": rates, "waiting": self.waiters.describe()}
