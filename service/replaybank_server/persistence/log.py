"""An append-only log in numbered segments. A write reaches the system before it returns, and the disk soon after.

A segment is called `N.new` until everything before it is on the disk, and then `N.log`. So after a power cut a short
segment before a `.new` one is the log's end, and before a `.log` one it is damage.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.limits import format_size

from .records import FORMAT, Damage, Kind, Records, Torn, message_record, read_records, sync_path, write_all

logger = logging.getLogger("replaybank")

MAX_UNSYNCED_BYTES = 2**29


def numbered(directory: Path, *suffixes: str) -> list[Path]:
    found = [path for path in directory.iterdir() if path.suffix in suffixes and path.stem.isdecimal()]
    return sorted(found, key=lambda path: int(path.stem))


class Log:
    """Used from the event loop. `sizes` holds the bytes of each segment, oldest first."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.sizes: dict[int, int] = {}
        self.number = 0  # Of the open segment.
        self.unsynced = 0
        self._descriptor = -1
        self._settled = 0  # The segments up to this one are called `.log`.
        self._has_scrap = False  # Whether a failed write may have left bytes behind.

    def why_not_write(self) -> str | None:
        return f"the disk is {format_size(self.unsynced)} behind" if self.unsynced > MAX_UNSYNCED_BYTES else None

    def write(self, parts: list[Any]) -> int:
        """All of `parts`, or OutOfSpace and none. Returns their size."""
        try:
            if self._has_scrap:
                os.ftruncate(self._descriptor, self.sizes[self.number])
                self._has_scrap = False
            size = write_all(self._descriptor, parts)
        except OSError as error:
            self._has_scrap = True
            with suppress(OSError):
                os.ftruncate(self._descriptor, self.sizes[self.number])
            raise self._refusal(error) from None
        self.sizes[self.number] += size
        self.unsynced += size
        return size

    def roll(self, content: Any, more: list[Any]) -> None:
        """Opens the next segment, whose first record holds `content`."""
        start = {"format": FORMAT, "previous_size": self.sizes.get(self.number), "content": content}
        path, descriptor = self._path(self.number + 1), -1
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
            raise self._refusal(error) from None
        self.close()
        self._descriptor, self.number = descriptor, self.number + 1
        self.sizes[self.number] = size
        self.unsynced += size

    async def sync(self) -> int:
        """Puts what was written on the disk, and returns the number of the newest segment that is there."""
        number, unsynced = self.number, self.unsynced
        if unsynced or self._settled < number:
            await asyncio.to_thread(self._sync, number)
            self.unsynced -= unsynced
        return number

    async def drop_before(self, number: int) -> None:
        for old in [old for old in self.sizes if old < number]:
            await self.remove(self._path(old))
            del self.sizes[old]

    async def remove(self, path: Path) -> None:
        await asyncio.to_thread(path.unlink, missing_ok=True)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def read(self, first: int = 0) -> Iterator[tuple[Records, bool]]:
        """The records from segment `first` on, each lot with whether it is in the last segment. Changes nothing."""
        paths = [path for path in numbered(self.directory, ".log", ".new") if int(path.stem) >= first]
        for count, path in enumerate(paths):
            try:
                _check_start(path, paths[count - 1] if count else None, first)
            except Torn:
                if any(later.suffix == ".log" for later in paths[count:]):
                    raise
                del paths[count:]
        for path in paths:
            self.number = int(path.stem)
            self.sizes[self.number] = path.stat().st_size
            self._settled = self.number if path.suffix == ".log" else self._settled
            try:
                for records in read_records(path):
                    yield records, path is paths[-1]
            except Torn as torn:
                if path is not paths[-1]:
                    raise
                logger.warning("dropping a last record that was never finished: %s", torn)
                self.sizes[self.number] = torn.offset

    def reopen(self) -> None:
        """Continues after `read`, without the torn end or the segments that it passed over."""
        for path in numbered(self.directory, ".log", ".new"):
            if int(path.stem) not in self.sizes:
                path.unlink()
        self._descriptor = os.open(self._path(self.number), os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._descriptor, self.sizes[self.number])
        self.unsynced = self.sizes[self.number]

    def _path(self, number: int) -> Path:
        return self.directory / f"{number:010}.{'log' if number <= self._settled else 'new'}"

    def _sync(self, newest: int) -> None:
        if self._settled in self.sizes:
            sync_path(self._path(self._settled))
        for number in [number for number in list(self.sizes) if self._settled < number <= newest]:
            path = self._path(number)
            sync_path(path)
            path.rename(path.with_suffix(".log"))
            self._settled = number
            sync_path(self.directory)
            if number == 1:
                sync_path(self.directory.parent)

    def _refusal(self, error: OSError) -> OutOfSpace:
        return OutOfSpace(f"cannot write to {self.directory}: {error.strerror}; nothing was changed")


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
