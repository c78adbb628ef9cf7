"""The learner's loop: requests are sent ahead, and priority updates ride on them."""

import dataclasses
import logging
import threading
import weakref
from collections import deque
from typing import Any, Self

import numpy as np

from .batch import Batch
from .calls import BufferCalls
from .forks import restart_in_children
from .protocol.arrays import Array
from .protocol.errors import ReplayError
from .retry import Call
from .transport import Exchange, Transport

logger = logging.getLogger("replaybank")

_GOODBYE_SECONDS = 2.0


class Batches:
    """An endless iterator of `Batch`. It goes on after an error, and sends its last updates when closed or dropped."""

    def __init__(self, transport: Transport, calls: BufferCalls, call: Call, prefetch: int) -> None:
        # Batches refer to the pipeline, not to us, so leaving a `for` loop drops us even while its batch lives on.
        self._pipeline = _Pipeline(transport, calls, call, prefetch)
        weakref.finalize(self, self._pipeline.close_quietly)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._pipeline.next()

    def close(self) -> None:
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Pipeline:
    def __init__(self, transport: Transport, calls: BufferCalls, call: Call, prefetch: int) -> None:
        self._transport = transport
        self._calls = calls
        self._call = call
        self._prefetch = prefetch
        self._closed = False
        self._in_flight: deque[Exchange] = deque()
        self._start_afresh()
        restart_in_children(self)

    def _start_afresh(self) -> None:
        self._recall()
        self._updates: deque[dict[str, Array]] = deque()
        self._lock = threading.Lock()

    def next(self) -> Batch:
        with self._lock:
            if self._closed:
                raise StopIteration
            try:
                self._request(max(self._prefetch, 1))
                reply = self._in_flight[0].finish()
                self._in_flight.popleft()
                self._request(self._prefetch)
            except BaseException:
                self._updates.extendleft(reversed(self._recall()))
                raise
        return Batch(reply, self._update)

    def close(self, patience: float | None = None) -> None:
        with self._lock:
            self._closed = True
            self._updates.extendleft(reversed(self._recall()))
        self._send_updates(patience)

    def close_quietly(self) -> None:
        try:
            self.close(min(self._transport.patience, _GOODBYE_SECONDS))
        except ReplayError as error:
            logger.info("the last priority updates for buffer '%s' were not sent: %s", self._calls.name, error)

    def _update(self, ids: Array, priorities: Any) -> None:
        self._updates.append(self._calls.priority_update(ids, priorities))
        if self._closed:
            self._send_updates(None)

    def _request(self, count: int) -> None:
        while len(self._in_flight) < count:
            call = self._call
            if self._updates:
                call = dataclasses.replace(call, message={**call.message, "update": self._take_updates()})
            self._in_flight.append(Exchange(self._transport, call))
            self._in_flight[-1].start()

    def _recall(self) -> list[dict[str, Array]]:
        """Abandons the requests in flight and returns their updates, which the server may not have seen."""
        exchanges, self._in_flight = self._in_flight, deque()
        for exchange in exchanges:
            exchange.abandon()
        return [exchange.call.message["update"] for exchange in exchanges if "update" in exchange.call.message]

    def _take_updates(self) -> dict[str, Array]:
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        if len(updates) == 1:
            return updates[0]
        return {part: np.concatenate([update[part] for update in updates]) for part in ("ids", "priorities")}

    def _send_updates(self, patience: float | None) -> None:
        with self._lock:
            if self._updates:
                Exchange(self._transport, self._calls.update_priorities(self._take_updates()), patience).finish()
