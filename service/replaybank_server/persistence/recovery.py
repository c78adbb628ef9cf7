"""A buffer from its directory: the compacted rows if there are any, then the log, then the checkpoint's priorities."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from pydantic import ValidationError

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.table import BlockTable
from replaybank.protocol.errors import InvalidRequest, OutOfSpace
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import decode_schema

from ..core.budget import Quota
from ..core.buffer import Buffer
from ..core.receipts import RequestId
from ..core.settings import Settings
from ..core.storage.grouping import group_by_stream
from ..core.storage.inspection import check_carried, check_extents, check_placed
from ..core.tables.queue import QueueTable, Taking
from ..core.tables.ring import RingTable
from ..core.tables.table import State, Table
from . import migration
from .appends import join_appends
from .compaction import CHECKPOINT, COMPACTED
from .files.blocks import SUFFIX
from .files.log import Log, first_message
from .files.records import FORMAT, Damage, Kind, Records, numbered, read_records, sync_path
from .journal import Journal
from .maintenance import Maintenance
from .placing import place_blocks

# Appends are moved ahead of any record but these, which change what they do or, like a return, hold their sum so far.
_BARRIERS = (Kind.START, Kind.SETTINGS, Kind.CLEAR, Kind.RETURNS, Kind.RELEASE, Kind.MOVED, Kind.RESTORED)
_LEARNERS_KINDS = (Kind.TAKE, Kind.KEEP_ONLY, Kind.ACKNOWLEDGE)

SomeTable = TypeVar("SomeTable", bound=Table)


class Replay:
    """Applies records to a buffer, which the first of them makes.

    A buffer that is not durable only gets its settings, unless its rows were put there to be `read_back`.
    """

    def __init__(self, quota: Quota, log: Log, *, read_back: bool = False) -> None:
        self.log = log
        self.has_copied_blocks = False  # Out of records in format 1.
        self._read_back = read_back
        self.buffer: Buffer | None = None
        self.starts: dict[int, tuple[int, int]] = {}
        self.first_known = 0  # Rows before this one are in no file.
        self.format = FORMAT  # Of the file that is being read.
        self._quota = quota
        self._skips_rows = False

    @property
    def table(self) -> Table:
        if self.buffer is None or self.buffer.table is None:
            raise InvalidRequest("rows come before the buffer's schema")
        return self.buffer.table

    def apply(self, records: Records, *, last_segment: bool) -> None:
        """A queue's learners are replayed only in the last segment, whose start has all that they did before."""
        if self.buffer is None and len(records.kinds) and not self._read_back:
            self._skips_rows = not self._is_durable(records)
        if self._skips_rows:
            self.apply_settings(records)
            return
        barriers = _BARRIERS + _LEARNERS_KINDS if last_segment else _BARRIERS
        start = 0
        for barrier in np.flatnonzero(np.isin(records.kinds, barriers)).tolist():
            self._apply_stretch(records, start, barrier)
            self.apply_message(records, barrier)
            start = barrier + 1
        self._apply_stretch(records, start, len(records.kinds))

    def apply_settings(self, records: Records) -> None:
        for index in np.flatnonzero(np.isin(records.kinds, (Kind.START, Kind.SETTINGS))).tolist():
            self.apply_message(records, index, only_settings=True)
            if records.kinds[index] == Kind.START:
                self.starts[int(records.path.stem)] = 0, 0

    def apply_message(self, records: Records, index: int, *, only_settings: bool = False) -> None:
        with _blaming(records, index):
            kind, message = records.kinds[index], records.message(index)
            if kind in (Kind.START, Kind.SETTINGS):
                self.format = message["format"]
            if self.format == 1:
                kind, message = migration.upgrade(kind, message, self.buffer.table if self.buffer else None)
            if kind == Kind.START and only_settings:
                self._adopt(message["content"]["identity"])
            elif kind == Kind.START:
                self._start_segment(int(records.path.stem), message["content"])
            elif kind == Kind.SETTINGS:
                self._adopt(message)
            else:
                self._apply_change(kind, message)

    def skip_to(self, number: int) -> None:
        """Continues at a row number before which nothing is live."""
        self.table.evict_to(number)
        self.table.store.end = self.first_known = number

    def reach(self, number: int) -> None:
        """The next row is to have this number."""
        if number != self.table.store.end:
            raise InvalidRequest(f"row {number} follows row {self.table.store.end - 1}")

    def pass_gap_in_copy(self, number: int) -> None:
        self.skip_to(number)  # The rows between were evicted while the others were copied.

    def _is_durable(self, records: Records) -> bool:
        """Every file begins with the settings."""
        with _blaming(records, 0):
            message = records.message(0)
            identity = message["content"]["identity"] if records.kinds[0] == Kind.START else message
            return identity["settings"]["durable"]

    def _apply_stretch(self, records: Records, start: int, stop: int) -> None:
        """Between barriers: all the appends as one, then the other changes in order, and then the last tally."""
        if start == stop:
            return
        kinds = records.kinds[start:stop]
        appends, tallies = (start + np.flatnonzero(kinds == kind) for kind in (Kind.APPEND, Kind.TALLY))
        if len(appends):
            with _blaming(records, appends[0]):
                self._append(records, appends)
        for index in np.flatnonzero(
            ~np.isin(kinds, (Kind.APPEND, Kind.TALLY, Kind.WRITTEN, *_LEARNERS_KINDS))
        ).tolist():
            self.apply_message(records, start + index)
        if len(tallies):
            self.apply_message(records, tallies[-1])

    def _append(self, records: Records, chosen: Array) -> None:
        table = self.table
        headers, chunk = join_appends(records, chosen, table.store.schema)
        if (np.diff(headers["first"]) != headers["rows"][:-1]).any():
            raise InvalidRequest("the appends' row numbers do not follow one another")
        self.reach(int(headers["first"][0]))
        table.evict_to(min(int(headers["head"].max()), table.store.end + len(chunk)))
        if len(chunk):
            table.append(self._admitted(chunk), group_by_stream(chunk.streams))
        table.raise_max_priority(float(headers["max_priority"].max()))
        newest_first = headers[::-1]
        _, each_writer_once = np.unique(newest_first["writer"], return_index=True)
        latest = newest_first[each_writer_once]
        assert self.buffer is not None
        for first, rows, _, writer, sequence, _ in np.sort(latest, order="first").tolist():
            self.buffer.receipts.record(RequestId(writer, sequence), (first, rows))

    def _apply_change(self, kind: int, message: State) -> None:
        match kind:
            case Kind.TALLY:
                self.table.restore_tally(message)
            case Kind.CLEAR if self.buffer:
                self.buffer.clear(RequestId(*message["request"]))
            case Kind.OVERWRITE:
                self.table.store.overwrite(message["ids"], self._admitted(Chunk.from_message(message["packed"])))
                self.table.restore_counted(message["counted"])
            case Kind.MOVED if pool := self.table.store.pool_of(message["frame_bytes"]):
                check_extents(moved := BlockTable.from_message(message["blocks"]))
                if message["places"].shape != moved.entries.shape or (message["places"] < 0).any():
                    raise InvalidRequest("blocks are moved to no place")
                pool.move(moved, message["places"].astype(np.int64))
            case Kind.RESTORED if self.buffer:
                self.buffer.go_back(message["generation"], RequestId(*message["made_by"]))
            case Kind.RETURNS:
                self.table.store.streams.set_returns(message["lasts"], message["returns"])
            case Kind.RELEASE:
                self.table.store.streams.release(message["names"])
            case Kind.WINDOWS:
                self._expect(RingTable).finish_windows(message["ids"])
            case Kind.TAKE:
                self._expect(QueueTable).take(self._taking(message), message["learner"], message["sequence"])
            case Kind.KEEP_ONLY:
                self._expect(QueueTable).keep_only(self._taking(message))
            case Kind.ACKNOWLEDGE:
                self._expect(QueueTable).acknowledge(message["learner"], message["sequence"], message["how"])
            case Kind.ROWS:
                if message["first"] > self.table.store.end:
                    self.pass_gap_in_copy(message["first"])
                self.reach(message["first"])
                self.table.restore_rows(self._admitted(Chunk.from_message(message["packed"])), message)
            case Kind.PRIORITIES:
                self.table.restore_priorities(self.table.store.base + message["first"], message["priorities"])
            case _:
                raise InvalidRequest(f"a record of kind {kind} does not belong here")

    def _taking(self, message: State) -> Taking:
        """Only of rows that are in line. After a lost record others may be named, whose blocks are gone."""
        numbers, stop = message["taking"]
        if stop > self.table.store.end:
            self.reach(stop)
        numbers = np.unique(numbers.astype(np.int64))
        return Taking(numbers[self.table.holds(numbers) & (numbers < stop)], stop)

    def _expect(self, table_type: type[SomeTable]) -> SomeTable:
        if not isinstance(table := self.table, table_type):
            raise InvalidRequest("it belongs to another kind of buffer")
        return table

    def _admitted(self, chunk: Chunk) -> Chunk:
        if self.format == 1 and chunk.blocks:
            check_carried(chunk)
            self.has_copied_blocks = True
            chunk = place_blocks(self.table.store, chunk, self.log.blocks)
        check_placed(chunk)
        self._quota.check_pools(self.table.store, chunk)
        return chunk

    def _adopt(self, identity: State) -> Buffer:
        settings, made_by = Settings.model_validate(identity["settings"]), RequestId(*identity["made_by"])
        if self.buffer is None:
            # Without its rows a buffer counts from 0 again, and must not give the old ids to new rows.
            base = identity["base"] if settings.durable or self._read_back else None
            self.buffer = Buffer(identity["name"], settings, made_by, base)
        buffer = self.buffer
        buffer.made_by = made_by
        buffer.retune(settings)
        if identity["schema"] and buffer.table is None:
            buffer.install(self._quota.make_table(settings, decode_schema(identity["schema"]), buffer.base))
            self._quota.settle(buffer.table)
        return buffer

    def _start_segment(self, number: int, content: State) -> None:
        is_first, state = self.buffer is None, content["state"]
        buffer = self._adopt(content["identity"])
        self.starts[number] = 0, 0
        if state and state["table"]:
            _, end = self.starts[number] = state["table"]["head"], state["table"]["end"]
            if is_first:
                self.skip_to(end)
            self.reach(end)
            if self.format == 1 and buffer.table:
                migration.place_asides(state["table"], self._admitted)
        if state:
            buffer.restore(state)


@contextmanager
def _blaming(records: Records, index: int) -> Iterator[None]:
    """A record with a sound checksum can still be in the wrong place. Any other error is a bug."""
    try:
        yield
    except (InvalidRequest, ValidationError) as error:
        raise records.damage(index, f"a record makes no sense ({error})") from None


def recover(replay: Replay) -> Maintenance | None:
    """Raises `Damage` with every file as it was. None if the buffer's creation was never finished."""
    log = replay.log
    log.blocks.open_existing()
    earlier = {path.stem for path in log.directory.iterdir()}
    try:
        return _recover(replay)
    except BaseException as error:
        if not replay.has_copied_blocks:
            raise
        added = [path for path in log.directory.iterdir() if path.stem not in earlier]
        if not any(path.suffix == COMPACTED for path in added):
            for path in sorted(added, reverse=True):
                path.unlink()
        if not isinstance(error, OSError | OutOfSpace):
            raise
        raise OutOfSpace(
            f"its frames are to be copied out of the log of an earlier release, and that failed ({error}). Nothing is "
            f"lost: make as much room as {log.directory} takes, and start the server again"
        ) from None


def _recover(replay: Replay) -> Maintenance | None:
    log = replay.log
    if not _replay_files(replay):
        return None
    _require_blocks(replay)
    for leftover in (*numbered(log.directory, COMPACTED)[:-1], *log.directory.glob("*.partial")):
        leftover.unlink()
    log.reopen()
    assert replay.buffer is not None
    maintenance = Maintenance(Journal(replay.buffer, log, replay.starts))
    if replay.has_copied_blocks:  # At once: another start would copy them to other places than later records name.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _compact_copied(maintenance)).result()
    return maintenance


async def _compact_copied(maintenance: Maintenance) -> None:
    await maintenance.log.sync_blocks()  # The log has no record of their writing, by which a loss could be found.
    await asyncio.to_thread(sync_path, maintenance.log.directory)
    await maintenance.compact()


def _replay_files(replay: Replay) -> bool:
    log, directory = replay.log, replay.log.directory
    compacted = numbered(directory, COMPACTED)
    if compacted:
        first_message(compacted[-1], Kind.SETTINGS)
        for records in read_records(compacted[-1]):
            replay.apply(records, last_segment=False)
    for records, last_segment in log.read(int(compacted[-1].stem) if compacted else 0):
        replay.apply(records, last_segment=last_segment)
    if not log.sizes:
        if any(path.suffix not in (".new", SUFFIX) for path in directory.iterdir()):
            raise Damage(directory, 0, "its log is missing")
        return False
    if replay.first_known > replay.starts[log.number][0] and not compacted:
        raise Damage(directory / f"{min(log.sizes) - 1:010}.log", 0, "the segment is missing")
    if (directory / CHECKPOINT).exists():
        for records in read_records(directory / CHECKPOINT):
            replay.apply(records, last_segment=False)
    return True


def _require_blocks(replay: Replay) -> None:
    """Their bytes are checked whenever they are read."""
    if replay.buffer and (table := replay.buffer.table):
        if table.max_bytes:  # A full disk may have kept the last eviction out of the log.
            table.evict_to(table.store.head_within(table.max_bytes))
        for pool in table.store.pools:
            for extents in pool.all_extents():
                replay.log.blocks.shelf(pool.group.frame_bytes).require_present(extents)
