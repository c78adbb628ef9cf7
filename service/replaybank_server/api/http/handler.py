"""One request, from its bytes to its reply's."""

import logging
from time import perf_counter
from typing import Any
from urllib.parse import parse_qs

from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from replaybank.protocol.errors import InvalidRequest, ReplayError, ServerFault, Unavailable
from replaybank.protocol.limits import format_size
from replaybank.protocol.wire import Bytes, mismatch

from ...core.settings import RoleNames
from ...service.catalog import Catalog
from ..formats.codecs import JSON, PACKED, Codec, codec_named
from .access import Headers
from .backpressure import LARGE_BYTES, Traffic
from .route import BUFFER, Context, Route
from .timings import Timings

logger = logging.getLogger("replaybank")


class Parts(Response):
    """A reply that is sent from its parts without joining them."""

    def __init__(self, status: int, codec: Codec, parts: list[Bytes], traffic: Traffic | None = None) -> None:
        self.status_code = status
        self.background = None
        self._parts = parts
        self._size = sum(map(len, parts))
        self._traffic = traffic
        self.raw_headers = [(b"content-type", codec.media_type), (b"content-length", b"%d" % self._size)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "HEAD" and (hold_head := scope.get("state", {}).get("hold_head")):
            hold_head()
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if self._size < LARGE_BYTES or self._traffic is None:
            return await send({"type": "http.response.body", "body": b"".join(self._parts)})
        self._traffic.reply_bytes += self._size
        try:
            for part in self._parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body"})  # Returns once the rest has left.
        finally:
            self._traffic.reply_bytes -= self._size


def refusal(error: ReplayError, headers: Headers) -> Parts:
    codec = codec_named(headers.get(b"accept")) or codec_named(headers.get(b"content-type")) or JSON
    message = str(error)[:2000].encode(errors="replace").decode()
    reply = Parts(error.status, codec, codec.encode({"error": type(error).__name__, "message": message}))
    if error.status == 401:
        reply.raw_headers.append((b"www-authenticate", b'Basic realm="replaybank: the token is the password"'))
    return reply


class RequestHandler:
    def __init__(self, catalog: Catalog) -> None:
        self.timings = Timings()
        self._catalog = catalog
        self._traffic = Traffic(max(2 * catalog.max_body, catalog.budget.limit // 16))

    async def answer(self, route: Route, name: str, scope: Scope, headers: Headers, receive: Receive) -> Parts:
        started, traffic, reserved = perf_counter(), self._traffic, 0
        allowance = traffic.appends if route.yields else traffic.others
        sent_as = codec_named(headers.get(b"content-type"))
        codec = codec_named(headers.get(b"accept")) or sent_as or JSON
        limit = min(self._catalog.max_body, sent_as.body_limit) if sent_as else self._catalog.max_body
        try:
            if sent_as and sent_as.decode is PACKED.decode and sent_as is not PACKED:
                raise InvalidRequest(mismatch(sent_as.media_type.decode("latin-1"), "client", "server"), 415)
            size = limit if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
            if size > limit:
                raise self._too_large(route, size, limit)
            if size >= LARGE_BYTES:
                await allowance.reserve(size)
                reserved = size
            body = await self._read_body(route, receive, limit)
            if route.yields:
                await traffic.append_gate.enter()
            message = _checked_message(route, scope, headers, sent_as, body)
            reply = await route.handler(Context(self._catalog, name, codec, receive, traffic), message)
            return Parts(200, codec, codec.encode(reply), traffic)
        except Exception as caught:
            error = caught if isinstance(caught, ReplayError) else _report_bug(route, caught)
            self.timings.refusals[route.handler.__name__, type(error).__name__] += 1
            return refusal(error, headers)
        finally:
            self.timings.latencies[route.handler.__name__].add(perf_counter() - started)
            if reserved:
                allowance.release(reserved)

    async def _read_body(self, route: Route, receive: Receive, limit: int) -> bytes:
        pieces, size = [], 0
        while True:
            event = await receive()
            if event["type"] != "http.request":
                raise Unavailable("the caller hung up")
            pieces.append(event["body"])
            size += len(event["body"])
            if size > limit:
                raise self._too_large(route, size, limit)
            if not event.get("more_body"):
                return b"".join(pieces)

    def _too_large(self, route: Route, size: int, limit: int) -> InvalidRequest:
        bound = "the server's --max-body" if limit == self._catalog.max_body else "JSON's limit (msgpack takes more)"
        story = f"a body of {format_size(size)} is over {bound} of {format_size(limit)}"
        if route.path.startswith(f"{BUFFER}/"):
            return InvalidRequest(f"{story}: send fewer rows at once", 413)
        return InvalidRequest(f"{story}: it has to fit one request, so raise the limit", 413)


def _report_bug(route: Route, error: Exception) -> ServerFault:
    logger.error("a bug in %s %s", route.method, route.path, exc_info=error)
    return ServerFault(f"a bug in the replaybank server ({type(error).__name__}); its log has the traceback")


def _checked_message(route: Route, scope: Scope, headers: Headers, codec: Codec | None, body: bytes) -> Any:
    if route.method in ("GET", "DELETE"):
        query = parse_qs(scope["query_string"].decode("latin-1"))
        content = {key: values[0] if len(values) == 1 else values for key, values in query.items()}
    elif codec is None and (body or b"content-type" in headers):
        # A web page can send the form types anywhere without asking, so they are never read.
        raise InvalidRequest("send 'Content-Type: application/json' or 'application/msgpack'", 415)
    else:
        content = codec.decode(body) if codec and body else {}
    try:
        return route.adapter.validator.validate_python(content)
    except ValidationError as error:
        raise InvalidRequest(_explain(error)) from None


def _explain(error: ValidationError) -> str:
    faults = []
    for fault in error.errors(include_url=False)[:5]:
        place, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            roles = ", ".join(RoleNames.__annotations__)
            message = f"the roles are {roles}" if fault["loc"][0] == "roles" else "no such field; /docs lists them"
        given = f" (got {fault['input']!r:.40})" if isinstance(fault["input"], int | float | str) else ""
        faults.append(f"{place}: {message}{given}" if place else message)
    return "; ".join(faults)
