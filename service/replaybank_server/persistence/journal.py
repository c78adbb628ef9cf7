"""A buffer's log: what is written before each change.

Each `write_` method raises OutOfSpace unless the change is in the log, and `recovery` has its counterpart.
"""

from contextlib import suppress
from typing import Any

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.places import NOWHERE
from replaybank.protocol.blocks.table import BlockTable
from replaybank.protocol.errors import OutOfSpace
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from ..core.buffer import Buffer
from ..core.receipts import RequestId
from ..core.settings import Settings
from ..core.storage.extents import extents_of
from ..core.storage.store import Store
from ..core.tables.queue import Acknowledgement, Taking
from ..core.tables.table import State, Table
from .appends import append_record
from .files.log import Log
from .files.records import FORMAT, Kind, message_record
from .files.tail import written_record
from .placing import place_blocks

SEGMENT_BYTES = 2**24
# A record that recovery must apply by itself costs it as much as this many bytes of appends.
_SLOW_RECORD_BYTES = 2**11


class Journal:
    """`starts` holds each segment's head and end, as they were when it was opened. Without any, the log is new.

    Unless it `keeps_rows`, only the settings are logged. Blocks go to their files all the same.
    """

    def __init__(self, buffer: Buffer, log: Log, starts: dict[int, tuple[int, int]], replaces: bool = False) -> None:
        self.log = log
        self.buffer = buffer
        self.starts = starts
        self.keeps_rows = buffer.settings.durable and not log.disk.is_temporary
        self.start_bytes = 0  # What this segment began with.
        self.was_cleared = False  # In this segment.
        self._room = 0  # In this segment.
        self._tally = self._current_tally()
        if replaces:  # Another buffer, which is a way out of a full disk.
            log.make_room(self.roll)
        elif not starts:
            self.roll()

    @property
    def lacks_tally(self) -> bool:
        return self._current_tally() not in (None, self._tally)

    def write_settings(self, settings: Settings, schema: Schema | None) -> None:
        parts = message_record(Kind.SETTINGS, self.identity(settings, schema))
        self.log.make_room(lambda: self._write(parts))  # They may lower max_bytes.

    def write_blocks(self, store: Store, chunk: Chunk) -> Chunk:
        """Stores those that the store does not have yet, and returns the placed chunk."""
        return place_blocks(store, chunk, self.log.blocks, self._write_new_blocks)

    def write_append(self, table: Table, chunk: Chunk, request: RequestId) -> None:
        """If the buffer has no table yet, this one's schema goes into the same write."""
        buffer = self.buffer
        parts = append_record(table, chunk, request) if self.keeps_rows else []
        if buffer.table is None:
            parts = message_record(Kind.SETTINGS, self.identity(buffer.settings, chunk.schema)) + parts
        if parts:
            self._write(parts)

    def write_head(self, table: Table) -> None:
        """After an eviction that no append accounts for."""
        if self.keeps_rows:
            self.log.make_room(lambda: self._write(append_record(table, None, RequestId())))

    def write_overwrite(self, ids: Array, chunk: Chunk, counted: dict[str, int]) -> None:
        self._write_change(Kind.OVERWRITE, ids=ids, packed=chunk.to_message(), counted=counted)

    def write_moved(self, frame_bytes: int, table: BlockTable, data: Array) -> Array:
        """Writes the blocks of a placed table again, from their bytes end to end. Returns their new places."""
        extents = extents_of(table).copy()

        def write() -> None:
            extents["place"] = NOWHERE
            self._write_new_blocks(frame_bytes, extents, data, table.starts()[:-1])
            self._write_change(Kind.MOVED, frame_bytes=frame_bytes, blocks=table.to_message(), places=extents["place"])

        self.log.make_room(write)
        return extents["place"].copy()

    def write_returns(self, lasts: Array, returns: Array) -> None:
        self._write_change(Kind.RETURNS, lasts=lasts, returns=returns)

    def write_finished_windows(self, ids: Array) -> None:
        self._write_change(Kind.WINDOWS, ids=ids)

    def write_release(self, names: Array) -> None:
        self._write_change(Kind.RELEASE, names=names)

    def write_clear(self, request: RequestId) -> None:
        self._write_departure(Kind.CLEAR, request=request)
        self.was_cleared = self.keeps_rows

    def write_take(self, taking: Taking, learner: int, sequence: int) -> None:
        self._write_departure(Kind.TAKE, taking=taking, learner=learner, sequence=sequence)

    def write_keep_only(self, taking: Taking) -> None:
        self._write_departure(Kind.KEEP_ONLY, taking=taking)

    def write_acknowledgement(self, learner: int, sequence: int, how: Acknowledgement) -> None:
        self._write_departure(Kind.ACKNOWLEDGE, learner=learner, sequence=sequence, how=how)

    def write_tally(self) -> None:
        """Never raises: the next call tries again."""
        tally = self._current_tally()
        if tally is not None and tally != self._tally:
            with suppress(OutOfSpace):
                self._write_departure(Kind.TALLY, **tally)
                self._tally = tally

    def start_afresh(self) -> None:
        """Saves the buffer's whole state apart from its rows, if the disk has room."""
        with suppress(OutOfSpace):
            self.log.make_room(self.roll)

    def roll(self) -> None:
        buffer, store = self.buffer, self.buffer.table and self.buffer.table.store
        identity = self.identity(buffer.settings, buffer.schema)
        content = {"identity": identity, "state": buffer.state() if self.keeps_rows else None}
        # The settings stand twice, so that one damaged record does not make the rows unreadable.
        self.log.roll(content, message_record(Kind.SETTINGS, identity))
        self.starts[self.log.number] = (store.head, store.end) if store else (0, 0)
        self.start_bytes, self.was_cleared = self.log.sizes[self.log.number], False
        live = store.copied_bytes if store else 0
        self._room = max(SEGMENT_BYTES, min(live // 16, 16 * SEGMENT_BYTES), 4 * self.start_bytes)

    def identity(self, settings: Settings, schema: Schema | None) -> State:
        return {
            "format": FORMAT,
            "name": self.buffer.name,
            "base": self.buffer.base,
            "made_by": self.buffer.made_by,
            "settings": settings.describe(),
            "schema": schema.encoded if schema else None,
        }

    def _current_tally(self) -> State | None:
        return self.buffer.table.tally() if self.buffer.table and self.keeps_rows else None

    def _write_new_blocks(self, frame_bytes: int, extents: Array, data: Array, starts: Array) -> Array:
        written = self.log.write_blocks(frame_bytes, extents, data, starts)
        if self.keeps_rows:
            self._write(written_record(frame_bytes, written))
        return written

    def _write_departure(self, kind: Kind, **message: Any) -> None:
        """Even on a full disk: it lets rows go, or it is small and would be lost."""
        self.log.make_room(lambda: self._write_change(kind, **message))

    def _write_change(self, kind: Kind, **message: Any) -> None:
        if self.keeps_rows:
            self._write(message_record(kind, message))
            self._room -= _SLOW_RECORD_BYTES

    def _write(self, parts: list[Any]) -> None:
        if self._room <= 0:
            self.roll()
        self._room -= self.log.write(parts)
