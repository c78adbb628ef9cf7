"""The calls on one buffer."""

from typing import Any

from .batch import Batch, Updated
from .calls import BufferCalls, checked_count
from .prefetch import Batches
from .protocol.arrays import Array
from .protocol.errors import InvalidRequest
from .retry import Call, Reply
from .transport import Transport
from .writer import Writer


class Buffer:
    """A handle on a name. Safe across threads, `fork` and pickling."""

    def __init__(self, transport: Transport, info: Reply) -> None:
        self._transport = transport
        self._calls = BufferCalls(info)

    @property
    def name(self) -> str:
        return self._calls.name

    def append(self, rows: Any, *, priorities: Any = None, timeout: float | None = None) -> Array:
        """Stores a nested dict of arrays that share a leading axis, all or nothing, and returns the rows' ids."""
        try:
            chunk = self._calls.pack(rows, priorities)
        except InvalidRequest:
            self.info()  # The buffer may have been replaced since we learned its schema.
            chunk = self._calls.pack(rows, priorities)
        sender = self._transport.take_sender()
        reply = self._transport.call(self._calls.append(chunk, sender, timeout))
        self._transport.give_back(sender)
        return self._calls.appended(reply)

    def writer(self) -> Writer:
        """The actor's fast path: takes one step at a time and sends them in the background."""
        self.info()
        return Writer(self._transport, self._calls)

    def sample(self, batch_size: int, *, timeout: float | None = None) -> Batch:
        """Draws rows with replacement, after waiting for `min_size` of them."""
        return self._batch(self._calls.sample(batch_size, timeout))

    def batches(self, batch_size: int, *, prefetch: int = 2, timeout: float | None = None) -> Batches:
        """The learner's fast path: endless batches, `prefetch` of them requested ahead."""
        call = self._calls.sample(batch_size, timeout)
        return Batches(self._transport, self._calls, call, checked_count(prefetch, "prefetch", least=0))

    def update_priorities(self, ids: Any, priorities: Any) -> Updated:
        """For a repeated id the last value wins. Rows that are gone count as stale."""
        reply = self._transport.call(self._calls.update_priorities(self._calls.priority_update(ids, priorities)))
        return Updated(reply["applied"], reply["stale"])

    def get(self, ids: Any) -> Batch:
        """Rows by id. Raises NotFound if one is gone."""
        return self._batch(self._calls.get(ids))

    def at(self, positions: Any) -> Batch:
        """Rows by position, from a list or a slice. The oldest row is 0 and the newest -1."""
        return self._batch(self._calls.at(positions))

    def info(self) -> dict[str, Any]:
        """Settings, schema, size, bytes, counters, rates and who waits, as plain data."""
        info = self._transport.call(self._calls.info())
        self._calls.learn(info)
        return info

    def clear(self) -> None:
        """Drops every row. Settings and schema stay."""
        self._transport.call(self._calls.clear())

    def __len__(self) -> int:
        return self._transport.call(self._calls.info())["size"]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<replaybank buffer '{self.name}' at {self._transport.url}>"

    def _batch(self, call: Call) -> Batch:
        return Batch(self._transport.call(call), self.update_priorities)
