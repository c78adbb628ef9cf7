"""The learner's loop: requests are sent ahead, and priority updates ride on them."""

import logging
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .batch import Batch
from .calls.rows import BufferCalls, PriorityUpdate, Sender
from .calls.sampling import Reader, Sampler
from .driver import GOODBYE_SECONDS, Driver, Running
from .forks import restart_in_children
from .protocol.arrays import Array
from .protocol.errors import InvalidRequest, ReplayError, Timeout
from .retry import Call, Reply

logger = logging.getLogger("replaybank")

# A smaller batch waits in the socket's buffer and is decoded faster than a thread could hand it over.
_THREAD_BYTES = 2**22
# Nor does a thread help a learner whose own step is too short to hide anything behind.
_THREAD_STEP_SECONDS = 0.001
_RECEIVERS = 2
_POLL_SECONDS = 0.1


class Batches:
    """An endless iterator of `Batch`. It goes on after an error, and sends its last updates when closed or dropped."""

    def __init__(self, driver: Driver, calls: BufferCalls, sampler: Sampler, call: Call, prefetch: int) -> None:
        # Batches refer to the pipeline, not to us, so leaving a `for` loop drops us even while its batch lives on.
        self._pipeline = _Pipeline(driver, calls, Reader(calls) if calls.kind == "queue" else sampler, call, prefetch)
        weakref.finalize(self, self._pipeline.close_quietly)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._pipeline.next()

    @property
    def min_version(self) -> int | None:
        """May be raised between batches. Batches that were requested under another bound are dropped."""
        return self._pipeline.call.message.get("min_version")

    @min_version.setter
    def min_version(self, version: int | None) -> None:
        if version != self.min_version:
            self._pipeline.change(min_version=version)

    def close(self) -> None:
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._pipeline.close_quietly() if kind else self._pipeline.close()


class _Ahead:
    """One batch that was asked for. A large one is received and decoded by a thread, during the learner's step."""

    def __init__(self, running: Running[Reply], update: PriorityUpdate | None, make: Callable[[Reply], Batch]) -> None:
        self.update = update
        self._running = running
        self._make = make
        self._outcome: queue.SimpleQueue[Batch | Exception] | None = None
        self._abandoned = False

    def hand_to(self, jobs: "queue.SimpleQueue[_Ahead | None]") -> None:
        self._outcome = queue.SimpleQueue()
        jobs.put(self)

    def batch(self) -> Batch | None:
        """None if it has not come within a moment."""
        if self._outcome is None:
            return self._poll()
        try:
            outcome = self._outcome.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def abandon(self) -> None:
        self._abandoned = True
        if self._outcome is None:
            self._running.abandon()

    def receive(self) -> None:
        assert self._outcome is not None
        try:
            while not self._abandoned:
                if (batch := self._poll()) is not None:
                    return self._outcome.put(batch)
        except Exception as error:
            self._outcome.put(error)
        self._running.abandon()

    def _poll(self) -> Batch | None:
        if not self._running.done:
            self._running.advance(_POLL_SECONDS)
        return self._make(self._running.finish()) if self._running.done else None


def _receive(jobs: "queue.SimpleQueue[_Ahead | None]") -> None:
    while job := jobs.get():
        job.receive()
        del job  # Or it would keep its batch until the next one is asked for.
    jobs.put(None)


class _Pipeline:
    def __init__(self, driver: Driver, calls: BufferCalls, source: Sampler | Reader, call: Call, prefetch: int) -> None:
        self.call = call
        self._driver = driver
        self._calls = calls
        self._source = source
        self._prefetch = prefetch
        self._closed = False
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a pickled batch, whose updates are then sent one by one."""
        return _Pipeline, (self._driver, self._calls, Sampler(self._calls), self.call, 0), {"_closed": True}

    def _start_afresh(self) -> None:
        self._in_flight: deque[_Ahead] = deque()
        self._updates: deque[PriorityUpdate] = deque()
        self._unanswered: deque[PriorityUpdate] = deque()  # Numbered, so that sending them again does no harm.
        self._sender = Sender()
        self._left_at, self._has_long_step = 0.0, True
        self._lock = threading.RLock()
        self._jobs: queue.SimpleQueue[_Ahead | None] | None = None

    def next(self) -> Batch:
        with self._lock:
            asked_earlier = bool(self._in_flight)
            self._has_long_step = time.monotonic() - self._left_at >= _THREAD_STEP_SECONDS
            while not self._closed:
                try:
                    if (batch := self._advance()) is not None:
                        return batch
                except BaseException as error:
                    if isinstance(error, InvalidRequest) and self._in_flight:
                        self._in_flight[0].update = None  # It may be what was refused.
                    self._recall()
                    # The timeout of a request that was sent ahead ran during the learner's own step.
                    if not (asked_earlier and isinstance(error, Timeout)):
                        raise
                    asked_earlier = False
        raise StopIteration

    def _advance(self) -> Batch | None:
        self._request(max(self._prefetch, 1))
        batch = self._in_flight[0].batch()
        if batch is not None:
            self._in_flight.popleft()
            if self._jobs is None and self._prefetch and batch.nbytes >= _THREAD_BYTES:
                self._start_receivers()
            self._request(self._prefetch)
            self._left_at = time.monotonic()
        return batch

    def change(self, **options: Any) -> None:
        with self._lock:
            self._recall()
            self.call = Call("POST", self.call.path, self.call.message | options, self.call.wait)

    def close(self, patience: float | None = None) -> None:
        """If it raises, it may be called again."""
        self._closed = True  # Before the lock, which a thread that waits for a batch holds until it sees this.
        with self._lock:
            self._recall()
            if self._jobs:
                self._jobs.put(None)
            while update := self._take_updates():
                self._unanswered.appendleft(update)
                self._driver.run(self._calls.send_priorities(update), patience)
                self._unanswered.popleft()
            if isinstance(self._source, Reader):
                self._driver.run(self._source.close(), patience)
                self._source = Sampler(self._calls)

    def close_quietly(self) -> None:
        try:
            self.close(min(self._driver.transports[0].patience, GOODBYE_SECONDS))
        except ReplayError as error:
            logger.info("the last updates for buffer '%s' were not sent: %s", self._calls.name, error)

    def _batch(self, reply: Reply) -> Batch:
        return Batch(reply, self._update)

    def _update(self, ids: Array, priorities: Any) -> None:
        self._updates.append(self._calls.priority_update(ids, priorities))
        if self._closed:
            self.close()

    def _request(self, count: int) -> None:
        while len(self._in_flight) < count:
            update = self._take_updates()
            ahead = _Ahead(Running(self._driver, self._source.sample(self.call, update)), update, self._batch)
            self._in_flight.append(ahead)
            if self._jobs and self._has_long_step:
                ahead.hand_to(self._jobs)

    def _start_receivers(self) -> None:
        self._jobs = queue.SimpleQueue()
        for _ in range(min(self._prefetch, _RECEIVERS)):
            threading.Thread(target=_receive, args=(self._jobs,), name="replaybank-prefetch", daemon=True).start()

    def _recall(self) -> None:
        """Abandons the requests in flight and takes back their updates, which the server may not have seen."""
        while self._in_flight:
            ahead = self._in_flight.pop()
            ahead.abandon()
            if ahead.update:
                self._unanswered.appendleft(ahead.update)

    def _take_updates(self) -> PriorityUpdate | None:
        if self._unanswered or not self._updates:
            return self._unanswered.popleft() if self._unanswered else None
        update, *more = [self._updates.popleft() for _ in range(len(self._updates))]
        if more:
            update = {part: np.concatenate([update[part], *(later[part] for later in more)]) for part in update}
        self._sender.sequence += 1
        update["order"] = self._sender.id, self._sender.sequence
        return update
