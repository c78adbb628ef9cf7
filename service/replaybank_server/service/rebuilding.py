"""Giving a buffer another capacity, max_bytes or roles.

Its rows are written to a new folder under the new settings, and recovered from there. So they are never in memory
twice, and after a crash the buffer is whole under either the old settings or the new.
"""

import asyncio
from contextlib import suppress

from replaybank.protocol.errors import OutOfSpace

from ..core.budget import Budget, Quota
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
        self.journal: Journal | None = journal
        self._design = quota.design(settings, table.store.schema, sum(pool.used_bytes for pool in table.store.pools))
        self._limit = quota.budget.limit
        self._data = data

    async def run(self) -> None:
        assert self.journal is not None
        old, settings, data = self.journal, self._design.settings, self._data
        with data.draft(old.buffer.name) as folder:
            copy = await asyncio.to_thread(old.buffer.copy_for, self._design)
            copy.settings = settings.model_copy(update={"durable": True})
            await write_copy(copy, folder)
            copy.settings = settings
            # Without durability the rows only pass through the disk, and a log without them takes the name.
            rowless = None if settings.durable else Journal(copy, Log(data.new_folder("buffers", copy.name)), {})
            if not rowless:
                folder = data.commit(folder)
            self.journal = old.buffer.table = copy.table = None
            old.log.close()
            with suppress(OutOfSpace):  # The next start removes it.
                data.discard(old.log.directory)
            loaded = await asyncio.to_thread(recover, folder, Replay(Quota(Budget(self._limit), copy.name)))
            assert loaded is not None
            if rowless:
                loaded.log.close()
                loaded.buffer.retune(settings)
                rowless.buffer = loaded.buffer
            self.journal = rowless or loaded
