"""Each call of the API, built and checked once for every way of sending it."""

import dataclasses
import numbers
import secrets
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np

from .protocol.arrays import Array, as_array, checked_ids, checked_positions, checked_priorities
from .protocol.chunk import Chunk
from .protocol.errors import InvalidRequest
from .protocol.limits import checked_name
from .protocol.packer import Packer
from .protocol.roles import Roles
from .protocol.schema import Schema, decode_schema
from .protocol.stream_keys import named_key
from .retry import Call, Reply, checked_timeout
from .sequences import Sequences
from .transport import Sender


def checked_count(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise InvalidRequest(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _path(name: str) -> str:
    return f"/v1/buffers/{checked_name(name)}"


def create(name: str, *, schema: Any, sequences: Sequences | None, **settings: Any) -> Call:
    settings["sequences"] = dataclasses.asdict(sequences) if isinstance(sequences, Sequences) else sequences
    declared = None if schema is None else Schema.declare(schema).describe()
    return Call("PUT", _path(name), {**settings, "schema": declared, "nonce": secrets.token_hex(8)})


def find(name: str, timeout: float | None) -> Call:
    return Call("GET", _path(name), {"brief": True}, checked_timeout(timeout))


def list_buffers() -> Call:
    return Call("GET", "/v1/buffers")


def delete(name: str) -> Call:
    return Call("DELETE", _path(name), {"nonce": secrets.token_hex(8)})


class BufferCalls:
    """The calls on one buffer, with what the client last learned about it."""

    def __init__(self, info: Reply) -> None:
        self.name: str = info["name"]
        self._path = _path(self.name)
        self._packers: deque[Packer] = deque()
        self.learn(info)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packers": deque()}

    def learn(self, info: Reply) -> None:
        self.kind: str = info["kind"]
        self.max_body: int = info["max_body"]
        self.roles = Roles(info["roles"])
        self.schema = None if info["schema"] is None else decode_schema(msgpack.packb(info["schema"]))

    def require_priorities(self) -> None:
        if self.kind != "prioritized":
            raise InvalidRequest(f"buffer '{self.name}' is {self.kind}: for priorities create it as kind='prioritized'")

    def schema_for(self, tree: Any, *, batched: bool) -> Schema:
        """The buffer's schema if it is known. Otherwise a proposal, which the server takes or converts from."""
        return self.schema or Schema.infer(tree, batched=batched, reward=self.roles.name("reward"))

    def pack(self, rows: Any, priorities: Any, stream: str | None) -> Chunk:
        chunk = self._pack(self.schema_for(rows, batched=True), rows)
        if stream is not None:
            chunk.streams[:] = named_key(stream)
        if priorities is not None:
            self.require_priorities()
            chunk.priorities[:] = spread_priorities(priorities, len(chunk))
        return chunk

    def _pack(self, schema: Schema, rows: Any) -> Chunk:
        try:
            packer = self._packers.pop()
        except IndexError:
            packer = Packer(schema)
        if packer.schema.encoded != schema.encoded:
            packer = Packer(schema)
        chunk = packer.pack_chunk(rows)
        self._packers.append(packer)
        return chunk

    def append(self, chunk: Chunk, sender: Sender, timeout: float | None) -> Call:
        wait = checked_timeout(timeout)
        sender.sequence += 1
        message = {"packed": chunk.to_message(), "writer": sender.id, "sequence": sender.sequence}
        return Call("POST", f"{self._path}/append", message, wait)

    def appended(self, reply: Reply) -> Array:
        """The ids of an append."""
        if "schema" in reply:
            self.schema = decode_schema(reply["schema"])
        return np.arange(reply["first_id"], reply["first_id"] + reply["count"], dtype=np.int64)

    def sample(self, batch_size: int, n_step: int, gamma: float | None, timeout: float | None) -> Call:
        message: dict[str, Any] = {"batch_size": checked_count(batch_size, "batch_size")}
        if n_step != 1 or gamma is not None:
            message |= {"n_step": n_step, "gamma": gamma}
        return Call("POST", f"{self._path}/sample", message, checked_timeout(timeout))

    def priority_update(self, ids: Any, priorities: Any) -> dict[str, Array]:
        """A checked copy, to send alone or on a sample."""
        self.require_priorities()
        ids = checked_ids(ids).flatten()
        return {"ids": ids, "priorities": checked_priorities(priorities, len(ids))}

    def update_priorities(self, update: dict[str, Array]) -> Call:
        return Call("POST", f"{self._path}/priorities", update)

    def get(self, ids: Any) -> Call:
        return Call("POST", f"{self._path}/get", {"ids": checked_ids(ids).ravel()})

    def at(self, positions: Any) -> Call:
        if isinstance(positions, slice):
            return Call("POST", f"{self._path}/at", {"slice": [positions.start, positions.stop, positions.step]})
        return Call("POST", f"{self._path}/at", {"positions": checked_positions(positions)})

    def info(self, fields: Iterable[str]) -> Call:
        return Call("GET", self._path, {"fields": [fields] if isinstance(fields, str) else list(fields)})

    def summary(self) -> Call:
        return Call("GET", self._path, {"brief": True})

    def clear(self) -> Call:
        return Call("POST", f"{self._path}/clear")


def spread_priorities(priorities: Any, count: int) -> Array:
    """New rows may share one priority."""
    array = as_array(priorities, "priorities")
    return checked_priorities(array, count if array.ndim else 1)
