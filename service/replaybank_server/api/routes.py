"""The API. A route decodes, calls and encodes; its docstring is its text in /docs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from replaybank.protocol.arrays import Array, checked_ids, checked_positions, checked_priorities
from replaybank.protocol.errors import Conflict, InvalidRequest
from replaybank.protocol.limits import checked_name, format_size
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.stream_keys import named_key
from replaybank.protocol.rows.write_back import pack_write_back
from replaybank.protocol.schema.schema import Schema

from ..core.admission import check_flags
from ..core.buffer import SampleRequest
from ..core.deliveries import Turn
from ..core.readers.fields import Reply
from ..core.stats.episodes import describe_episodes
from ..core.storage.inspection import inspect
from ..service.buffer_service import BufferService
from ..service.catalog import Catalog
from ..service.queue_service import QueueService
from ..service.waiters import Caller
from . import messages
from .formats.codecs import PACKED, Codec
from .formats.plain import plain_append, plain_array, plain_fields, plain_tree
from .http.backpressure import LARGE_BYTES, Traffic


@dataclass(slots=True)
class Context:
    catalog: Catalog
    name: str
    codec: Codec  # Of the reply.
    hung_up: Callable[[], Awaitable[Any]]
    traffic: Traffic

    @property
    def service(self) -> BufferService:
        return self.catalog.find(self.name)

    def caller(self, request: messages.Waiting | None = None) -> Caller:
        return Caller(self.hung_up, self.traffic.check_room, *((request.timeout, request.waited) if request else ()))

    def reply_limit(self) -> int:
        """For a read, whose size is not known yet."""
        self.traffic.check_room(LARGE_BYTES)
        return self.codec.reply_limit


Handler = Callable[[Context, Any], Awaitable[Reply]]


class Route(NamedTuple):
    method: str
    path: str
    message: type[BaseModel]
    handler: Handler
    yields: bool  # Whether it gives way to the learners.


ROUTES: list[Route] = []
BUFFER = "/v1/buffers/{name}"


def route(
    method: str, path: str, message: type[BaseModel] = messages.Message, *, yields: bool = False
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, message, handler, yields))
        return handler

    return register


@route("GET", "/v1/buffers")
async def list_buffers(context: Context, request: messages.Message) -> Reply:
    """Gives `buffers`: the info of each; and `unreadable`: why a buffer on the disk is not served, by name."""
    catalog = context.catalog
    return {
        "buffers": [_describe(context, service) for _, service in sorted(catalog.services.items())],
        "unreadable": catalog.unreadable,
        "memory": {"reserved": catalog.budget.used, "limit": catalog.budget.limit},
    }


@route("PUT", BUFFER, messages.Create)
async def create(context: Context, request: messages.Create) -> Reply:
    """Makes a buffer and gives its info, with `retuned`: the old and new values that resuming changed."""
    schema = None if request.fields is None else Schema.parse(request.fields)
    old = context.catalog.services.get(context.name) if request.if_exists == "resume" else None
    before, after = (old.buffer.settings if old else request).describe(), request.describe()
    service = context.catalog.create(context.name, request, schema, request.if_exists, request.nonce)
    retuned = {key: (value, after[key]) for key, value in before.items() if value != after[key]}
    return _describe(context, service) | {"retuned": retuned}


@route("GET", BUFFER, messages.Find)
async def info(context: Context, request: messages.Find) -> Reply:
    """Gives the settings, `schema`, `size`, `bytes`, `counters`, `rates`, who is `waiting`, and `episodes`."""
    service = await context.catalog.wait_for(context.name, context.caller(request))
    episodes = {} if request.brief else {"episodes": describe_episodes(service.buffer.store, request.fields)}
    return _describe(context, service) | episodes


@route("DELETE", BUFFER, messages.Once)
async def delete(context: Context, request: messages.Once) -> Reply:
    """Deletes a buffer and its rows."""
    context.catalog.delete(context.name, request.nonce)
    return {}


@route("POST", f"{BUFFER}/append", messages.Append, yields=True)
async def append(context: Context, request: messages.Append) -> Reply:
    """Stores all rows or none. Gives `first_id` and `count`: the ids are consecutive."""
    _require_together("writer", request.writer, request.sequence)
    chunk = (
        await _inspected(context, request.packed) if request.packed else plain_append(context.service.buffer, request)
    )
    service = context.service
    if request.exact and (service.buffer.schema is None or service.buffer.schema.encoded != chunk.schema.encoded):
        raise Conflict(f"buffer '{context.name}' has another schema now")
    if not request.exported:
        check_flags(service.buffer, chunk)
    caller = context.caller(request)
    if chunk.nbytes >= LARGE_BYTES and context.traffic.appends.is_crowded:
        caller.timeout = 1.0 if request.timeout is None else min(request.timeout, 1.0)  # Others need its room.
    ended = None if request.ended is None else _checked_ids(request.ended)
    reply = await service.append(chunk, request.writer, request.sequence, caller, counts_rows=request.counts_rows)
    if ended is not None:
        service.end_streams(ended)
    if context.codec is PACKED and service.buffer.schema:
        reply["schema"] = service.buffer.schema.encoded
    return reply


@route("POST", f"{BUFFER}/sample", messages.Sample)
async def sample(context: Context, request: messages.Sample) -> Reply:
    """Waits for `min_size`, then draws. Gives `rows`, `ids`, `probabilities`, `least_probability` and `drawable`."""
    service = context.service
    wanted = SampleRequest(
        request.batch_size, request.n_step, request.gamma, request.min_version, context.codec.reply_limit
    )
    _require_together("reader", request.reader, request.sequence)
    if request.update:
        service.buffer.check_sample(wanted)
        service.update_priorities(*_checked_update(request.update))
    if request.share and not isinstance(service, QueueService):
        context.traffic.check_room(service.buffer.reply_bytes(request.share.count))
        return service.sample_share(wanted, min(request.share.count, request.batch_size), request.share.max_priority)
    return await service.sample(wanted, context.caller(request), Turn(request.reader, request.sequence, request.ahead))


@route("POST", f"{BUFFER}/priorities", messages.PriorityUpdate)
async def update_priorities(context: Context, request: messages.PriorityUpdate) -> Reply:
    """Sets priorities by id. Gives the counts `applied` and `stale` (the row is gone)."""
    return context.service.update_priorities(*_checked_update(request))


@route("POST", f"{BUFFER}/acknowledge", messages.Acknowledge)
async def acknowledge(context: Context, request: messages.Acknowledge) -> Reply:
    """Closes a reader. Its batches after `sequence` go back to a queue, and do not count toward a replay ratio."""
    service = context.service
    if not request.reader:
        raise InvalidRequest("'reader' is the number that was sent with each sample, and is not 0")
    if not request.revocable:
        service.close_reader(request.reader, request.sequence)
    elif isinstance(service, QueueService):
        service.acknowledge_revocably(request.reader, request.sequence)
    return {}


@route("POST", f"{BUFFER}/update", messages.Overwrite)
async def update(context: Context, request: messages.Overwrite) -> Reply:
    """Overwrites the fields named in `rows`, by id. Gives the counts `applied` and `stale`."""
    ids = checked_ids(plain_array(request.ids, "ids"))
    if request.packed:
        chunk = await _inspected(context, request.packed)
    else:
        ids, chunk = pack_write_back(context.service.buffer.schema, ids, plain_fields(request.rows))
    return await context.service.overwrite(ids.ravel(), chunk, context.caller())


@route("POST", f"{BUFFER}/get", messages.Get)
async def get(context: Context, request: messages.Get) -> Reply:
    """Gives `rows` and `ids`, by id."""
    return context.service.buffer.get(_checked_ids(request.ids), context.reply_limit(), details=request.details)


@route("POST", f"{BUFFER}/at", messages.At)
async def at(context: Context, request: messages.At) -> Reply:
    """Gives `rows` and `ids`, by `positions` or a `slice` of them. The oldest row is 0 and the newest -1."""
    if (request.positions is None) == (request.slice is None):
        raise InvalidRequest("give either 'positions' or 'slice'")
    if request.slice and request.slice[2] == 0:
        raise InvalidRequest("a slice's step cannot be 0")
    chosen = slice(*request.slice) if request.slice else checked_positions(plain_array(request.positions, "positions"))
    return context.service.buffer.at(chosen, context.reply_limit(), details=request.details)


@route("POST", f"{BUFFER}/clear", messages.Once)
async def clear(context: Context, request: messages.Once) -> Reply:
    """Drops every row. Settings and schema stay."""
    context.service.clear(named_key(request.nonce) if request.nonce else 0)
    return {}


@route("POST", f"{BUFFER}/rename", messages.Rename)
async def rename(context: Context, request: messages.Rename) -> Reply:
    """Gives a buffer another name, once its rows are on the disk."""
    await context.catalog.rename(context.name, request.to, replace=request.replace, nonce=request.nonce)
    return {}


@route("POST", f"{BUFFER}/ticket")
async def ticket(context: Context, request: messages.Message) -> Reply:
    """Gives `ticket`, one higher each time. Clients use it to spread their writers over shards."""
    context.service.tickets += 1
    return {"ticket": context.service.tickets}


@route("PUT", "/v1/parameters/{name}", messages.Publish)
async def publish(context: Context, request: messages.Publish) -> Reply:
    """Stores policy parameters. Gives their `version`, which is higher than any before."""
    tree = plain_tree(request.tree)
    return {
        "version": await context.catalog.publish(context.name, tree, request.version, request.nonce, context.caller())
    }


@route("POST", "/v1/parameters/{name}/renumber", messages.Renumber)
async def renumber(context: Context, request: messages.Renumber) -> Reply:
    """Raises the latest parameters' `version`, for a caller who has seen versions that the server has lost."""
    return {"version": await context.catalog.renumber(context.name, request.version, context.caller())}


@route("GET", "/v1/parameters/{name}", messages.Fetch)
async def fetch(context: Context, request: messages.Fetch) -> Reply:
    """Gives `version`, which is 0 before the first publish, and `tree` if that is above `newer_than`."""
    parameters = context.catalog.parameters.get(checked_name(context.name))
    reply = parameters.fetch(request.newer_than) if parameters else {"version": 0}
    if parameters and "tree" in reply and context.codec is not PACKED:  # Only these copy the arrays.
        if parameters.nbytes > (limit := context.reply_limit()):
            raise InvalidRequest(
                f"parameters of {format_size(parameters.nbytes)} are over the limit of {format_size(limit)} for one "
                "reply in this format"
            )
    elif parameters and context.codec is PACKED:
        reply["nonce"] = parameters.latest["nonce"]  # It tells two versions with one number apart.
    return reply


def _require_together(name: str, number: int, sequence: int) -> None:
    if bool(number) != (sequence > 0) or sequence < 0:
        raise InvalidRequest(f"give '{name}' and 'sequence' together: the first is not 0, and the second counts from 1")


def _describe(context: Context, service: BufferService) -> Reply:
    return service.describe() | {"max_body": context.catalog.max_body}


def _checked_ids(ids: Any) -> Array:
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1:  # As our client sends them.
        return ids
    return checked_ids(plain_array(ids, "ids")).ravel()


def _checked_update(update: messages.PriorityUpdate) -> tuple[Array, Array, tuple[int, int] | None]:
    ids = _checked_ids(update.ids)
    return ids, checked_priorities(plain_array(update.priorities, "priorities"), len(ids)), update.order


async def _inspected(context: Context, message: dict[str, Any]) -> Chunk:
    chunk = Chunk.from_message(message)
    for _ in inspect(chunk):
        await context.traffic.append_gate.enter(after_others=True)
    return chunk
