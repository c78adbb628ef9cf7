"""Giving a buffer another capacity, max_bytes or roles.

Its rows are written to a new folder under the new settings, and recovered from there. So they are never in memory
twice, and after a crash the buffer is whole under either the old settings or the new.
"""

import asyncio
from contextlib import suppress
from pathlib import Path

from replaybank.protocol.errors import OutOfSpace

from ..core.budget import Budget, Quota
from ..core.buffer import Buffer
from ..core.settings import Settings
from ..persistence.directory import DataDirectory
from ..persistence.journal import Journal, write_copy
from ..persistence.log import Log
from ..persistence.recovery import Replay, recover


class Rebuild:
    """Nobody else may use the buffer until `run` has ended. `journal` is then the one to serve, old or new, if any."""

    def __init__(self, journal: Journal, quota: Quota, settings: Settings, data: DataDirectory) -> None:
        """Raises if the buffer cannot have the settings."""
        table = journal.buffer.table
        assert table is not None
        table.prepare_for(settings)
        self._design = quota.design(settings, table.store.schema, table.store.block_bytes)
        quota.hold(self._design.bytes_with(table.store.block_bytes))
        self.journal: Journal | None = journal
        self._limit = quota.budget.limit
        self._data = data

    async def run(self) -> None:
        assert self.journal is not None
        old, settings = self.journal, self._design.settings
        with self._data.draft(old.buffer.name) as draft:
            copy = await asyncio.to_thread(old.buffer.copy_for, self._design)
            copy.settings = settings.model_copy(update={"durable": True})
            await write_copy(copy, draft)
            copy.settings = settings
            if settings.durable:
                folder = self._data.commit(draft)
                self._let_go(old, copy)
                self.journal = await self._load(folder, copy.name)
            else:  # The rows only pass through the draft, and a log without them takes the name.
                journal = Journal(copy, Log(self._data.new_folder("buffers", copy.name)), {})
                self._let_go(old, copy)
                loaded = await self._load(draft, copy.name)
                loaded.log.close()
                loaded.buffer.retune(settings)
                journal.buffer = loaded.buffer
                self.journal = journal

    def _let_go(self, old: Journal, copy: Buffer) -> None:
        """Frees the rows, which the two share. From here on there is no way back."""
        self.journal = None
        old.buffer.table = copy.table = None
        old.log.close()
        with suppress(OutOfSpace):  # The next start removes it.
            self._data.discard(old.log.directory)

    async def _load(self, folder: Path, name: str) -> Journal:
        journal = await asyncio.to_thread(recover, folder, Replay(Quota(Budget(self._limit), name)))
        assert journal is not None
        return journal
