"""uvicorn's HTTP protocol, with what it lacks: bounds on headers and on callers who stall, and replies in one write."""

import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .accounts import caller_account

STALL_SECONDS = 60.0
_SLOWEST_BYTES_PER_SECOND = 10_000
_MAX_HEADER_BYTES = 2**20


class _Joiner:
    """Stands in for a reply's transport. uvicorn writes head and body apart, and each write wakes the caller."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.holds_head = False  # Set by whoever is about to write a head, and a body after it.
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self.holds_head:
            self._head, self.holds_head = data, False
        elif self._head:
            self._transport.writelines([self._head, data])
            self._head = None
        else:
            self._transport.write(data)


class BoundedProtocol(HttpToolsProtocol):
    _received = 0  # Of the request that is arriving.
    _in_body = False
    _used = False
    _stalled_since: float | None = None
    _progress: tuple[int, int] = (0, 0)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._joiner: Any = _Joiner(transport)
        self.app_state = {"joiner": self._joiner}  # uvicorn gives each request a copy.

    def data_received(self, data: Any) -> None:
        self._received += len(data)
        super().data_received(data)
        if self._received > _MAX_HEADER_BYTES and not self._in_body:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._in_body = self._used = True
        super().on_headers_complete()
        self.cycle.transport = self._joiner

    def on_message_complete(self) -> None:
        self._received, self._in_body, self._stalled_since = 0, False, None
        super().on_message_complete()

    def drop_if_stalled(self, seconds_since_last_look: float) -> None:
        """Ends a connection that has all but stopped in the middle of a request or of a reply."""
        transport: Any = self.transport
        (received, unsent), self._progress = self._progress, (self._received, transport.get_write_buffer_size())
        moved = abs(self._progress[0] - received) + abs(self._progress[1] - unsent)
        owed = (self._received or not self._used) and not self.flow.read_paused
        if not (owed or self._progress[1]) or moved > _SLOWEST_BYTES_PER_SECOND * seconds_since_last_look:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() > self._stalled_since + STALL_SECONDS:
            transport.abort()


class AccountProtocol(BoundedProtocol):
    """Tells each request whose connection it came on, at the cost of one lookup for the connection."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state["account"] = caller_account(transport.get_extra_info("socket"))
