"""Disk work in the background: at most one task for each log."""

import asyncio
import logging
from typing import Protocol

from replaybank.protocol.errors import OutOfSpace

from ..persistence.log import Log
from .waiters import Waiters

logger = logging.getLogger("replaybank")


class Keeper(Protocol):
    log: Log

    @property
    def is_behind(self) -> bool: ...

    async def keep_up(self, *, closing: bool = False) -> None: ...


class Upkeep:
    def __init__(self) -> None:
        self._tasks: dict[Keeper, asyncio.Task[None]] = {}
        self._failing: set[Keeper] = set()

    def start(self, keeper: Keeper, waiters: Waiters, *, closing: bool = False) -> None:
        def done(task: object) -> None:
            del self._tasks[keeper]
            waiters.wake()  # They may have waited for the disk.

        if keeper not in self._tasks and (keeper.is_behind or keeper in self._failing):
            self._tasks[keeper] = asyncio.create_task(self._run(keeper, closing=closing))
            self._tasks[keeper].add_done_callback(done)

    async def until_idle(self, keeper: Keeper) -> None:
        while keeper in self._tasks:
            await asyncio.wait([self._tasks[keeper]])

    def is_failing(self, keeper: Keeper) -> bool:
        return keeper in self._failing

    def cancel(self, keeper: Keeper) -> None:
        self._failing.discard(keeper)
        if task := self._tasks.get(keeper):
            task.cancel()

    async def finish(self, keepers: list[Keeper]) -> None:
        """Puts everything on the disk, for a shutdown."""
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await asyncio.gather(*(self._run(keeper, closing=True) for keeper in keepers))

    async def _run(self, keeper: Keeper, *, closing: bool = False) -> None:
        try:
            await keeper.keep_up(closing=closing)
            self._failing.discard(keeper)
        except (OSError, OutOfSpace) as error:
            if keeper not in self._failing:
                logger.error("cannot keep %s up to date, and will try again: %s", keeper.log.directory, error)
            self._failing.add(keeper)
