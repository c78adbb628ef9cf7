"""Appending, reading and changing a buffer's rows."""

import math
import secrets
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ..net.retry import Call, Reply, checked_timeout
from ..process.forks import restart_in_children
from ..protocol.arrays import Array, as_array, checked_ids, checked_positions, checked_priorities, require_prioritized
from ..protocol.errors import Conflict, InvalidRequest
from ..protocol.limits import checked_name
from ..protocol.rows.chunk import Chunk
from ..protocol.rows.packer import Packer
from ..protocol.rows.stream_keys import FLAG_BITS, named_key
from ..protocol.rows.write_back import pack_write_back
from ..protocol.schema.roles import first_schema
from ..protocol.schema.schema import Schema, decode_schema
from ..sharding.totals import merge_infos, route
from .steps import Steps, ask, ask_each, ask_one, ask_those_up

PriorityUpdate = dict[str, Any]


class Updated(NamedTuple):
    """How many of the ids given named a stored row, and how many a row that is gone."""

    applied: int
    stale: int


class Sender:
    """An id and its sequence numbers, by which the server recognises a repeated request."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.id, self.sequence = secrets.randbits(62) + 1, 0


class Senders:
    """The ids with nothing in flight. One per process, so that new handles do not fill the server's table."""

    def __init__(self) -> None:
        self.idle: deque[Sender] = deque()
        restart_in_children(self)

    def take(self) -> Sender:
        try:
            return self.idle.pop()
        except IndexError:
            return Sender()

    def _start_afresh(self) -> None:
        self.idle.clear()


_senders = Senders()


def buffer_path(name: str) -> str:
    return f"/v1/buffers/{checked_name(name)}"


class BufferCalls:
    """The calls on one buffer, with what the client last learned about it."""

    def __init__(self, summary: Reply, shards: int) -> None:
        self.name: str = summary["name"]
        self.path = buffer_path(self.name)
        self.shards = shards
        self._packers: deque[Packer] = deque()
        self._turn = secrets.randbelow(shards)
        self._learn(summary)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferCalls, (self.summary, self.shards)

    def _learn(self, summary: Reply) -> None:
        self.summary = summary
        self.kind: str = summary["kind"]
        self.pads_windows = bool(summary["sequences"]) and summary["sequences"]["episodes"] == "pad"
        self.schema = None if summary["schema"] is None else decode_schema(msgpack.packb(summary["schema"]))

    @property
    def max_block_bytes(self) -> float:
        """The largest frame or value of variable length that every shard takes."""
        max_bytes = self.summary["max_bytes"]
        return max_bytes // self.shards if max_bytes and self.kind != "queue" else math.inf

    def refresh(self) -> Steps[Reply]:
        call = Call("GET", self.path, {"brief": True})
        self._learn(merge_infos((yield from ask_those_up(self.shards, call)), self.shards))
        return self.summary

    def info(self, fields: Iterable[str]) -> Steps[Reply]:
        call = Call("GET", self.path, {"fields": [fields] if isinstance(fields, str) else list(fields or ())})
        return merge_infos((yield from ask_those_up(self.shards, call)), self.shards)

    def clear(self) -> Steps[None]:
        yield from ask_each(self.shards, Call("POST", f"{self.path}/clear", {"nonce": secrets.token_hex(8)}))

    def place_writer(self) -> Steps[int]:
        """The shard for a new writer. The first shard that is up deals them out in turn, to every client."""
        up = [shard for shard, info in enumerate((yield from self.refresh()).get("shards", [True])) if info]
        if len(up) == 1:
            return up[0]
        return up[(yield from ask_one(up[0], Call("POST", f"{self.path}/ticket")))["ticket"] % len(up)]

    def require_priorities(self) -> None:
        require_prioritized(self.name, self.kind)

    def schema_for(self, tree: Any, *, batched: bool) -> Schema:
        """The buffer's schema if it is known. Otherwise a proposal, which the server takes or converts from."""
        return self.schema or first_schema(tree, self.summary["roles"], batched=batched)

    def append(
        self, rows: Any, priorities: Any, stream: str | None, timeout: float | None, down: Container[int] = ()
    ) -> Steps[Array]:
        try:
            chunk, exact = self._pack(rows, priorities), self.schema is not None and self.shards == 1
            return (yield from self.append_chunk(chunk, self._place(chunk, stream, down), timeout, exact=exact))
        except (InvalidRequest, Conflict) as error:
            known = self.schema, self.kind
            yield from self.refresh()  # The buffer may have been made or replaced since we last looked.
            if isinstance(error, InvalidRequest) and known == (self.schema, self.kind):
                raise
        chunk = self._pack(rows, priorities)
        return (yield from self.append_chunk(chunk, self._place(chunk, stream, down), timeout))

    def _place(self, chunk: Chunk, stream: str | None, down: Container[int]) -> int:
        if stream is None and self.shards == 1:
            shard = 0
        elif stream is None:
            turns = [(self._turn + step) % self.shards for step in range(1, self.shards + 1)]
            shard = self._turn = next((turn for turn in turns if turn not in down), turns[0])
        else:
            chunk.streams[:] = key = named_key(stream)
            shard = (key >> FLAG_BITS) % self.shards
        return shard

    def append_chunk(self, chunk: Chunk, shard: int, timeout: float | None, **options: bool) -> Steps[Array]:
        """`options` are the message's `exact` and `exported`."""
        sender = _senders.take()
        sender.sequence += 1
        call = self.append_call(chunk, sender.id, sender.sequence, timeout)
        call.message |= options
        reply = yield from ask_one(shard, call)
        _senders.idle.append(sender)  # Not after an error: the request could still be on its way.
        self.note_appended(reply)
        return np.arange(reply["first_id"], reply["first_id"] + reply["count"], dtype=np.int64)

    def append_call(self, chunk: Chunk, writer: int, sequence: int, timeout: float | None) -> Call:
        message = {"packed": chunk.to_message(), "writer": writer, "sequence": sequence}
        return Call("POST", f"{self.path}/append", message, checked_timeout(timeout))

    def end_streams(self, keys: Array, shard: int) -> Steps[Reply]:
        assert self.schema is not None
        no_rows = Packer(self.schema).chunk(np.zeros((0, self.schema.record.itemsize), np.uint8))
        return ask_one(shard, Call("POST", f"{self.path}/append", {"packed": no_rows.to_message(), "ended": keys}))

    def note_appended(self, reply: Reply) -> None:
        if "schema" in reply:
            self.schema = decode_schema(reply["schema"])

    def priority_update(self, ids: Any, priorities: Any) -> PriorityUpdate:
        """A checked copy, to send alone or on a sample."""
        self.require_priorities()
        ids = checked_ids(ids).flatten()
        return {"ids": ids, "priorities": checked_priorities(priorities, len(ids))}

    def split_update(self, update: PriorityUpdate) -> dict[int, PriorityUpdate]:
        if self.shards == 1:
            return {0: update}
        shares = route(update["ids"], self.shards).items()
        return {shard: update | {key: update[key][chosen] for key in ("ids", "priorities")} for shard, chosen in shares}

    def send_priorities(self, update: PriorityUpdate) -> Steps[Updated]:
        """Priorities for a shard that is down are dropped and count as stale: a learner must be able to go on."""
        path, optional = f"{self.path}/priorities", self.shards > 1
        parts = self.split_update(update).items()
        replies = yield from ask({shard: Call("POST", path, part, optional=optional) for shard, part in parts})
        applied = sum(reply["applied"] for reply in replies.values())
        return Updated(applied, len(update["ids"]) - applied)

    def update(self, ids: Any, rows: Any) -> Steps[Updated]:
        if self.schema is None:
            yield from self.refresh()
        ids, chunk = pack_write_back(self.schema, checked_ids(ids), rows)
        calls = {}
        for shard, chosen in route(ids, self.shards).items():
            part = Chunk(chunk.schema, chunk.rows[chosen], chunk.blocks)
            calls[shard] = Call("POST", f"{self.path}/update", {"ids": ids[chosen], "packed": part.to_message()})
        applied = sum(reply["applied"] for reply in (yield from ask(calls)).values())
        return Updated(applied, len(ids) - applied)

    def get(self, ids: Any) -> Steps[Reply]:
        ids = checked_ids(ids).ravel()
        routes = route(ids, self.shards)
        path = f"{self.path}/get"
        replies = yield from ask({shard: Call("POST", path, {"ids": ids[chosen]}) for shard, chosen in routes.items()})
        if len(replies) == 1:
            return next(iter(replies.values()))
        return {"parts": [replies[shard] for shard in routes], "places": np.concatenate([*routes.values()])}

    def at(self, positions: Any) -> Steps[Reply]:
        if self.shards > 1:
            raise InvalidRequest("rows on several shards have no common order: use get(ids), or buffer.shards[i].at")
        if isinstance(positions, slice):
            message: Reply = {"slice": [positions.start, positions.stop, positions.step]}
        else:
            message = {"positions": checked_positions(positions)}
        return (yield from ask_one(0, Call("POST", f"{self.path}/at", message)))

    def _pack(self, rows: Any, priorities: Any) -> Chunk:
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
        return chunk


def spread_priorities(priorities: Any, count: int) -> Array:
    """New rows may share one priority."""
    array = as_array(priorities, "priorities")
    return checked_priorities(array, count if array.ndim else 1)
