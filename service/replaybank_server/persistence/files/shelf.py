"""Reading one pool's files."""

import functools
import os
import queue
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.places import OFFSET_BITS, OFFSET_MASK, file_name
from replaybank.protocol.recycling import recycled_bytes

from .records import Damage, has_blank_sector
from .transfer import MISMATCH, NO_WAIT, SOUND, read_extents

_ADVICE_GAP = 2**12
_CHECK_BYTES = 2**23


_to_close: queue.SimpleQueue[int] = queue.SimpleQueue()


@functools.cache
def _start_closing() -> None:
    """Closing a removed file frees its pages and its room, which takes too long for the event loop."""

    def close() -> None:
        while True:
            with suppress(OSError):
                os.close(_to_close.get())

    threading.Thread(target=close, name="close", daemon=True).start()


class BlockFile:
    """It stays open, and so readable, for as long as anything refers to it."""

    descriptor = -1

    def __init__(self, path: Path, number: int, flags: int) -> None:
        _start_closing()
        self.name, self.number = path.name, number
        self.descriptor = os.open(path, flags, 0o666)
        self.size = self.synced = os.fstat(self.descriptor).st_size
        _advise(self.descriptor, 0, 0, "RANDOM")

    def __del__(self) -> None:
        if self.descriptor >= 0:
            _to_close.put(self.descriptor)


class BlockDamage(Damage):
    def __init__(self, directory: Path, frame_bytes: int, place: int, fault: str) -> None:
        super().__init__(directory / file_name(frame_bytes, place >> OFFSET_BITS), place & OFFSET_MASK, fault)
        self.frame_bytes, self.place = frame_bytes, place


class Shelf:
    """The files as they were at one moment. Any thread may read them."""

    def __init__(self, directory: Path, frame_bytes: int, files: Iterable[BlockFile]) -> None:
        self._directory, self._frame_bytes = directory, frame_bytes
        self.files = {file.number: file for file in files}
        self.numbers = np.array(list(self.files), np.int64)
        self._descriptors = np.array([file.descriptor for file in self.files.values()], np.int64)

    def read_cached(self, extents: Array, out: Array, framed_bytes: int = 0) -> bool:
        """Whether all were in memory, and sound. If not, `read` does it, or says why it cannot."""
        order = extents["place"].argsort()
        return read_extents(extents, order, self.numbers, self._descriptors, NO_WAIT, framed_bytes, out)[0] == SOUND

    def read(self, extents: Array, out: Array, framed_bytes: int = 0) -> None:
        """Waits for the disk. Raises BlockDamage."""
        order = extents["place"].argsort()
        outcome, index = read_extents(extents, order, self.numbers, self._descriptors, 0, framed_bytes, out)
        if outcome != SOUND:
            raise self.damage(int(extents["place"][index]), is_mismatch=outcome == MISMATCH)

    def ask_for(self, extents: Array) -> None:
        """Has the disk work on all of them at once, which is several times as fast as one after another."""
        extents = np.sort(extents[extents["place"] >= 0], order="place")
        starts, stops = extents["place"], extents["place"] + extents["size"]
        if len(starts):
            breaks = np.flatnonzero(starts[1:] > stops[:-1] + _ADVICE_GAP)
            for start, stop in zip(starts[[0, *breaks + 1]].tolist(), stops[[*breaks, -1]].tolist(), strict=True):
                if file := self.files.get(start >> OFFSET_BITS):
                    _advise(file.descriptor, start & OFFSET_MASK, stop - start, "WILLNEED")

    def are_sound(self, extents: Array) -> Array:
        """For each of them. Waits for the disk."""
        size = int(extents["size"].sum(dtype=np.int64))
        if size <= _CHECK_BYTES or len(extents) == 1:
            with suppress(BlockDamage):
                self.ask_for(extents)
                self.read(extents, recycled_bytes(size))
                return np.ones(len(extents), bool)
        if len(extents) == 1:
            return np.zeros(1, bool)
        return np.concatenate([self.are_sound(half) for half in np.array_split(extents, 2)])

    def has_holes(self, extents: Array) -> bool:
        """Whether any looks as if it was never written whole, as opposed to damaged since. Waits for the disk."""
        for place, size, _ in extents[~self.are_sound(extents)].tolist():
            file, offset = self.files.get(place >> OFFSET_BITS), place & OFFSET_MASK
            data = os.pread(file.descriptor, size, offset) if file else b""
            if len(data) < size or has_blank_sector(data, offset):
                return True
        return False

    def require_present(self, extents: Array) -> None:
        """Raises unless the files are there, and long enough. Reads nothing."""
        places = extents["place"]
        ends = np.array([-1, *(number << OFFSET_BITS | file.size for number, file in self.files.items())])
        lacking = places + extents["size"] > ends[np.searchsorted(self.numbers, places >> OFFSET_BITS, "right")]
        if lacking.any():
            raise self.damage(int(places[lacking.argmax()]))

    def damage(self, place: int, *, is_mismatch: bool = False) -> BlockDamage:
        if is_mismatch:
            fault = "a block does not match its checksum"
        elif place >> OFFSET_BITS in self.files:
            fault = "a block is cut short, or cannot be read"
        else:
            fault = "the file is missing"
        return BlockDamage(self._directory, self._frame_bytes, place, fault)


def _advise(descriptor: int, offset: int, size: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise"):  # macOS has none.
        os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))
