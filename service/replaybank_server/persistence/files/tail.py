"""The end of a log that is not known to be on the disk, with the blocks that were written for it.

The system writes pages in any order. So after a power cut, or a sync that failed, any part of a tail may be missing.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.places import OFFSET_BITS, OFFSET_MASK, file_name

from ...core.storage.extents import EXTENT
from .records import Damage, Kind, Records, Torn, is_hole, numbered, read_records, record, sync_descriptor
from .shelf import Shelf

MARK = "synced"
_POSITION = struct.Struct("<2q")
_REWRITE_BYTES = 2**22


class Position(NamedTuple):
    segment: int
    offset: int


END_OF_TIME = Position(2**62, 0)


class Written(NamedTuple):
    """A record of the blocks that were added to one series."""

    position: Position
    frame_bytes: int
    extents: Array


def written_record(frame_bytes: int, extents: Array) -> list[bytes]:
    return record(Kind.WRITTEN, [frame_bytes.to_bytes(8, "little"), extents.view(np.uint8).data])


def read_mark(directory: Path) -> Position:
    """Where the tail begins. Without a mark, that is after the segments that were ever synced."""
    with suppress(FileNotFoundError, Damage, StopIteration, struct.error):
        return Position(*_POSITION.unpack(next(read_records(directory / MARK)).payload(0)))
    return Position(max((int(path.stem) + 1 for path in numbered(directory, ".log")), default=0), 0)


def write_mark(directory: Path, position: Position) -> None:
    """In place, which takes no room, and within one sector, which a disk writes whole."""
    descriptor = os.open(directory / MARK, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, b"".join(record(Kind.SYNCED, [_POSITION.pack(*position)])))
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


class Tail:
    """From `start` up to `stop`. `shelves` are by `frame_bytes`. Its methods wait for the disk."""

    def __init__(self, directory: Path, shelves: dict[int, Shelf], start: Position, stop: Position) -> None:
        self._directory, self._shelves, self._start, self._stop = directory, shelves, start, stop
        paths = numbered(directory, ".log", ".new")
        self._paths = [path for path in paths if start.segment <= int(path.stem) <= stop.segment]

    def first_loss(self) -> Position | None:
        """The first record that never reached the disk whole, or whose blocks did not."""
        for found in self._walk():
            if isinstance(found, Position):
                return found
            shelf = self._shelves.get(found.frame_bytes)
            if shelf is None or shelf.has_holes(found.extents):
                return found.position
        return None

    def write_again(self) -> None:
        """After a failed sync the system counts the pages as written, and a second sync would skip them."""
        spans: dict[str, tuple[int, int]] = {}
        for path in self._paths:
            number = int(path.stem)
            stop = self._stop.offset if number == self._stop.segment else path.stat().st_size
            spans[path.name] = self._start.offset if number == self._start.segment else 0, stop
        for found in self._walk():
            if isinstance(found, Written):
                place, size = int(found.extents["place"][0]), int(found.extents["size"].sum(dtype=np.int64))
                name, offset = file_name(found.frame_bytes, place >> OFFSET_BITS), place & OFFSET_MASK
                spans[name] = spans.get(name, (offset, 0))[0], offset + size
        for name, (start, stop) in spans.items():
            with (self._directory / name).open("r+b", buffering=0) as file:
                for offset in range(start, stop, _REWRITE_BYTES):
                    os.pwrite(
                        file.fileno(), os.pread(file.fileno(), min(_REWRITE_BYTES, stop - offset), offset), offset
                    )
                sync_descriptor(file.fileno())

    def _walk(self) -> Iterator[Written | Position]:
        """Ends with the position of a record that is not all there. Other damage is for recovery to report."""
        for path in self._paths:
            number = int(path.stem)
            try:
                for records in read_records(path, self._start.offset if number == self._start.segment else 0):
                    for written in _written_in(records, number):
                        if written.position >= self._stop:
                            return
                        yield written
            except Damage as damage:
                position = Position(number, damage.offset)
                if position < self._stop and (isinstance(damage, Torn) or is_hole(path, damage.offset)):
                    yield position
                return


def _written_in(records: Records, segment: int) -> Iterator[Written]:
    for index in np.flatnonzero(records.kinds == Kind.WRITTEN).tolist():
        payload = records.payload(index)
        extents = np.frombuffer(payload, EXTENT, (len(payload) - 8) // EXTENT.itemsize, 8)
        yield Written(Position(segment, records.offset_of(index)), int.from_bytes(payload[:8], "little"), extents)
