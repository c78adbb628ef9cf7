"""Disk work in the background: at most one task for each log."""

import asyncio
import logging
from typing import Protocol

from replaybank.protocol.errors import OutOfSpace

from ..persistence.log import Log
from .waiters import Waiters

logger = logging.getLogger("replaybank")


class LogOwner(Protocol):
    log: Log

    @property
    def is_behind(self) -> bool: ...

    async def keep_up(self, *, closing: bool = False) -> None: ...


class DiskTasks:
    def __init__(self) -> None:
        self._tasks: dict[LogOwner, asyncio.Task[None]] = {}
        self._failing: set[LogOwner] = set()

    def start(self, owner: LogOwner, waiters: Waiters, *, closing: bool = False) -> None:
        def done(task: object) -> None:
            del self._tasks[owner]
            waiters.wake()  # They may have waited for the disk.

        if owner not in self._tasks and (owner.is_behind or owner in self._failing):
            self._tasks[owner] = asyncio.create_task(self._run(owner, closing=closing))
            self._tasks[owner].add_done_callback(done)

    async def until_idle(self, owner: LogOwner) -> None:
        while owner in self._tasks:
            await asyncio.wait([self._tasks[owner]])

    def is_failing(self, owner: LogOwner) -> bool:
        return owner in self._failing

    def cancel(self, owner: LogOwner) -> None:
        self._failing.discard(owner)
        if task := self._tasks.get(owner):
            task.cancel()

    async def finish(self, owners: list[LogOwner]) -> None:
        """Puts everything on the disk, for a shutdown."""
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await asyncio.gather(*(self._run(owner, closing=True) for owner in owners))

    async def _run(self, owner: LogOwner, *, closing: bool = False) -> None:
        try:
            await owner.keep_up(closing=closing)
            self._failing.discard(owner)
        except Exception as error:
            if owner not in self._failing:
                bug = None if isinstance(error, OSError | OutOfSpace) else error
                logger.error(
                    "cannot keep %s up to date, and will try again: %s", owner.log.directory, error, exc_info=bug
                )
            self._failing.add(owner)
