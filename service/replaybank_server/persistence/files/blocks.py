"""A buffer's block files. Each pool has a series of them. Bytes are added to the newest, and never changed."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from replaybank.protocol.arrays import NO_NUMBERS, Array
from replaybank.protocol.blocks.places import NOWHERE, OFFSET_BITS, file_name
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.recycling import recycled_bytes

from ...core.storage.extents import MOST_FILES
from .records import write_all
from .shelf import BlockFile, Shelf
from .transfer import line_up

SUFFIX = ".blocks"
FILE_BYTES = 2**23
_MOST_FILE_BYTES = 2**30
_FILES_PER_SERIES = 16
_MOST_DAMAGED = 256
_NAME = re.compile(r"(\d+)-(\d{10})\.blocks")


class Series:
    """`files` are by number, ascending. The newest is never removed, so that no number is used twice."""

    def __init__(self, frame_bytes: int) -> None:
        self.frame_bytes = frame_bytes
        self.files: dict[int, BlockFile] = {}
        self.open: BlockFile | None = None
        self.open_limit = 0
        self.shelf: Shelf | None = None
        self.damaged = NO_NUMBERS  # The places of the latest blocks that could not be read.

    def note_damage(self, place: int) -> None:
        if place not in self.damaged:
            self.damaged = np.append(self.damaged[-_MOST_DAMAGED:], place)

    @property
    def newest(self) -> int:
        return next(reversed(self.files), 0)

    @property
    def file_bytes(self) -> int:
        """How large a file is to grow."""
        size = sum(file.size for file in self.files.values())
        return min(max(size // _FILES_PER_SERIES, FILE_BYTES), _MOST_FILE_BYTES)


class BlockFiles:
    """Used from the event loop. Series go by their pools' `frame_bytes`. Methods raise OSError."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.series: dict[int, Series] = {}
        self.unsynced = 0

    @property
    def files(self) -> list[BlockFile]:
        return [file for series in self.series.values() for file in series.files.values()]

    def open_existing(self) -> None:
        """None of them is added to: a snapshot may share it."""
        for path in sorted(self.directory.glob(f"*{SUFFIX}")):
            if match := _NAME.fullmatch(path.name):
                frame_bytes, number = map(int, match.groups())
                self.series_of(frame_bytes).files[number] = BlockFile(path, number, os.O_RDONLY)

    def shelf(self, frame_bytes: int) -> Shelf:
        series = self.series_of(frame_bytes)
        if series.shelf is None:
            series.shelf = Shelf(self.directory, frame_bytes, series.files.values())
        return series.shelf

    def write(self, frame_bytes: int, extents: Array, data: Array, starts: Array) -> Array:
        """Stores the blocks that are NOWHERE, which begin at `starts` in `data`, and returns their extents."""
        series, is_new = self.series_of(frame_bytes), extents["place"] == NOWHERE
        size = int(extents["size"][is_new].sum(dtype=np.int64))
        if size >= 2**OFFSET_BITS - _MOST_FILE_BYTES:
            raise InvalidRequest("one request's frames and values are over the limit of 3 GiB")
        file = series.open if series.open and series.open.size < series.open_limit else self._begin_file(series)
        is_lined_up = starts[-1] + extents["size"][is_new][-1] - starts[0] == size
        lined_up = data[starts[0] :][:size] if is_lined_up else recycled_bytes(size)
        place = file.number << OFFSET_BITS | file.size
        line_up(data, starts, extents, place, np.empty(0, np.uint8) if is_lined_up else lined_up)
        try:
            write_all(file.descriptor, [lined_up.data])
        except OSError:
            series.open = None  # For good, if the scrap cannot be cut off.
            os.ftruncate(file.descriptor, file.size)
            series.open = file
            raise
        file.size += size
        self.unsynced += size
        return extents[is_new]

    def withdraw(self, series: Series, files: Iterable[BlockFile]) -> list[BlockFile]:
        """Forgets files that hold no live block. Returns those for the caller to remove."""
        numbers = {file.number for file in files}
        if series.newest in numbers and series.files[series.newest].size:
            with suppress(OSError):
                self._begin_file(series)
        withdrawn = [series.files.pop(number) for number in numbers - {series.newest}]
        series.shelf = None
        self.count_unsynced()
        return withdrawn

    def count_unsynced(self) -> None:
        self.unsynced = sum(file.size - file.synced for file in self.files)

    def move_to(self, directory: Path) -> None:
        self.directory = directory
        for series in self.series.values():
            series.shelf = None

    def close(self) -> None:
        self.series = {}

    def series_of(self, frame_bytes: int) -> Series:
        if frame_bytes not in self.series:
            self.series[frame_bytes] = Series(frame_bytes)
        return self.series[frame_bytes]

    def _begin_file(self, series: Series) -> BlockFile:
        number, taken = series.newest + 1, {number % MOST_FILES for number in series.files}
        while number % MOST_FILES in taken and len(taken) < MOST_FILES:
            number += 1
        path = self.directory / file_name(series.frame_bytes, number)
        file = BlockFile(path, number, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        series.files[number] = series.open = file
        series.open_limit, series.shelf = series.file_bytes, None
        return file
