"""One HTTP connection whose request and reply can advance without blocking.

That is what lets a writer send from inside `add`, and it is why this is a socket and an httptools parser:
`http.client` and httpx can only block.
"""

import socket
import ssl
from collections import deque
from typing import NamedTuple

import httptools
import numpy as np

from .address import Address, tls_context
from .protocol.wire import Bytes

_READ_BYTES = 2**16


class Response(NamedTuple):
    status: int
    media_type: str
    body: Bytes


class Connection:
    """Carries one request at a time. After any exception it can only be closed."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._socket = socket.create_connection((address.host, address.port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            self._socket = tls_context(address.ca_file).wrap_socket(self._socket, server_hostname=address.host)
        self._timeout = timeout
        self._prefix = address.prefix
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in address.headers.items())
        self._unsent: deque[Bytes] = deque()
        self._incoming = _Incoming()
        self.bytes_moved = 0

    @property
    def reusable(self) -> bool:
        return self._incoming.keep_alive

    def begin(self, method: str, path: str, body: list[Bytes]) -> None:
        size = sum(map(len, body))
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}content-length: {size}\r\n\r\n".encode()
        self._unsent.extend([head + body[0], *body[1:]] if body else [head])
        self._incoming = _Incoming()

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
        except (BlockingIOError, TimeoutError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        return True

    def advance(self, timeout: float) -> Response | None:
        """The response once it is whole; None if nothing has moved for `timeout` seconds."""
        if not self.send(timeout):
            return None
        try:
            while self._incoming.response is None:
                received = self._incoming.read_from(self._socket)
                if not received:
                    raise ConnectionResetError("the connection was closed")
                self.bytes_moved += received
        except (BlockingIOError, TimeoutError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None
        return self._incoming.response

    def close(self) -> None:
        self._socket.close()

    def _set_timeout(self, timeout: float) -> None:
        if timeout != self._timeout:
            self._socket.settimeout(timeout)
            self._timeout = timeout


class _Incoming:
    """One response. The parser sees its start; the rest of a large body goes straight into its final memory."""

    def __init__(self) -> None:
        self.response: Response | None = None
        self.keep_alive = True
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._status = 0
        self._media_type = ""
        self._size = 0
        self._pieces: list[bytes] = []
        self._body = self._unfilled = memoryview(b"")

    def read_from(self, source: socket.socket) -> int:
        if self._parser is None:
            received = source.recv_into(self._unfilled)
            self._unfilled = self._unfilled[received:]
            if not self._unfilled:
                self.response = Response(self._status, self._media_type, self._body)
            return received
        data = source.recv(_READ_BYTES)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionError(f"the answer is not HTTP ({error})") from None
        if self.response is None and self._status and self._size:
            start = b"".join(self._pieces)
            self._body = np.empty(self._size, np.uint8).data
            self._body[: len(start)] = start
            self._unfilled, self._parser = self._body[len(start) :], None
        return len(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-length":
            self._size = int(value)
        elif name == b"content-type":
            self._media_type = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self._status, self.keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.response = Response(self._status, self._media_type, b"".join(self._pieces))
        self._parser = None  # It refers back to us, and the cycle would keep the body until the next collection.
