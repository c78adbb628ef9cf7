"""One request, from its bytes to its reply's."""

from typing import Any
from urllib.parse import parse_qs

from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from replaybank.protocol.errors import InvalidRequest, ReplayError, Unavailable
from replaybank.protocol.limits import format_size
from replaybank.protocol.wire import Bytes

from ..bank import Bank
from .codecs import JSON, Codec, codec_named
from .guard import Headers
from .routes import Context, Route


class Parts(Response):
    """A reply that is sent from its parts without joining them."""

    def __init__(self, status: int, codec: Codec, parts: list[Bytes]) -> None:
        self.status_code = status
        self.background = None
        self.parts = parts
        self.raw_headers = [(b"content-type", codec.media_type), (b"content-length", b"%d" % sum(map(len, parts)))]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for part in self.parts[:-1]:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": self.parts[-1]})


def reply_codec(headers: Headers) -> Codec:
    return codec_named(headers.get(b"accept")) or codec_named(headers.get(b"content-type")) or JSON


def refusal(error: ReplayError, headers: Headers) -> Parts:
    codec = reply_codec(headers)
    reply = Parts(error.status, codec, codec.encode({"error": type(error).__name__, "message": str(error)[:2000]}))
    if error.status == 401:
        reply.raw_headers.append((b"www-authenticate", b'Basic realm="replaybank: the token is the password"'))
    return reply


async def answer(route: Route, bank: Bank, name: str, scope: Scope, headers: Headers, receive: Receive) -> Parts:
    codec = reply_codec(headers)
    try:
        if route.method in ("GET", "DELETE"):
            await _read_body(headers, receive, bank.max_body)
            query = parse_qs(scope["query_string"].decode("latin-1"))
            content: Any = {key: values[0] if len(values) == 1 else values for key, values in query.items()}
        else:
            content = _decode(headers, await _read_body(headers, receive, bank.max_body))
        try:
            request = route.message.model_validate(content)
        except ValidationError as error:
            raise InvalidRequest(_explain(error)) from None
        return Parts(200, codec, codec.encode(await route.handler(Context(bank, name, codec, receive), request)))
    except ReplayError as error:
        return refusal(error, headers)


async def _read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    pieces, size = [], 0
    declared = int(headers.get(b"content-length", 0))
    while max(size, declared) <= limit:
        event = await receive()
        if event["type"] != "http.request":
            raise Unavailable("the caller hung up")
        pieces.append(event["body"])
        size += len(event["body"])
        if not event.get("more_body") and size <= limit:
            return b"".join(pieces)
    raise InvalidRequest(
        f"a body of {format_size(max(size, declared))} is over the server's --max-body of {format_size(limit)}: "
        "send fewer rows at once",
        413,
    )


def _decode(headers: Headers, body: bytes) -> Any:
    media_type = headers.get(b"content-type")
    codec = codec_named(media_type)
    if codec is None and (body or media_type):
        # A web page can send the form types anywhere without asking, so they are never read.
        raise InvalidRequest("send 'Content-Type: application/json' or 'application/msgpack'", 415)
    return codec.decode(body) if codec and body else {}


def _explain(error: ValidationError) -> str:
    faults = []
    for fault in error.errors(include_url=False)[:5]:
        place, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        given = f" (got {fault['input']!r:.40})" if isinstance(fault["input"], int | float | str) else ""
        faults.append(f"{place}: {message}{given}" if place else message)
    return "; ".join(faults)
