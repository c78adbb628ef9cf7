"""Calls to one server over pooled connections, blocking or not."""

import math
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

from ..calls.call import Call
from ..process.forks import restart_in_children
from ..protocol.errors import ReplayError
from .address import Address
from .connection import Connection
from .local_files import LocalFiles
from .retry import Attempts

_CONNECT_SECONDS = 10.0
_LONGEST_BLOCK = 3600.0
_PAUSE_AFTER_ERROR = 0.2

_with_token: "weakref.WeakSet[Transport]" = weakref.WeakSet()


class Transport:
    """Safe across threads, forks and pickling: every call has a connection to itself."""

    def __init__(self, address: Address, retry_seconds: float) -> None:
        self.address = address
        self.url = address.url
        self.retry_seconds = retry_seconds
        self.files = LocalFiles()
        self.idle: deque[Connection] = deque()
        restart_in_children(self)
        if address.token:
            _with_token.add(self)
        weakref.finalize(self, _close_all, self.idle).atexit = False

    def __reduce__(self) -> tuple[type, tuple[Address, float]]:
        return Transport, (self.address, self.retry_seconds)

    def close(self) -> None:
        _close_all(self.idle)

    def _start_afresh(self) -> None:
        self.close()


def token_in_use(url: str) -> str | None:
    """The one that a client in this process has for the server at `url`."""
    return next((transport.address.token for transport in list(_with_token) if transport.url == url), None)


def _close_all(connections: deque[Connection]) -> None:
    try:
        while True:
            connections.pop().close()
    except IndexError:
        pass


class Exchange:
    """One call on its way, retries included. After it raises, advancing it again repeats the request."""

    def __init__(
        self, transport: Transport, call: Call, retry_seconds: float | None = None, silence: float | None = None
    ) -> None:
        self._transport = transport
        self._attempts = Attempts(
            call,
            transport.url,
            transport.retry_seconds if retry_seconds is None else retry_seconds,
            silence,
            transport.files,
        )
        self._connection: Connection | None = None
        self._retry_at = 0.0
        self._heard_at = 0.0

    @property
    def wants_connection(self) -> bool:
        """Whether `poll` can go on only if it may open a connection, which blocks."""
        return self._connection is None and not self._transport.idle and time.monotonic() >= self._retry_at

    def start(self) -> None:
        """Sends the request, so that the server can work while the caller does. `poll` meets any error again."""
        try:
            if connection := self._begin(connect=True):
                connection.send(0.0)
        except BaseException as error:
            with suppress(ReplayError):
                self._fail(error, 0.0)

    def poll(self, timeout: float = 0.0, *, connect: bool = False) -> Any:
        """The reply if it comes within `timeout`, or None. Opens a connection, which blocks, only if told to."""
        if timeout and self._connection is None and self._retry_at:
            time.sleep(min(max(self._retry_at - time.monotonic(), 0.0), timeout))
        silent_for = 0.0
        try:
            connection = self._connection or self._begin(connect)
            if connection is None:
                return None
            moved, timeout = connection.bytes_moved, min(timeout, self._attempts.silence, _LONGEST_BLOCK)
            response = connection.advance(timeout)
            if response is None:
                if connection.bytes_moved != moved:
                    self._heard_at = time.monotonic() - timeout
                if (quiet := time.monotonic() - self._heard_at) < self._attempts.silence:
                    return None
                silent_for = quiet
                raise ConnectionError(f"no answer for {quiet:.0f} s")
            self._connection = None
            if connection.incoming.keep_alive:
                self._transport.idle.append(connection)
            else:
                connection.close()
            return self._attempts.accept(response)
        except BaseException as error:
            return self._fail(error, silent_for)

    def finish(self) -> Any:
        try:
            while (reply := self.poll(math.inf, connect=True)) is None:
                pass
        except BaseException:
            self.abandon()
            raise
        return reply

    def abandon(self) -> None:
        """Closes the connection, so that a late reply can never be taken for another call's."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _fail(self, error: BaseException, silent_for: float) -> None:
        """Raises, unless the connection broke and there is time to try again."""
        self.abandon()
        self._retry_at = time.monotonic() + _PAUSE_AFTER_ERROR
        if isinstance(error, ReplayError) or not isinstance(error, OSError):
            raise error
        self._transport.close()  # The idle connections most likely broke with this one.
        self._retry_at = time.monotonic() + self._attempts.delay_after(error, silent_for)

    def _begin(self, connect: bool) -> Connection | None:
        self._heard_at = time.monotonic()
        if self._heard_at < self._retry_at:
            return None
        request = self._attempts.request()
        try:
            self._connection = self._transport.idle.pop()
        except IndexError:
            if not connect:
                return None
            self._connection = Connection(self._transport.address, min(self._attempts.silence, _CONNECT_SECONDS))
        self._connection.begin(*request, self._attempts.extra_headers)
        return self._connection
