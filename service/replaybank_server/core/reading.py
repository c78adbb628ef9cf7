"""Replies from slots: plain rows and windows."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.columns import Layout, place_columns

from .store import Store

Reply = dict[str, Any]


def read_rows(store: Store, slots: Array, base: int) -> Reply:
    return gather(store, Layout(store.schema, len(slots)), slots, base)


def read_windows(store: Store, slots: Array, base: int) -> Reply:
    sequences = store.settings.sequences
    assert sequences is not None
    paths = store.streams.follow(slots, sequences.length, across=sequences.episodes == "across")
    layout = Layout(store.schema, len(slots), sequences.length, store.first_only)
    timed = tuple(name for name in store.schema.fields if name not in store.first_only)
    reply = gather(store, layout, slots, base, timed, paths.reshape(-1))
    return reply | {"step_ids": np.where(paths >= 0, _ids(store, paths, base), -1), "first_only": store.first_only}


def _ids(store: Store, slots: Array, base: int) -> Array:
    return (slots - store.head) % store.slots + (base + store.head)


def gather(
    store: Store, layout: Layout, slots: Array, base: int, others: tuple[str, ...] = (), other_slots: Any = None
) -> Reply:
    """The fields in `others` come from `other_slots`, and the rest from `slots`."""
    spans, other_spans, size = _spans(layout, others)
    columns = np.empty(size, np.uint8)
    store.ring.gather(slots, spans, columns)
    if others:
        store.ring.gather(other_slots, other_spans, columns)
    return {"schema": store.schema.encoded, "columns": columns, "ids": _ids(store, slots, base)}


@functools.lru_cache(maxsize=256)
def _spans(layout: Layout, others: Collection[str]) -> tuple[Array, Array, int]:
    placed, size = place_columns(layout)
    spans = np.array([(column.offset, column.size, start) for column, start, _ in placed.values()])
    is_other = np.array([name in others for name in placed])
    return spans[~is_other], spans[is_other], size
