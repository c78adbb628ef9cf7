"""A buffer's log: what is written before each change, and the upkeep that bounds its size."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaybank.protocol.errors import OutOfSpace
from replaybank.protocol.schema.schema import Schema

from ..core.buffer import Buffer
from ..core.settings import Settings
from . import state
from .log import Log, numbered
from .records import Kind, message_record
from .snapshot import write_checkpoint, write_snapshot

SEGMENT_BYTES = 2**24
_CHECKPOINT_SECONDS = 3.0
_CHECKPOINT_SHARE = 0.05  # Of the time, for a buffer so large that a checkpoint takes long.
_PAUSE_AFTER_FAILURE = 60.0
_GROWTH = 2.5  # Past this many times the live data, a snapshot replaces the log.
# A record that recovery must apply by itself costs it as much as this many bytes of appends.
_SLOW_RECORD_BYTES = 2**11


class Journal:
    """`starts` holds each segment's head and end, as they were when it was opened."""

    def __init__(self, buffer: Buffer, log: Log, nonce: str | None, starts: dict[int, tuple[int, int]]) -> None:
        self.log = log
        self.nonce = nonce  # Of the request that made the buffer.
        self._buffer = buffer
        self._starts = starts
        self._snapshots = {path: path.stat().st_size for path in numbered(log.directory, ".snapshot")} if starts else {}
        self._room = 0  # Until the next segment.
        self._tally = state.tally(buffer)
        self._checkpointed = buffer.priority_changes
        self._checkpoint_due = self._compaction_due = 0.0
        if starts:
            self._room = SEGMENT_BYTES - log.sizes[log.number]
        else:
            self._roll()

    @property
    def disk_bytes(self) -> int:
        return sum(self.log.sizes.values()) + sum(self._snapshots.values())

    @property
    def is_behind(self) -> bool:
        unsaved = self._buffer.priority_changes != self._checkpointed or state.tally(self._buffer) != self._tally
        return self.log.unsynced > 0 or (unsaved and self._buffer.settings.durable)

    def write(self, parts: list[Any], new_schema: Schema | None = None) -> None:
        """Logs a change that is about to be applied."""
        if new_schema:
            parts = self._settings_record(self._buffer.settings, new_schema) + parts
        if parts:
            if self._room <= 0:
                self._roll()
            before = self.log.unsynced
            self.log.write(parts)
            self._room -= self.log.unsynced - before

    def write_message(self, kind: Kind, message: state.Message) -> None:
        if self._buffer.settings.durable:
            self.write(message_record(kind, message))
            self._room -= _SLOW_RECORD_BYTES

    def write_settings(self, settings: Settings, schema: Schema | None) -> None:
        self.write(self._settings_record(settings, schema))

    def write_tally(self) -> None:
        if (tally := state.tally(self._buffer)) != self._tally:
            with suppress(OutOfSpace):
                self.write_message(Kind.TALLY, tally)
                self._tally = tally

    def start_afresh(self) -> None:
        """Lets the disk drop what was cleared."""
        with suppress(OutOfSpace):
            self._roll()

    def move_to(self, folder: Path) -> None:
        """Not while `keep_up` runs."""
        try:
            self.log.directory.rename(folder)
        except OSError as error:
            raise OutOfSpace(f"cannot move {self.log.directory}: {error.strerror}") from None
        self.log.directory = folder
        self._snapshots = {folder / path.name: size for path, size in self._snapshots.items()}

    async def keep_up(self, *, closing: bool = False) -> None:
        """Syncs, checkpoints, deletes what is dead and compacts. One at a time."""
        # Replaying the newest segment can need any row that was live at its start.
        head = self._starts[await self._save(closing=closing)][0]
        await self._drop_before(max((n for n, (_, end) in self._starts.items() if end <= head), default=0))
        if not closing and self._has_outgrown_its_rows():
            self._compaction_due = time.monotonic() + _PAUSE_AFTER_FAILURE
            await self.compact()
            self._compaction_due = 0.0

    async def compact(self) -> None:
        """Write-backs and tiny appends grow the log without killing a segment."""
        store = self._buffer.store
        assert store is not None
        if shutil.disk_usage(self.log.directory).free < 1.5 * store.stored_bytes:
            raise OutOfSpace("there is no room on the disk for a snapshot")
        self._roll()
        number = self.log.number
        path = await write_snapshot(store, self.log, state.identity(self._buffer, self.nonce), self._save)
        self._snapshots[path] = path.stat().st_size
        await self._drop_before(number)

    def _has_outgrown_its_rows(self) -> bool:
        buffer = self._buffer
        if buffer.store is None or buffer.queue or time.monotonic() < self._compaction_due:
            return False
        # A snapshot repeats the blocks that its slices share, so it can be larger than the rows in memory.
        needed = max(buffer.store.stored_bytes, *self._snapshots.values(), 0)
        return buffer.settings.durable and self.disk_bytes > _GROWTH * needed + 3 * SEGMENT_BYTES

    async def _save(self, *, closing: bool = False) -> int:
        """Returns the number of the newest segment that is on the disk."""
        buffer = self._buffer
        self.write_tally()
        synced = await self.log.sync()
        changes, started = buffer.priority_changes, time.monotonic()
        due = changes != self._checkpointed and (closing or started >= self._checkpoint_due)
        if due and buffer.store and buffer.settings.durable:
            await write_checkpoint(buffer.store, self.log)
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

    def _roll(self) -> None:
        buffer = self._buffer
        identity = state.identity(buffer, self.nonce)
        # The settings stand twice, so that one damaged record does not make the rows unreadable.
        self.log.roll({"identity": identity, "state": state.state(buffer)}, message_record(Kind.SETTINGS, identity))
        self._starts[self.log.number] = buffer.head, buffer.end
        live = buffer.store.stored_bytes if buffer.store else 0
        self._room = max(SEGMENT_BYTES, min(live // 16, 16 * SEGMENT_BYTES), 4 * self.log.sizes[self.log.number])

    def _settings_record(self, settings: Settings, schema: Schema | None) -> list[Any]:
        identity = state.identity(self._buffer, self.nonce, schema) | {"settings": settings.describe()}
        return message_record(Kind.SETTINGS, identity)
