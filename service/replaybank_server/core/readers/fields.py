"""Replies from slots: plain rows and windows."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_BATCH_ROWS, format_size
from replaybank.protocol.rows.columns import Layout, place_columns
from replaybank.protocol.rows.write_back import PADDING
from replaybank.protocol.schema.flags import any_set

from ..selectors.versions import NO_FLOOR
from ..storage.pool import Pool
from ..storage.store import Store

Reply = dict[str, Any]


def read_rows(store: Store, slots: Array, limit: int) -> Reply:
    return gather(store, Layout(store.schema, len(slots)), slots, limit)


def read_windows(store: Store, slots: Array, limit: int) -> Reply:
    blueprint = store.blueprint
    paths, first_only = store.windows(slots), blueprint.first_only
    if store.gate and store.gate.floor != NO_FLOOR and store.settings.pads_windows:
        # A window that was finished early has a version that leaves out the steps which came since.
        paths[np.logical_or.accumulate(store.versions_of(paths) < store.gate.floor, axis=1)] = -1
    layout = Layout(store.schema, len(slots), paths.shape[1], first_only)
    timed = tuple(name for name in store.schema.fields if name not in first_only)
    reply = gather(store, layout, slots, limit, timed, paths.reshape(-1))
    reply |= {"step_ids": np.where(paths >= 0, store.ids_of(paths), PADDING), "first_only": first_only}
    if blueprint.flags.agents > 1 and blueprint.flags.ends and not blueprint.runs_across_episodes:
        reply["agents_valid"] = _agents_valid(store, paths)
    return reply


def _agents_valid(store: Store, paths: Array) -> Array:
    """For each window, step and agent: whether it is a real step, up to the one in which that agent's episode ends."""
    flags = store.blueprint.flags
    ended = any_set(flags.ends, lambda name: store.column(name, paths.reshape(-1))).reshape(*paths.shape, -1)
    valid = np.repeat(paths[..., None] >= 0, flags.agents, axis=2)
    valid[:, 1:] &= ~np.logical_or.accumulate(ended[:, :-1], axis=1)
    return valid


def gather(
    store: Store, layout: Layout, slots: Array, limit: int, others: tuple[str, ...] = (), other_slots: Any = None
) -> Reply:
    """The fields in `others` come from `other_slots`, and the rest from `slots`."""
    spans, other_spans, size = _spans(layout, others)
    columns = np.empty(size, np.uint8)
    store.ring.gather(slots, spans, columns)
    if others:
        store.ring.gather(other_slots, other_spans, columns)
    reply = {"schema": store.schema.encoded, "columns": columns, "ids": store.ids_of(slots)}
    if store.pools:
        reply["sheets"] = [_block_reply(pool, layout, columns, limit) for pool in store.pools]
    return reply


def _block_reply(pool: Pool, layout: Layout, columns: Array, limit: int) -> Reply:
    placed = place_columns(layout)[0]
    first, last = (placed[pool.group.columns[end].name] for end in (0, -1))
    references = columns[first.start : last.start + last.view(columns).nbytes].view(np.int32)
    if not pool.group.frame_bytes:
        check_reply_size(layout.rows, int(pool.sizes(references).sum(dtype=np.int64)), limit)
    return pool.reply(references)


def check_reply_size(rows: int, size: int, limit: int) -> None:
    if rows > MAX_BATCH_ROWS or size > limit:
        raise InvalidRequest(
            f"{rows:,} rows ({format_size(size)}) are over the limit of {MAX_BATCH_ROWS:,} rows "
            f"or {format_size(limit)} for one reply in this format"
        )


@functools.lru_cache(maxsize=256)
def _spans(layout: Layout, others: Collection[str]) -> tuple[Array, Array, int]:
    placed, size = place_columns(layout)
    spans = np.array([(column.offset, column.size, start) for column, start, _ in placed.values()])
    is_other = np.array([name in others for name in placed])
    return spans[~is_other], spans[is_other], size
