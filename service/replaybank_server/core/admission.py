"""The checks that a buffer's input must pass. None of them changes the buffer."""

import numpy as np

from replaybank.protocol.arrays import Array, checked_priorities, no_priorities
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_REPLY_BYTES
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.flags import Flags
from replaybank.protocol.schema.roles import Roles, with_float_reward
from replaybank.protocol.schema.schema import PREFIX_BYTES

from .blueprint import as_stored
from .buffer import Buffer
from .readers.reader import check_reply_size
from .storage.store import Store


def admit_rows(buffer: Buffer, chunk: Chunk, may_hold_nan: bool) -> Chunk:
    """The chunk under the buffer's schema, or under the one that it would give the buffer."""
    settings = buffer.settings
    schema = buffer.schema or as_stored(with_float_reward(chunk.schema, settings.roles), settings.roles)
    if chunk.schema.encoded != schema.encoded:
        check_reply_size(len(chunk), chunk.raw_bytes, MAX_REPLY_BYTES)
        sent, chunk = chunk, buffer.pack(schema, chunk.unpack())
        chunk.rows[:, :PREFIX_BYTES] = sent.rows[:, :PREFIX_BYTES]
    flags = buffer.table.store.blueprint.flags if buffer.table else Flags(Roles(settings.roles, schema))
    if flags.floats and not may_hold_nan:
        flags.refuse_nan(chunk.column)
    given = chunk.priorities
    given = given[given == given]
    if len(given):
        if not settings.has_priorities:
            raise no_priorities(buffer.name, settings.kind)
        checked_priorities(given, len(given))
    if settings.sequences and np.count_nonzero(chunk.streams) != len(chunk):
        raise InvalidRequest(f"buffer '{buffer.name}' needs a stream for each row: use a writer or append(stream=)")
    return chunk


def check_write_back(store: Store, ids: Array, chunk: Chunk) -> None:
    if len(ids) != len(chunk):
        raise InvalidRequest(f"there are {len(ids)} ids for {len(chunk)} rows")
    schema, fixed = store.schema, _fixed_fields(store)
    for name, field in chunk.schema.fields.items():
        if schema.fields.get(name) != field:
            raise InvalidRequest(f"field '{name}' is {field}, but the buffer stores {schema.fields.get(name)}")
        if schema.stacks.get(name) != chunk.schema.stacks.get(name):
            raise InvalidRequest(f"field '{name}' is cut into other frames than the buffer's: open the buffer again")
        if name in fixed:
            raise InvalidRequest(f"field '{name}' cannot be updated: episodes, windows and versions are built on it")


def _fixed_fields(store: Store) -> list[str | None]:
    blueprint, flags = store.blueprint, store.blueprint.flags
    fixed = [blueprint.version, *(blueprint.roles.given.get(role, role) for role in ("terminated", "truncated"))]
    if len(store.streams):  # Without them, people relabel `masks` or `dones` along with the reward.
        fixed += [flag.name for flag in (*flags.stops, *flags.starts)]
    return fixed
