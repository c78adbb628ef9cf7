"""A buffer as a service: waiting, repeated requests and the memory budget."""

import time
from collections import deque

from replaybank.protocol.arrays import Array
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.errors import Conflict, InvalidRequest, OutOfSpace
from replaybank.protocol.limits import format_size
from replaybank.protocol.schema import Schema

from .core.buffer import Buffer, Wanted
from .core.memory import Budget
from .core.reading import Reply
from .core.settings import Settings
from .core.store import Store, bytes_per_row, slot_count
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
        self._claimed = 0
        self._receipts = Receipts()
        self._history = deque([(time.monotonic(), dict(buffer.counters))], maxlen=_RATE_SECONDS)

    def lay_out(self, schema: Schema | None) -> None:
        """Takes the memory of a full buffer from the budget, so that a lack of it shows now and not in hours."""
        buffer, settings = self.buffer, self.buffer.settings
        size = slot_count(settings, schema) * bytes_per_row(settings, schema)
        if settings.max_bytes and (schema is None or schema.groups):
            size = settings.max_bytes
        self._budget.check(self.holder, size)
        if schema:
            buffer.store = Store(settings, schema, buffer.base, self._budget.limit)
        self._budget.assign(self.holder, size)
        self._claimed = size

    def resume(self, settings: Settings, schema: Schema | None) -> None:
        buffer = self.buffer
        buffer.settings.require_same_layout(settings, buffer.name)
        if schema and buffer.schema is None:
            self.lay_out(schema)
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
            if buffer.store is None:
                self.lay_out(chunk.schema)
            self._check_blocks(chunk)
            buffer.append(chunk)
            self._account_for_blocks()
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
        self._account_for_blocks()
        self.waiters.wake()

    def tick(self) -> None:
        self._history.append((time.monotonic(), dict(self.buffer.counters)))

    def describe(self) -> Reply:
        since, earlier = self._history[0]
        seconds = max(time.monotonic() - since, 1e-3)
        rates = {name: (count - earlier[name]) / seconds for name, count in self.buffer.counters.items()}
        return {**self.buffer.describe(), "rates": rates, "waiting": self.waiters.describe()}

    def _check_blocks(self, chunk: Chunk) -> None:
        """How well frames compress shows only as they come, so their memory is checked append by append."""
        store, max_bytes = self.buffer.store, self.buffer.settings.max_bytes
        if not chunk.sheets or store is None:
            return
        incoming = sum(pool.most_bytes_for(sheet) for pool, sheet in zip(store.pools, chunk.sheets, strict=True))
        blocks = incoming + sum(pool.used_bytes for pool in store.pools)
        if max_bytes is None:
            self._budget.check(self.holder, self._claimed + blocks)
        elif (largest := max(sheet.entries["size"].max(initial=0) for sheet in chunk.sheets)) > max_bytes:
            raise InvalidRequest(f"a value of {format_size(largest)} is over {self.holder}'s max_bytes")
        if blocks > store.pool_limit:
            raise OutOfSpace(f"{self.holder} has no room for {format_size(incoming)} at once: send fewer rows")

    def _account_for_blocks(self) -> None:
        store = self.buffer.store
        if store and store.pools and self.buffer.settings.max_bytes is None:
            self._budget.assign(self.holder, self._claimed + sum(pool.resident_bytes for pool in store.pools))
