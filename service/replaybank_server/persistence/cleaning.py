"""Which block files can go, and moving the last live blocks out of others."""

import asyncio
import logging
from collections.abc import AsyncIterator

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.places import OFFSET_BITS
from replaybank.protocol.blocks.table import BlockTable
from replaybank.protocol.recycling import recycled_bytes

from ..core.storage.extents import MOST_FILES, extents_of, placed_table
from ..core.storage.pool import Pool
from .files.blocks import Series
from .files.shelf import BlockDamage, BlockFile
from .journal import Journal

logger = logging.getLogger("replaybank")

_WASTE_SHARE = 8  # Dead bytes are tolerated up to this part of the live ones, and two files.
_NEARLY_DEAD = 64  # A file of which only this part is live is emptied in any case.
_HANDLES_AT_ONCE = 2**16
_MOVE_BYTES = 2**20


def dead_files(journal: Journal, series: Series) -> list[BlockFile]:
    live = _live_bytes(journal, series)
    dead = [file for file, size in live.items() if not size and (file.size or file.number != series.newest)]
    if dead and journal.buffer.table:
        tables = (chunk.blocks_by_kind.get(series.frame_bytes) for chunk in journal.buffer.table.chunks_aside())
        places = [extents_of(table)["place"] for table in tables if table]
        held = set(np.unique(np.concatenate(places) >> OFFSET_BITS).tolist()) if places else set()
        dead = [file for file in dead if file.number not in held]
    return dead


def sparse_files(journal: Journal, series: Series) -> dict[BlockFile, int]:
    """Those worth emptying, with their live bytes, the emptiest first.

    None is over half live, so moving at most doubles what is written. A ring's oldest file empties by itself, and is
    within what is tolerated.
    """
    live = {file: size for file, size in _live_bytes(journal, series).items() if size}
    waste = sum(file.size - size for file, size in live.items())
    damaged = (series.damaged >> OFFSET_BITS).tolist()
    tolerated = sum(live.values()) // _WASTE_SHARE + 2 * series.file_bytes
    chosen = {}
    for file in sorted(live, key=lambda file: live[file] / max(file.size, 1)):
        is_worth_it = live[file] * (2 if waste > tolerated else _NEARLY_DEAD) <= file.size
        if is_worth_it and file.number not in damaged:
            chosen[file] = live[file]
            waste -= file.size - live[file]
    return chosen


async def empty_files(journal: Journal, series: Series, files: list[BlockFile]) -> None:
    """Their live blocks go to the newest file, while the buffer is in use."""
    if series.open in files:
        series.open = None
    async for table in _blocks_in(journal, series, np.array([file.number for file in files])):
        extents, shelf = extents_of(table), journal.log.blocks.shelf(series.frame_bytes)
        data = recycled_bytes(int(extents["size"].sum(dtype=np.int64)))
        try:
            await asyncio.to_thread(shelf.read, extents, data)
        except BlockDamage as damage:
            series.note_damage(damage.place)
            logger.error("%s", damage)
            return
        places = journal.write_moved(series.frame_bytes, table, data)
        if pool := _pool(journal, series):
            pool.move(table, places)


async def _blocks_in(journal: Journal, series: Series, files: Array) -> AsyncIterator[BlockTable]:
    """A few at a time. The pool is looked up anew each time, because a clear replaces it."""
    start = 0
    while (pool := _pool(journal, series)) and start < pool.handles:
        table = pool.in_files(files, start, min(start + _HANDLES_AT_ONCE, pool.handles))
        bounds = np.flatnonzero(np.diff(table.entries["size"].cumsum(dtype=np.int64) // _MOVE_BYTES)) + 1
        for entries, extents in zip(np.split(table.entries, bounds), np.split(extents_of(table), bounds), strict=True):
            if len(entries):
                yield placed_table(entries, extents)
        start += _HANDLES_AT_ONCE
        await asyncio.sleep(0)


def _pool(journal: Journal, series: Series) -> Pool | None:
    return journal.buffer.table.store.pool_of(series.frame_bytes) if journal.buffer.table else None


def _live_bytes(journal: Journal, series: Series) -> dict[BlockFile, int]:
    pool = _pool(journal, series)
    return {file: pool.live_bytes.item(number % MOST_FILES) if pool else 0 for number, file in series.files.items()}
