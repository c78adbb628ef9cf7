"""The checks that a buffer's input must pass. None of them changes the buffer."""

import numpy as np

from replaybank.protocol.arrays import Array, checked_priorities
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_REPLY_BYTES
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.flags import Flags
from replaybank.protocol.schema.roles import Roles, with_float_reward
from replaybank.protocol.schema.schema import PREFIX_BYTES

from .buffer import Buffer
from .readers.fields import check_reply_size
from .storage.store import Store


def prepare_append(buffer: Buffer, chunk: Chunk) -> Chunk:
    """A chunk with rows, under the buffer's schema or the one that it would give the buffer."""
    settings = buffer.settings
    schema = buffer.schema or with_float_reward(chunk.schema, settings.roles)
    if chunk.schema.encoded != schema.encoded:
        check_reply_size(len(chunk), chunk.raw_bytes, MAX_REPLY_BYTES)
        sent, chunk = chunk, buffer.pack(schema, chunk.unpack())
        chunk.rows[:, :PREFIX_BYTES] = sent.rows[:, :PREFIX_BYTES]
    given = chunk.priorities
    given = given[given == given]
    if len(given):
        buffer.require_priorities()
        checked_priorities(given, len(given))
    streamed = np.count_nonzero(chunk.streams)
    if streamed != len(chunk) and settings.sequences:
        raise InvalidRequest(f"buffer '{buffer.name}' needs a stream for each row: use a writer or append(stream=)")
    if streamed and buffer.store:
        buffer.store.streams.check_room(chunk.streams, buffer.store.head)
    if buffer.queue and len(chunk) > settings.capacity:
        raise InvalidRequest(
            f"{len(chunk)} rows at once are more than queue '{buffer.name}' holds: {settings.capacity}"
        )
    return chunk


def check_flags(buffer: Buffer, chunk: Chunk) -> None:
    if buffer.store and buffer.store.schema.encoded == chunk.schema.encoded:
        flags = buffer.store.blueprint.flags
    else:
        flags = Flags(Roles(buffer.settings.roles, chunk.schema))
    flags.refuse_nan(chunk.column)


def check_write_back(buffer: Buffer, ids: Array, chunk: Chunk) -> None:
    if buffer.queue:
        raise InvalidRequest(f"buffer '{buffer.name}' is a queue, whose rows cannot be updated")
    if buffer.store is None:
        raise InvalidRequest(f"buffer '{buffer.name}' has no rows yet, so there are none to update")
    if len(ids) != len(chunk):
        raise InvalidRequest(f"there are {len(ids)} ids for {len(chunk)} rows")
    blueprint, fixed = buffer.store.blueprint, _fixed_fields(buffer.store)
    for name, field in chunk.schema.fields.items():
        if blueprint.schema.fields.get(name) != field:
            raise InvalidRequest(
                f"field '{name}' is {field}, but the buffer stores {blueprint.schema.fields.get(name)}"
            )
        if name in fixed:
            raise InvalidRequest(f"field '{name}' cannot be updated: episodes, windows and versions are built on it")


def _fixed_fields(store: Store) -> list[str | None]:
    blueprint, flags = store.blueprint, store.blueprint.flags
    fixed = [blueprint.version, *(blueprint.roles.given.get(role, role) for role in ("terminated", "truncated"))]
    if store.streams.has_streams:  # Without them, people relabel `masks` or `dones` along with the reward.
        fixed += [flag.name for flag in (*flags.stops, *flags.starts)]
    return fixed
