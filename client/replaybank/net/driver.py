"""Runs calls against one server, blocking."""

from typing import Any, Protocol

from ..calls.call import Call, Result, Steps
from ..calls.catalog import CatalogCalls
from ..calls.generations import settle
from ..calls.parameters import ParameterCalls
from ..calls.rows import BufferCalls
from ..calls.snapshots import SnapshotCalls
from ..protocol.errors import ReplayError
from ..protocol.rows.replies import Decoded, decode_rows
from .transport import Exchange, Transport

GOODBYE_SECONDS = 2.0  # How long tidying up may hold a program that is stopping.


class Pending(Protocol):
    """A batch that has been asked for."""

    def wait(self, timeout: float) -> Decoded | None:
        """None if it has not come within about `timeout` seconds."""

    def abandon(self) -> None: ...


class Driver:
    """Safe across threads, forks and pickling. `catalog`, `parameters` and `snapshots` give the calls that it runs."""

    def __init__(self, *transports: Transport) -> None:
        self.transports = transports
        self.catalog = CatalogCalls()
        self.parameters = ParameterCalls()
        self.snapshots = SnapshotCalls()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.transports

    @property
    def url(self) -> str:
        return ",".join(transport.url for transport in self.transports)

    @property
    def shards(self) -> list["Driver"]:
        """A driver for each server alone."""
        return [Driver(transport) for transport in self.transports]

    def run(self, steps: Steps[Result], retry_seconds: float | None = None) -> Result:
        try:
            call = next(steps)
            while True:
                try:
                    reply = Exchange(self.transports[0], call, retry_seconds).finish()
                except ReplayError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as stop:
            return stop.value

    def settle(self, name: str) -> None:
        """Brings this process's writers and learners of that buffer level with the server."""
        settle(name, [transport.url for transport in self.transports])

    def ask_ahead(self, calls: BufferCalls, call: Call) -> Pending:
        """Sends a sample's request now."""
        exchange = _BatchExchange(self.transports[0], call)
        exchange.start()
        return exchange

    def close(self) -> None:
        for transport in self.transports:
            transport.close()


class _BatchExchange(Exchange):
    def wait(self, timeout: float) -> Decoded | None:
        reply = self.poll(timeout, connect=True)
        return None if reply is None else decode_rows(reply)
