"""The API. A route decodes, calls and encodes; its docstring is its text in /docs."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from replaybank.protocol.arrays import Array, checked_ids, checked_positions, checked_priorities
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.schema import Schema
from replaybank.protocol.stream_keys import CUT, named_key

from ..bank import Bank
from ..core.buffer import Buffer, Wanted
from ..core.inspection import inspect
from ..core.reading import Reply
from ..hosted import Hosted
from ..waiters import Caller
from . import messages
from .codecs import PACKED, Codec, plain_array, plain_fields


@dataclass(slots=True)
class Context:
    bank: Bank
    name: str
    codec: Codec  # Of the reply.
    hung_up: Callable[[], Awaitable[Any]]

    @property
    def hosted(self) -> Hosted:
        return self.bank.find(self.name)

    def caller(self, request: messages.Waiting) -> Caller:
        return Caller(self.hung_up, request.timeout, request.waited)


Handler = Callable[[Context, Any], Awaitable[Reply]]


class Route(NamedTuple):
    method: str
    path: str
    message: type[BaseModel]
    handler: Handler


ROUTES: list[Route] = []
BUFFER = "/v1/buffers/{name}"


def route(method: str, path: str, message: type[BaseModel] = messages.Message) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, message, handler))
        return handler

    return register


@route("GET", "/v1/buffers")
async def list_buffers(context: Context, request: messages.Message) -> Reply:
    """Gives `buffers`: the info of each."""
    return {"buffers": [_describe(context, hosted) for _, hosted in sorted(context.bank.hosted.items())]}


@route("PUT", BUFFER, messages.Create)
async def create(context: Context, request: messages.Create) -> Reply:
    """Makes a buffer and gives its info."""
    schema = None if request.fields is None else Schema.parse(request.fields)
    return _describe(context, context.bank.create(context.name, request, schema, request.if_exists, request.nonce))


@route("GET", BUFFER, messages.Find)
async def info(context: Context, request: messages.Find) -> Reply:
    """Gives the settings, `schema`, `size`, `bytes`, `counters`, `rates`, who is `waiting`, and `episodes`."""
    hosted = await context.bank.wait_for(context.name, context.caller(request))
    episodes = {} if request.brief else {"episodes": hosted.buffer.describe_episodes(request.fields)}
    return _describe(context, hosted) | episodes


@route("DELETE", BUFFER, messages.Delete)
async def delete(context: Context, request: messages.Delete) -> Reply:
    """Deletes a buffer and its rows."""
    context.bank.delete(context.name, request.nonce)
    return {}


@route("POST", f"{BUFFER}/append", messages.Append)
async def append(context: Context, request: messages.Append) -> Reply:
    """Stores all rows or none. Gives `first_id` and `count`: the ids are consecutive."""
    if bool(request.writer) != bool(request.sequence):
        raise InvalidRequest("give 'writer' and 'sequence' together, and neither as 0")
    chunk = await _inspected(request.packed) if request.packed else _plain_chunk(context.hosted.buffer, request)
    hosted = context.hosted
    reply = await hosted.append(chunk, request.writer, request.sequence, context.caller(request))
    if context.codec is PACKED and hosted.buffer.schema:
        reply["schema"] = hosted.buffer.schema.encoded
    return reply


@route("POST", f"{BUFFER}/sample", messages.Sample)
async def sample(context: Context, request: messages.Sample) -> Reply:
    """Waits for `min_size`, then draws. Gives `rows`, `ids`, `probabilities`, `least_probability` and `drawable`."""
    hosted = context.hosted
    wanted = Wanted(request.batch_size, request.n_step, request.gamma, context.codec.reply_limit)
    if request.update:
        hosted.buffer.check_sample(wanted)
        hosted.update_priorities(*_checked_update(request.update))
    return await hosted.sample(wanted, context.caller(request))


@route("POST", f"{BUFFER}/priorities", messages.PriorityUpdate)
async def update_priorities(context: Context, request: messages.PriorityUpdate) -> Reply:
    """Sets priorities by id. Gives the counts `applied` and `stale` (the row is gone)."""
    return context.hosted.update_priorities(*_checked_update(request))


@route("POST", f"{BUFFER}/get", messages.Get)
async def get(context: Context, request: messages.Get) -> Reply:
    """Gives `rows` and `ids`, by id."""
    return context.hosted.buffer.get(_checked_ids(request.ids), context.codec.reply_limit)


@route("POST", f"{BUFFER}/at", messages.At)
async def at(context: Context, request: messages.At) -> Reply:
    """Gives `rows` and `ids`, by `positions` or a `slice` of them. The oldest row is 0 and the newest -1."""
    if (request.positions is None) == (request.slice is None):
        raise InvalidRequest("give either 'positions' or 'slice'")
    if request.slice and request.slice[2] == 0:
        raise InvalidRequest("a slice's step cannot be 0")
    chosen = slice(*request.slice) if request.slice else checked_positions(plain_array(request.positions, "positions"))
    return context.hosted.buffer.at(chosen, context.codec.reply_limit)


@route("POST", f"{BUFFER}/clear")
async def clear(context: Context, request: messages.Message) -> Reply:
    """Drops every row. Settings and schema stay."""
    context.hosted.clear()
    return {}


def _describe(context: Context, hosted: Hosted) -> Reply:
    return hosted.describe() | {"max_body": context.bank.max_body}


def _checked_ids(ids: Any) -> Array:
    return checked_ids(plain_array(ids, "ids")).ravel()


def _checked_update(update: messages.PriorityUpdate) -> tuple[Array, Array]:
    ids = _checked_ids(update.ids)
    return ids, checked_priorities(plain_array(update.priorities, "priorities"), len(ids))


async def _inspected(message: dict[str, Any]) -> Chunk:
    chunk = Chunk.from_message(message)
    for _ in inspect(chunk):
        await asyncio.sleep(0)
    return chunk


def _plain_chunk(buffer: Buffer, request: messages.Append) -> Chunk:
    if request.rows is None:
        raise InvalidRequest("an append needs 'rows'")
    values = plain_fields(request.rows)
    schema = buffer.schema or Schema(Schema.infer(values, batched=True, reward=buffer.roles.name("reward")).fields, {})
    chunk = buffer.pack(schema, values)
    if request.priorities is not None:
        chunk.priorities[:] = checked_priorities(plain_array(request.priorities, "priorities"), len(chunk))
    for name, flags in (("stream", request.stream), ("cut", request.cut)):
        if isinstance(flags, list) and (len(flags) != len(chunk) or request.stream is None):
            raise InvalidRequest(f"'{name}' needs one entry for each of the {len(chunk)} rows, and 'cut' a 'stream'")
    if request.stream is not None:
        keys = named_key(request.stream) if isinstance(request.stream, str) else list(map(named_key, request.stream))
        chunk.streams[:] = np.array(keys, np.int64) | np.array(request.cut or 0) * CUT
    return chunk
