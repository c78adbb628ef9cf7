"""Batches that were asked for ahead. A large one is received and decoded by a thread, during the learner's step."""

import queue
import threading

from ..net.driver import Pending
from ..protocol.rows.replies import Decoded

_POLL_SECONDS = 0.1


class InThread:
    """A pending batch that one of the `Receivers` works on."""

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self._outcome: queue.SimpleQueue[Decoded | Exception] = queue.SimpleQueue()
        self._abandoned = False

    def wait(self, timeout: float) -> Decoded | None:
        try:
            outcome = self._outcome.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def abandon(self) -> None:
        self._abandoned = True

    def receive(self) -> None:
        try:
            while not self._abandoned:
                if rows := self._pending.wait(_POLL_SECONDS):
                    return self._outcome.put(rows)
        except Exception as error:
            self._outcome.put(error)
        self._pending.abandon()


class Receivers:
    def __init__(self, count: int) -> None:
        self._jobs: queue.SimpleQueue[InThread | None] = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._receive, name="replaybank-prefetch", daemon=True).start()

    def take(self, pending: Pending) -> InThread:
        self._jobs.put(job := InThread(pending))
        return job

    def stop(self) -> None:
        self._jobs.put(None)

    def _receive(self) -> None:
        while job := self._jobs.get():
            job.receive()
            del job  # Or it would keep its batch until the next one is asked for.
        self.stop()
