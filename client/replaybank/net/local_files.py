"""Reading large frames straight from the files of a server on this machine.

They are read and not mapped: a mapped file that is cut short, or has a bad sector, would end the learner's process.
"""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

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


class LocalFiles:
    """`header` goes with each request. It is empty until the server's files have been seen."""

    def __init__(self) -> None:
        self.header = ""
        self._directory = ""

    def look_in(self, directory: bytes) -> None:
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
            if self.header != self._current_header():  # Another server's files, under the same names.
                return False
            raise
        return True

    def _current_header(self) -> str:
        try:
            return f"{PROOF_HEADER}: {proof_of(self._directory)}\r\n"
        except (OSError, AttributeError):  # Windows lacks the flags.
            return ""


class _Run(NamedTuple):
    """Frames that follow one another in a file."""

    number: int
    offset: int
    targets: list[memoryview]
    digests: bytes


class _Gathering:
    def __init__(self, folder: str, frame_bytes: int, frames: Array) -> None:
        self._folder, self._frame_bytes, self._frames = folder, frame_bytes, frames
        self._out = recycled_bytes(len(frames) * frame_bytes)
        self._errors: list[Exception] = []

    def run(self) -> Array:
        self._out.reshape(-1, self._frame_bytes)[self._frames["place"] == NOWHERE] = 0
        runs = self._runs()
        count = max(min(len(self._out) // _THREAD_BYTES, _MOST_THREADS, len(os.sched_getaffinity(0))), 1)
        own, *others = (runs[len(runs) * i // count : len(runs) * (i + 1) // count] for i in range(count))
        threads = []
        for share in others:
            try:
                (
                    thread := threading.Thread(target=self._read, args=(share,), name="replaybank-read", daemon=True)
                ).start()
                threads.append(thread)
            except RuntimeError:  # The program is ending.
                own += share
        self._read(own, catches=())
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors.pop()
        return self._out

    def _runs(self) -> list[_Run]:
        size, out = self._frame_bytes, self._out.data
        order = self._frames["place"].argsort()
        order = order[self._frames["place"][order] != NOWHERE]
        places, digests = self._frames["place"][order], self._frames["digest"][order].tobytes()
        targets = [out[start : start + size] for start in (order * size).tolist()]
        begins_run = np.diff(places, prepend=NOWHERE) != size
        begins_run |= np.diff(places // _RUN_BYTES, prepend=NOWHERE) != 0
        starts = np.flatnonzero(begins_run)
        bounds = itertools.pairwise([*starts.tolist(), len(places)])
        return [
            _Run(place >> OFFSET_BITS, place & OFFSET_MASK, targets[start:stop], digests[16 * start : 16 * stop])
            for place, (start, stop) in zip(places[starts].tolist(), bounds, strict=True)
        ]

    def _read(self, runs: list[_Run], catches: tuple[type[Exception], ...] = (Exception,)) -> None:
        """What is not in memory is first asked for, all at once, and only then waited for."""
        try:
            cold = []
            for descriptor, run in self._opened(runs):
                if not self._is_read(descriptor, run, os.RWF_NOWAIT):
                    os.posix_fadvise(
                        descriptor, run.offset, len(run.targets) * self._frame_bytes, os.POSIX_FADV_WILLNEED
                    )
                    cold.append(run)
            for descriptor, run in self._opened(cold):
                if not self._is_read(descriptor, run, 0):
                    raise Damaged(
                        f"{self._path(run.number)} is damaged at or just after offset {run.offset}: a block cannot be "
                        "read, or does not match its checksum; stop the server and run `replaybank salvage`, or "
                        "restore a snapshot"
                    )
        except catches as error:
            self._errors.append(error)

    def _is_read(self, descriptor: int, run: _Run, flags: int) -> bool:
        with suppress(OSError):
            if os.preadv(descriptor, run.targets, run.offset, flags) == len(run.targets) * self._frame_bytes:
                return b"".join(map(digest_of, run.targets)) == run.digests
        return False

    def _opened(self, runs: list[_Run]) -> Iterator[tuple[int, _Run]]:
        for number, in_file in itertools.groupby(runs, lambda run: run.number):
            descriptor = os.open(self._path(number), os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                for run in in_file:
                    yield descriptor, run
            finally:
                os.close(descriptor)

    def _path(self, number: int) -> str:
        return os.path.join(self._folder, file_name(self._frame_bytes, number))
