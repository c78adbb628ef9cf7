"""Rebuilding a damaged buffer from the records that are still readable."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.table import ENTRY, BlockTable
from replaybank.protocol.errors import Conflict, NotFound
from replaybank.protocol.rows.chunk import Chunk

from ..core.budget import Budget, Quota
from ..core.buffer import Buffer
from ..core.receipts import RequestId
from .directory import DataDirectory
from .journal import write_copy
from .log import numbered
from .records import Damage, Kind, Records, next_record, read_records
from .recovery import Replay, recover
from .snapshot import CHECKPOINT


class _Salvage(Replay):
    """Blank rows stand in for lost ones, so that later records still find their rows by number."""

    def __init__(self, quota: Quota) -> None:
        super().__init__(quota)
        self._lost: list[int] = []  # Where each gap starts and stops.

    def reach(self, number: int) -> None:
        store = self.table.store
        if number > store.end:
            if number - store.end >= store.slots or store.end == 0:
                return self.skip_to(number)
            self._lost += store.end, number
            rows = np.zeros((number - store.end, store.schema.record.itemsize), np.uint8)
            empty = BlockTable(np.zeros(0, ENTRY), np.zeros(0, np.uint8))
            self.table.append(Chunk(store.schema, rows, (empty,) * len(store.pools)), None)
            store.streams.interrupt(store.streams.names)
        super().reach(number)

    def pass_gap_in_snapshot(self, number: int) -> None:
        self.reach(number)  # It may be damage. If not, the log evicts these rows later.

    def survives(self, numbers: Array) -> Array:
        return np.searchsorted(self._lost, numbers, "right") % 2 == 0


def salvage(data: DataDirectory, name: str, max_memory: int) -> str:
    """Replaces the buffer with one of its readable rows, under new ids, and says what was done."""
    folders = data.folders("buffers").get(name)
    if not folders:
        raise NotFound(f"there is no buffer '{name}' in {data.path}")
    folder, quota = folders[0], Quota(Budget(max_memory), name)
    with suppress(Damage):
        recover(folder, Replay(quota))
        return f"Buffer '{name}' is not damaged."
    replay, faults = _Salvage(quota), list[Damage]()
    snapshots = numbered(folder, ".snapshot")[-1:]
    segments = [path for path in numbered(folder, ".log", ".new") if not snapshots or path.stem >= snapshots[0].stem]
    _find_settings(replay, [*snapshots, *segments])
    for path in (*snapshots, *segments, *folder.glob(CHECKPOINT)):
        for records in _readable(path, faults):
            try:
                replay.apply(records, last_segment=path in segments[-1:])
            except Damage as damage:
                faults.append(damage)
    if replay.buffer is None:
        raise Conflict(f"no record with the settings of buffer '{name}' is readable")
    buffer = _rebuild(replay, replay.buffer, quota)
    with data.draft(name) as draft:
        asyncio.run(write_copy(buffer, draft))
        (data.path / "damaged").mkdir(mode=0o700, exist_ok=True)
        data.commit(draft)
    moved = folder.rename(data.path / "damaged" / folder.name)
    return "\n".join(
        [*map(str, faults), f"Buffer '{name}' now has {buffer.size:,} rows. Its old files are in {moved}."]
    )


def _find_settings(replay: Replay, paths: list[Path]) -> None:
    """Wherever they survived."""
    for path in paths:
        for records in _readable(path, []):
            for index in np.flatnonzero(np.isin(records.kinds, (Kind.START, Kind.SETTINGS))).tolist():
                replay.apply_message(records, index, only_settings=True)
        if replay.buffer and replay.buffer.table:
            return


def _readable(path: Path, faults: list[Damage]) -> Iterator[Records]:
    offset: int | None = 0
    while offset is not None:
        try:
            return (yield from read_records(path, offset))
        except Damage as damage:
            faults.append(damage)
            offset = next_record(path, damage.offset)


def _rebuild(replay: _Salvage, old: Buffer, quota: Quota) -> Buffer:
    buffer = Buffer(old.name, old.settings, RequestId())
    if old.table:
        buffer.install(table := quota.make_table(old.settings, old.table.store.schema, buffer.base))
        for chunk in old.table.salvaged(replay.survives):
            table.adopt(chunk)
    for sender, (sequence, (_, rows), _) in old.receipts.latest.items():
        buffer.receipts.record(RequestId(sender, sequence), (-rows, rows))  # A retry's ids then name no row.
    return buffer
