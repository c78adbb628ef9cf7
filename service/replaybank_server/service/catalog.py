"""The buffers and parameters of one server, by name."""

import asyncio
import logging
import shutil
from collections import deque
from pathlib import Path
from typing import Any

from replaybank.protocol.errors import Conflict, NeverCreated, NotFound, OutOfSpace, ReplayError, Timeout, Unavailable
from replaybank.protocol.limits import MAX_BUFFERS, MAX_PARAMETER_NAMES, checked_name
from replaybank.protocol.schema.schema import Schema

from ..core.buffer import Buffer
from ..core.quota import Quota
from ..core.settings import Settings
from ..core.storage.memory import Budget
from ..persistence.directory import DataDirectory
from ..persistence.journal import Journal
from ..persistence.log import Log
from ..persistence.records import Damage
from ..persistence.recovery import Replay, recover
from .buffer_service import BufferService
from .disk_tasks import DiskTasks
from .parameters import Parameters
from .queue_service import QueueService
from .waiters import Caller, Waiters

logger = logging.getLogger("replaybank")


class Catalog:
    """`unreadable` says why a buffer on the disk is not served. Its files stay until someone deletes it by name."""

    def __init__(self, data: DataDirectory, max_memory: int, max_body: int) -> None:
        self.budget = Budget(max_memory)
        self.max_body = max_body
        self.services: dict[str, BufferService] = {}
        self.unreadable: dict[str, str] = {}
        self.parameters: dict[str, Parameters] = {}
        self._data = data
        self._waiters = Waiters("the server")
        self._disk_tasks = DiskTasks()
        self._nonces: deque[str] = deque(maxlen=1024)  # Of the latest deletions and renamings.
        self._has_discarded = True
        for name, folders in sorted(data.folders("buffers").items()):
            self._recover_buffer(name, folders)
        # Only now, so that what grew past the budget while serving keeps no other buffer from coming back.
        for service in self.services.values():
            service.quota.settle(service.buffer)
        for name, folders in data.folders("parameters").items():
            self._recover_parameters(name, folders[0])

    def create(
        self, name: str, settings: Settings, schema: Schema | None, if_exists: str, nonce: str | None
    ) -> BufferService:
        """A repeat of the request with the same `nonce` changes nothing."""
        self._require_readable(checked_name(name))
        old = self.services.get(name)
        if old and nonce and old.journal.nonce == nonce:
            return old
        if old and if_exists == "error":
            raise Conflict(f"buffer '{name}' exists: pass if_exists='resume' to keep its rows, or 'replace'")
        if old and if_exists == "resume":
            old.resume(settings, schema)
            return old
        if not old and len(self.services) >= MAX_BUFFERS:
            raise OutOfSpace(f"the server is at its limit of {MAX_BUFFERS} buffers")
        buffer, quota = Buffer(name, settings), Quota(self.budget, f"buffer '{name}'")
        quota.check_settings(buffer)
        buffer.store = quota.make_store(buffer, schema) if schema else None
        journal = Journal(buffer, Log(self._data.new_folder("buffers", name)), nonce, {})
        try:
            if old:
                self._retire(old, Unavailable(f"buffer '{name}' was replaced: ask again"))
        except OutOfSpace:  # Left on the disk, the new folder would win at the next start.
            journal.log.close()
            shutil.rmtree(journal.log.directory)
            raise
        quota.settle(buffer)
        return self._host(buffer, quota, journal)

    def find(self, name: str) -> BufferService:
        try:
            return self.services[name]
        except KeyError:
            raise NotFound(self._absence(checked_name(name))) from None

    async def wait_for(self, name: str, caller: Caller) -> BufferService:
        checked_name(name)
        try:
            await self._waiters.until_clear(
                "a caller", name, lambda: None if name in self.services else self._absence(name), caller
            )
        except Timeout:
            raise NeverCreated(self._absence(name)) from None
        return self.services[name]

    def delete(self, name: str, nonce: str | None) -> None:
        if nonce in self._nonces:
            return
        if name in self.unreadable:
            for folder in reversed(self._data.folders("buffers")[name]):
                self._discard(folder)
            del self.unreadable[name]
        else:
            self._retire(self.find(name), NotFound(f"buffer '{name}' was deleted"))
        if nonce:
            self._nonces.append(nonce)

    async def rename(self, name: str, to: str, *, replace: bool, nonce: str | None) -> None:
        """After any crash `to` is the whole of one of the two buffers."""
        if nonce not in self._nonces:
            await self._put_on_disk(self.find(name))
        if nonce in self._nonces or name == to:
            return
        self._require_readable(checked_name(to))
        service, old = self.find(name), self.services.get(to)
        if old and not replace:
            raise Conflict(f"buffer '{to}' exists: choose another name, or ask to replace it")
        buffer, journal, folder = service.buffer, service.journal, service.journal.log.directory
        journal.move_to(self._data.new_folder("buffers", to))
        try:
            if old:
                self._retire(old, Unavailable(f"buffer '{to}' was replaced: ask again"))
        except OutOfSpace:
            journal.move_to(folder)
            raise
        del self.services[name]
        service.quota.release()
        service.waiters.dismiss(NotFound(f"buffer '{name}' was renamed to '{to}'"))
        buffer.name, quota = to, Quota(self.budget, f"buffer '{to}'")
        quota.settle(buffer)
        self._host(buffer, quota, journal)
        self._has_discarded = True  # Emptying those syncs the folders' names too.
        if nonce:
            self._nonces.append(nonce)

    async def publish(self, name: str, tree: Any, least_version: int, nonce: str | None, caller: Caller) -> int:
        parameters = self.parameters.get(checked_name(name))
        if parameters is None:
            if len(self.parameters) >= MAX_PARAMETER_NAMES:
                raise OutOfSpace(f"the server is at its limit of {MAX_PARAMETER_NAMES} parameter names")
            parameters = Parameters(name, self._data.new_folder("parameters", name), self.budget)
        version = await parameters.publish(tree, least_version, nonce, caller)
        self.parameters[name] = parameters
        return version

    async def renumber(self, name: str, least_version: int, caller: Caller) -> int:
        parameters = self.parameters.get(checked_name(name))
        return await parameters.renumber(least_version, caller) if parameters else 0

    def tick(self) -> None:
        """Call once a second."""
        for service in self.services.values():
            service.tick()
            self._disk_tasks.start(service.journal, service.waiters)
        for parameters in self.parameters.values():
            self._disk_tasks.start(parameters, parameters.waiters)
        if self._has_discarded:
            self._has_discarded = False
            asyncio.get_running_loop().run_in_executor(None, self._data.empty_discarded)

    def dismiss_waiters(self) -> None:
        holders: list[BufferService | Parameters] = [*self.services.values(), *self.parameters.values()]
        for waiters in (self._waiters, *(holder.waiters for holder in holders)):
            waiters.dismiss(Unavailable("the server is stopping"))

    async def save(self) -> None:
        await self._disk_tasks.finish(
            [*(service.journal for service in self.services.values()), *self.parameters.values()]
        )

    async def _put_on_disk(self, service: BufferService) -> None:
        """Returns with no disk task running."""
        await self._disk_tasks.until_idle(service.journal)
        if self.services.get(service.buffer.name) is service:
            self._disk_tasks.start(service.journal, service.waiters, closing=True)
            await self._disk_tasks.until_idle(service.journal)
        if self._disk_tasks.is_failing(service.journal):
            raise OutOfSpace(f"cannot put buffer '{service.buffer.name}' on the disk; the server's log says why")

    def _host(self, buffer: Buffer, quota: Quota, journal: Journal) -> BufferService:
        service = self.services[buffer.name] = (QueueService if buffer.queue else BufferService)(buffer, quota, journal)
        self._waiters.wake()
        return service

    def _retire(self, service: BufferService, reason: ReplayError) -> None:
        self._discard(service.journal.log.directory)
        del self.services[service.buffer.name]
        self._disk_tasks.cancel(service.journal)
        service.journal.log.close()
        service.quota.release()
        service.waiters.dismiss(reason)

    def _discard(self, folder: Path) -> None:
        self._data.discard(folder)
        self._has_discarded = True

    def _recover_buffer(self, name: str, folders: list[Path]) -> None:
        quota = Quota(self.budget, f"buffer '{name}'")
        try:
            for folder in folders:  # More than one only after a crash in the middle of a replace.
                replay = Replay(quota)
                if name not in self.services and (journal := recover(folder, replay)) and replay.buffer:
                    replay.buffer.name = name  # So that a folder can be renamed.
                    self._host(replay.buffer, quota, journal)
                    logger.info("recovered buffer '%s' with %d rows", name, replay.buffer.size)
                else:
                    self._discard(folder)
        except Exception as error:  # Whatever is wrong with one buffer's files, the others are served.
            quota.release()
            advice = f"; stop the server and run `replaybank salvage {name}`" if isinstance(error, Damage) else ""
            self.unreadable[name] = f"buffer '{name}' is not served: {error}{advice}"
            logger.error("%s", self.unreadable[name])

    def _recover_parameters(self, name: str, folder: Path) -> None:
        parameters = Parameters(name, folder, self.budget)
        try:
            if not parameters.recover():
                return self._discard(folder)
        except Exception as error:
            logger.error("parameters '%s' are not served until they are published again: %s", name, error)
            parameters = parameters.successor(self._data.new_folder("parameters", name), str(error))
        self.parameters[name] = parameters

    def _require_readable(self, name: str) -> None:
        if name in self.unreadable:
            raise Conflict(self.unreadable[name])

    def _absence(self, name: str) -> str:
        self._require_readable(name)
        others = f"; there are {', '.join(sorted(self.services)[:10])}" if self.services else ""
        others += f" and {len(self.services) - 10} more" * (len(self.services) > 10)
        return f"there is no buffer '{name}'{others}"
