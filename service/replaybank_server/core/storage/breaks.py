"""Ends that only show between a row and the one before it in its stream.

They are found before an append is logged and marked in the rows' stream keys, so recovery does not look again.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.stream_keys import CUT, RESET
from replaybank.protocol.schema.flags import any_set
from replaybank.protocol.schema.schema import Column

from ..kernels import BoolsOut, Ints, kernel, reads, same_bytes
from .grouping import Grouping
from .store import Chaining, Store

_RowBytes = Annotated[Array, reads("u1", 2, "A")]


class Marked(NamedTuple):
    chunk: Chunk
    cuts: int
    chaining: Chaining


def mark_breaks(store: Store, chunk: Chunk, grouping: Grouping) -> Marked:
    """`chunk`, or a copy in which the rows that do not follow from the one before cut their streams."""
    blueprint, chaining = store.blueprint, store.chaining
    flags, pairs = blueprint.flags, blueprint.observation_pairs
    shows_starts = bool(flags.starts or blueprint.episode_ids or flags.agents > 1)
    if not (pairs or shows_starts):
        return Marked(chunk, 0, chaining)
    rows = _Neighbours(store, chunk, grouping)
    ended, stopped = flags.read_ends(rows.before, len(chunk))
    compared = rows.has_before & ~stopped
    marks = np.zeros(len(chunk), np.int64)
    if shows_starts:
        follows = rows.has_before & ~ended.all(axis=1)
        resets = follows & _starts_episode(store, rows)
        compared &= ~resets
        if not blueprint.runs_across_episodes:  # There the window's own rows show these two to the learner.
            marks[follows & _agent_restarts(store, rows, ended)] = CUT
            marks[resets] = RESET
    if pairs:
        broken = compared & rows.differ(pairs)
        count = int(np.count_nonzero(broken))
        chaining = Chaining(chaining.kept + int(np.count_nonzero(compared)) - count, chaining.broken + count)
        if count and chaining.shows_breaks:
            marks[broken] = CUT
    if not np.count_nonzero(marks):
        return Marked(chunk, 0, chaining)
    marked = Chunk(chunk.schema, chunk.rows.copy(), chunk.blocks)
    marked.streams[:] |= marks
    return Marked(marked, int(np.count_nonzero(marks == CUT)), chaining)


class _Neighbours:
    """A chunk's values beside those of the rows before, which lie in the chunk or in the store.

    Frames and values of variable length appear as their digests.
    """

    def __init__(self, store: Store, chunk: Chunk, grouping: Grouping) -> None:
        self._store = store
        self._chunk = chunk
        keys = chunk.streams
        names, _, self._before = grouping
        self._first_rows = np.flatnonzero(self._before < 0)  # Each stream's, in the order of `names`.
        self._slots = store.streams.newest_slots(names, store.head)
        self.has_before = (keys != 0) & (keys & (CUT | RESET) == 0)
        self.has_before[self._first_rows] &= self._slots >= 0

    def now(self, name: str) -> Array:
        values = self._chunk.column(name)
        if (group := self._group_of(name)) is None:
            return values
        digests = self._chunk.blocks[group].entries["digest"][:, 0]
        return np.concatenate([np.zeros(1, np.uint64), digests])[values]

    def before(self, name: str) -> Array:
        values = self.now(name)[self._before]
        values[self._first_rows] = self._stored(name)
        return values

    def differ(self, pairs: list[tuple[Column, Column]]) -> Array:
        """Whether any first field of a pair is not what the second was in the row before."""
        differs = np.zeros(len(self._chunk), bool)
        for column, later in pairs:
            values = self.now(column.name), self.now(later.name), self._stored(later.name)
            dtype = _common_dtype(values[0].dtype, values[1].dtype)
            found, promised, stored = (_bytes_of(array, dtype) for array in values)
            _compare(found, promised, stored, self._before, differs)
        return differs

    def _stored(self, name: str) -> Array:
        """For each stream, its newest stored row's."""
        values, group = self._store.column(name, self._slots), self._group_of(name)
        return values if group is None else self._store.pools[group].digests(values)

    def _group_of(self, name: str) -> int | None:
        schema = self._chunk.schema
        return next((index for index, group in enumerate(schema.groups) if schema.columns[name] in group.columns), None)


def _starts_episode(store: Store, rows: _Neighbours) -> Array:
    blueprint = store.blueprint
    ids = [blueprint.schema.columns[name] for name in blueprint.episode_ids]
    starts = rows.differ(list(zip(ids, ids, strict=True)))
    if blueprint.flags.starts:
        starts |= any_set(blueprint.flags.starts, rows.now).all(axis=1)
    return starts


def _agent_restarts(store: Store, rows: _Neighbours, ended_before: Array) -> Array:
    """An agent that was done is playing again, or is on its first step, while others go on."""
    flags, restarts = store.blueprint.flags, np.zeros_like(rows.has_before)
    if flags.agents > 1 and flags.ends:
        restarts |= (ended_before & ~any_set(flags.ends, rows.now)).any(axis=1)
    if flags.agents > 1 and flags.starts:
        restarts |= any_set(flags.starts, rows.now).any(axis=1)
    return restarts


def _common_dtype(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any]:
    """Of two floats the narrower, to which the same value may have been rounded."""
    if one.kind == other.kind == "f":
        return one if one.itemsize <= other.itemsize else other
    return np.promote_types(one, other)


def _bytes_of(values: Array, dtype: np.dtype[Any]) -> Array:
    """Each row's, which lie together. As bytes, NaN equals NaN."""
    if values.dtype != dtype:
        with np.errstate(over="ignore"):
            values = values.astype(dtype, order="C")
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    if rows.shape[1] > 1 and rows.strides[1] != dtype.itemsize:
        rows = np.ascontiguousarray(rows)
    return rows.view(np.uint8)


@kernel
def _compare(found: _RowBytes, promised: _RowBytes, stored: _RowBytes, before: Ints, differs: BoolsOut) -> None:
    """`before` is a `Grouping`'s: below 0 it stands for a stream, whose newest row is in `stored`."""
    for row in range(len(before)):
        earlier, index = (promised, before[row]) if before[row] >= 0 else (stored, -1 - before[row])
        if not same_bytes(found, row * found.strides[0], earlier, index * earlier.strides[0], found.shape[1]):
            differs[row] = True
