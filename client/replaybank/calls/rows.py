"""Appending, reading and changing a buffer's rows."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..protocol.arrays import Array, as_array, checked_ids, checked_positions, checked_priorities, no_priorities
from ..protocol.errors import Conflict, InvalidRequest
from ..protocol.limits import checked_name
from ..protocol.messages import Append, Appended, Applied, At, Clear, Find, Get, Info, Overwrite, PriorityUpdate
from ..protocol.rows.chunk import Chunk
from ..protocol.rows.packer import Packer
from ..protocol.rows.replies import Decoded, decode_rows
from ..protocol.rows.stream_keys import named_key
from ..protocol.rows.write_back import pack_write_back
from ..protocol.schema.roles import first_schema
from ..protocol.schema.schema import Schema, decode_schema, encode_schema
from .call import Call, Steps, checked_timeout
from .generations import changing
from .senders import Senders

_senders = Senders()


class Updated(NamedTuple):
    """How many of the ids given named a stored row, and how many a row that is gone."""

    applied: int
    stale: int


def buffer_path(name: str) -> str:
    return f"/v1/buffers/{checked_name(name)}"


class BufferCalls:
    """The calls on one buffer, with what the client last learned about it."""

    shards = 1
    generation: int | None = None  # Of the batch that this handle last drew, unless it has got other ids since.
    amend_proposal: Callable[[Schema], Schema] | None = None  # For a caller who knows what a first step cannot show.

    def __init__(self, summary: Info) -> None:
        self.name: str = summary["name"]
        self.path = buffer_path(self.name)
        self._packers: deque[Packer] = deque()
        self._learn(summary)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packers": deque()}

    def _learn(self, summary: Info) -> None:
        self.summary = summary
        self.kind: str = summary["kind"]
        self.is_queue, self.has_priorities = self.kind == "queue", self.kind == "prioritized"
        self.pads_windows = bool(summary["sequences"]) and summary["sequences"]["episodes"] == "pad"
        self.schema = decode_schema(encode_schema(summary["schema"], summary["frames"])) if summary["schema"] else None

    @property
    def max_block_bytes(self) -> float:
        """The largest frame or value of variable length that every shard takes."""
        max_bytes = self.summary["max_bytes"]
        return max_bytes // self.shards if max_bytes and not self.is_queue else math.inf

    def require_priorities(self) -> None:
        if not self.has_priorities:
            raise no_priorities(self.name, self.kind)

    def schema_for(self, tree: Any, *, batched: bool) -> Schema:
        """The buffer's schema if it is known. Otherwise a proposal, which the server takes or converts from."""
        if self.schema:
            return self.schema
        proposal = first_schema(tree, self.summary["roles"], batched=batched)
        return self.amend_proposal(proposal) if self.amend_proposal else proposal

    def priority_update(self, ids: Any, priorities: Any) -> PriorityUpdate:
        """A checked copy, to send alone or on a sample."""
        self.require_priorities()
        ids = checked_ids(ids).flatten()
        return {"ids": ids, "priorities": checked_priorities(priorities, len(ids)), "generation": self.generation}

    def append_call(self, chunk: Chunk, message: Append, timeout: float | None) -> Call:
        return Call("POST", f"{self.path}/append", {**message, "packed": chunk.to_message()}, timeout)

    def note_drawn(self, rows: Decoded) -> None:
        if self.shards == 1:  # Theirs is a sum.
            self.generation = rows.reply.get("generation")

    def note_appended(self, reply: Appended) -> None:
        if encoded := reply.get("schema"):
            self.schema = decode_schema(encoded)

    def refresh(self) -> Steps[Info]:
        self._learn((yield from self.describe({"brief": True})))
        return self.summary

    def info(self, fields: Iterable[str]) -> Steps[Info]:
        return self.describe({"fields": [fields] if isinstance(fields, str) else list(fields or ())})

    def append(self, rows: Any, priorities: Any, stream: str | None, timeout: float | None) -> Steps[Array]:
        wait = checked_timeout(timeout)
        try:
            options: Append = {"exact": self.schema is not None}
            return (yield from self.append_chunk(self._pack(rows, priorities, stream), options, wait))
        except (InvalidRequest, Conflict) as error:
            known = self.schema, self.kind
            yield from self.refresh()  # The buffer may have been made or replaced since we last looked.
            if isinstance(error, InvalidRequest) and known == (self.schema, self.kind):
                raise
        return (yield from self.append_chunk(self._pack(rows, priorities, stream), {}, wait))

    def update(self, ids: Any, rows: Any) -> Steps[Updated]:
        if self.schema is None:
            yield from self.refresh()
        return (yield from self.overwrite(*pack_write_back(self.schema, checked_ids(ids), rows)))

    # The rest are one request each. Those are what `sharding` spreads over its servers.

    def describe(self, message: Find) -> Steps[Info]:
        return (yield Call("GET", self.path, message))

    def place_writer(self) -> Steps[int]:
        """The shard for a new writer."""
        yield from self.refresh()
        return 0

    def append_chunk(self, chunk: Chunk, options: Append, wait: float) -> Steps[Array]:
        sender = _senders.take()
        sender.sequence += 1
        reply = yield self.append_call(chunk, {**options, "writer": sender.id, "sequence": sender.sequence}, wait)
        _senders.idle.append(sender)  # Not after an error: the request could still be on its way.
        self.note_appended(reply)
        self.generation = None
        return np.arange(reply["first_id"], reply["first_id"] + reply["count"], dtype=np.int64)

    def end_streams(self, keys: Array) -> Steps[None]:
        assert self.schema is not None
        no_rows = Packer(self.schema).chunk(np.zeros((0, self.schema.record.itemsize), np.uint8))
        yield self.append_call(no_rows, {"ended": keys}, None)

    def sample(self, call: Call) -> Steps[Decoded]:
        return decode_rows((yield call))

    def send_priorities(self, update: PriorityUpdate) -> Steps[Updated]:
        reply: Applied = yield Call("POST", f"{self.path}/priorities", update)
        return Updated(reply["applied"], len(update["ids"]) - reply["applied"])

    def overwrite(self, ids: Array, chunk: Chunk) -> Steps[Updated]:
        reply: Applied = yield Call(
            "POST", f"{self.path}/update", Overwrite(ids=ids, packed=chunk.to_message(), generation=self.generation)
        )
        return Updated(**reply)

    def get(self, ids: Any, *, details: bool = False) -> Steps[Decoded]:
        self.generation = None
        return decode_rows((yield Call("POST", f"{self.path}/get", Get(ids=checked_ids(ids).ravel(), details=details))))

    def at(self, positions: Any, *, details: bool = False) -> Steps[Decoded]:
        self.generation = None
        if isinstance(positions, slice):
            message = At(slice=(positions.start, positions.stop, positions.step), details=details)
        else:
            message = At(positions=checked_positions(positions), details=details)
        return decode_rows((yield Call("POST", f"{self.path}/at", message)))

    def clear(self) -> Steps[None]:
        sender = _senders.take()
        sender.sequence += 1
        with changing(self.name):
            yield Call("POST", f"{self.path}/clear", Clear(writer=sender.id, sequence=sender.sequence))
        _senders.idle.append(sender)

    def _pack(self, rows: Any, priorities: Any, stream: str | None) -> Chunk:
        schema = self.schema_for(rows, batched=True)
        try:
            packer = self._packers.pop()
        except IndexError:
            packer = Packer(schema)
        if packer.schema.encoded != schema.encoded:
            packer = Packer(schema)
        chunk = packer.pack_chunk(rows)
        self._packers.append(packer)
        if priorities is not None:
            self.require_priorities()
            chunk.priorities[:] = spread_priorities(priorities, len(chunk))
        if stream is not None:
            chunk.streams[:] = named_key(stream)
        return chunk


def spread_priorities(priorities: Any, count: int) -> Array:
    """New rows may share one priority."""
    array = as_array(priorities, "priorities")
    return checked_priorities(array, count if array.ndim else 1)
