"""Copies of a table that are written while it changes: its rows, and its priorities.

Neither is of one moment. That does no harm, because the log from before the copy began is replayed over the rows,
and a slot that was reused during a checkpoint belongs to a row that the log evicts.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from ..core.tables.table import Table
from .files.log import Log
from .files.records import FORMAT, Kind, message_record, replace_file, sync_path, write_all
from .journal import Journal

CHECKPOINT = "priorities.checkpoint"
COMPACTED = ".snapshot"  # The suffix is older than the snapshots that users take.
_SLICE_BYTES = 2**20
_SLICE_ROWS = 2**18


async def write_compacted(journal: Journal, first: int, save: Callable[[], Awaitable[None]]) -> Path:
    """Writes the live rows from number `first` up to the open segment, which has just begun.

    They replace the earlier segments. `save` syncs the log, and is called about once a second meanwhile.
    """
    buffer, log, table = journal.buffer, journal.log, journal.buffer.table
    assert table is not None
    store, path = table.store, log.directory / f"{log.number:010}{COMPACTED}"
    partial, end, saved_at = path.with_suffix(".partial"), store.end, time.monotonic()
    identity = journal.identity(buffer.settings, buffer.schema)
    try:
        await asyncio.to_thread(_add_to, partial, message_record(Kind.SETTINGS, identity))
        while True:
            first = min(max(first, store.head), end)
            stop = min(first + store.rows_in(_SLICE_BYTES), end)
            await asyncio.to_thread(_add_to, partial, _rows_record(table, first, stop))
            if stop == end:
                break
            first = stop
            if time.monotonic() > saved_at + 1:
                await save()
                saved_at = time.monotonic()
        await asyncio.to_thread(sync_path, partial)
        journal.roll()  # A queue's takes are replayed from the last segment, and may need rows that were not copied.
        await log.sync()  # The copy may rely on any change up to now.
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    await asyncio.to_thread(sync_path, log.directory)
    return path


def _add_to(path: Path, parts: list[Any]) -> None:
    # The thread has a descriptor of its own: a cancelled task would close a shared one, whose number is then reused.
    with path.open("ab", buffering=0) as file:
        write_all(file.fileno(), parts)


def _rows_record(table: Table, first: int, stop: int) -> list[Any]:
    chunk, state = table.rows_state(first, stop)
    return message_record(Kind.ROWS, {"first": first, "packed": chunk.to_message(), **state})


async def write_checkpoint(table: Table, log: Log) -> None:
    records = priority_records(table)
    await log.sync()
    await asyncio.to_thread(replace_file, log.directory / CHECKPOINT, records)


def priority_records(table: Table) -> Iterator[list[Any]]:
    """Of the rows that are live now. Each slice is read as its record is asked for."""
    store = table.store
    head, end = store.head, store.end

    def slice_from(first: int) -> list[Any]:
        priorities = table.priorities_of(store.slots_of(first, min(first + _SLICE_ROWS, end)))
        return message_record(Kind.PRIORITIES, {"format": FORMAT, "first": first, "priorities": priorities})

    return map(slice_from, range(head, end, _SLICE_ROWS))
