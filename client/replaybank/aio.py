"""The plain calls for asyncio: no writer, prefetch or shards."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, Unpack

import httpx

from .batch import Batch
from .calls.call import Call, Result, Steps
from .calls.catalog import CatalogCalls, Settings
from .calls.parameters import ParameterCalls
from .calls.rows import BufferCalls, Updated
from .calls.sampling import sample_call
from .calls.snapshots import Label, SnapshotCalls
from .net.address import Address, tls_context
from .net.connection import Response
from .net.retry import Attempts
from .net.transport import Transport
from .protocol.arrays import Array
from .protocol.errors import ReplayError
from .protocol.messages import SampleOptions
from .protocol.rows.replies import Decoded
from .protocol.wire import Bytes
from .reading.deliveries import SingleSample
from .reading.origin import Origin


class _AsyncDriver:
    def __init__(self, address: Address, retry_seconds: float) -> None:
        self.url = address.url
        self.blocking = Transport(address, retry_seconds)  # For what has to go on when a task or its loop has ended.
        # The bare transport: a client would add to each call, and let a proxy variable divert the rows.
        self.http = httpx.AsyncHTTPTransport(
            verify=tls_context(address.ca_file) if address.tls else False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
        )

    async def run(self, steps: Steps[Result]) -> Result:
        try:
            call = next(steps)
            while True:
                try:
                    reply = await self._call(call)
                except ReplayError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as stop:
            return stop.value

    async def _call(self, call: Call) -> Any:
        attempts = Attempts(call, self.url, self.blocking.retry_seconds)
        while True:
            try:
                response = await self._send(*attempts.request(), attempts)
                if (reply := attempts.accept(response)) is not None:
                    return reply
            except (httpx.TransportError, ConnectionError) as error:
                silent_for = attempts.silence if isinstance(error, httpx.TimeoutException) else 0.0
                await asyncio.sleep(attempts.delay_after(error, silent_for))

    async def _send(self, method: str, path: str, body: list[Bytes], attempts: Attempts) -> Response:
        timeouts = dict.fromkeys(("connect", "read", "write"), min(attempts.silence, 1e9))
        headers = self.blocking.address.headers  # Each time, because a generated token changes at a restart.
        request = httpx.Request(
            method, self.url + path, content=b"".join(body), headers=headers, extensions={"timeout": timeouts}
        )
        with suppress(httpx.RemoteProtocolError):  # Its text quotes the answer, which may repeat our token.
            return await self._exchange(request)
        raise ConnectionError("the answer was cut short, or is not HTTP")

    async def _exchange(self, request: httpx.Request) -> Response:
        response = await self.http.handle_async_request(request)
        try:
            return Response(response.status_code, response.headers.get("content-type", ""), await response.aread())
        finally:
            await response.aclose()


class AsyncBuffer:
    """As `Buffer`, with each call awaited, a batch's `update_priorities` too."""

    def __init__(self, driver: _AsyncDriver, calls: BufferCalls) -> None:
        self.name = calls.name
        self._run = driver.run
        self._calls = calls
        self._blocking = driver.blocking
        self._origin = Origin((driver.blocking,), calls)

    async def append(
        self, rows: Any, *, priorities: Any = None, stream: str | None = None, timeout: float | None = None
    ) -> Array:
        return await self._run(self._calls.append(rows, priorities, stream, timeout))

    async def sample(self, batch_size: int, *, timeout: float | None = None, **options: Unpack[SampleOptions]) -> Batch:
        call = sample_call(self._calls, batch_size, timeout, options)
        sample = SingleSample(self._blocking, self._calls)
        try:
            batch = await self._batch(sample.steps(call))
            sample.finish()
            return batch
        except GeneratorExit:  # The loop is gone.
            sample.give_back()
            raise
        except BaseException as error:
            if sample.may_have_drawn(error):  # On a thread, which a second cancellation cannot stop.
                await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, sample.give_back))
            raise

    async def update_priorities(self, ids: Any, priorities: Any) -> Updated:
        return await self._run(self._calls.send_priorities(self._calls.priority_update(ids, priorities)))

    async def update(self, ids: Any, rows: Any) -> Updated:
        return await self._run(self._calls.update(ids, rows))

    async def get(self, ids: Any) -> Batch:
        return await self._batch(self._calls.get(ids))

    async def at(self, positions: Any) -> Batch:
        return await self._batch(self._calls.at(positions))

    async def info(self, fields: Iterable[str] = ()) -> dict[str, Any]:
        return await self._run(self._calls.info(fields))

    async def snapshot(self, label: Label, *, replace: bool = False) -> dict[str, Any]:
        return await self._run(SnapshotCalls().take(self.name, label, replace))

    async def snapshots(self) -> dict[str, dict[str, Any]]:
        return await self._run(SnapshotCalls().describe(self.name))

    async def drop_snapshot(self, label: Label) -> None:
        await self._run(SnapshotCalls().drop(self.name, label))

    async def clear(self) -> None:
        await self._run(self._calls.clear())

    async def _batch(self, steps: Steps[Decoded]) -> Batch:
        return Batch(await self._run(steps), self.update_priorities, self._origin)


class AsyncClient:
    """As `Client`, with each call awaited. Use it on one event loop."""

    def __init__(self, address: Address, retry_seconds: float) -> None:
        self.url = address.url
        self._driver = _AsyncDriver(address, retry_seconds)
        self._parameters = ParameterCalls()
        self._catalog = CatalogCalls()

    async def create(self, name: str, *, capacity: int, **settings: Unpack[Settings]) -> AsyncBuffer:
        return AsyncBuffer(self._driver, await self._driver.run(self._catalog.create(name, capacity, **settings)))

    async def buffer(self, name: str, *, timeout: float | None = None) -> AsyncBuffer:
        return AsyncBuffer(self._driver, await self._driver.run(self._catalog.find(name, timeout)))

    async def buffers(self) -> dict[str, dict[str, Any]]:
        return await self._driver.run(self._catalog.list_buffers())

    async def restore(self, name: str, label: Label, *, into: str | None = None) -> AsyncBuffer:
        summary = await self._driver.run(SnapshotCalls().restore(name, label, into))
        return AsyncBuffer(self._driver, self._catalog.open(summary))

    async def delete(self, name: str) -> None:
        await self._driver.run(self._catalog.delete(name))

    async def rename(self, name: str, to: str, *, replace: bool = False) -> None:
        await self._driver.run(self._catalog.rename(name, to, replace=replace, nonce=secrets.token_hex(8)))

    async def publish(self, name: str, tree: Any) -> int:
        return await self._driver.run(self._parameters.publish(name, tree))

    async def fetch(self, name: str, *, newer_than: int | None = None) -> tuple[int, Any] | None:
        return await self._driver.run(self._parameters.fetch(name, newer_than))

    async def close(self) -> None:
        self._driver.blocking.close()
        await self._driver.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
