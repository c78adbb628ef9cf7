"""An append-only log in numbered segments, and the block files that it refers to.

A write reaches the system before it returns, and the disk soon after.

A segment is called `N.new` until everything before it is on the disk, and then `N.log`. So after a power cut a short
segment before a `.new` one is the log's end, and before a `.log` one it is damage.
"""

import asyncio
import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.limits import format_size

from .blocks import BlockFiles
from .directory import move
from .disk import Disk
from .records import (
    FORMAT,
    Damage,
    Kind,
    Records,
    Torn,
    message_record,
    numbered,
    read_records,
    sync_descriptor,
    sync_path,
    write_all,
)
from .shelf import BlockFile, Shelf
from .tail import END_OF_TIME, Position, Tail, read_mark, write_mark

logger = logging.getLogger("replaybank")

MAX_UNSYNCED_BYTES = 2**29


class Log:
    """Used from the event loop. `sizes` holds the bytes of each segment, oldest first.

    While `fault` says why the disk does not take what was written, only what makes room is written.
    """

    def __init__(self, directory: Path, disk: Disk, *, makes_room: bool = False) -> None:
        self.directory = directory
        self.disk = disk
        self.blocks = BlockFiles(directory)
        self.sizes: dict[int, int] = {}
        self.number = 0  # Of the open segment.
        self.unsynced = 0
        self.written = 0  # In all, with the blocks.
        self.fault: str | None = None
        self._descriptor = -1
        self._settled = 0  # The segments up to this one are called `.log`.
        self._mark = Position(0, 0)
        self._is_in_doubt = False  # Whether the system may count pages as written that are not.
        self._has_scrap = False  # Whether a failed write may have left bytes behind.
        self._is_making_room = makes_room

    @property
    def is_open(self) -> bool:
        return self._descriptor >= 0

    @property
    def lag(self) -> int:
        return self.unsynced + self.blocks.unsynced

    def why_not_write(self) -> str | None:
        is_behind = self.lag > MAX_UNSYNCED_BYTES and not self.fault
        return f"the disk is {format_size(self.lag)} behind" if is_behind else None

    def make_room(self, write: Callable[[], None]) -> None:
        """For writing that lets something go. If that is refused, it gets the disk's reserve."""
        try:
            write()
        except OutOfSpace:
            self.disk.use_reserve()
            before, self._is_making_room = self._is_making_room, True
            try:
                write()
            finally:
                self._is_making_room = before

    def write(self, parts: list[Any]) -> int:
        """All of `parts`, or OutOfSpace and none. Returns their size."""
        if self.fault or self.disk.is_full:
            self._require_writable()
        try:
            if self._has_scrap:
                os.ftruncate(self._descriptor, self.sizes[self.number])
                self._has_scrap = False
            size = write_all(self._descriptor, parts)
        except OSError as error:
            self._has_scrap = True
            with suppress(OSError):
                os.ftruncate(self._descriptor, self.sizes[self.number])
            raise self.disk.refusal(error) from None
        self.sizes[self.number] += size
        self.unsynced += size
        self.written += size
        return size

    def write_blocks(self, frame_bytes: int, extents: Array, data: Array, starts: Array) -> Array:
        """See `BlockFiles.write`."""
        self._require_writable()
        try:
            written = self.blocks.write(frame_bytes, extents, data, starts)
        except OSError as error:
            raise self.disk.refusal(error) from None
        self.written += int(written["size"].sum(dtype="i8"))
        return written

    def roll(self, content: Any, more: list[Any]) -> None:
        """Opens the next segment, whose first record holds `content`."""
        self._require_writable()
        start = {"format": FORMAT, "previous_size": self.sizes.get(self.number), "content": content}
        path, descriptor = self.path_of(self.number + 1), -1
        if self._has_scrap:
            self.write([])
        try:
            if not self.sizes:
                self.directory.mkdir(exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
            size = write_all(descriptor, message_record(Kind.START, start) + more)
        except OSError as error:
            with suppress(OSError):
                os.close(descriptor)
                path.unlink()
                self.directory.rmdir()
            raise self.disk.refusal(error) from None
        self._close_segment()
        self._descriptor, self.number = descriptor, self.number + 1
        self.sizes[self.number] = size
        self.unsynced += size
        self.written += size

    async def sync(self, *, with_blocks: bool = True) -> int:
        """Puts what was written on the disk, and returns the number of the newest segment that is there."""
        end, unsynced = Position(self.number, self.sizes[self.number]), self.unsynced
        files = {file: file.size for file in self.blocks.files if with_blocks and file.synced < file.size}
        if unsynced or files or self._settled < end.segment:
            try:
                await asyncio.to_thread(self._sync, end, list(files), self._shelves())
            except OSError as error:
                self.fault = f"the disk does not take what is written to {self.directory}: {error.strerror}"
                raise
            self.unsynced, self.fault = self.unsynced - unsynced, None
            for file, size in files.items():
                file.synced = size
            self.blocks.count_unsynced()
        return end.segment

    async def sync_blocks(self) -> None:
        """For a copy that is to share them."""
        for file in [file for file in self.blocks.files if file.synced < file.size]:
            await asyncio.to_thread(sync_descriptor, file.descriptor)

    async def drop_before(self, number: int) -> None:
        for old in [old for old in self.sizes if old < number]:
            await self.remove(self.path_of(old))
            del self.sizes[old]

    async def remove(self, path: Path) -> None:
        await asyncio.to_thread(path.unlink, missing_ok=True)

    def move_to(self, directory: Path) -> None:
        self.directory = move(self.directory, directory)
        self.blocks.move_to(directory)

    def close(self) -> None:
        self._close_segment()
        self.blocks.close()

    def read(self, first: int = 0) -> Iterator[tuple[Records, bool]]:
        """The records from segment `first` on, each lot with whether it is in the last segment. Changes nothing."""
        self._mark = read_mark(self.directory)
        end = Tail(self.directory, self._shelves(), self._mark, END_OF_TIME).first_loss() or END_OF_TIME
        if end != END_OF_TIME:
            logger.warning(
                "the log in %s ends at offset %d of segment %d, where a crash cut it",
                self.directory,
                end.offset,
                end.segment,
            )
        segments = numbered(self.directory, ".log", ".new")
        paths = [path for path in segments if first <= int(path.stem) and Position(int(path.stem), 0) < end]
        for count, path in enumerate(paths):
            try:
                _check_start(path, paths[count - 1] if count else None, first)
            except Torn:
                if any(later.suffix == ".log" for later in paths[count:]):
                    raise
                del paths[count:]
        for path in paths:
            self.number = int(path.stem)
            self.sizes[self.number] = end.offset if self.number == end.segment else path.stat().st_size
            self._settled = self.number if path.suffix == ".log" else self._settled
            try:
                for records in read_records(path, end=self.sizes[self.number]):
                    yield records, path is paths[-1]
            except Torn as torn:
                if path is not paths[-1]:
                    raise
                logger.warning("dropping a last record that was never finished: %s", torn)
                self.sizes[self.number] = torn.offset

    def reopen(self) -> None:
        """Continues after `read`, without the lost end. Roll before writing: a snapshot may share the last segment."""
        for path in numbered(self.directory, ".log", ".new"):
            if int(path.stem) not in self.sizes:
                path.unlink()
        end = Position(self.number, self.sizes[self.number])
        if self.path_of(self.number).stat().st_size != end.offset:
            os.truncate(self.path_of(self.number), end.offset)
            sync_path(self.path_of(self.number))  # Or the next segment would follow one of another size.
        self._is_in_doubt = self._mark < end  # The last server may have ended over a failed sync.
        self.unsynced = sum(size for number, size in self.sizes.items() if Position(number, size) > self._mark)
        self._mark = min(self._mark, end)

    def path_of(self, number: int) -> Path:
        return self.directory / f"{number:010}.{'log' if number <= self._settled else 'new'}"

    def _require_writable(self) -> None:
        if self._is_making_room:
            return
        if self.fault:
            raise OutOfSpace(f"{self.fault}. Changes are refused until it does")
        self.disk.require_room()

    def _close_segment(self) -> None:
        if self.is_open:
            os.close(self._descriptor)
            self._descriptor = -1

    def _shelves(self) -> dict[int, Shelf]:
        return {frame_bytes: self.blocks.shelf(frame_bytes) for frame_bytes in self.blocks.series}

    def _sync(self, end: Position, files: list[BlockFile], shelves: dict[int, Shelf]) -> None:
        segments = [number for number in list(self.sizes) if self._mark.segment <= number <= end.segment]
        if not self._is_in_doubt:
            try:
                self._sync_files(segments, files)
            except OSError as error:
                if not self.directory.exists():  # It was deleted meanwhile.
                    raise
                logger.warning("a sync failed in %s, so that part is written again: %s", self.directory, error)
                self._is_in_doubt = True
        if self._is_in_doubt:
            tail = Tail(self.directory, shelves, self._mark, end)
            tail.write_again()
            if tail.first_loss():
                raise OSError(errno.EIO, "the system has dropped some of it. Restart the server, which loses that part")
            self._sync_files(segments, files)
            self._is_in_doubt = False
        if self._settled == 0:
            sync_path(self.directory.parent)
        write_mark(self.directory, end)
        self._mark = end
        if unsettled := [number for number in list(self.sizes) if self._settled < number <= end.segment]:
            for number in unsettled:
                self.path_of(number).rename(self.path_of(number).with_suffix(".log"))
                self._settled = number
            sync_path(self.directory)

    def _sync_files(self, segments: list[int], files: list[BlockFile]) -> None:
        for file in files:
            sync_descriptor(file.descriptor)
        for number in segments:
            sync_path(self.path_of(number))
        sync_path(self.directory)


def first_message(path: Path, kind: Kind) -> Any:
    """A file's first record, which says what format it has."""
    records = next(read_records(path, at_once=4096), None)
    if records is None:
        raise Torn(path, 0, "the file is empty")
    if records.kinds[0] != kind:
        raise Damage(path, 0, "the file's first record is missing")
    message = records.message(0)
    if message["format"] > FORMAT:
        raise Conflict(f"{path} has format {message['format']}, which takes a later release of replaybank")
    return message


def _check_start(path: Path, previous: Path | None, first: int) -> None:
    expected = first_message(path, Kind.START)["previous_size"]
    number = int(previous.stem) + 1 if previous else first  # 0 where the log may begin with any.
    if number and int(path.stem) != number:
        raise Torn(path, 0, "the segment before it is missing")
    if previous and (size := previous.stat().st_size) != expected:
        raise Torn(previous, min(size, expected), f"it has {size} bytes in place of {expected}")
