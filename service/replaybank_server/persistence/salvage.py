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
from ..core.storage.extents import extents_of
from .compaction import CHECKPOINT, COMPACTED
from .files.blocks import BlockFiles
from .files.directory import DataDirectory
from .files.log import Log
from .files.records import Damage, Records, next_record, numbered, read_records
from .maintenance import write_copy
from .recovery import Replay, recover


class _Salvage(Replay):
    """Blank rows stand in for lost ones, so that later records still find their rows by number."""

    def __init__(self, quota: Quota, log: Log) -> None:
        super().__init__(quota, log, read_back=True)
        self.without_blocks = 0  # Rows.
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

    def pass_gap_in_copy(self, number: int) -> None:
        self.reach(number)  # It may be damage. If not, the log evicts these rows later.

    def survives(self, numbers: Array, chunk: Chunk) -> Array:
        has_blocks = _have_sound_blocks(chunk, self.log.blocks)
        self.without_blocks += int(np.count_nonzero(~has_blocks))
        return has_blocks & (np.searchsorted(self._lost, numbers, "right") % 2 == 0)


def salvage(data: DataDirectory, name: str, max_memory: int) -> str:
    """Replaces the buffer with one of its readable rows, under new ids, and says what was done."""
    folders = data.folders("buffers").get(name)
    if not folders:
        raise NotFound(f"there is no buffer '{name}' in {data.path}")
    folder, quota = folders[0], Quota(Budget(max_memory), name)
    with suppress(Damage):
        recover(whole := Replay(quota, Log(folder, data.disk)))
        if _has_only_sound_blocks(whole):
            return f"Buffer '{name}' is not damaged."
    replay, faults = _Salvage(quota, Log(folder, data.disk)), list[Damage]()
    replay.log.blocks.open_existing()
    compacted = numbered(folder, COMPACTED)[-1:]
    segments = [path for path in numbered(folder, ".log", ".new") if not compacted or path.stem >= compacted[0].stem]
    _find_settings(replay, [*compacted, *segments])
    for path in (*compacted, *segments, *folder.glob(CHECKPOINT)):
        for records in _readable(path, faults):
            try:
                replay.apply(records, last_segment=path in segments[-1:])
            except Damage as damage:
                faults.append(damage)
    if replay.buffer is None:
        raise Conflict(f"no record with the settings of buffer '{name}' is readable")
    buffer = _rebuild(replay, replay.buffer, quota)
    with data.draft(name) as draft:
        asyncio.run(write_copy(buffer, replay.log, draft))
        (data.path / "damaged").mkdir(mode=0o700, exist_ok=True)
        data.commit(draft, "buffers", name)
        data.sync_area("buffers")
    moved = folder.rename(data.path / "damaged" / folder.name)
    story = list(map(str, faults))
    if replay.without_blocks:
        story.append(f"{replay.without_blocks:,} rows had a block that is damaged or missing.")
    return "\n".join([*story, f"Buffer '{name}' now has {buffer.size:,} rows. Its old files are in {moved}."])


def _has_only_sound_blocks(replay: Replay) -> bool:
    table, files = replay.buffer.table if replay.buffer else None, replay.log.blocks
    if table is None:
        return True
    for pool in table.store.pools:
        if not all(files.shelf(pool.group.frame_bytes).are_sound(extents).all() for extents in pool.all_extents()):
            return False
    return all(_have_sound_blocks(chunk, files).all() for chunk in table.chunks_aside())


def _have_sound_blocks(chunk: Chunk, files: BlockFiles) -> Array:
    """For each row."""
    sound = np.ones(len(chunk), bool)
    for group, table in zip(chunk.schema.groups, chunk.blocks, strict=True):
        by_number = np.concatenate([[True], files.shelf(group.frame_bytes).are_sound(extents_of(table))])
        by_number[1:] &= by_number[table.entries["key"]]
        sound &= by_number[chunk.references(group)].all(axis=1)
    return sound


def _find_settings(replay: Replay, paths: list[Path]) -> None:
    """Wherever they survived."""
    for path in paths:
        for records in _readable(path, []):
            replay.apply_settings(records)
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
