"""Reading large frames straight from the files of a server on this machine.

They are read and not mapped: a mapped file that is cut short, or has a bad sector, would end the learner's process.
"""

import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from xxhash import xxh3_128_digest as digest_of

from ..protocol.arrays import Array
from ..protocol.blocks.places import FRAME_IN_FILE, NOWHERE, OFFSET_BITS, OFFSET_MASK, file_name
from ..protocol.blocks.proof import PROOF_HEADER, proof_of
from ..protocol.errors import Damaged
from ..protocol.messages import Rows
from ..protocol.recycling import recycled_bytes

_RUN_BYTES = 2**19  # Still in the processor's cache when it is checked.
_THREAD_BYTES = 2**22  # One core cannot use all of the memory's speed.
_MOST_THREADS = 4
_SHARES = 32
_PAUSE_SECONDS = 60.0  # After damage. The server then meets it too, logs it, and takes the next sound copy.

_Run = tuple[int, int]  # Where it starts and stops.


class LocalFiles:
    """`header` goes with each request. It is empty until the server's files have been seen."""

    def __init__(self) -> None:
        self.header = ""
        self._directory = ""
        self._paused_until = 0.0

    def look_in(self, directory: bytes) -> None:
        if time.monotonic() >= self._paused_until:
            self._directory = os.fsdecode(directory)
            self.header = self._current_header()

    def read_into(self, rows: Rows, folder: bytes) -> bool:
        """False if a file is gone, as after an eviction. The request then has to be repeated without the `header`."""
        try:
            for blocks in rows["blocks"]:
                if "in_files" in blocks:
                    frames = blocks.pop("in_files").view(FRAME_IN_FILE)
                    blocks["in_place"] = _Gathering(os.fsdecode(folder), blocks["frame_bytes"], frames).run()
        except OSError:
            return False
        except Damaged:
            if self.header not in ("", self._current_header()):  # Another server's files, under the same names.
                return False
            self.header, self._paused_until = "", time.monotonic() + _PAUSE_SECONDS
            raise
        return True

    def _current_header(self) -> str:
        try:
            return f"{PROOF_HEADER}: {proof_of(self._directory)}\r\n"
        except (OSError, AttributeError):  # Windows lacks the flags.
            return ""


class _Gathering:
    """The frames in order of their places. A *run* of them follows one another in a file, and is read in one call.

    Each thread takes a few runs at a time. What is not in memory is only asked for, and waited for once all is.
    """

    def __init__(self, folder: str, frame_bytes: int, frames: Array) -> None:
        self._folder, self._frame_bytes = folder, frame_bytes
        self._out = recycled_bytes(len(frames) * frame_bytes)
        order = frames["place"].argsort()
        blanks = np.count_nonzero(frames["place"] == NOWHERE)
        self._out.reshape(-1, frame_bytes)[order[:blanks]] = 0
        frames, order = frames[order[blanks:]], order[blanks:]
        places = frames["place"]
        self._places, self._digests = places.tolist(), frames["digest"].tobytes()
        self._targets = (order * frame_bytes).tolist()
        begins_run = (places[1:] - places[:-1] != frame_bytes) | (places[1:] // _RUN_BYTES != places[:-1] // _RUN_BYTES)
        self._runs = list(itertools.pairwise([0, *(np.flatnonzero(begins_run) + 1).tolist(), len(places)]))
        self._errors: list[Exception] = []

    def run(self) -> Array:
        runs, at_once = self._runs, max(len(self._runs) // _SHARES, 1)
        shares = iter([runs[start : start + at_once] for start in range(0, len(runs), at_once)])
        helpers = []
        for _ in range(min(len(self._out) // _THREAD_BYTES, _MOST_THREADS, len(os.sched_getaffinity(0))) - 1):
            with suppress(RuntimeError):  # The program is ending.
                helper = threading.Thread(target=self._help, args=(shares,), name="replaybank-read", daemon=True)
                helper.start()
                helpers.append(helper)
        self._read(shares)
        for helper in helpers:
            helper.join()
        if self._errors:
            raise self._errors.pop()
        return self._out

    def _help(self, shares: Iterator[list[_Run]]) -> None:
        try:
            self._read(shares)
        except Exception as error:
            self._errors.append(error)

    def _read(self, shares: Iterator[list[_Run]]) -> None:
        cold = []
        for descriptor, offset, (start, stop) in self._opened(itertools.chain.from_iterable(shares)):
            if not self._is_read(descriptor, offset, start, stop, os.RWF_NOWAIT):
                os.posix_fadvise(descriptor, offset, (stop - start) * self._frame_bytes, os.POSIX_FADV_WILLNEED)
                cold.append((start, stop))
        for descriptor, offset, (start, stop) in self._opened(cold):
            if not self._is_read(descriptor, offset, start, stop, 0):
                raise Damaged(
                    f"{self._path(self._places[start] >> OFFSET_BITS)} is damaged at or just after offset {offset}: a "
                    "block cannot be read, or does not match its checksum; stop the server and run "
                    "`replaybank salvage` on that buffer"
                )

    def _is_read(self, descriptor: int, offset: int, start: int, stop: int, flags: int) -> bool:
        out, size = self._out.data, self._frame_bytes
        targets = [out[at : at + size] for at in self._targets[start:stop]]
        try:
            is_whole = os.preadv(descriptor, targets, offset, flags) == len(targets) * size
        except OSError:
            return False
        return is_whole and b"".join(map(digest_of, targets)) == self._digests[16 * start : 16 * stop]

    def _opened(self, runs: Iterable[_Run]) -> Iterator[tuple[int, int, _Run]]:
        """Each with its file, and its offset there."""
        for number, in_file in itertools.groupby(runs, lambda run: self._places[run[0]] >> OFFSET_BITS):
            descriptor = os.open(self._path(number), os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                for run in in_file:
                    yield descriptor, self._places[run[0]] & OFFSET_MASK, run
            finally:
                os.close(descriptor)

    def _path(self, number: int) -> str:
        return f"{self._folder}/{file_name(self._frame_bytes, number)}"
