"""Ends that only show between a row and the one before it in its stream.

They are found before an append is logged and marked in the rows' stream keys, so recovery does not look again.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.chunk import Chunk
from replaybank.protocol.flags import any_set
from replaybank.protocol.roles import Roles
from replaybank.protocol.schema import Column
from replaybank.protocol.stream_keys import CUT, RESET
from replaybank.protocol.usual_names import present_twin, spelled, usual_role

if TYPE_CHECKING:
    from .store import Store

# Where fewer links than one in this many chain, those are chance: `next_obs` is something else, like another's view.
_CHANCE = 16


class Chaining(NamedTuple):
    """How often a row's observation was, and was not, the next observation of the row before."""

    kept: int = 0
    broken: int = 0


class Marked(NamedTuple):
    chunk: Chunk
    cuts: int
    chaining: Chaining


def observation_pairs(roles: Roles) -> list[tuple[Column, Column]]:
    """Each field whose value a row hands on to the next, and the field in which it does."""
    columns, observed = roles.schema.columns, roles.fields("obs")
    if "obs" not in roles.given:  # Beside an `obs`, a `state` is a network's.
        observed = [name for name in observed if spelled(name).startswith("obs")] or observed
    by_spelling = {spelled(name): name for name in columns}
    twins = {later: by_spelling.get(present_twin(later) or "") for later in roles.fields("next")}
    pairs = [(name, later) for later, name in twins.items() if name in observed]
    if not pairs:  # The next observation has a name of the user's own.
        pairs = [(name, later) for name in observed for later in twins if _below(name) == _below(later)]
    if not pairs and "obs" not in roles.given:
        actions = roles.schema.under(roles.name("action"))
        pairs = [
            (name, later) for later, name in twins.items() if name and not usual_role(name) and name not in actions
        ]
    return [(columns[name], columns[later]) for name, later in pairs if _comparable(columns[name], columns[later])]


def mark_breaks(store: "Store", chunk: Chunk) -> Marked:
    """`chunk`, or a copy in which the rows that do not follow from the one before cut their streams."""
    blueprint, chaining = store.blueprint, store.chaining
    flags, pairs = blueprint.flags, blueprint.observation_pairs
    shows_starts = bool(flags.starts or blueprint.episode_ids)
    if not (pairs or shows_starts or flags.agents > 1) or not chunk.streams.any():
        return Marked(chunk, 0, chaining)
    rows = _Neighbours(store, chunk)
    ended = any_set(flags.ends, rows.before) if flags.ends else np.zeros((len(chunk), 1), bool)
    follows = rows.has_before & ~ended.all(axis=1)
    resets = _starts_episode(store, rows) & follows
    cuts = _agent_restarts(store, rows, ended) & follows & ~resets
    marks = np.zeros(len(chunk), np.int64)
    if not blueprint.runs_across_episodes:  # There the window's own rows show these two to the learner.
        marks |= resets * RESET | cuts * CUT
    if pairs:
        compared = follows & ~resets & ~ended.any(axis=1)
        broken = compared & _differs(rows, pairs)
        count = int(np.count_nonzero(broken))
        chaining = Chaining(chaining.kept + int(np.count_nonzero(compared)) - count, chaining.broken + count)
        if chaining.kept * _CHANCE >= chaining.kept + chaining.broken:
            marks |= broken * CUT
    if marks.any():
        chunk = Chunk(chunk.schema, chunk.rows.copy(), chunk.sheets)
        chunk.streams[:] |= marks
    return Marked(chunk, int(np.count_nonzero(marks & CUT)), chaining)


class _Neighbours:
    """A chunk's values beside those of the rows before, which lie in the chunk or in the store.

    Frames and values of variable length appear as their digests.
    """

    def __init__(self, store: "Store", chunk: Chunk) -> None:
        self._store = store
        self._chunk = chunk
        keys = chunk.streams
        self._rows_before, self._first_rows, self._slots = store.streams.predecessors(keys, store.head)
        self.has_before = (keys != 0) & (keys & (CUT | RESET) == 0)
        self.has_before[self._first_rows] &= self._slots >= 0

    def now(self, name: str) -> Array:
        values = self._chunk.column(name)
        if (group := self._group_of(name)) is None:
            return values
        digests = self._chunk.sheets[group].entries["digest"][:, 0]
        return np.concatenate([np.zeros(1, np.uint64), digests])[values]

    def before(self, name: str) -> Array:
        values, stored = self.now(name)[self._rows_before], self._store.column(name, self._slots)
        group = self._group_of(name)
        values[self._first_rows] = stored if group is None else self._store.pools[group].digests(stored)
        return values

    def _group_of(self, name: str) -> int | None:
        schema = self._chunk.schema
        return next((index for index, group in enumerate(schema.groups) if schema.columns[name] in group.columns), None)


def _starts_episode(store: "Store", rows: _Neighbours) -> Array:
    starts = np.zeros_like(rows.has_before)
    if flags := store.blueprint.flags.starts:
        starts |= any_set(flags, rows.now).all(axis=1)
    for name in store.blueprint.episode_ids:
        starts |= _any_in_row(rows.now(name) != rows.before(name))
    return starts


def _agent_restarts(store: "Store", rows: _Neighbours, ended_before: Array) -> Array:
    """An agent that was done is playing again, or is on its first step, while others go on."""
    flags, restarts = store.blueprint.flags, np.zeros_like(rows.has_before)
    if flags.agents > 1 and flags.ends:
        restarts |= (ended_before & ~any_set(flags.ends, rows.now)).any(axis=1)
    if flags.agents > 1 and flags.starts:
        restarts |= any_set(flags.starts, rows.now).any(axis=1)
    return restarts


def _differs(rows: _Neighbours, pairs: list[tuple[Column, Column]]) -> Array:
    differs = np.zeros_like(rows.has_before)
    for column, later in pairs:
        found, promised = rows.now(column.name), rows.before(later.name)
        if found.dtype.kind == promised.dtype.kind == "f" and found.dtype != promised.dtype:
            narrower = min(found.dtype, promised.dtype, key=lambda dtype: dtype.itemsize)
            with np.errstate(over="ignore"):
                found, promised = found.astype(narrower), promised.astype(narrower)
        unequal = found != promised
        if unequal.any():
            suspects = np.flatnonzero(_any_in_row(unequal))
            found, promised = found[suspects], promised[suspects]
            both_nan = (found != found) & (promised != promised)
            differs[suspects] |= _any_in_row(unequal[suspects] & ~both_nan)
    return differs


def _any_in_row(mask: Array) -> Array:
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))


def _below(name: str) -> str:
    return name.partition(".")[2]


def _comparable(column: Column, later: Column) -> bool:
    if column.pooled or later.pooled:
        return column.field == later.field
    return column.shape == later.shape
