"""The way of a writer's rows to the server."""

import atexit
import logging
import math
import os
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from ..calls.generations import changes_of
from ..calls.rows import BufferCalls
from ..calls.senders import Senders
from ..net.transport import Exchange, Transport
from ..process.forks import restart_in_children
from ..process.interruptions import is_held_by_this_thread
from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest, ReplayError, Timeout, Unavailable
from ..protocol.messages import Append
from ..protocol.rows.chunk import Chunk
from .backlog import BACKLOG_BYTES, Backlog, PendingAppend

logger = logging.getLogger("replaybank")

_LINGER_SECONDS = 0.04
_POLL_SECONDS = 0.001
_IDLE_SECONDS = 1.0
_EXIT_SECONDS = 5.0
_SETTLE_SECONDS = 2.0
_FRESH_STREAM_BIT = 32

_writers = Senders()  # Their sequence numbers count rows.


class Outbox:
    """Sends appends in order, one at a time, and keeps each until it is acknowledged.

    The actor drives the sending, without blocking, because a thread beside a busy actor can go for seconds without
    the GIL. A thread serves only an idle or disconnected writer. It is no daemon, so rows that are still here when
    the program ends are sent.
    """

    def __init__(self, transport: Transport, calls: BufferCalls, rows_at_once: int) -> None:
        self._transport = transport
        self._calls = calls
        self._sender = _writers.take()
        self._is_retired = False
        self._owner = os.getpid()  # A forked child has a copy of the rows, which are not its to send.
        self.backlog = Backlog(calls.summary, rows_at_once, self._sender.sequence)
        # Both locks are re-entrant, so that a signal handler can tell that it has interrupted their holder.
        self.filling = threading.RLock()  # Guards the backlog.
        self._sending = threading.RLock()  # Guards the exchange, and is taken first.
        self._exchange: Exchange | None = None
        self._stream_offset = 0  # Moves the rows that follow a dropped append to new streams.
        self._sent_aside = 0  # The rows up to here are stored, though they may still be in the backlog.
        self._acknowledged_at = 0.0
        self._refusal: ReplayError | None = None
        self._is_served = False
        self.due = 0.0  # When `nudge` next has work.
        self.blocked = False  # Whether `make_room` must come before the next rows.
        self._changes = changes_of(calls.name)
        self._changes.add_user(self)

    def attend(self) -> None:
        """Call when `backlog.put` says so, with `filling` held."""
        if len(self.backlog.open) == 1:
            self.backlog.opened_at = time.monotonic()
        self._keep_serving()
        if self.backlog.is_full:
            self._seal()

    def end_streams(self, keys: Array) -> None:
        with self.filling:
            self.backlog.end_streams(keys)
            if self.backlog.has_unsealed:
                self._keep_serving()

    def nudge(self) -> None:
        """Moves what can move without waiting."""
        if _exit.has_begun:
            self.flush(_EXIT_SECONDS)
        elif not self._try_to_send(connect=False):
            self.due = time.monotonic() + 5 * _POLL_SECONDS
            time.sleep(1e-4)  # The thread has work that only it may do, and needs the GIL for it.

    def make_room(self) -> None:
        """Waits while the backlog is full. Asks again for rows that were refused, and raises if they still are."""
        if not self._is_interrupting():
            self._drain(0 if self._refusal else BACKLOG_BYTES - 1, math.inf)

    def flush(self, timeout: float) -> None:
        if self._is_interrupting():
            self._send_aside(timeout)
            return
        with self.filling:
            self._seal()
        self._drain(0, timeout)

    def flush_while_it_moves(self) -> None:
        """For a writer that nobody will close. It gives up once the server has taken nothing for a while."""
        while True:
            acknowledged_at = self._acknowledged_at
            try:
                return self.flush(_EXIT_SECONDS)
            except ReplayError as error:
                if not isinstance(error, Timeout) or acknowledged_at == self._acknowledged_at:
                    return logger.warning("%s", error)

    def settle(self, url: str) -> None:
        """Rows that the server holds back, as a full queue does, stay here. A refusal is kept for the actor."""
        if url != self._transport.url or self._owner != os.getpid() or self._is_interrupting():
            return
        with self.filling:
            self._seal()
            last = self.backlog.rows_so_far
        deadline = time.monotonic() + _SETTLE_SECONDS
        while self._refusal is None and self._lacks_rows_up_to(last):
            if time.monotonic() > max(deadline, self._acknowledged_at + _SETTLE_SECONDS):
                return
            self._try_to_send(connect=True)
            time.sleep(_POLL_SECONDS)

    def retire(self) -> None:
        """Once no more rows will come. The next writer takes our number, so that the server has fewer to remember."""
        if self._is_interrupting():
            return
        with self.filling:
            if not (self._is_retired or self.backlog.sealed or self.backlog.has_unsealed):
                self._is_retired, self._sender.sequence = True, self.backlog.rows_so_far
                _writers.idle.append(self._sender)

    def _lacks_rows_up_to(self, last: int) -> bool:
        with self.filling:
            return bool(self.backlog.sealed) and self.backlog.sealed[0].rows_so_far <= last

    def _is_interrupting(self) -> bool:
        return is_held_by_this_thread(self.filling) or is_held_by_this_thread(self._sending)

    def _send_aside(self, timeout: float) -> None:
        """Sends every row and leaves the backlog and the exchange as the interrupted call has them."""
        deadline = time.monotonic() + timeout
        with self.filling:
            appends = [pending for pending in self.backlog.pending_appends() if not self._is_stored(pending)]
        for pending in appends:
            exchange = self._exchange_for(pending)
            try:
                while exchange.poll(min(_LINGER_SECONDS, timeout), connect=True) is None:
                    if time.monotonic() >= deadline:
                        raise _too_slow(timeout)
            except ReplayError as error:
                if len(pending.chunk):
                    raise type(error)(self._describe_unsent(error), error.status) from None
            finally:
                exchange.abandon()
            self._sent_aside = pending.rows_so_far

    def _is_stored(self, pending: PendingAppend) -> bool:
        return len(pending.chunk) > 0 and pending.rows_so_far <= self._sent_aside

    def _seal(self) -> None:
        self.backlog.seal()
        self.due = 0.0
        self.blocked |= self.backlog.sealed_bytes >= BACKLOG_BYTES

    def _drain(self, keep_bytes: int, timeout: float) -> None:
        backlog, deadline = self.backlog, time.monotonic() + timeout
        with self.filling:
            refusal, self._refusal = self._refusal, None
            if backlog.sealed:
                self._keep_serving()
        if isinstance(refusal, InvalidRequest):
            raise refusal
        try:
            while backlog.sealed_bytes > keep_bytes:
                with self._sending:
                    self._advance(min(_LINGER_SECONDS, timeout), connect=True)
                if backlog.sealed_bytes > keep_bytes and time.monotonic() >= deadline:
                    if self._count_unsent():
                        raise _too_slow(timeout)
                    break
        except InvalidRequest:
            self._refusal = None
            raise
        except ReplayError as error:
            raise type(error)(self._describe_unsent(error), error.status) from None
        self.blocked = False

    def _count_unsent(self) -> int:
        with self.filling:
            return sum(len(pending.chunk) for pending in self.backlog.pending_appends() if not self._is_stored(pending))

    def _describe_unsent(self, reason: object) -> str:
        return f"{self._count_unsent()} rows for buffer '{self._calls.name}' are not sent: {reason}"

    def _try_to_send(self, *, connect: bool) -> bool:
        """Returns False if someone else is sending, or a connection has to be opened first."""
        if is_held_by_this_thread(self._sending):
            return False
        try:
            if not self._sending.acquire(blocking=False):
                return False
            if self._refusal is None:
                self._advance(0.0, connect=connect)
            return not (self._exchange and self._exchange.wants_connection)
        except ReplayError:
            return True  # An outage is ridden out, and a refusal is kept for the actor's next call.
        finally:
            try:  # noqa: SIM105  A Ctrl-C can come at any call before this one, and would leave the lock held.
                self._sending.release()
            except RuntimeError:
                pass

    def _advance(self, timeout: float, *, connect: bool) -> None:
        while exchange := self._exchange or self._begin():
            self.due, pending = time.monotonic() + _POLL_SECONDS, self.backlog.sealed[0]
            reply: Any = {}
            try:
                if not self._is_stored(pending):
                    reply = exchange.poll(timeout, connect=connect)
            except ReplayError as error:
                if len(pending.chunk):  # Without word of a stream's end, the server goes by its silence.
                    raise self._note_failure(error, pending) from None
            if reply is None:
                return
            self._calls.note_appended(reply)
            self._acknowledged_at, timeout = time.monotonic(), 0.0
            self._finish_append()

    def _note_failure(self, error: ReplayError, pending: PendingAppend) -> ReplayError:
        if isinstance(error, InvalidRequest):  # Asking again cannot help, and would hold up all later rows.
            refused = f"the server refused {len(pending.chunk)} rows for buffer '{self._calls.name}'"
            error = InvalidRequest(f"{refused}, which are dropped: {error}")
            self._stream_offset += 1 << _FRESH_STREAM_BIT
            self._finish_append()
        if not isinstance(error, Unavailable):
            self._refusal, self.blocked = error, True
        return error

    def _finish_append(self) -> None:
        with self.filling:
            exchange, self._exchange = self._exchange, None
            self.backlog.drop_oldest()
        if exchange:
            exchange.abandon()

    def _begin(self) -> Exchange | None:
        backlog = self.backlog
        with self.filling:
            now = time.monotonic()
            if not backlog.sealed and now >= backlog.opened_at + _LINGER_SECONDS:
                self._seal()
            if not backlog.sealed:
                self.due = (backlog.opened_at if backlog.has_unsealed else now) + _LINGER_SECONDS
                return None
        self._exchange = self._exchange_for(backlog.sealed[0])
        return self._exchange

    def _exchange_for(self, pending: PendingAppend) -> Exchange:
        chunk, rows_so_far, ended, _ = pending
        if self._stream_offset:
            chunk = Chunk(chunk.schema, chunk.rows.copy(), chunk.blocks)
            chunk.streams[:] ^= self._stream_offset
        message = Append(writer=self._sender.id, sequence=rows_so_far, counts_rows=True)
        if ended is not None:
            message["ended"] = ended ^ self._stream_offset
        if len(chunk):
            return Exchange(self._transport, self._calls.append_call(chunk, message, math.inf))
        return Exchange(self._transport, self._calls.append_call(chunk, message, None), 0.0)

    def _keep_serving(self) -> None:
        if _exit.has_begun:
            self.due = 0.0
        elif not self._is_served:
            _exit.outboxes.add(self)
            with suppress(RuntimeError):  # From Python 3.12 on, an exit handler can start no thread.
                threading.Thread(target=self._serve, name="replaybank-writer", daemon=False).start()
            self._is_served = True

    def _serve(self) -> None:
        backlog = self.backlog
        busy_at = wanted_at = time.monotonic()
        while True:
            flowing = backlog.sealed and time.monotonic() < max(self._acknowledged_at, backlog.opened_at) + 0.1
            time.sleep(2 * _POLL_SECONDS if flowing else _LINGER_SECONDS / 2)
            self._try_to_send(connect=True)
            now, exiting = time.monotonic(), not threading.main_thread().is_alive()
            wanted_at = max(wanted_at, self._acknowledged_at) if exiting else now
            with self.filling:
                if backlog.has_unsealed or backlog.sealed or self._refusal:
                    busy_at = now
                    reason = self._refusal or ("the program has ended" if now > wanted_at + _EXIT_SECONDS else None)
                    if reason:
                        self._stop_serving()
                        break
                elif exiting or now > busy_at + _IDLE_SECONDS:
                    return self._stop_serving()
        logger.warning("%s", reason if isinstance(reason, InvalidRequest) else self._describe_unsent(reason))

    def _stop_serving(self) -> None:
        self._is_served = False
        _exit.outboxes.discard(self)


def _too_slow(timeout: float) -> Timeout:
    return Timeout(f"the server did not take them within {timeout:g} s")


class _Exit:
    """Python joins its threads before it runs the exit handlers, so rows that one of those adds have no thread."""

    def __init__(self) -> None:
        self.has_begun = False
        self.outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()  # Those whose thread has not finished.
        atexit.register(self._flush)
        restart_in_children(self)

    def _start_afresh(self) -> None:
        self.outboxes = weakref.WeakSet()

    def _flush(self) -> None:
        self.has_begun = True
        for outbox in list(self.outboxes):
            outbox.flush_while_it_moves()


_exit = _Exit()
