"""The learner's loop: requests are sent ahead, and priority updates ride on them."""

import dataclasses
import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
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
# A smaller batch waits in the socket's buffer and is decoded faster than a thread could hand it over.
_THREAD_BYTES = 2**22
_RECEIVERS = 2
_POLL_SECONDS = 0.1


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


class _Ahead:
    """One batch that was asked for. A large one is received and decoded by a thread, during the learner's step."""

    def __init__(self, exchange: Exchange, update: Callable[[Array, Any], None]) -> None:
        self.call = exchange.call
        self._exchange = exchange
        self._update = update
        self._outcome: queue.SimpleQueue[Batch | Exception] | None = None
        self._abandoned = False

    def start(self, jobs: "queue.SimpleQueue[_Ahead | None] | None") -> None:
        self._exchange.start()
        if jobs:
            self._outcome = queue.SimpleQueue()
            jobs.put(self)

    def batch(self) -> Batch:
        if self._outcome is None:
            return Batch(self._exchange.finish(), self._update)
        outcome = self._outcome.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def abandon(self) -> None:
        self._abandoned = True
        if self._outcome is None:
            self._exchange.abandon()

    def receive(self) -> None:
        assert self._outcome is not None
        try:
            while not self._abandoned:
                if (reply := self._exchange.poll(_POLL_SECONDS, connect=True)) is not None:
                    return self._outcome.put(Batch(reply, self._update))
            self._exchange.abandon()
        except Exception as error:
            self._outcome.put(error)


def _receive(jobs: "queue.SimpleQueue[_Ahead | None]") -> None:
    while job := jobs.get():
        job.receive()
        del job  # Or it would keep its batch until the next one is asked for.
    jobs.put(None)


class _Pipeline:
    def __init__(self, transport: Transport, calls: BufferCalls, call: Call, prefetch: int) -> None:
        self._transport = transport
        self._calls = calls
        self._call = call
        self._prefetch = prefetch
        self._closed = False
        self._in_flight: deque[_Ahead] = deque()
        self._start_afresh()
        restart_in_children(self)

    def _start_afresh(self) -> None:
        self._recall()
        self._updates: deque[dict[str, Array]] = deque()
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[_Ahead | None] | None = None

    def next(self) -> Batch:
        with self._lock:
            if self._closed:
                raise StopIteration
            try:
                self._request(max(self._prefetch, 1))
                batch = self._in_flight[0].batch()
                self._in_flight.popleft()
                if self._jobs is None and self._prefetch and batch.nbytes >= _THREAD_BYTES:
                    self._start_receivers()
                self._request(self._prefetch)
            except BaseException:
                self._updates.extendleft(reversed(self._recall()))
                raise
        return batch

    def close(self, patience: float | None = None) -> None:
        with self._lock:
            self._closed = True
            self._updates.extendleft(reversed(self._recall()))
            if self._jobs:
                self._jobs.put(None)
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
            self._in_flight.append(_Ahead(Exchange(self._transport, call), self._update))
            self._in_flight[-1].start(self._jobs)

    def _start_receivers(self) -> None:
        self._jobs = queue.SimpleQueue()
        for _ in range(min(self._prefetch, _RECEIVERS)):
            threading.Thread(target=_receive, args=(self._jobs,), name="replaybank-prefetch", daemon=True).start()

    def _recall(self) -> list[dict[str, Array]]:
        """Abandons the requests in flight and returns their updates, which the server may not have seen."""
        recalled, self._in_flight = self._in_flight, deque()
        for ahead in recalled:
            ahead.abandon()
        return [ahead.call.message["update"] for ahead in recalled if "update" in ahead.call.message]

    def _take_updates(self) -> dict[str, Array]:
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        if len(updates) == 1:
            return updates[0]
        return {part: np.concatenate([update[part] for update in updates]) for part in ("ids", "priorities")}

    def _send_updates(self, patience: float | None) -> None:
        with self._lock:
            if self._updates:
                Exchange(self._transport, self._calls.update_priorities(self._take_updates()), patience).finish()
