"""The disk work that makes a journal durable and bounds its size."""

import asyncio
import time
from pathlib import Path

from ..core.buffer import Buffer
from . import journal as journal_module
from .cleaning import dead_files, empty_files, sparse_files
from .compaction import CHECKPOINT, COMPACTED, write_checkpoint, write_compacted
from .files.directory import share
from .files.log import MAX_UNSYNCED_BYTES, Log
from .files.records import numbered
from .files.shelf import BlockFile
from .journal import Journal

_CHECKPOINT_SECONDS = 3.0
_CHECKPOINT_SHARE = 0.05  # Of the time, for a buffer so large that a checkpoint takes long.
_PAUSE_AFTER_FAILURE = 10.0
_GROWTH = 2.5  # Past this many times the live rows, a compacted file replaces the log.
_CRAMPED_GROWTH = 1.25  # The same, where the disk is about to lack the room for that.
_LEAST_ALLOWANCE = 2**20
_MOVED_BYTES = 2**27  # Between two syncs.


class Maintenance:
    """One of its coroutines runs at a time."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.log = journal, journal.log
        self._compacted = {path: path.stat().st_size for path in numbered(self.log.directory, COMPACTED)}
        self._checkpointed = self._priority_changes()
        self._checkpoint_due = self._compaction_due = 0.0
        self._pause_at = 0  # Writers wait for the next round once the log has written this much.
        self.hurry_at = 0  # From here on, that round is due at once. Before it, writers never wait.
        self._set_allowance()

    @property
    def unsynced_bytes(self) -> int:
        return self.log.lag if self.journal.keeps_rows else self.log.unsynced

    @property
    def log_bytes(self) -> int:
        return sum(self.log.sizes.values()) + sum(self._compacted.values())

    @property
    def disk_bytes(self) -> int:
        return self.log_bytes + sum(file.size for file in self.log.blocks.files)

    @property
    def is_behind(self) -> bool:
        journal, log = self.journal, self.log
        if log.unsynced or self._must_sync_blocks() or log.written > self.hurry_at:
            return True
        if journal.lacks_tally or self._priority_changes() != self._checkpointed or self._has_forgotten_rows():
            return True
        return any(dead_files(journal, each) or sparse_files(journal, each) for each in log.blocks.series.values())

    def why_not_write(self) -> str | None:
        if self.log.written > self._pause_at:
            return "the disk is nearly full, and what is dead is being removed"
        return self.log.why_not_write()

    def move_to(self, folder: Path) -> None:
        """Not while a coroutine runs."""
        self.log.move_to(folder)
        self._compacted = {folder / path.name: size for path, size in self._compacted.items()}

    async def keep_up(self, *, closing: bool = False) -> None:
        """Syncs, removes what is dead, checkpoints, and rewrites what is mostly dead."""
        try:
            if self._is_mostly_past():
                self.journal.start_afresh()  # Only segments before the newest can go.
            await self._sync_and_remove()
            await self._checkpoint(closing=closing)
            if closing:
                return
            await self._empty_sparse_files()
            if not self.log.disk.is_full and self._has_outgrown_its_rows():
                self._compaction_due = time.monotonic() + _PAUSE_AFTER_FAILURE
                await self.compact()
                self._compaction_due = 0.0
        finally:
            self._set_allowance()

    async def compact(self, first: int = 0) -> None:
        """Write-backs and tiny appends grow the log without killing a segment. Rows before `first` are left out."""
        journal = self.journal
        journal.roll()
        number = self.log.number
        path = await write_compacted(journal, first, self._save)
        self._compacted[path] = path.stat().st_size
        await self._drop_before(number)

    def files_before(self, number: int) -> list[Path]:
        """Of the log."""
        return [*self._compacted, *(self.log.path_of(segment) for segment in self.log.sizes if segment < number)]

    async def _save(self) -> None:
        """For the pauses in long work."""
        self.journal.write_tally()
        await self.log.sync()
        await self._checkpoint()

    async def _sync_and_remove(self) -> None:
        journal, log = self.journal, self.log
        journal.write_tally()
        # Before the sync, which puts the record of their last blocks' going on the disk.
        dead = [(series, dead_files(journal, series)) for series in list(log.blocks.series.values())]
        for series, files in dead:
            if series.open in files:
                series.open = None
        synced = await log.sync(with_blocks=self._must_sync_blocks())
        for series, files in dead:
            if files:
                await asyncio.to_thread(_remove, log.directory, log.blocks.withdraw(series, files))
        first_needed = synced
        if journal.keeps_rows:
            # Replaying the newest segment can need any row that was live at its start.
            head, _ = journal.starts[synced]
            first_needed = max((number for number, (_, end) in journal.starts.items() if end <= head), default=0)
        elif len(log.sizes) > 1:
            await log.remove(log.directory / CHECKPOINT)
        await self._drop_before(first_needed)

    async def _checkpoint(self, *, closing: bool = False) -> None:
        table, changes, started = self.journal.buffer.table, self._priority_changes(), time.monotonic()
        if changes != self._checkpointed and (closing or started >= self._checkpoint_due):
            if table and self.journal.keeps_rows:
                await write_checkpoint(table, self.log)
            pause = max(_CHECKPOINT_SECONDS, (time.monotonic() - started) / _CHECKPOINT_SHARE)
            self._checkpointed, self._checkpoint_due = changes, started + pause

    async def _empty_sparse_files(self) -> None:
        for series in list(self.log.blocks.series.values()):
            sparse = sparse_files(self.journal, series)
            while files := self._take_as_many_as_fit(sparse):
                await empty_files(self.journal, series, files)
                del files  # Their room is free only once they are closed.
                await self._sync_and_remove()
                await self._checkpoint()
                self._set_allowance()

    def _take_as_many_as_fit(self, live_bytes: dict[BlockFile, int]) -> list[BlockFile]:
        """Half of the room stays for what else may have to be written, so that tidying never fills the disk."""
        room, files, size = self.log.disk.room_with_reserve // 2, list[BlockFile](), 0
        for file in list(live_bytes):
            size += live_bytes[file]
            if size > room or (files and size > _MOVED_BYTES):
                break
            files.append(file)
            del live_bytes[file]
        return files

    async def _drop_before(self, number: int) -> None:
        # A compacted file goes first: the segments after it make sense without it, but it makes none without them.
        for path in [path for path in self._compacted if int(path.stem) < number]:
            await self.log.remove(path)
            del self._compacted[path]
        await self.log.drop_before(number)
        self.journal.starts = {kept: start for kept, start in self.journal.starts.items() if kept >= number}

    def _priority_changes(self) -> int:
        table = self.journal.buffer.table
        return table.priority_changes if table and self.journal.keeps_rows else 0

    def _must_sync_blocks(self) -> bool:
        """Blocks that need not last are left to the system, until writing them would hold the server up."""
        return self.log.blocks.unsynced > (0 if self.journal.keeps_rows else MAX_UNSYNCED_BYTES // 2 - _LEAST_ALLOWANCE)

    def _has_forgotten_rows(self) -> bool:
        """Whether a log that keeps no rows has some, from a snapshot or a rebuild."""
        return not self.journal.keeps_rows and (bool(self._compacted) or len(self.log.sizes) > 1)

    def _is_mostly_past(self) -> bool:
        journal, table = self.journal, self.journal.buffer.table
        if self._has_forgotten_rows():
            return True
        has_let_rows_go = table is not None and table.store.head > journal.starts[self.log.number][0]
        is_urgent = journal.was_cleared or (has_let_rows_go and self.log.disk.is_full)
        return is_urgent and self.log_bytes > 2 * journal.start_bytes

    def _compacted_bytes(self) -> int:
        table = self.journal.buffer.table
        return table.store.copied_bytes if table and self.journal.keeps_rows else 0

    def _has_outgrown_its_rows(self) -> bool:
        if self.journal.buffer.table is None or not self.journal.keeps_rows or time.monotonic() < self._compaction_due:
            return False
        segment_bytes, needed, free = journal_module.SEGMENT_BYTES, self._compacted_bytes(), self.log.disk.free_bytes
        if free < needed:
            return False
        # A compacted file repeats the blocks that its slices share, so it can be larger than the estimate.
        expected = max(needed, *self._compacted.values(), 0)
        if free < needed * 3 // 2 + 2 * segment_bytes:
            return self.log_bytes > _CRAMPED_GROWTH * expected + segment_bytes
        return self.log_bytes > _GROWTH * expected + 3 * segment_bytes

    def _set_allowance(self) -> None:
        """Writers may use half of the room that compacting does not need, before this looks again."""
        free, needed = self.log.disk.free_bytes, self._compacted_bytes()
        spare = free - needed if free >= needed else free
        self._pause_at = self.log.written + max(spare // 2, _LEAST_ALLOWANCE)
        self.hurry_at = min(self._pause_at, self.log.written - self.log.lag + MAX_UNSYNCED_BYTES // 2)


def _remove(directory: Path, files: list[BlockFile]) -> None:
    for file in files:
        (directory / file.name).unlink(missing_ok=True)


async def write_copy(buffer: Buffer, source: Log, folder: Path, first: int = 0) -> None:
    """Puts a buffer that nobody changes meanwhile on the disk, from row `first` on, with the blocks of `source`."""
    log = Log(folder, source.disk, makes_room=True)
    try:
        journal = Journal(buffer, log, {})
        journal.keeps_rows = True
        await source.sync_blocks()
        await asyncio.to_thread(share, [source.directory / file.name for file in source.blocks.files], folder)
        if buffer.table:
            await Maintenance(journal).compact(first)
        else:
            journal.roll()
        await log.sync()
    except OSError as error:
        raise source.disk.refusal(error) from None
    finally:
        log.close()
