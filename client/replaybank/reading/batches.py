"""The learner's loop: requests are sent ahead, and priority updates ride on them."""

import logging
import sys
import threading
import time
import weakref
from collections import deque
from typing import Any, Self

import numpy as np

from ..batch import Batch
from ..calls.call import Call, ask
from ..calls.generations import changes_of
from ..calls.rows import BufferCalls
from ..calls.senders import Sender
from ..net.driver import GOODBYE_SECONDS, Driver, Pending
from ..process.forks import restart_in_children
from ..process.interruptions import in_signal_or_exit_handler, is_held_by_this_thread
from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest, ReplayError, Timeout
from ..protocol.messages import PriorityUpdate, Rows
from .deliveries import acknowledgement, give_back, numbered
from .origin import Origin
from .prefetch import Receivers

logger = logging.getLogger("replaybank")

# A smaller batch waits in the socket's buffer and is decoded faster than a thread could hand it over.
_THREAD_BYTES = 2**22
# Nor does a thread help a learner whose own step is too short to hide anything behind.
_THREAD_STEP_SECONDS = 0.001
_RECEIVERS = 2
# Without a thread, a second reply this large stalls in its socket, and TCP takes a while to pick up speed again.
_STALLING_BYTES = 2**23
_POLL_SECONDS = 0.1


class Batches:
    """An endless iterator of `Batch`. It goes on after an error, and sends its last updates when closed or dropped.

    A queue's batch is acknowledged by asking for the next, or by a close with no exception or signal behind it.
    Otherwise it goes back.
    """

    def __init__(self, driver: Driver, calls: BufferCalls, call: Call, prefetch: int) -> None:
        # Batches refer to the pipeline, not to us, so leaving a `for` loop drops us even while its batch lives on.
        self._pipeline = _Pipeline(driver, calls, call, prefetch)
        weakref.finalize(self, self._pipeline.abort)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, self._pipeline.arguments()

    def __iter__(self) -> "Batches":
        return _QueueLoop(self) if self._pipeline.is_queue else self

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
        if kind is None:
            self._pipeline.close()
        else:
            self._pipeline.abort()


class _QueueLoop(Batches):
    """`yield from` closes its iterator when the generator is dropped, which is no sign that the batch was finished."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches  # Which would be stopped if it were dropped.
        self._pipeline = batches._pipeline

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        self._pipeline.abort()


class _Pipeline:
    def __init__(self, driver: Driver, calls: BufferCalls, call: Call, prefetch: int) -> None:
        self.call = call
        self._driver = driver
        self._calls = calls
        self._changes = changes_of(calls.name)
        self._origin = Origin(driver.transports, calls)
        self.is_queue = calls.is_queue
        self._prefetch = prefetch
        self._closed = False
        self._start_afresh()
        restart_in_children(self)
        self._changes.add_user(self)

    def arguments(self) -> tuple[Any, ...]:
        return self._driver, self._calls, self.call, self._prefetch

    def _start_afresh(self) -> None:
        self._in_flight: deque[tuple[Pending, PriorityUpdate | None]] = deque()
        self._generation: int | None = None  # Of the last batch.
        self._changes_seen = 0
        self._updates: deque[PriorityUpdate] = deque()
        self._unanswered: deque[PriorityUpdate] = deque()  # Numbered, so that sending them again does no harm.
        self._updater = Sender()
        self._learner = Sender()  # Its sequence counts the batches that the learner got.
        self._is_in_hand = False  # Whether the learner may still be working on the last of those.
        self._handled_error: BaseException | None = None  # The one that was being handled when it got that one.
        self._left_at, self._has_long_step = 0.0, True
        self._lock = threading.RLock()
        self._receivers: Receivers | None = None

    def next(self) -> Batch:
        batch = None
        try:
            with self._lock:
                batch = self._wait_for_batch()
            if batch is not None:
                return batch
        except BaseException:
            if batch is not None:  # A Ctrl-C at the last moment.
                self._recall()
                self._give_back(self._learner.sequence - 1)
            raise
        self.abort()  # For a signal handler that could only ask for it.
        raise StopIteration

    def _wait_for_batch(self) -> Batch | None:
        """None once closed."""
        self._is_in_hand = False
        asked_earlier = bool(self._in_flight)
        self._has_long_step = time.monotonic() - self._left_at >= _THREAD_STEP_SECONDS
        while not self._closed:
            received = self._learner.sequence
            try:
                if (batch := self._advance()) is not None:
                    self._handled_error, self._is_in_hand = sys.exception(), True
                    return batch
            except BaseException as error:
                self._recall(but_for_first_update=isinstance(error, InvalidRequest))  # It may be what was refused.
                self._give_back(received)
                # The timeout of a request that was sent ahead ran during the learner's own step.
                if not (asked_earlier and isinstance(error, Timeout)):
                    raise
                asked_earlier = False
        return None

    def _advance(self) -> Batch | None:
        """The next batch, if it comes within a moment."""
        if self._changes_seen != (changes := self._changes.count):
            self._drop_prefetched()
            self._changes_seen = changes
        self._request(1 if self._in_flight else max(self._prefetch, 1))
        rows = self._in_flight[0][0].wait(_POLL_SECONDS)
        if rows is None:
            return None
        batch = Batch(rows, self._update, self._origin)
        self._in_flight.popleft()
        self._learner.sequence += 1
        self._calls.note_drawn(rows)
        if self._generation != rows.reply["generation"]:
            self._begin_generation(rows.reply, batch)
        is_one_at_a_time = not self._has_long_step and rows.reply.get("body_bytes", 0) >= _STALLING_BYTES
        self._request(min(self._prefetch, 1) if is_one_at_a_time else self._prefetch)
        self._left_at = time.monotonic()
        return batch

    def _begin_generation(self, reply: Rows, batch: Batch) -> None:
        """The other requests went over other connections, so they may have been answered from the old rows."""
        if self._generation is not None:
            self._drop_prefetched()
        self._generation, self.is_queue = reply["generation"], reply.get("leased", False)
        if self._receivers is None and self._prefetch and batch.nbytes >= _THREAD_BYTES:
            self._receivers = Receivers(min(self._prefetch, _RECEIVERS))

    def _drop_prefetched(self) -> None:
        if self._recall():
            self._give_back(self._learner.sequence)

    def change(self, **options: Any) -> None:
        with self._lock:
            self._drop_prefetched()
            self.call = self.call._replace(message={**self.call.message, **options})

    def settle(self, url: str) -> None:
        """Unless it is waiting for a batch just now, in this thread or another."""
        if url != self._driver.transports[0].url or is_held_by_this_thread(self._lock):
            return
        if self._lock.acquire(timeout=_POLL_SECONDS):
            try:
                self._drop_prefetched()
                self._send_updates(None)
            finally:
                self._lock.release()

    def close(self) -> None:
        """If it raises, it may be called again."""
        self._stop(is_clean=not (self.is_queue and self._was_learner_interrupted()), retry_seconds=None)

    def abort(self) -> None:
        try:
            self._stop(is_clean=False, retry_seconds=min(self._driver.transports[0].retry_seconds, GOODBYE_SECONDS))
        except ReplayError as error:
            logger.info("the last updates for buffer '%s' were not sent: %s", self._calls.name, error)

    def _was_learner_interrupted(self) -> bool:
        """As when `close` stands in a `finally`, in a handler for SIGTERM or in `atexit`."""
        error = sys.exception()
        return (error is not None and error is not self._handled_error) or in_signal_or_exit_handler()

    def _stop(self, *, is_clean: bool, retry_seconds: float | None) -> None:
        self._closed = True  # Before the lock, which a thread that waits for a batch holds until it sees this.
        if is_held_by_this_thread(self._lock):
            return  # This is a signal handler, and the call that it has interrupted does the rest.
        with self._lock:
            self._close_learner(is_clean=is_clean)
            if self._receivers:
                self._receivers.stop()
            self._send_updates(retry_seconds)

    def _send_updates(self, retry_seconds: float | None) -> None:
        while update := self._take_updates():
            self._unanswered.appendleft(update)
            self._driver.run(self._calls.send_priorities(update), retry_seconds)
            self._unanswered.popleft()

    def _close_learner(self, *, is_clean: bool) -> None:
        had_requests, received = self._recall(), self._learner.sequence
        has_lease = self.is_queue and received > 0
        if has_lease and is_clean:
            self._is_in_hand = False
            self._driver.run(ask(acknowledgement(self._calls, self._learner, received)))
            self._learner.renew()
        elif has_lease and self._is_in_hand:
            logger.warning(
                "an unfinished batch goes back to queue '%s'; a finished one is acknowledged by asking for the next, "
                "or by leaving `with queue.batches(...)`",
                self._calls.name,
            )
            self._give_back(received - 1)
        elif has_lease or had_requests:
            self._give_back(received)

    def _give_back(self, kept: int) -> None:
        self._is_in_hand = False
        give_back(self._driver.transports[0], self._calls, self._learner, kept)

    def _update(self, ids: Array, priorities: Any) -> None:
        self._updates.append(self._calls.priority_update(ids, priorities))
        if self._closed:
            self.close()

    def _request(self, count: int) -> None:
        while len(self._in_flight) < count:
            update = self._take_updates()
            pending = self._driver.ask_ahead(
                self._calls, numbered(self.call, self._learner, len(self._in_flight), update)
            )
            if self._receivers and self._has_long_step:
                pending = self._receivers.take(pending)
            self._in_flight.append((pending, update))

    def _recall(self, *, but_for_first_update: bool = False) -> bool:
        """Abandons the requests in flight, if any, and takes back their updates, which the server may not have seen."""
        had_requests = bool(self._in_flight)
        while self._in_flight:
            pending, update = self._in_flight.pop()
            pending.abandon()
            if update and (self._in_flight or not but_for_first_update):
                self._unanswered.appendleft(update)
        return had_requests

    def _take_updates(self) -> PriorityUpdate | None:
        if self._unanswered or not self._updates:
            return self._unanswered.popleft() if self._unanswered else None
        update, *more = [self._updates.popleft() for _ in range(len(self._updates))]
        if more:
            update["ids"] = np.concatenate([update["ids"], *(later["ids"] for later in more)])
            update["priorities"] = np.concatenate([update["priorities"], *(later["priorities"] for later in more)])
        self._updater.sequence += 1
        update["order"] = self._updater.id, self._updater.sequence
        return update
