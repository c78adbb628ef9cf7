"""Disk work in the background: at most one task for each log."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from replaybank.protocol.errors import OutOfSpace

from ..persistence.files.disk import is_lack_of_room
from ..persistence.files.log import Log
from .waiters import Waiters

logger = logging.getLogger("replaybank")

Result = TypeVar("Result")


class LogOwner(Protocol):
    log: Log

    @property
    def is_behind(self) -> bool: ...

    async def keep_up(self, *, closing: bool = False) -> None: ...


class DiskTasks:
    def __init__(self) -> None:
        self._tasks: dict[LogOwner, asyncio.Task[Any]] = {}
        self._failing: set[LogOwner] = set()

    def start(self, owner: LogOwner, waiters: Waiters, *, closing: bool = False) -> None:
        if owner not in self._tasks and (owner.is_behind or owner in self._failing):
            self.run_alone(owner, waiters, self._run(owner, closing=closing))

    def run_alone(self, owner: LogOwner, waiters: Waiters, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """For an owner that is idle."""

        def done(task: object) -> None:
            del self._tasks[owner]
            waiters.wake()  # They may have waited for the disk.

        task = self._tasks[owner] = asyncio.create_task(work)
        task.add_done_callback(done)
        return task

    async def until_idle(self, owner: LogOwner) -> None:
        while owner in self._tasks:
            await asyncio.wait([self._tasks[owner]])

    def is_failing(self, owner: LogOwner) -> bool:
        return owner in self._failing

    def cancel(self, owner: LogOwner) -> None:
        self._failing.discard(owner)
        if task := self._tasks.get(owner):
            task.cancel()

    async def finish(self, owners: list[LogOwner]) -> list[LogOwner]:
        """Puts everything on the disk, for a shutdown. Returns the owners for which that failed."""
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await asyncio.gather(*(self._run(owner, closing=True) for owner in owners))
        return [owner for owner in owners if owner in self._failing]

    async def _run(self, owner: LogOwner, *, closing: bool = False) -> None:
        try:
            try:
                await owner.keep_up(closing=closing)
            except OSError as error:
                if not is_lack_of_room(error):
                    raise
                owner.log.disk.use_reserve()
                await owner.keep_up(closing=closing)
            self._failing.discard(owner)
        except Exception as error:
            if owner not in self._failing:
                bug = None if isinstance(error, OSError | OutOfSpace) else error
                logger.error(
                    "cannot keep %s up to date, and will try again: %s", owner.log.directory, error, exc_info=bug
                )
            self._failing.add(owner)
