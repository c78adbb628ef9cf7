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

from ..core.buffer import Buffer
from ..core.quota import Quota
from ..core.storage.memory import Budget
from ..core.tables.queue import subset
from .appends import append_record
from .directory import DataDirectory
from .journal import Journal
from .log import Log, numbered
from .records import Damage, Kind, Records, next_record, read_records
from .recovery import Replay, recover
from .snapshot import CHECKPOINT

_SLICE_BYTES = 2**22


class _Salvage(Replay):
    """Blank rows stand in for lost ones, so that later records still find their rows by number."""

    def __init__(self, quota: Quota) -> None:
        super().__init__(quota)
        self.lost: list[range] = []

    def reach(self, number: int) -> None:
        store = self.store
        if number > store.end:
            if number - store.end >= store.slots or store.end == 0:
                return self.skip_to(number)
            self.lost.append(range(store.end, number))
            rows = np.zeros((number - store.end, store.schema.record.itemsize), np.uint8)
            empty = BlockTable(np.zeros(0, ENTRY), np.zeros(0, np.uint8))
            store.append(Chunk(store.schema, rows, (empty,) * len(store.pools)))
            store.streams.cut_all()
        super().reach(number)

    def _pass_gap_in_snapshot(self, number: int) -> None:
        self.reach(number)  # It may be damage. If not, the log evicts these rows later.


def salvage(data: DataDirectory, name: str, max_memory: int) -> str:
    """Replaces the buffer with one of its readable rows, under new ids, and says what was done."""
    folders = data.folders("buffers").get(name)
    if not folders:
        raise NotFound(f"there is no buffer '{name}' in {data.path}")
    folder, holder = folders[0], f"buffer '{name}'"
    with suppress(Damage):
        recover(folder, Replay(Quota(Budget(max_memory), holder)))
        return f"Buffer '{name}' is not damaged."
    replay, faults = _Salvage(Quota(Budget(max_memory), holder)), list[Damage]()
    snapshots = numbered(folder, ".snapshot")[-1:]
    segments = [path for path in numbered(folder, ".log", ".new") if not snapshots or path.stem >= snapshots[0].stem]
    paths = [*snapshots, *segments]
    for path in paths:  # The settings first, wherever they survived.
        for records in _readable(path, []):
            for index in np.flatnonzero(np.isin(records.kinds, (Kind.START, Kind.SETTINGS))).tolist():
                message = records.message(index)
                replay.adopt(message["content"]["identity"] if "content" in message else message)
        if replay.buffer and replay.buffer.store:
            break
    for path in (*paths, *folder.glob(CHECKPOINT)):
        for records in _readable(path, faults):
            try:
                replay.apply(records, last_segment=path in segments[-1:])
            except Damage as damage:
                faults.append(damage)
    if replay.buffer is None:
        raise Conflict(f"no record with the settings of buffer '{name}' is readable")
    kept = _rewrite(replay, data.new_folder("buffers", name), Quota(Budget(max_memory), holder))
    (data.path / "damaged").mkdir(mode=0o700, exist_ok=True)
    moved = folder.rename(data.path / "damaged" / folder.name)
    return "\n".join([*map(str, faults), f"Buffer '{name}' now has {kept:,} rows. Its old files are in {moved}."])


def _readable(path: Path, faults: list[Damage]) -> Iterator[Records]:
    offset: int | None = 0
    while offset is not None:
        try:
            return (yield from read_records(path, offset))
        except Damage as damage:
            faults.append(damage)
            offset = next_record(path, damage.offset)


def _rewrite(replay: _Salvage, folder: Path, quota: Quota) -> int:
    old = replay.buffer
    assert old is not None
    buffer = Buffer(old.name, old.settings)
    if old.store:
        quota.install(buffer, quota.make_store(buffer, old.store.schema))
    # Under another name until it is whole, or a crash here would let a part of the rows replace the damaged files.
    journal = Journal(buffer, Log(folder.with_name(f"{folder.name}.partial")), None, {})
    if old.store and buffer.store:
        numbers, step = np.arange(old.head, old.end), old.store.rows_in(_SLICE_BYTES)
        slots = numbers[_survives(numbers, replay.lost)] % old.store.slots
        for start in range(0, len(slots), step):
            chunk = old.store.export(slots[start : start + step])
            journal.write(append_record(buffer.store, chunk))
            buffer.append(chunk)
        known = np.flatnonzero(~np.isnan(priorities := old.store.priorities_of(slots)))
        if len(known):  # A window's priority belongs to its first step, which an append cannot say.
            buffer.update_priorities(known + buffer.base, priorities[known])
        if old.queue and buffer.queue:
            for part in old.queue.unfinished:
                buffer.queue.front += subset(part, _survives(part["ids"] - old.base, replay.lost))
        for writer, sequence, _, rows, _ in old.receipts.state().tolist():
            buffer.receipts.record(writer, sequence, -rows, rows)  # A retry stores nothing, and its ids name no row.
        journal.start_afresh()
    asyncio.run(journal.keep_up(closing=True))
    journal.log.close()
    journal.log.directory.rename(folder)
    return buffer.size


def _survives(numbers: Array, lost: list[range]) -> Array:
    bounds = [bound for gap in lost for bound in (gap.start, gap.stop)]
    return np.searchsorted(bounds, numbers, "right") % 2 == 0
