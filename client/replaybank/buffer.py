"""The calls on one buffer."""

from collections.abc import Iterable
from typing import Any, overload

from .batch import Batch, Updated
from .calls import BufferCalls, checked_count
from .prefetch import Batches
from .protocol.arrays import Array
from .protocol.errors import InvalidRequest
from .retry import Call, Reply
from .transport import Transport
from .writer import VectorWriter, Writer


class Buffer:
    """A handle on a name. Safe across threads, `fork` and pickling."""

    def __init__(self, transport: Transport, info: Reply) -> None:
        self._transport = transport
        self._calls = BufferCalls(info)

    @property
    def name(self) -> str:
        return self._calls.name

    def append(
        self, rows: Any, *, priorities: Any = None, stream: str | None = None, timeout: float | None = None
    ) -> Array:
        """Stores a nested dict of arrays that share a leading axis, all or nothing, and returns the rows' ids.

        With `stream` the rows are consecutive steps that continue the stream of that name.
        """
        try:
            chunk = self._calls.pack(rows, priorities, stream)
        except InvalidRequest:
            self._refresh()  # The buffer may have been replaced since we learned its schema.
            chunk = self._calls.pack(rows, priorities, stream)
        sender = self._transport.take_sender()
        reply = self._transport.call(self._calls.append(chunk, sender, timeout))
        self._transport.give_back(sender)
        return self._calls.appended(reply)

    @overload
    def writer(self) -> Writer: ...
    @overload
    def writer(self, *, num_envs: int, autoreset: Any) -> VectorWriter: ...

    def writer(self, *, num_envs: int | None = None, autoreset: Any = None) -> Writer:
        """The actor's fast path: takes one step at a time and sends them in the background.

        With `num_envs`, `autoreset` is required. "next_step" drops the filler row that follows an episode's end;
        "same_step" and "disabled" store every row.
        """
        self._refresh()
        if num_envs is not None:
            return VectorWriter(self._transport, self._calls, num_envs, autoreset)
        if autoreset is not None:
            raise InvalidRequest("autoreset needs num_envs")
        return Writer(self._transport, self._calls)

    def sample(
        self, batch_size: int, *, n_step: int = 1, gamma: float | None = None, timeout: float | None = None
    ) -> Batch:
        """Draws rows with replacement, after waiting for `min_size` of them. `gamma` adds `discounts`."""
        return self._batch(self._calls.sample(batch_size, n_step, gamma, timeout))

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        n_step: int = 1,
        gamma: float | None = None,
        timeout: float | None = None,
    ) -> Batches:
        """The learner's fast path: endless batches, `prefetch` of them requested ahead."""
        call = self._calls.sample(batch_size, n_step, gamma, timeout)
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

    def info(self, fields: Iterable[str] = ()) -> dict[str, Any]:
        """Settings, schema, size, bytes, counters, rates, who waits, and episode statistics with those of `fields`."""
        return self._transport.call(self._calls.info(fields))

    def clear(self) -> None:
        """Drops every row. Settings and schema stay."""
        self._transport.call(self._calls.clear())

    def __len__(self) -> int:
        return self._refresh()["size"]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<replaybank buffer '{self.name}' at {self._transport.url}>"

    def _refresh(self) -> Reply:
        summary = self._transport.call(self._calls.summary())
        self._calls.learn(summary)
        return summary

    def _batch(self, call: Call) -> Batch:
        return Batch(self._transport.call(call), self.update_priorities)
