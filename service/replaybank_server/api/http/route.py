"""What a route is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, TypeAdapter, with_config

from replaybank.protocol.messages import Message

from ...service.catalog import Catalog
from ...service.waiters import Caller
from ..formats.codecs import Codec
from .backpressure import LARGE_BYTES, Traffic

BUFFER = "/v1/buffers/{name}"
Reply = Mapping[str, Any]

with_config(ConfigDict(extra="forbid"))(Message)  # For all messages, which the client defines without pydantic.


@dataclass(slots=True, kw_only=True)
class Context(Caller):
    catalog: Catalog
    name: str
    codec: Codec  # Of the reply.
    traffic: Traffic

    def reply_limit(self) -> int:
        """For a read, whose size is not known yet."""
        self.traffic.check_room(LARGE_BYTES)
        return self.codec.reply_limit


Handler = Callable[[Context, Any], Awaitable[Reply]]


class Route(NamedTuple):
    """One without a docstring is for our own client or dashboard, and /docs leaves it out."""

    method: str
    path: str
    handler: Handler
    message_type: Any
    adapter: TypeAdapter[Any]
    yields: bool  # Whether it gives way to the learners.


ROUTES: list[Route] = []


def route(method: str, path: str, *, yields: bool = False) -> Callable[[Handler], Handler]:
    """The request is checked against the type of the handler's `message`."""

    def register(handler: Handler) -> Handler:
        message_type = get_type_hints(handler)["message"]
        ROUTES.append(Route(method, path, handler, message_type, TypeAdapter(message_type), yields))
        return handler

    return register
