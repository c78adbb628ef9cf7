"""A buffer's log: what is written before each change, and the disk work that bounds its size.

Each `write_` method raises OutOfSpace unless the change is in the log, and `recovery` has its counterpart.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import OutOfSpace
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from ..core.buffer import Buffer
from ..core.receipts import RequestId
from ..core.settings import Settings
from ..core.tables.queue import Acknowledgement, Taking
from ..core.tables.table import State, Table
from .appends import append_record
from .directory import move
from .log import Log, numbered
from .records import FORMAT, Kind, message_record
from .snapshot import write_checkpoint, write_snapshot

SEGMENT_BYTES = 2**24
_CHECKPOINT_SECONDS = 3.0
_CHECKPOINT_SHARE = 0.05  # Of the time, for a buffer so large that a checkpoint takes long.
_PAUSE_AFTER_FAILURE = 60.0
_GROWTH = 2.5  # Past this many times the live data, a snapshot replaces the log.
# A record that recovery must apply by itself costs it as much as this many bytes of appends.
_SLOW_RECORD_BYTES = 2**11


class Journal:
    """`starts` holds each segment's head and end, as they were when it was opened. Without any, the log is new.

    A log that `is_outdated` ends in a segment of an earlier format, to which nothing is added.
    """

    def __init__(self, buffer: Buffer, log: Log, starts: dict[int, tuple[int, int]], is_outdated: bool = False) -> None:
        self.log = log
        self.buffer = buffer
        self._starts = starts
        self._snapshots = {path: path.stat().st_size for path in numbered(log.directory, ".snapshot")} if starts else {}
        self._room = SEGMENT_BYTES - log.sizes[log.number] if starts and not is_outdated else 0  # In this segment.
        self._start_bytes = 0  # What this segment began with.
        self._was_cleared = False  # In this segment.
        self._tally, self._checkpointed = self._progress()
        self._checkpoint_due = self._compaction_due = 0.0
        if not starts:
            self._roll()

    @property
    def disk_bytes(self) -> int:
        return sum(self.log.sizes.values()) + sum(self._snapshots.values())

    @property
    def is_behind(self) -> bool:
        return self.log.unsynced > 0 or self._progress() != (self._tally, self._checkpointed)

    def write_settings(self, settings: Settings, schema: Schema | None) -> None:
        self._write(message_record(Kind.SETTINGS, self._identity(settings, schema)))

    def write_append(self, table: Table, chunk: Chunk, request: RequestId) -> None:
        """If the buffer has no table yet, this one's schema goes into the same write."""
        buffer = self.buffer
        parts = append_record(table, chunk, request) if buffer.settings.durable else []
        if buffer.table is None:
            parts = message_record(Kind.SETTINGS, self._identity(buffer.settings, chunk.schema)) + parts
        if parts:
            self._write(parts)

    def write_head(self, table: Table) -> None:
        """After an eviction that no append accounts for."""
        if self.buffer.settings.durable:
            self._write(append_record(table, None, RequestId()))

    def write_overwrite(self, ids: Array, chunk: Chunk, counted: dict[str, int]) -> None:
        self._write_change(Kind.OVERWRITE, ids=ids, packed=chunk.to_message(), counted=counted)

    def write_returns(self, lasts: Array, returns: Array) -> None:
        self._write_change(Kind.RETURNS, lasts=lasts, returns=returns)

    def write_finished_windows(self, ids: Array) -> None:
        self._write_change(Kind.WINDOWS, ids=ids)

    def write_release(self, names: Array) -> None:
        self._write_change(Kind.RELEASE, names=names)

    def write_clear(self, request: RequestId) -> None:
        self._write_change(Kind.CLEAR, request=request)
        self._was_cleared = self.buffer.settings.durable

    def write_take(self, taking: Taking, learner: int, sequence: int) -> None:
        self._write_change(Kind.TAKE, taking=taking, learner=learner, sequence=sequence)

    def write_keep_only(self, taking: Taking) -> None:
        self._write_change(Kind.KEEP_ONLY, taking=taking)

    def write_acknowledgement(self, learner: int, sequence: int, how: Acknowledgement) -> None:
        self._write_change(Kind.ACKNOWLEDGE, learner=learner, sequence=sequence, how=how)

    def write_tally(self) -> None:
        """Never raises: the next call tries again."""
        tally = self._progress()[0]
        if tally is not None and tally != self._tally:
            with suppress(OutOfSpace):
                self._write_change(Kind.TALLY, **tally)
                self._tally = tally

    def start_afresh(self) -> None:
        """Saves the buffer's whole state apart from its rows, if the disk has room."""
        with suppress(OutOfSpace):
            self._roll()

    def move_to(self, folder: Path) -> None:
        """Not while `keep_up` runs."""
        self.log.directory = move(self.log.directory, folder)
        self._snapshots = {folder / path.name: size for path, size in self._snapshots.items()}

    async def keep_up(self, *, closing: bool = False) -> None:
        """Syncs, checkpoints, deletes what is dead and compacts. One at a time."""
        if self._was_cleared and self.disk_bytes > 2 * self._start_bytes:
            self.start_afresh()  # So that the disk can drop what was cleared.
        # Replaying the newest segment can need any row that was live at its start.
        head = self._starts[await self._save(closing=closing)][0]
        await self._drop_before(max((n for n, (_, end) in self._starts.items() if end <= head), default=0))
        if not closing and self._has_outgrown_its_rows():
            self._compaction_due = time.monotonic() + _PAUSE_AFTER_FAILURE
            await self.compact()
            self._compaction_due = 0.0

    async def compact(self) -> None:
        """Write-backs and tiny appends grow the log without killing a segment."""
        buffer, table = self.buffer, self.buffer.table
        assert table is not None
        if shutil.disk_usage(self.log.directory).free < 1.5 * table.store.stored_bytes:
            raise OutOfSpace(f"there is no room on the disk for a snapshot of buffer '{buffer.name}'")
        self._roll()
        number = self.log.number
        path = await write_snapshot(table, self.log, self._identity(buffer.settings, buffer.schema), self._save)
        self._snapshots[path] = path.stat().st_size
        await self._drop_before(number)

    def _progress(self) -> tuple[State | None, int]:
        """The table's tally and its count of priority changes, if those are to be saved."""
        table = self.buffer.table
        return (table.tally(), table.priority_changes) if table and self.buffer.settings.durable else (None, 0)

    def _has_outgrown_its_rows(self) -> bool:
        table = self.buffer.table
        if table is None or not table.can_be_copied_live or time.monotonic() < self._compaction_due:
            return False
        # A snapshot repeats the blocks that its slices share, so it can be larger than the rows in memory.
        needed = max(table.store.stored_bytes, *self._snapshots.values(), 0)
        return self.buffer.settings.durable and self.disk_bytes > _GROWTH * needed + 3 * SEGMENT_BYTES

    async def _save(self, *, closing: bool = False) -> int:
        """Returns the number of the newest segment that is on the disk."""
        self.write_tally()
        synced = await self.log.sync()
        changes, started = self._progress()[1], time.monotonic()
        if changes != self._checkpointed and (closing or started >= self._checkpoint_due) and self.buffer.table:
            await write_checkpoint(self.buffer.table, self.log)
            pause = max(_CHECKPOINT_SECONDS, (time.monotonic() - started) / _CHECKPOINT_SHARE)
            self._checkpointed, self._checkpoint_due = changes, started + pause
        return synced

    async def _drop_before(self, number: int) -> None:
        # A snapshot goes first: the segments after it make sense without it, but it makes none without them.
        for path in [path for path in self._snapshots if int(path.stem) < number]:
            await self.log.remove(path)
            del self._snapshots[path]
        await self.log.drop_before(number)
        self._starts = {kept: start for kept, start in self._starts.items() if kept >= number}

    def _write_change(self, kind: Kind, **message: Any) -> None:
        if self.buffer.settings.durable:
            self._write(message_record(kind, message))
            self._room -= _SLOW_RECORD_BYTES

    def _write(self, parts: list[Any]) -> None:
        if self._room <= 0:
            self._roll()
        self._room -= self.log.write(parts)

    def _roll(self) -> None:
        buffer, store = self.buffer, self.buffer.table and self.buffer.table.store
        identity = self._identity(buffer.settings, buffer.schema)
        content = {"identity": identity, "state": buffer.state() if buffer.settings.durable else None}
        # The settings stand twice, so that one damaged record does not make the rows unreadable.
        self.log.roll(content, message_record(Kind.SETTINGS, identity))
        self._starts[self.log.number] = (store.head, store.end) if store else (0, 0)
        self._start_bytes, self._was_cleared = self.log.sizes[self.log.number], False
        live = store.stored_bytes if store else 0
        self._room = max(SEGMENT_BYTES, min(live // 16, 16 * SEGMENT_BYTES), 4 * self._start_bytes)

    def _identity(self, settings: Settings, schema: Schema | None) -> State:
        return {
            "format": FORMAT,
            "name": self.buffer.name,
            "base": self.buffer.base,
            "made_by": self.buffer.made_by,
            "settings": settings.describe(),
            "schema": schema.encoded if schema else None,
        }


async def write_copy(buffer: Buffer, folder: Path) -> None:
    """Puts a durable buffer that nobody changes meanwhile on the disk, whole."""
    journal = Journal(buffer, Log(folder), {})
    try:
        if buffer.table:
            await journal.compact()
        await journal.log.sync()
    except OSError as error:
        raise OutOfSpace(f"cannot write to {folder.parent}: {error.strerror}; nothing was changed") from None
    finally:
        journal.log.close()
