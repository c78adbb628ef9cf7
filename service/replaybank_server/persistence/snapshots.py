"""A buffer's exact state at one moment, as a folder that recovery can open.

It shares the buffer's closed segments and block files by hard link. Of its own it has a last segment, with the state at
that moment, and the priorities.
"""

import asyncio
import os
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

from replaybank.protocol.messages import Info

from ..core.receipts import RequestId
from .compaction import CHECKPOINT, priority_records
from .files.blocks import SUFFIX
from .files.directory import share
from .files.log import first_message
from .files.records import FORMAT, Damage, Kind, message_record, read_records, replace_file
from .maintenance import Maintenance

_ABOUT = "about"


class Snapshot(NamedTuple):
    """`sizes` has the other files' least sizes, by name. `last_segment` is one of them."""

    folder: Path
    made_by: RequestId
    info: Info
    settings: dict[str, Any]
    schema: bytes | None
    index_bytes: int
    sizes: dict[str, int]
    last_segment: str

    @classmethod
    def read(cls, folder: Path) -> "Snapshot":
        try:
            about = first_message(folder / _ABOUT, Kind.SNAPSHOT)
        except FileNotFoundError:
            raise Damage(folder / _ABOUT, 0, "the file is missing") from None
        del about["format"]
        return cls(**about | {"folder": folder, "made_by": RequestId(*about["made_by"])})

    def copy_to(self, draft: Path, made_by: RequestId) -> None:
        """As a buffer in a new generation. Checks all but the blocks' bytes, and waits for the disk."""
        for name, size in self.sizes.items():
            _check_file(self.folder / name, size)
        draft.mkdir()
        restored = message_record(Kind.RESTORED, {"generation": secrets.randbits(46), "made_by": made_by})
        replace_file(draft / self.last_segment, [[(self.folder / self.last_segment).read_bytes()], restored])
        share([self.folder / name for name in self.sizes if name != self.last_segment], draft)


async def write_snapshot(maintenance: Maintenance, draft: Path, made_by: RequestId) -> Info:
    """No other maintenance may run meanwhile. The buffer stays in use."""
    journal, log, kept_rows = maintenance.journal, maintenance.log, maintenance.journal.keeps_rows
    try:
        journal.keeps_rows = True  # One that has no log gets one for the moment.
        if journal.buffer.table and not kept_rows:
            await maintenance.compact()
        journal.roll()
    finally:
        journal.keeps_rows = kept_rows

    # This is the moment.
    buffer, table, number, start_bytes = journal.buffer, journal.buffer.table, log.number, journal.start_bytes
    priorities = list(priority_records(table)) if table and buffer.settings.has_priorities else []
    blocks = {file.name: file.size for file in log.blocks.files}
    info = {"time": time.time(), "size": buffer.size, "bytes": maintenance.disk_bytes}
    index_bytes, schema = table.store.index_bytes if table else 0, buffer.schema.encoded if buffer.schema else None
    snapshot = Snapshot(draft, made_by, info, buffer.settings.describe(), schema, index_bytes, blocks, "")

    await log.sync()
    draft.mkdir()  # Not in the thread, which could outlive a cancellation.
    shared = [*maintenance.files_before(number), *(log.directory / name for name in blocks)]
    await asyncio.to_thread(_write_folder, snapshot, shared, log.path_of(number), start_bytes, priorities)
    return info


def _write_folder(snapshot: Snapshot, shared: list[Path], segment: Path, size: int, priorities: list[Any]) -> None:
    folder = snapshot.folder
    share(shared, folder)
    with segment.open("rb") as file:
        replace_file(folder / segment.name, [[file.read(size)]])
    if priorities:
        replace_file(folder / CHECKPOINT, priorities)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()} | snapshot.sizes
    about = snapshot._replace(sizes=sizes, last_segment=segment.name)._asdict() | {"format": FORMAT, "folder": None}
    replace_file(folder / _ABOUT, [message_record(Kind.SNAPSHOT, about)])


def _check_file(path: Path, size: int) -> None:
    if not os.path.isfile(path):
        raise Damage(path, 0, "the file is missing")
    if path.stat().st_size < size:
        raise Damage(path, path.stat().st_size, "the file is cut short")
    if path.suffix != SUFFIX:
        for _ in read_records(path):
            pass
