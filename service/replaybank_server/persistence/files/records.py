"""Checksummed records, of which every file in the data directory consists.

    u64 payload size | u32 kind | u32 checksum of those two | payload, padded to 8 | u64 checksum of all before

The header's own checksum tells a record that was cut short from one whose size was damaged.
"""

import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from replaybank.protocol import wire
from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Damaged

FORMAT = 2

_HEADER = struct.Struct("<QII")
_GUARDED = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<Q")
_OVERHEAD = _HEADER.size + _CHECKSUM.size
_READ_BYTES = 2**22
_SECTOR_BYTES = 512
_MOST_PARTS = 512  # For one writev.


class Kind(IntEnum):
    START = 1
    SETTINGS = 2
    APPEND = 3
    OVERWRITE = 4
    CLEAR = 5
    TAKE = 6
    ACKNOWLEDGE = 7
    TALLY = 8
    ROWS = 9
    PRIORITIES = 10
    PARAMETERS = 11
    WINDOWS = 12
    RETURNS = 13
    KEEP_ONLY = 14
    RELEASE = 15
    WRITTEN = 16
    MOVED = 17
    SYNCED = 18
    SNAPSHOT = 19
    RESTORED = 20


class Damage(Damaged):
    def __init__(self, path: Path, offset: int, fault: str) -> None:
        super().__init__(f"{path} is damaged at offset {offset}: {fault}")
        self.offset = offset


class Torn(Damage):
    """The file ends inside a record, as after a crash in the middle of a write."""


class Records(NamedTuple):
    """Sound records that follow one another in a file. `starts` and `sizes` place their payloads in `data`."""

    path: Path
    offset: int  # Of `data` in the file.
    data: Array
    kinds: Array
    starts: Array
    sizes: Array

    def payload(self, index: int) -> bytes:
        return self.data[self.starts[index] :][: self.sizes[index]].tobytes()

    def message(self, index: int) -> Any:
        return wire.decode(self.payload(index))

    def offset_of(self, index: int) -> int:
        return self.offset + int(self.starts[index]) - _HEADER.size

    def damage(self, index: int, fault: str) -> Damage:
        return Damage(self.path, self.offset_of(index), fault)


def record(kind: Kind, payload: list[Any]) -> list[Any]:
    """The parts of one record. Those of `payload` are flat bytes."""
    size = sum(map(len, payload))
    header = _HEADER.pack(size, kind, xxhash.xxh32_intdigest(_GUARDED.pack(size, kind)))
    parts, checksum = [header, *payload, bytes(-size % 8)], xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    return [*parts, _CHECKSUM.pack(checksum.intdigest())]


def message_record(kind: Kind, message: Any) -> list[Any]:
    return record(kind, wire.encode(message))


def write_all(descriptor: int, parts: list[Any]) -> int:
    size = sum(map(len, parts))
    written = os.writev(descriptor, parts[:_MOST_PARTS])
    if written < size:
        for part in parts:
            view, written = memoryview(part)[written:], max(written - len(part), 0)
            while view:
                view = view[os.write(descriptor, view) :]
    return size


def replace_file(path: Path, records: Iterable[list[Any]]) -> None:
    """Blocks until the whole file is on the disk under its name, or raises and leaves the old one."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb", buffering=0) as file:
            for parts in records:
                write_all(file.fileno(), parts)
            sync_descriptor(file.fileno())
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def numbered(directory: Path, *suffixes: str) -> list[Path]:
    found = [path for path in directory.iterdir() if path.suffix in suffixes and path.stem.isdecimal()]
    return sorted(found, key=lambda path: int(path.stem))


def read_records(path: Path, offset: int = 0, at_once: int = _READ_BYTES, end: int | None = None) -> Iterator[Records]:
    """The file's records, a few megabytes at a time. Raises `Damage` after yielding all before the fault."""
    with path.open("rb") as file:
        end, wanted = os.fstat(file.fileno()).st_size if end is None else end, at_once
        while offset < end:
            file.seek(offset)
            data = file.read(min(wanted, end - offset))
            starts, used = _sound_records(data)
            if starts:
                array, places = np.frombuffer(data, np.uint8), np.array(starts)
                sizes = array[:used].view(np.int64)[places // 8]
                kinds = array[:used].view(np.uint32)[places // 4 + 2]
                yield Records(path, offset, array, kinds, places + _HEADER.size, sizes)
                offset, wanted = offset + used, at_once
                continue
            size = _whole_size(data)
            if size is not None and len(data) < size <= end - offset:
                wanted = size
            elif end - offset < _OVERHEAD or (size is not None and size > end - offset):
                raise Torn(path, offset, "the file ends inside a record")
            # A power cut can leave the file's length on the disk without its last pages.
            elif _only_zeros(file, offset + (size - _CHECKSUM.size if size else _GUARDED.size)):
                raise Torn(path, offset, "the file ends in zeros")
            else:
                raise Damage(path, offset, "a record does not match its checksum")


def is_hole(path: Path, offset: int) -> bool:
    """Whether the record there has a sector of zeros, as one does that was never written."""
    with path.open("rb") as file:
        file.seek(offset)
        size = _whole_size(file.read(_HEADER.size)) or _HEADER.size
        file.seek(offset)
        return has_blank_sector(file.read(size + -(offset + size) % _SECTOR_BYTES), offset)


def has_blank_sector(data: bytes, offset: int) -> bool:
    """Whether the part of any sector that is among these bytes, from that offset in their file, has only zeros."""
    starts = np.arange(-(offset % _SECTOR_BYTES), len(data), _SECTOR_BYTES).clip(0)
    return not np.maximum.reduceat(np.frombuffer(data, np.uint8), starts).all()


def next_record(path: Path, offset: int) -> int | None:
    """Where the first header that looks sound lies after `offset`."""
    words = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.zeros(0, np.uint8)
    words = words[: len(words) // 8 * 8].view(np.uint32)
    first = offset // 8 + 1
    plausible = (words[2 * first + 2 :: 2] - 1 < len(Kind)).nonzero()[0]
    for place in (plausible + first).tolist():
        if _whole_size(words[2 * place : 2 * place + 4].tobytes()) is not None:
            return place * 8
    return None


def _sound_records(data: bytes) -> tuple[list[int], int]:
    view, starts, at, last = memoryview(data), [], 0, len(data) - _CHECKSUM.size
    number_at, checksum_of = _CHECKSUM.unpack_from, xxhash.xxh3_64_intdigest
    while at <= last:
        stop = at + (number_at(data, at)[0] + _HEADER.size + 7 & -8)
        if stop > last or checksum_of(view[at:stop]) != number_at(data, stop)[0]:
            break
        starts.append(at)
        at = stop + 8
    return starts, at


def _whole_size(data: bytes) -> int | None:
    """The size of the record that starts `data`, if its header is sound."""
    if len(data) < _HEADER.size:
        return None
    size, _, checksum = _HEADER.unpack_from(data)
    return _OVERHEAD + size + -size % 8 if checksum == xxhash.xxh32_intdigest(data[: _GUARDED.size]) else None


def _only_zeros(file: Any, offset: int) -> bool:
    file.seek(offset)
    return not any(piece.strip(b"\0") for piece in iter(lambda: file.read(_READ_BYTES), b""))
