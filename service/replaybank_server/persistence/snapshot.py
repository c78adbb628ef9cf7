"""Copies of a store that are written while it changes: its rows, and its priorities.

Neither is of one moment. That does no harm, because the log from before the copy began is replayed over a snapshot,
and a slot that was reused during a checkpoint belongs to a row that the log evicts.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.protocol.rows.chunk import Chunk

from ..core.storage.store import Store
from ..core.storage.streams import ENDS_EPISODE, LINK, STOPS_RETURN
from .log import Log
from .records import FORMAT, Kind, message_record, replace_file, sync_path, write_all
from .state import Message

CHECKPOINT = "priorities.checkpoint"
_SLICE_BYTES = 2**20
_SLICE_ROWS = 2**18


async def write_snapshot(store: Store, log: Log, identity: Message, save: Callable[[], Awaitable[Any]]) -> Path:
    """Writes the live rows from before the open segment, which has just begun. They replace the earlier segments.

    `save` syncs the log. It is called about once a second meanwhile.
    """
    path = log.directory / f"{log.number:010}.snapshot"
    partial, first, end, saved_at = path.with_suffix(".partial"), 0, store.end, time.monotonic()
    try:
        await asyncio.to_thread(_add_to, partial, message_record(Kind.SETTINGS, identity))
        while first < end:
            first = min(max(first, store.head), end)
            stop = min(first + store.rows_in(_SLICE_BYTES), end)
            await asyncio.to_thread(_add_to, partial, _rows_record(store, first, stop))
            first = stop
            if time.monotonic() > saved_at + 1:
                await save()
                saved_at = time.monotonic()
        await asyncio.to_thread(sync_path, partial)
        await log.sync()  # The snapshot may rely on any change up to now.
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    await asyncio.to_thread(sync_path, log.directory)
    return path


def _add_to(path: Path, parts: list[Any]) -> None:
    # The thread has a descriptor of its own: a cancelled task would close a shared one, whose number is then reused.
    with path.open("ab", buffering=0) as file:
        write_all(file.fileno(), parts)


def _rows_record(store: Store, first: int, stop: int) -> list[Any]:
    slots, gate = store.slots_of(first, stop), store.gate
    message = {
        "first": first,
        "packed": store.export(slots).to_message(),
        "links": store.streams.links[slots].view(np.uint8),
        "finished": store.is_finished(slots) if store.priorities else None,
        "versions": gate.versions[slots] if gate else None,
    }
    return message_record(Kind.ROWS, message)


def restore_rows(store: Store, chunk: Chunk, message: Message) -> None:
    slots = store.place(chunk)
    links, ends = store.streams.links, store.ends_of(chunk)
    links[slots] = message["links"].view(LINK)
    # From the rows, because the release that wrote the links may have known fewer flags.
    links["ends_episode"][slots], links["stops_return"][slots] = ends & ENDS_EPISODE, ends & STOPS_RETURN
    if store.priorities:
        finished, versions = message["finished"], message["versions"]
        store.priorities.values[slots] = chunk.priorities if store.settings.kind == "prioritized" else 1.0
        store.open(slots[finished], None if versions is None else versions[finished])


async def write_checkpoint(store: Store, log: Log) -> None:
    assert store.priorities is not None
    values, head, end = store.priorities.values, store.head, store.end

    def records() -> Iterator[list[Any]]:
        for first in range(head, end, _SLICE_ROWS):
            priorities = values.take(store.slots_of(first, min(first + _SLICE_ROWS, end)))
            yield message_record(Kind.PRIORITIES, {"format": FORMAT, "first": first, "priorities": priorities})

    await log.sync()
    await asyncio.to_thread(replace_file, log.directory / CHECKPOINT, records())


def restore_priorities(store: Store, message: Message) -> None:
    priorities = message["priorities"]
    known = np.flatnonzero(~np.isnan(priorities))
    store.update_priorities(known + (store.base + message["first"]), priorities[known])
