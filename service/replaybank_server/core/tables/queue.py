"""Handing each row out once, oldest first.

Rows leave the ring as they are taken, so a slow reader holds up nobody. Its batch is kept as a finished reply until
the reader acknowledges it.
"""

import time
from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.limits import LEASE_SECONDS, MAX_READERS
from replaybank.protocol.rows.columns import layout_of, place_columns

from ..readers.fields import Reply, read_rows
from ..storage.store import Store

# How long a revocable acknowledgement can be taken back.
_REVOCABLE_SECONDS = 30.0


class Lease(NamedTuple):
    sequence: int
    parts: list[Reply]  # Empty once acknowledged.
    time: float


class Plan(NamedTuple):
    """What taking a batch would do."""

    parts: list[Reply]
    front: list[Reply]
    head: int
    passed_over: int


class Queue:
    """`front` holds rows that are out of the ring and come before it: those that a reader gave back or never got.

    `revocable` holds batches that were acknowledged by a call which may yet be interrupted before it returns them.
    """

    def __init__(self) -> None:
        self.front: list[Reply] = []
        self.leases: dict[int, Lease] = {}
        self.revocable: dict[int, Lease] = {}

    @property
    def front_rows(self) -> int:
        return sum(len(part["ids"]) for part in self.front)

    @property
    def unfinished(self) -> list[Reply]:
        return [*(part for lease in self.leases.values() for part in lease.parts), *self.front]

    @property
    def leased_rows(self) -> int:
        return sum(len(part["ids"]) for part in self.unfinished) - self.front_rows

    @property
    def nbytes(self) -> int:
        return _nbytes(self.unfinished) + _nbytes([lease.parts for lease in self.revocable.values()])

    def repeat(self, reader: int, sequence: int) -> Reply | None:
        """The batch that this request got before. None if it is new."""
        lease = self.leases.get(reader)
        if (acknowledged := self.revocable.get(reader)) and sequence <= acknowledged.sequence:
            lease = acknowledged._replace(parts=[])
        if lease is None and reader and len(self.leases) >= MAX_READERS:
            raise OutOfSpace(f"over the limit of {MAX_READERS:,} readers of one queue: close those that are done")
        if lease is None or sequence > lease.sequence:
            return None
        if sequence < lease.sequence or not lease.parts:
            raise Conflict(f"batch {sequence} of this reader was acknowledged already")
        return joined(lease.parts)

    def available(self, store: Store, most: int, min_version: int | None) -> int:
        """How many rows could be taken, counting no further than `most` needs."""
        if min_version is None:
            return self.front_rows + store.size
        in_front = sum(int(_is_fresh(store, part, min_version).sum()) for part in self.front)
        return in_front + len(_fresh_numbers(store, most, min_version))

    def plan(self, store: Store, count: int, min_version: int | None, limit: int) -> Plan:
        """Takes up to `count` rows on paper. With fewer to be had, every older row is passed over."""
        parts, front, passed_over = [], [], 0
        for part in self.front:
            fresh = _is_fresh(store, part, min_version)
            reached = np.cumsum(fresh) - fresh < count
            count -= int((reached & fresh).sum())
            passed_over += int((reached & ~fresh).sum())
            parts += subset(part, reached & fresh)
            front += subset(part, ~reached)
        numbers = _fresh_numbers(store, count, min_version)[:count]
        head = store.head if count == 0 else int(numbers[-1]) + 1 if len(numbers) == count else store.end
        if len(numbers):
            parts.append(read_rows(store, numbers % store.slots, limit))
        return Plan(parts, front, head, passed_over + head - store.head - len(numbers))

    def take(self, plan: Plan, reader: int | None, sequence: int) -> None:
        """Reader 0 keeps no lease. With None the rows stay, out of the ring."""
        self.front = plan.front if reader is not None else plan.parts + plan.front
        if reader:
            self.revocable.pop(reader, None)
            self.leases[reader] = Lease(sequence, plan.parts, time.monotonic())

    def acknowledge_revocably(self, reader: int, sequence: int) -> None:
        if (lease := self.leases.get(reader)) and lease.sequence == sequence:
            self.revocable[reader] = self.leases.pop(reader)._replace(time=time.monotonic())

    def acknowledge(self, reader: int, sequence: int, *, closing: bool) -> None:
        """The reader is done with the batches up to `sequence`. If it closes, a later one goes back."""
        if closing and reader in self.revocable:
            self.leases[reader] = self.revocable.pop(reader)
        lease = self.leases.get(reader)
        if lease and lease.sequence <= sequence:
            self.leases[reader] = Lease(lease.sequence, [], time.monotonic())
        if lease and closing:
            self.front = sorted(self.leases.pop(reader).parts + self.front, key=lambda part: part["ids"][0])

    def clear(self) -> None:
        """A reader that asks for its lost batch again gets a new one."""
        self.front, self.leases, self.revocable = [], {}, {}

    def state(self) -> dict[str, Any]:
        return {"front": self.front, "leases": _saved(self.leases), "revocable": _saved(self.revocable)}

    def restore(self, state: dict[str, Any]) -> None:
        self.front = state["front"]
        self.leases, self.revocable = _restored(state["leases"]), _restored(state.get("revocable", []))

    def expired(self) -> list[int]:
        return [reader for reader, lease in self.leases.items() if lease.time < time.monotonic() - LEASE_SECONDS]

    def drop_old_revocable(self) -> None:
        oldest = time.monotonic() - _REVOCABLE_SECONDS
        self.revocable = {reader: lease for reader, lease in self.revocable.items() if lease.time >= oldest}


def _saved(leases: dict[int, Lease]) -> list[Any]:
    return [[reader, lease.sequence, lease.parts] for reader, lease in leases.items()]


def _restored(saved: list[Any]) -> dict[int, Lease]:
    return {reader: Lease(sequence, parts, time.monotonic()) for reader, sequence, parts in saved}


def joined(parts: list[Reply]) -> Reply:
    return parts[0] if len(parts) == 1 else {"parts": parts}


def _fresh_numbers(store: Store, count: int, min_version: int | None) -> Array:
    """The first row numbers of the ring that are new enough: at least `count`, or all."""
    span = count
    while True:
        numbers = np.arange(store.head, min(store.head + span, store.end))
        if min_version is None:
            return numbers
        numbers = numbers[store.versions_of(numbers % store.slots) >= min_version]
        if len(numbers) >= count or span >= store.size:
            return numbers
        span *= 4


def _is_fresh(store: Store, part: Reply, min_version: int | None) -> Array:
    if min_version is None or (version := store.blueprint.version) is None:
        return np.ones(len(part["ids"]), bool)
    return place_columns(layout_of(part))[0][version].view(part["columns"]).reshape(-1) >= min_version


def subset(part: Reply, chosen: Array) -> list[Reply]:
    if chosen.all() or not chosen.any():
        return [part] if chosen.any() else []
    placed = place_columns(layout_of(part))[0].values()
    columns = [place.view(part["columns"])[chosen].reshape(-1).view(np.uint8) for place in placed]
    return [part | {"ids": part["ids"][chosen], "columns": np.concatenate(columns)}]


def _nbytes(node: Any) -> int:
    if isinstance(node, dict | list):
        return sum(map(_nbytes, node.values() if isinstance(node, dict) else node))
    return getattr(node, "nbytes", 0)
