"""A buffer from its directory: the snapshot if there is one, then the log, then the checkpoint's priorities."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import decode_schema

from ..core.buffer import Buffer, SampleRequest
from ..core.quota import Quota
from ..core.settings import Settings
from ..core.storage.inspection import check_structure
from ..core.storage.store import Store
from . import snapshot, state
from .appends import Appends, join_appends
from .journal import Journal
from .log import Log, first_message, numbered
from .records import Damage, Kind, Records, read_records

# Appends are moved ahead of any record but these, which change what they do or, like a return, hold their sum so far.
_BARRIERS = (Kind.START, Kind.SETTINGS, Kind.CLEAR, Kind.RETURNS)
_QUEUE_KINDS = (Kind.TAKE, Kind.ACKNOWLEDGE)


class Replay:
    """Applies records to a buffer, which the first of them makes."""

    def __init__(self, quota: Quota) -> None:
        self.buffer: Buffer | None = None
        self.nonce: str | None = None
        self.starts: dict[int, tuple[int, int]] = {}
        self.first_known = 0  # Rows before this one are in no file.
        self._quota = quota

    def apply(self, records: Records, *, last_segment: bool) -> None:
        """A queue's readers are replayed only in the last segment, whose start has all that they did before."""
        kinds = records.kinds
        barriers = np.isin(kinds, _BARRIERS + _QUEUE_KINDS * last_segment)
        start = 0
        for stop in [*np.flatnonzero(barriers).tolist(), len(kinds)]:
            between = np.arange(start, stop)
            appends, tallies = (between[kinds[between] == kind] for kind in (Kind.APPEND, Kind.TALLY))
            if len(appends):
                with _blaming(records, appends[0]):
                    self._append(records, appends)
            others = between[~np.isin(kinds[between], (Kind.APPEND, Kind.TALLY, *_QUEUE_KINDS))] if start < stop else ()
            for index in [*others, *tallies[-1:], *[stop] * (stop < len(kinds))]:
                with _blaming(records, index):
                    self._apply_message(records, index)
            start = stop + 1

    def adopt(self, identity: state.Message) -> None:
        stored = identity["settings"]
        if stored["roles"]:  # Under pydantic before 2.11.5, the first release wrote `next: []` for a role left out.
            stored = stored | {"roles": {role: names for role, names in stored["roles"].items() if names != []}}
        settings = Settings.model_validate(stored)
        if self.buffer is None:
            # Without its rows a buffer counts from 0 again, and must not give the old ids to new rows.
            base = int(identity["base"]) if settings.durable else None
            self.buffer, self.nonce = Buffer(identity["name"], settings, base), identity["nonce"]
        self.buffer.retune(settings)
        if identity["schema"] and self.buffer.store is None:
            self._quota.install(self.buffer, self._quota.make_store(self.buffer, decode_schema(identity["schema"])))

    @property
    def store(self) -> Store:
        if self.buffer is None or self.buffer.store is None:
            raise InvalidRequest("rows come before the buffer's schema")
        return self.buffer.store

    def skip_to(self, number: int) -> None:
        """Continues at a row number before which nothing is live."""
        self.store.evict_to(number)
        self.store.end = self.first_known = number

    def reach(self, number: int) -> None:
        """The next row is to have this number."""
        if number != self.store.end:
            raise InvalidRequest(f"row {number} follows row {self.store.end - 1}")

    def _append(self, records: Records, chosen: Array) -> None:
        appends = join_appends(records, chosen, self.store.schema)
        headers = appends.headers
        if (np.diff(headers["first"]) != headers["rows"][:-1]).any():
            raise InvalidRequest("the appends' row numbers do not follow one another")
        self.reach(int(headers["first"][0]))
        self._store_rows(appends)

    def _store_rows(self, appends: Appends) -> None:
        assert self.buffer is not None
        buffer, (headers, chunk) = self.buffer, appends
        head = min(int(headers["head"].max()), buffer.end + len(chunk))
        self.store.evict_to(head) if buffer.queue else buffer.evict_to(head)
        if len(chunk):
            self._admit(chunk)
            buffer.append(chunk)
        self.store.max_priority = max(self.store.max_priority, float(headers["max_priority"].max()))
        latest = headers[::-1][np.unique(headers["writer"][::-1], return_index=True)[1]]
        for header in np.sort(latest[latest["writer"] != 0], order="first"):
            buffer.receipts.record(*(int(header[name]) for name in ("writer", "sequence", "first", "rows")))

    def _admit(self, chunk: Chunk) -> None:
        check_structure(chunk)
        self._quota.check_pools(self.store, chunk)

    def _apply_message(self, records: Records, index: int) -> None:
        kind, message = records.kinds[index], records.message(index)
        if kind == Kind.START:
            return self._start_segment(int(records.path.stem), message["content"])
        if kind == Kind.SETTINGS:
            return self.adopt(message)
        buffer = self.buffer
        assert buffer is not None
        if kind == Kind.TALLY:
            state.restore_tally(buffer, message)
        elif kind == Kind.CLEAR:
            buffer.clear(message["request"])
        elif kind == Kind.OVERWRITE:
            self._admit(chunk := Chunk.from_message(message["packed"]))
            buffer.overwrite(message["ids"], chunk)
        elif kind == Kind.TAKE:
            wanted = SampleRequest(message["count"], min_version=message["min_version"])
            buffer.take(buffer.plan_take(wanted), message["reader"], message["sequence"])
        elif kind == Kind.WINDOWS:
            self.store.finish_windows(message["ids"])
        elif kind == Kind.RETURNS:
            self.store.streams.set_returns(message["lasts"], message["returns"])
        elif kind == Kind.ACKNOWLEDGE and buffer.queue and message.get("revocable"):
            buffer.queue.acknowledge_revocably(message["reader"], message["sequence"])
        elif kind == Kind.ACKNOWLEDGE and buffer.queue:
            buffer.queue.acknowledge(message["reader"], message["sequence"], closing=message["closing"])
        elif kind == Kind.ROWS:
            self._restore_rows(message)
        elif kind == Kind.PRIORITIES:
            snapshot.restore_priorities(self.store, message)
        else:
            raise InvalidRequest(f"a record of kind {kind} does not belong here")

    def _restore_rows(self, message: state.Message) -> None:
        if message["first"] > self.store.end:
            self._pass_gap_in_snapshot(message["first"])
        self.reach(message["first"])
        self._admit(chunk := Chunk.from_message(message["packed"]))
        snapshot.restore_rows(self.store, chunk, message)

    def _pass_gap_in_snapshot(self, number: int) -> None:
        self.skip_to(number)  # The rows between were evicted while the snapshot was written.

    def _start_segment(self, number: int, content: state.Message) -> None:
        is_first = self.buffer is None
        self.adopt(content["identity"])
        saved = content["state"]
        if saved and self.buffer:
            self.skip_to(saved["end"]) if is_first else self.reach(saved["end"])
            state.restore_state(self.buffer, saved)
        self.starts[number] = (saved["head"], saved["end"]) if saved else (0, 0)


@contextmanager
def _blaming(records: Records, index: int) -> Iterator[None]:
    """A record with a sound checksum can still be in the wrong place, or from another buffer."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError) as error:
        raise records.damage(index, f"a record makes no sense ({error})") from None


def recover(directory: Path, replay: Replay) -> Journal | None:
    """Raises `Damage` with every file as it was. None if the buffer's creation was never finished."""
    log, snapshots = Log(directory), numbered(directory, ".snapshot")
    if snapshots:
        first_message(snapshots[-1], Kind.SETTINGS)
        for records in read_records(snapshots[-1]):
            replay.apply(records, last_segment=False)
    for records, last_segment in log.read(int(snapshots[-1].stem) if snapshots else 0):
        replay.apply(records, last_segment=last_segment)
    if not log.sizes:
        if any(path.suffix != ".new" for path in directory.iterdir()):
            raise Damage(directory, 0, "its log is missing")
        return None
    buffer = replay.buffer
    assert buffer is not None
    if replay.first_known > replay.starts[log.number][0] and not snapshots:
        raise Damage(directory / f"{min(log.sizes) - 1:010}.log", 0, "the segment is missing")
    if (directory / snapshot.CHECKPOINT).exists():
        for records in read_records(directory / snapshot.CHECKPOINT):
            replay.apply(records, last_segment=False)
    for leftover in (*snapshots[:-1], *directory.glob("*.partial")):
        leftover.unlink()
    log.reopen()
    return Journal(buffer, log, replay.nonce, replay.starts)
