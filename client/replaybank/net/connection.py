"""One HTTP connection whose request and reply can advance without blocking.

That is what lets a writer send from inside `add`, and it is why this is a socket and an httptools parser:
`http.client` and httpx can only block.
"""

import select
import socket
import ssl
from collections import deque
from typing import NamedTuple

import httptools

from ..protocol.recycling import recycled_bytes
from ..protocol.wire import Bytes
from .address import Address, tls_context

_READ_BYTES = 2**16
_NO_BYTES = memoryview(b"")
_INTERIM_STARTS = (b"HTTP/1.1 1", b"HTTP/1.0 1")
_START_BYTES = len(_INTERIM_STARTS[0])
_NOT_READY = (BlockingIOError, TimeoutError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Response(NamedTuple):
    status: int
    media_type: str
    body: Bytes


_TAKEN = Response(0, "", b"")


class Connection:
    """Carries one request at a time. After any exception it can only be closed."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._socket = socket.create_connection((address.host, address.port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            self._socket = tls_context(address.ca_file).wrap_socket(self._socket, server_hostname=address.host)
        self._poller = None
        if hasattr(select, "poll") and not address.tls:  # Windows has none, and TLS may have read ahead.
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)
        self._timeout = timeout
        self._prefix = address.prefix
        headers = address.headers_for(self._socket.getpeername()[0])
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._unsent: deque[Bytes] = deque()
        self.incoming = _Incoming()
        self.bytes_moved = 0

    def begin(self, method: str, path: str, body: list[Bytes], headers: str = "") -> None:
        # Polling is far cheaper than a read that fails.
        if self.incoming.response is not None and (self._poller is None or self._poller.poll(0)):
            self._check_silent()
        size = sum(map(len, body))
        head = (
            f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}{headers}content-length: {size}\r\n\r\n".encode()
        )
        self._unsent.extend([head + body[0], *body[1:]] if body else [head])
        self.incoming.expect_reply()

    def send(self, timeout: float) -> bool:
        """Whether the whole request is out. Stops when nothing has moved for `timeout` seconds, which may be 0."""
        self._set_timeout(timeout)
        unsent = self._unsent
        try:
            while unsent:
                sent = self._socket.send(unsent[0])
                self.bytes_moved += sent
                if sent == len(unsent[0]):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(unsent[0])[sent:]
        except _NOT_READY:
            return False
        return True

    def advance(self, timeout: float) -> Response | None:
        """The response once it is whole; None if nothing has moved for `timeout` seconds."""
        if not self.send(timeout):
            return None
        try:
            while self.incoming.response is None:
                received = self.incoming.read_from(self._socket)
                if not received:
                    raise ConnectionResetError("the connection was closed")
                self.bytes_moved += received
        except _NOT_READY:
            return None
        response, self.incoming.response = self.incoming.response, _TAKEN  # An idle connection must not keep it.
        return response

    def close(self) -> None:
        self._socket.close()

    def _check_silent(self) -> None:
        """Whatever came while no request was out would be taken for the next one's reply."""
        self._set_timeout(0.0)
        try:
            unasked = self._socket.recv(1)
        except _NOT_READY:
            return
        raise ConnectionResetError("the server sent more than its reply" if unasked else "the connection was closed")

    def _set_timeout(self, timeout: float) -> None:
        if timeout != self._timeout:
            self._socket.settimeout(timeout)
            self._timeout = timeout


class _Incoming:
    """The replies on one connection. The parser sees each one's start; the rest of a large body goes around it."""

    def __init__(self) -> None:
        self._parser: httptools.HttpResponseParser | None = None
        self._headers: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self.on_header, self.on_body = self._headers.__setitem__, self._pieces.append  # For the parser.
        self.expect_reply()

    def expect_reply(self) -> None:
        self.response: Response | None = None
        self.keep_alive = True
        if self._parser is None:  # One that saw the last reply to its end is kept: making it is a tenth of our work.
            self._parser = httptools.HttpResponseParser(self)
        self._undecided: bytes | None = b""  # What may be the start of an interim reply. None once past those.
        self._status = 0
        self._media_type = ""
        self._size = 0
        self._headers.clear()
        self._pieces.clear()
        self._body = self._unfilled = _NO_BYTES

    def read_from(self, source: socket.socket) -> int:
        if self._parser is None:
            received = source.recv_into(self._unfilled)
            self._unfilled = self._unfilled[received:]
            if not self._unfilled:
                self.response = Response(self._status, self._media_type, self._body)
                self._body = self._unfilled = _NO_BYTES
            return received
        data = source.recv(_READ_BYTES)
        if self._undecided == b"" and data.startswith(b"HTTP/1.1 2"):
            self._undecided = None
        try:
            self._parser.feed_data(data if self._undecided is None else self._without_interim_replies(data))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            _raise_interruption(error)
            if self.response is None:
                raise ConnectionError(f"the answer is not HTTP ({error})") from None
            self.keep_alive = False  # The reply is whole, but something follows it.
        if self.response is None and self._status and self._size:
            start = b"".join(self._pieces)
            self._body = recycled_bytes(self._size).data
            self._body[: len(start)] = start
            self._unfilled, self._parser = self._body[len(start) :], None
        return len(data)

    def _without_interim_replies(self, data: bytes) -> bytes:
        """A 1xx reply ends with its head. The parser knows that only of some, and gives the others a body."""
        data = (self._undecided or b"") + data
        while data.startswith(_INTERIM_STARTS) and b"\r\n\r\n" in data:
            data = data.partition(b"\r\n\r\n")[2]
        if len(data) >= _START_BYTES and not data.startswith(_INTERIM_STARTS):
            self._undecided = None
            return data
        if len(data) > _READ_BYTES:
            raise ConnectionError("the answer is not HTTP (its head does not end)")
        self._undecided = data
        return b""

    def on_message_begin(self) -> None:
        if self.response is not None:
            raise ConnectionError("a second reply")  # Stops the parser.

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self._status, self.keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()
        headers = {name.lower(): value for name, value in self._headers.items()}
        self._size = int(headers.get(b"content-length", 0))  # The parser has checked it.
        self._media_type = headers.get(b"content-type", b"").decode("latin-1")
        if self._status < 200:
            raise ConnectionError("a malformed interim reply")

    def on_message_complete(self) -> None:
        self.response = Response(self._status, self._media_type, b"".join(self._pieces))
        self._pieces.clear()


def _raise_interruption(error: Exception) -> None:
    """httptools wraps whatever is raised inside its callbacks, a Ctrl-C or a signal handler's exit too."""
    cause = error.__context__
    if isinstance(error, httptools.HttpParserCallbackError) and cause and not isinstance(cause, ConnectionError):
        raise cause from None
