"""The API. A route decodes, calls and encodes; its docstring is its text in /docs."""

from contextlib import suppress
from typing import Any, Literal, cast

import numpy as np
from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from replaybank.protocol import messages
from replaybank.protocol.arrays import Array, checked_ids, checked_positions, checked_priorities
from replaybank.protocol.errors import Conflict, InvalidRequest, OutOfSpace
from replaybank.protocol.limits import checked_name, format_size
from replaybank.protocol.messages import Message, SampleOptions
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.stream_keys import FLAG_BITS
from replaybank.protocol.rows.write_back import pack_write_back
from replaybank.protocol.schema.schema import Schema

from ..core.blueprint import as_stored
from ..core.receipts import RequestId
from ..core.settings import Settings
from ..core.stats.episodes import describe_episodes
from ..core.storage.inspection import inspect
from ..core.tables.table import SampleRequest
from ..service.buffers.buffer_service import BufferService
from ..service.buffers.deliveries import Turn
from .formats.codecs import PACKED
from .formats.plain import plain_append, plain_array, plain_fields, plain_tree
from .http.backpressure import LARGE_BYTES
from .http.route import BUFFER, Context, Reply, route

_OPTIONS = tuple(SampleOptions.__annotations__)
_DETAILS = ("priorities", "streams")


class Create(Settings):
    model_config = ConfigDict(json_schema_extra={"examples": [{"capacity": 1000, "kind": "prioritized"}]})

    if_exists: Literal["error", "resume", "replace"] = "error"
    fields: Any = Field(
        None, alias="schema", description="By dotted name, one row's dtype and shape. Default: from the first append."
    )
    nonce: str | None = Field(None, max_length=64, description="Random text that makes a repeated request harmless.")
    check_only: SkipJsonSchema[bool] = False  # Every shard is asked whether it would, before any does.


@route("GET", "/v1/buffers")
async def list_buffers(context: Context, message: Message) -> Reply:
    """Gives `buffers`: the info of each; and `unreadable`: why a buffer on the disk is not served, by name."""
    catalog = context.catalog
    return {
        "buffers": [info | {"max_body": catalog.max_body} for info in catalog.describe()],
        "unreadable": catalog.unreadable,
        "memory": {"reserved": catalog.budget.used, "limit": catalog.budget.limit},
    }


@route("PUT", BUFFER)
async def create(context: Context, message: Create) -> Reply:
    """Makes a buffer and gives its info, with `retuned`: the old and new values that resuming changed."""
    settings = message.describe()
    schema = None if message.fields is None else as_stored(Schema.parse(message.fields), message.roles)
    if message.check_only:
        context.catalog.check_create(context.name, message, schema, message.if_exists)
        return {}
    old = context.catalog.services.get(context.name) if message.if_exists == "resume" else None
    before = old.buffer.settings.describe() if old else settings
    del old  # Its rows may be about to make way for a copy.
    service = await context.catalog.create(context.name, message, schema, message.if_exists, message.nonce)
    retuned = {key: (value, settings[key]) for key, value in before.items() if value != settings[key]}
    return _describe(context, service) | {"retuned": retuned}


@route("GET", BUFFER)
async def info(context: Context, message: messages.Find) -> Reply:
    """Gives the settings, `schema`, `size`, `bytes`, `counters`, `rates`, who is `waiting`, and `episodes`."""
    context.timeout = context.timeout or 0.0
    service, fields = await context.catalog.wait_for(context.name, context), message.get("fields", [])
    if message.get("brief"):
        return _describe(context, service)
    episodes = describe_episodes(service.buffer.table, [fields] if isinstance(fields, str) else fields)
    return _describe(context, service) | {"episodes": episodes}


@route("DELETE", BUFFER)
async def delete(context: Context, message: messages.Once) -> Reply:
    """Deletes a buffer, with its rows and its snapshots."""
    context.catalog.delete(context.name, message.get("nonce"))
    return {}


@route("POST", f"{BUFFER}/append", yields=True)
async def append(context: Context, message: messages.Append) -> messages.Appended:
    """Stores all rows or none. Gives `first_id` and `count`: the ids are consecutive."""
    if bool(message.get("writer")) != bool(message.get("sequence")):
        raise _not_together("writer")
    if packed := message.get("packed"):
        chunk = Chunk.from_message(packed)
        if chunk.blocks:
            await _inspect(context, chunk)
        service = context.catalog.find(context.name)
    else:
        service = context.catalog.find(context.name)
        chunk = plain_append(service.buffer, message)
    buffer = service.buffer
    if message.get("exact") and (buffer.schema is None or buffer.schema.encoded != chunk.schema.encoded):
        raise Conflict(f"buffer '{context.name}' has another schema now")
    if context.traffic.appends.is_crowded and chunk.nbytes >= LARGE_BYTES:
        context.timeout = 1.0 if context.timeout is None else min(context.timeout, 1.0)  # Others need its room.
    ended = None if message.get("ended") is None else _checked_ids(message["ended"])
    reply = await service.append(chunk, message, context)
    if ended is not None:
        with suppress(OutOfSpace):  # Their silence will have the same effect.
            service.end_streams(ended >> FLAG_BITS)
    if context.codec is PACKED:
        reply["schema"] = buffer.schema.encoded if buffer.schema else None
    return reply


@route("POST", f"{BUFFER}/sample")
async def sample(context: Context, message: messages.Sample) -> Reply:
    """Waits for `min_size`, then draws. Gives `rows`, `ids`, `probabilities`, `least_probability` and `drawable`."""
    turn = Turn(message.get("reader", 0), message.get("sequence", 0), message.get("in_flight", 0))
    if bool(turn.learner) != bool(turn.sequence):
        raise _not_together("reader")
    service, request = _begin_sample(context, message)
    for learner, sequence in message.get("closes", ()):
        service.close_learner(learner, sequence)
    return context.codec.spell_rows(await service.sample(request, context, turn))


@route("POST", f"{BUFFER}/share")
async def share(context: Context, message: messages.Share) -> Reply:
    if context.codec is not PACKED:
        raise InvalidRequest("only the Python client splits batches over shards")
    service, request = _begin_sample(context, message)
    return await service.sample_share(request, message, context)


@route("POST", f"{BUFFER}/priorities")
async def update_priorities(context: Context, message: messages.PriorityUpdate) -> messages.Applied:
    """Sets priorities by id. Gives the counts `applied` and `stale` (the row is gone)."""
    service = context.catalog.find(context.name)
    return service.update_priorities(*_checked_update(service, message))


@route("POST", f"{BUFFER}/acknowledge")
async def acknowledge(context: Context, message: messages.Acknowledge) -> Reply:
    """Closes a reader. Its batches after `sequence` go back to a queue, and do not count toward a replay ratio."""
    service = context.catalog.find(context.name)
    if not message["reader"]:
        raise InvalidRequest("'reader' is the number that was sent with each sample, and is not 0")
    if message.get("revocable"):
        service.acknowledge_revocably(message["reader"], message["sequence"])
    else:
        service.close_learner(message["reader"], message["sequence"])
    return {}


@route("POST", f"{BUFFER}/update")
async def update(context: Context, message: messages.Overwrite) -> messages.Applied:
    """Overwrites the fields named in `rows`, by id. Gives the counts `applied` and `stale`."""
    ids = checked_ids(plain_array(message["ids"], "ids"))
    if packed := message.get("packed"):
        await _inspect(context, chunk := Chunk.from_message(packed))
    else:
        schema = context.catalog.find(context.name).buffer.schema
        ids, chunk = pack_write_back(schema, ids, plain_fields(message.get("rows")))
    service = context.catalog.find(context.name)
    return await service.overwrite(
        service.buffer.without_undone(ids.ravel(), message.get("generation")), chunk, context
    )


@route("POST", f"{BUFFER}/get")
async def get(context: Context, message: messages.Get) -> Reply:
    """Gives `rows` and `ids`, by id."""
    service = context.catalog.find(context.name)
    return await _read(context, message, service, service.buffer.numbers_of(_checked_ids(message["ids"])))


@route("POST", f"{BUFFER}/at")
async def at(context: Context, message: messages.At) -> Reply:
    """Gives `rows` and `ids`, by `positions` or a `slice` of them. The oldest row is 0 and the newest -1."""
    positions, bounds = message.get("positions"), message.get("slice")
    if (positions is None) == (bounds is None):
        raise InvalidRequest("give either 'positions' or 'slice'")
    if bounds and bounds[2] == 0:
        raise InvalidRequest("a slice's step cannot be 0")
    chosen = slice(*bounds) if bounds else checked_positions(plain_array(positions, "positions"))
    service = context.catalog.find(context.name)
    return await _read(context, message, service, service.buffer.numbers_at(chosen))


@route("POST", f"{BUFFER}/clear")
async def clear(context: Context, message: messages.Clear) -> Reply:
    """Drops every row. Settings and schema stay."""
    request = RequestId(message.get("writer", 0), message.get("sequence", 0))
    by_nonce = RequestId.of_nonce(message.get("nonce"), "clear", "")
    context.catalog.find(context.name).clear(request if request.sender else by_nonce)
    return {}


@route("POST", f"{BUFFER}/rename")
async def rename(context: Context, message: messages.Rename) -> Reply:
    """Gives a buffer another name, once its rows are on the disk."""
    request, replace = RequestId.of_nonce(message.get("nonce"), "rename", context.name), message.get("replace", False)
    if message.get("check_only"):
        context.catalog.check_rename(context.name, message["to"], request, replace=replace)
    else:
        await context.catalog.rename(context.name, message["to"], request, replace=replace)
    return {}


@route("POST", f"{BUFFER}/snapshot")
async def snapshot(context: Context, message: messages.TakeSnapshot) -> Reply:
    """Keeps the buffer's exact state on the server's disk. Gives its `time`, `size` and `bytes`."""
    name, label, snapshots = context.name, message["label"], context.catalog.snapshots
    request = RequestId.of_nonce(message.get("nonce"), "snapshot", "")
    if "taken_as" in message:
        return await snapshots.relabel(name, message["taken_as"], label, request)
    return await snapshots.take(context.catalog.find(name), label, request, replace=message.get("replace", False))


@route("GET", f"{BUFFER}/snapshots")
async def snapshots(context: Context, message: Message) -> Reply:
    """Gives `snapshots`: by label, oldest first, each one's `time`, `size` and `bytes`."""
    return {"snapshots": await context.catalog.snapshots.describe(context.name)}


@route("POST", f"{BUFFER}/drop_snapshot")
async def drop_snapshot(context: Context, message: messages.Labelled) -> Reply:
    """Deletes a snapshot."""
    request = RequestId.of_nonce(message.get("nonce"), "drop_snapshot", context.name)
    context.catalog.snapshots.drop(context.name, message["label"], request)
    return {}


@route("POST", f"{BUFFER}/restore")
async def restore(context: Context, message: messages.Restore) -> Reply:
    """Makes the buffer what it was at a snapshot, or forks that under another name. Gives the info."""
    into = context.name if (asked := message.get("into")) is None else checked_name(asked)
    arguments = context.name, message["label"], into, RequestId.of_nonce(message.get("nonce"), "restore", into)
    if message.get("check_only"):
        found = context.catalog.rebuilds.check_restore(*arguments)
        return {"made_by": found and found.made_by, "shard": found and found.settings["shard"]}
    return _describe(context, await context.catalog.rebuilds.restore(*arguments))


@route("POST", f"{BUFFER}/ticket")
async def ticket(context: Context, message: Message) -> Reply:
    """Gives `ticket`, one higher each time. Clients use it to spread their writers over shards."""
    service = context.catalog.find(context.name)
    service.tickets += 1
    return {"ticket": service.tickets}


@route("PUT", "/v1/parameters/{name}")
async def publish(context: Context, message: messages.Publish) -> Reply:
    """Stores policy parameters. Gives their `version`, which is higher than any before."""
    tree, least = plain_tree(message["tree"]), message.get("version", 0)
    version = await context.catalog.parameters.publish(context.name, tree, least, message.get("nonce"), context)
    return {"version": version}


@route("POST", "/v1/parameters/{name}/renumber")
async def renumber(context: Context, message: messages.Renumber) -> Reply:
    """Raises the latest parameters' `version`, for a caller who has seen versions that the server has lost."""
    if not (parameters := context.catalog.parameters.by_name.get(checked_name(context.name))):
        return {"version": 0}
    await parameters.until_writable(context)
    return {"version": parameters.renumber(message["version"])}


@route("GET", "/v1/parameters/{name}")
async def fetch(context: Context, message: messages.Fetch) -> messages.Fetched:
    """Gives `version`, which is 0 before the first publish, and `tree` if that is above `newer_than`."""
    if not (parameters := context.catalog.parameters.by_name.get(checked_name(context.name))):
        return {"version": 0}
    reply = parameters.fetch(newer_than := message.get("newer_than", 0))
    if context.codec is PACKED:
        reply["nonce"] = parameters.nonce
    elif parameters.version > newer_than and parameters.nbytes > (limit := context.reply_limit()):  # These copy it.
        raise InvalidRequest(
            f"parameters of {format_size(parameters.nbytes)} are over the limit of {format_size(limit)} for one "
            "reply in this format"
        )
    return reply


def _not_together(name: str) -> InvalidRequest:
    return InvalidRequest(f"give '{name}' and 'sequence' together: the first is not 0, and the second counts from 1")


def _describe(context: Context, service: BufferService) -> messages.Info:
    return service.describe() | {"max_body": context.catalog.max_body}


def _begin_sample(context: Context, message: messages.Sample) -> tuple[BufferService, SampleRequest]:
    """Applies the priorities that came along."""
    options = cast(SampleOptions, {name: value for name, value in message.items() if name in _OPTIONS})
    service = context.catalog.find(context.name)
    request = SampleRequest(message["batch_size"], options, context.codec.reply_limit)
    if update := message.get("update"):
        service.update_priorities(*_checked_update(service, update), before=request)
    return service, request


async def _read(context: Context, message: messages.Reading, service: BufferService, numbers: Array) -> Reply:
    rows = await service.read(numbers, context.codec.reply_limit, context)
    if not message.get("details"):
        rows["per_row"] = {name: values for name, values in rows["per_row"].items() if name not in _DETAILS}
    return context.codec.spell_rows(rows)


def _checked_ids(ids: Any) -> Array:
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1:  # As our client sends them.
        return ids
    return checked_ids(plain_array(ids, "ids")).ravel()


def _checked_update(
    service: BufferService, update: messages.PriorityUpdate
) -> tuple[Array, Array, tuple[int, int] | None]:
    ids = service.buffer.without_undone(_checked_ids(update["ids"]), update.get("generation"))
    return ids, checked_priorities(plain_array(update["priorities"], "priorities"), len(ids)), update.get("order")


async def _inspect(context: Context, chunk: Chunk) -> None:
    for _ in inspect(chunk):
        await context.traffic.append_gate.enter(after_others=True)
