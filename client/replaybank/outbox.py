"""A writer's unsent rows, and their way to the server."""

import logging
import math
import threading
import time
from collections import deque

import numpy as np

from .calls.rows import BufferCalls, Sender
from .protocol.chunk import Chunk
from .protocol.errors import InvalidRequest, ReplayError, Timeout, Unavailable
from .protocol.limits import format_size
from .protocol.packer import Packer
from .retry import Reply
from .transport import Exchange, Transport

logger = logging.getLogger("replaybank")

BACKLOG_BYTES = 2**25
_CHUNK_BYTES = 2**19
_LINGER_SECONDS = 0.04
_POLL_SECONDS = 0.001
_IDLE_SECONDS = 1.0
_EXIT_SECONDS = 5.0
_FRESH_STREAM_BIT = 32


def _in_exit_handler() -> bool:
    """Python has joined its threads by then, so a new one would not be waited for."""
    return not threading.main_thread().is_alive() and threading.current_thread() is threading.main_thread()


def _rows_per_chunk(settings: Reply, rows_at_once: int) -> float:
    """A long backlog would hide a ratio or a full queue from the actor, who would go on with an old policy."""
    if settings["kind"] == "queue":
        capacity = settings["capacity"]
        if rows_at_once > capacity:
            raise InvalidRequest(f"a step of {rows_at_once} environments does not fit a queue of {capacity} rows")
        return max(min(capacity // 2, capacity - rows_at_once + 1), 1)
    if settings["samples_per_insert"]:
        return max(settings["slack"] // settings["samples_per_insert"], rows_at_once)
    return math.inf


class Outbox:
    """Sends chunks in order, one at a time, and keeps each until it is acknowledged.

    The actor drives the sending, without blocking, because a thread beside a busy actor can go for seconds without
    the GIL. A thread serves only an idle or disconnected writer. It is no daemon, so rows that are still here when
    the program ends are sent.
    """

    def __init__(self, transport: Transport, calls: BufferCalls, rows_at_once: int) -> None:
        self._transport = transport
        self._calls = calls
        self._sender = Sender()
        self._chunk_bytes = min(_CHUNK_BYTES, calls.summary["max_body"] // 4)
        self._chunk_rows = _rows_per_chunk(calls.summary, rows_at_once)
        self._seal_bytes = 0.0  # Where either of the two is reached.
        self.filling = threading.Lock()  # Guards the chunks.
        self._packer: Packer | None = None
        self._has_blocks = self._has_values = False
        self._marks: list[int] = []  # The packer's, after the last rows that were taken.
        self._stream_offset = 0  # Moves the rows that follow a dropped chunk to new streams.
        self._open: list[bytes | memoryview] = []
        self._open_bytes = 0
        self._opened_at = 0.0
        self._sealed: deque[Chunk] = deque()
        self._sealed_bytes = 0
        # Guards the exchange, and is taken first. Re-entrant, so that a Ctrl-C that leaks it cannot block `close`.
        self._sending = threading.RLock()
        self._exchange: Exchange | None = None
        self._acknowledged_at = 0.0
        self._refusal: ReplayError | None = None
        self._thread: threading.Thread | None = None
        self.due = 0.0  # When `nudge` next has work.
        self.blocked = False  # Whether `make_room` must come before the next `put`.

    def use(self, packer: Packer) -> None:
        """Sets the packer of the rows to come. Call with `filling` held."""
        self._seal()
        self._packer, self._has_blocks = packer, bool(packer.schema.groups)
        self._has_values, self._marks = any(field.varies for field in packer.schema.fields.values()), packer.marks()
        self._seal_bytes = min(self._chunk_bytes, self._chunk_rows * packer.schema.record.itemsize)

    def put(self, rows: bytes | memoryview) -> None:
        """Takes packed rows. Call with `filling` held."""
        if self._has_values:
            self._check_values()
        if not self._open:
            self._opened_at = time.monotonic()
            if _in_exit_handler():
                self.due = 0.0
            else:
                self._keep_serving()
        self._open_bytes += len(rows)
        self._open.append(rows)
        if self._open_bytes >= self._seal_bytes or (self._has_blocks and self._blocks_fill_a_chunk()):
            self._seal()

    def nudge(self) -> None:
        """Moves what can move without waiting."""
        if _in_exit_handler():
            self.flush(_EXIT_SECONDS)
        elif not self._try_to_send(connect=False):
            self.due = time.monotonic() + 5 * _POLL_SECONDS
            time.sleep(1e-4)  # The thread has work that only it may do, and needs the GIL for it.

    def make_room(self) -> None:
        """Waits while the backlog is full. Asks again for rows that were refused, and raises if they still are."""
        self._drain(0 if self._refusal else BACKLOG_BYTES - 1, math.inf)

    def flush(self, timeout: float) -> None:
        with self.filling:
            self._seal()
        self._drain(0, timeout)

    def _check_values(self) -> None:
        """A step that is too large to send must not take its chunk's other rows with it."""
        packer, limit = self._packer, self._calls.summary["max_body"]
        assert packer is not None
        if (size := packer.block_bytes) + self._open_bytes > limit * 0.95:
            packer.return_to(self._marks)
            raise InvalidRequest(f"a step of {format_size(size)} is too large for the server's --max-body")
        self._marks = packer.marks()

    def _blocks_fill_a_chunk(self) -> bool:
        return self._packer is not None and self._open_bytes + self._packer.block_bytes >= self._chunk_bytes

    def _seal(self) -> None:
        if self._open and self._packer:
            rows = np.frombuffer(b"".join(self._open), np.uint8).reshape(-1, self._packer.schema.record.itemsize)
            chunk = self._packer.chunk(rows)
            size = self._weight(chunk)
            # No call comes between these lines, so neither can a Ctrl-C.
            self._open, self._open_bytes, self.due = [], 0, 0.0
            self._sealed_bytes += size
            self.blocked |= self._sealed_bytes >= BACKLOG_BYTES
            self._sealed.append(chunk)
            self._packer.clear()
            self._marks = self._packer.marks()

    def _weight(self, chunk: Chunk) -> int:
        """Its share of the backlog, which two chunks fill where the server paces its writers."""
        return max(chunk.nbytes, math.ceil(BACKLOG_BYTES * len(chunk) / (2 * self._chunk_rows)))

    def _drain(self, keep_bytes: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self.filling:
            refusal, self._refusal = self._refusal, None
            if self._sealed and not _in_exit_handler():
                self._keep_serving()
        if isinstance(refusal, InvalidRequest):
            raise refusal
        try:
            while self._sealed_bytes > keep_bytes:
                with self._sending:
                    self._advance(min(_LINGER_SECONDS, timeout), connect=True)
                if self._sealed_bytes > keep_bytes and time.monotonic() >= deadline:
                    raise Timeout(f"the server did not take them within {timeout:g} s")
        except InvalidRequest:
            self._refusal = None
            raise
        except ReplayError as error:
            raise type(error)(self._describe_unsent(error), error.status) from None
        self.blocked = False

    def _describe_unsent(self, reason: object) -> str:
        with self.filling:
            self._seal()
            return f"{sum(map(len, self._sealed))} rows for buffer '{self._calls.name}' are not sent: {reason}"

    def _try_to_send(self, *, connect: bool) -> bool:
        """Returns False if someone else is sending, or a connection has to be opened first."""
        if not self._sending.acquire(blocking=False):
            return False
        try:
            if self._refusal is None:
                self._advance(0.0, connect=connect)
            return not (self._exchange and self._exchange.wants_connection)
        except ReplayError:
            return True  # An outage is ridden out, and a refusal is kept for the actor's next call.
        finally:
            self._sending.release()

    def _advance(self, timeout: float, *, connect: bool) -> None:
        while exchange := self._exchange or self._begin():
            self.due = time.monotonic() + _POLL_SECONDS
            try:
                reply = exchange.poll(timeout, connect=connect)
            except ReplayError as error:
                if isinstance(error, InvalidRequest):  # Asking again cannot help, and would hold up all later rows.
                    refused = f"the server refused {len(self._sealed[0])} rows for buffer '{self._calls.name}'"
                    error = InvalidRequest(f"{refused}, which are dropped: {error}")
                    self._stream_offset += 1 << _FRESH_STREAM_BIT
                    self._finish_chunk()
                if not isinstance(error, Unavailable):
                    self._refusal, self.blocked = error, True
                raise error from None
            if reply is None:
                return
            self._calls.note_appended(reply)
            self._acknowledged_at, timeout = time.monotonic(), 0.0
            self._finish_chunk()

    def _finish_chunk(self) -> None:
        with self.filling:
            self._sealed_bytes -= self._weight(self._sealed[0])
            self._exchange = None
            self._sealed.popleft()

    def _begin(self) -> Exchange | None:
        with self.filling:
            now = time.monotonic()
            if not self._sealed and now >= self._opened_at + _LINGER_SECONDS:
                self._seal()
            if not self._sealed:
                self.due = (self._opened_at if self._open else now) + _LINGER_SECONDS
                return None
        chunk = self._sealed[0]
        if self._stream_offset:
            chunk = Chunk(chunk.schema, chunk.rows.copy(), chunk.sheets)
            chunk.streams[:] ^= self._stream_offset
        self._exchange = Exchange(self._transport, self._calls.append_call(chunk, self._sender, None))
        return self._exchange

    def _keep_serving(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="replaybank-writer", daemon=False)
            thread.start()
            self._thread = thread

    def _serve(self) -> None:
        busy_at = wanted_at = time.monotonic()
        while True:
            flowing = self._sealed and time.monotonic() < max(self._acknowledged_at, self._opened_at) + 0.1
            time.sleep(2 * _POLL_SECONDS if flowing else _LINGER_SECONDS / 2)
            self._try_to_send(connect=True)
            now, exiting = time.monotonic(), not threading.main_thread().is_alive()
            wanted_at = max(wanted_at, self._acknowledged_at) if exiting else now
            with self.filling:
                if self._open or self._sealed or self._refusal:
                    busy_at = now
                    reason = self._refusal or ("the program has ended" if now > wanted_at + _EXIT_SECONDS else None)
                    if reason:
                        self._thread = None
                        break
                elif exiting or now > busy_at + _IDLE_SECONDS:
                    self._thread = None
                    return
        logger.warning("%s", reason if isinstance(reason, InvalidRequest) else self._describe_unsent(reason))
