"""Putting another table in a buffer's place: one with a new capacity or new roles, or one from a snapshot.

It is written to a new folder and recovered from there, after the old one has let its memory go. So the rows are never
in memory twice, and after a crash the buffer is the old one or the new one, whole. Blocks stay in the files they have.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from replaybank.protocol.errors import OutOfSpace

from ..core.budget import Budget, Quota
from ..core.tables.kinds import Design
from ..persistence.files.directory import DataDirectory
from ..persistence.files.log import Log
from ..persistence.journal import Journal
from ..persistence.maintenance import Maintenance, write_copy
from ..persistence.recovery import Replay, recover


async def write_under(design: Design, old: Journal, draft: Path) -> None:
    """Nobody else may use the buffer meanwhile. Rows that the design has no slots for are left out."""
    copy = await asyncio.to_thread(old.buffer.copy_for, design)
    assert copy.table is not None
    first = copy.table.store.end - design.slots
    try:
        await write_copy(copy, old.log, draft, first)
    except OutOfSpace:  # A smaller buffer is a way out of a full disk.
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        old.log.disk.use_reserve()
        await write_copy(copy, old.log, draft, first)
    finally:
        copy.table = None


async def load(data: DataDirectory, folder: Path, name: str, memory_limit: int) -> Maintenance:
    """The caller has set the memory aside."""
    with suppress(OSError):  # `empty_discarded` tries again before the old folder goes.
        await asyncio.to_thread(data.sync_area, "buffers")
    replay = Replay(Quota(Budget(memory_limit), name), Log(folder, data.disk), read_back=True)
    maintenance = await asyncio.to_thread(recover, replay)
    assert maintenance is not None
    maintenance.journal.buffer.name = name
    return maintenance
