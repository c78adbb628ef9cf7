"""One request, from its bytes to its reply's."""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from pydantic import ValidationError
from starlette.types import Message, Receive, Scope, Send

from replaybank.protocol.blocks.proof import PROOF_HEADER
from replaybank.protocol.errors import BY_NAME, InvalidRequest, ReplayError, ServerFault, Unavailable
from replaybank.protocol.limits import format_size
from replaybank.protocol.recycling import recycled_bytes
from replaybank.protocol.wire import Bytes, Later, mismatch

from ...core.settings import RoleNames
from ...service.catalog import Catalog
from ...service.waiters import PIECE_BYTES
from ..formats.codecs import JSON, PACKED, Codec, codec_named
from .access import Headers
from .backpressure import LARGE_BYTES, Traffic
from .route import BUFFER, Context, Route
from .timings import BOUNDS, Timings

logger = logging.getLogger("replaybank")

_PROOF = PROOF_HEADER.encode()
_BY_QUERY = ("GET", "DELETE")
_CHALLENGE = b"www-authenticate", b'Basic realm="replaybank: the token is the password"'


class Answer(NamedTuple):
    status: int
    media_type: bytes
    parts: list[Any]  # Bytes, or in a large body also `Later`.
    headers: Sequence[tuple[bytes, bytes]] = ()


def refusal(error: ReplayError, headers: Headers) -> Answer:
    codec = codec_named(headers.get(b"accept")) or codec_named(headers.get(b"content-type")) or JSON
    kind = next((each.__name__ for each in type(error).__mro__ if each.__name__ in BY_NAME), ReplayError.__name__)
    body = codec.encode({"error": kind, "message": str(error)[:2000].encode(errors="replace").decode()})
    return Answer(error.status, codec.media_type, body, [_CHALLENGE] if error.status == 401 else [])


class RequestHandler:
    def __init__(self, catalog: Catalog) -> None:
        self.timings = Timings()
        self._catalog = catalog
        self._traffic = Traffic(max(2 * catalog.max_body, catalog.budget.limit // 16), catalog.budget)

    async def answer(self, route: Route, name: str, scope: Scope, headers: Headers, receive: Receive) -> Answer:
        started, traffic, reserved = perf_counter(), self._traffic, 0
        allowance = traffic.appends if route.yields else traffic.others
        sent_as = codec_named(headers.get(b"content-type"))
        codec = codec_named(headers.get(b"accept")) or sent_as or JSON
        try:
            if sent_as and sent_as.decode is PACKED.decode and sent_as is not PACKED:
                raise InvalidRequest(mismatch(sent_as.media_type.decode("latin-1"), "client", "server"), 415)
            limit = min(self._catalog.max_body, sent_as.body_limit) if sent_as else self._catalog.max_body
            size = limit if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
            if size > limit:
                raise self._too_large(route, size, limit)
            if size >= LARGE_BYTES:
                await allowance.reserve(size)
                reserved = size
            if reserved and sent_as is PACKED and b"transfer-encoding" not in headers:
                body: Any = await _read_large_body(receive, size)
            else:
                body = await self._read_body(route, receive, limit)
            if route.yields:
                await traffic.append_gate.enter()
            if sent_as and body and route.method not in _BY_QUERY:
                content = sent_as.decode(body)
            else:
                content = _without_body(route, scope, headers, sent_as, body)
            try:
                message = route.adapter.validator.validate_python(content)
            except ValidationError as error:
                raise InvalidRequest(_explain(error)) from None
            context = Context(
                receive,
                traffic.check_room,
                takes_pieces=codec is PACKED,
                proof=headers.get(_PROOF),
                catalog=self._catalog,
                name=name,
                codec=codec,
                traffic=traffic,
            )
            if type(message) is dict:
                context.timeout, context.waited = message.get("timeout"), message.get("waited", 0.0)
            return Answer(200, codec.media_type, codec.encode(await route.handler(context, message)))
        except asyncio.CancelledError:  # uvicorn would answer with a 500, which nobody retries.
            return refusal(Unavailable("the server is stopping"), headers)
        except Exception as caught:
            refused = caught if isinstance(caught, ReplayError) else _report_bug(route, caught)
            self.timings.refusals[route.handler.__name__, type(refused).__name__] += 1
            return refusal(refused, headers)
        finally:
            seconds = perf_counter() - started
            self.timings.requests[route.handler.__name__, bisect_left(BOUNDS, seconds)] += 1
            self.timings.seconds[route.handler.__name__] += seconds
            if reserved:
                allowance.release(reserved)

    async def send(self, answer: Answer, scope: Scope, send: Send) -> None:
        """A large one goes from its parts, without joining them."""
        size = sum(map(len, answer.parts))
        headers = [(b"content-type", answer.media_type), (b"content-length", b"%d" % size), *answer.headers]
        joiner = scope.get("state", {}).get("joiner")
        if joiner and scope["method"] != "HEAD":
            joiner.holds_head = True
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        if size < LARGE_BYTES:
            return await send({"type": "http.response.body", "body": b"".join(answer.parts)})
        held = sum(min(len(part), PIECE_BYTES) if isinstance(part, Later) else len(part) for part in answer.parts)
        self._traffic.reply_bytes += held
        try:
            async for piece in _pieces(answer.parts):
                if joiner and joiner.is_closing():  # Nobody would get what is still to be read.
                    await asyncio.sleep(0)  # For uvicorn to notice, or it would take the short reply for a bug.
                    return
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})  # Returns once the rest has left.
        finally:
            self._traffic.reply_bytes -= held

    async def _read_body(self, route: Route, receive: Receive, limit: int) -> bytes:
        pieces, size = [], 0
        while True:
            event = _checked(await receive())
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


async def _read_large_body(receive: Receive, size: int) -> memoryview:
    """Pieces that are kept and joined would take fresh pages twice over, which costs more than storing them."""
    body, filled = recycled_bytes(size).data, 0
    while filled < size:
        piece = _checked(await receive())["body"]
        body[filled : filled + len(piece)] = piece
        filled += len(piece)
    return body


def _checked(event: Message) -> Message:
    if event["type"] != "http.request":
        raise Unavailable("the caller hung up")
    return event


async def _pieces(parts: list[Bytes | Later]) -> AsyncIterator[Bytes]:
    for part in parts:
        if isinstance(part, Later):
            async for piece in part.pieces():
                yield piece
        else:
            yield part


def _report_bug(route: Route, error: Exception) -> ServerFault:
    logger.error("a bug in %s %s", route.method, route.path, exc_info=error)
    return ServerFault(f"a bug in the replaybank server ({type(error).__name__}); its log has the traceback")


def _without_body(route: Route, scope: Scope, headers: Headers, codec: Codec | None, body: bytes) -> Any:
    if route.method in _BY_QUERY:
        query = parse_qs(scope["query_string"].decode("latin-1"))
        return {key: values[0] if len(values) == 1 else values for key, values in query.items()}
    if codec is None and (body or b"content-type" in headers):
        # A web page can send the form types anywhere without asking, so they are never read.
        raise InvalidRequest("send 'Content-Type: application/json' or 'application/msgpack'", 415)
    return {}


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
