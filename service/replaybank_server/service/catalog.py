"""The buffers and parameters of one server, by name."""

import asyncio
import logging
import shutil
from pathlib import Path
from typing import Any

from replaybank.protocol.errors import Conflict, NeverCreated, NotFound, OutOfSpace, ReplayError, Timeout, Unavailable
from replaybank.protocol.limits import MAX_BUFFERS, MAX_PARAMETER_NAMES, checked_name
from replaybank.protocol.messages import Info
from replaybank.protocol.schema.schema import Schema

from ..core.budget import Budget, Quota
from ..core.buffer import Buffer
from ..core.receipts import Receipts, RequestId
from ..core.settings import Settings
from ..core.tables.kinds import table_type
from ..core.tables.queue import QueueTable
from ..core.tables.ring import RingTable
from ..persistence.directory import DataDirectory
from ..persistence.journal import Journal
from ..persistence.log import Log
from ..persistence.records import Damage
from ..persistence.recovery import Replay, recover
from .buffer_service import BufferService
from .disk_tasks import DiskTasks
from .parameters import Parameters
from .queue_service import QueueService
from .rebuilding import Rebuild
from .ring_service import RingService
from .waiters import Caller, Waiters

logger = logging.getLogger("replaybank")

_SERVICES = {RingTable: RingService, QueueTable: QueueService}
_NONCES = 10_000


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
        self._receipts = Receipts(_NONCES, 0.0)
        self._rebuilding: dict[str, Info] = {}  # Each buffer as it was last served.
        self._has_discarded = True
        for name, folders in sorted(data.folders("buffers").items()):
            self._recover_buffer(name, folders)
        # Only now, so that what grew past the budget while serving keeps no other buffer from coming back.
        for service in self.services.values():
            service.quota.settle(service.buffer.table)
        for name, folders in data.folders("parameters").items():
            self._recover_parameters(name, folders[0])

    def check_create(self, name: str, settings: Settings, schema: Schema | None, if_exists: str) -> None:
        """Raises what `create` would, short of a failing disk."""
        self._require_usable(checked_name(name))
        old, quota = self.services.get(name), Quota(self.budget, name)
        if old and if_exists == "error":
            raise Conflict(f"buffer '{name}' exists: pass if_exists='resume' to keep its rows, or 'replace'")
        if not old and len(self.services) + len(self._rebuilding) >= MAX_BUFFERS:
            raise OutOfSpace(f"the server is at its limit of {MAX_BUFFERS} buffers")
        if old and if_exists == "resume":
            old.check_resume(settings, schema)
        else:
            quota.check_new(settings, schema)

    async def create(
        self, name: str, settings: Settings, schema: Schema | None, if_exists: str, nonce: str | None
    ) -> BufferService:
        old, request = self.services.get(name), RequestId.of_nonce(nonce, "create", name)
        if old and self._receipts.find(request):
            return old
        self.check_create(name, settings, schema, if_exists)
        if old and if_exists == "resume":
            return await self._resume(old, settings, schema)
        buffer, quota = Buffer(name, settings, request), Quota(self.budget, name)
        if old:
            buffer.interrupt(old.buffer.streams_in_episodes())
        if schema:
            buffer.install(quota.make_table(settings, schema, buffer.base))
        journal = Journal(buffer, Log(self._data.new_folder("buffers", name)), {})
        try:
            if old:
                self._retire(old, _replaced(name))
        except OutOfSpace:  # Left on the disk, the new folder would win at the next start.
            journal.log.close()
            shutil.rmtree(journal.log.directory)
            raise
        return self._serve(journal)

    def describe(self) -> list[Info]:
        infos = self._rebuilding | {name: service.describe() for name, service in self.services.items()}
        return [infos[name] for name in sorted(infos)]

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
        request = RequestId.of_nonce(nonce, "delete", name)
        if self._receipts.find(request):
            return
        if name in self.unreadable:
            for folder in reversed(self._data.folders("buffers")[name]):
                self._discard(folder)
            del self.unreadable[name]
        else:
            self._retire(self.find(name), NotFound(f"buffer '{name}' was deleted"))
        self._receipts.record(request)

    def check_rename(self, name: str, to: str, request: RequestId, *, replace: bool) -> None:
        if self._receipts.find(request):
            return
        self.find(name)
        self._require_usable(checked_name(to))
        if to != name and to in self.services and not replace:
            raise Conflict(f"buffer '{to}' exists: choose another name, or ask to replace it")

    async def rename(self, name: str, to: str, request: RequestId, *, replace: bool) -> None:
        """After any crash `to` is the whole of one of the two buffers."""
        if self._receipts.find(request):
            return
        await self._put_on_disk(service := self.find(name))
        self.check_rename(name, to, request, replace=replace)
        if name == to:
            return
        old = self.services.get(to)
        journal, folder = service.journal, service.journal.log.directory
        journal.move_to(self._data.new_folder("buffers", to))
        try:
            if old:
                self._retire(old, _replaced(to))
        except OutOfSpace:
            journal.move_to(folder)
            raise
        self._withdraw(service, NotFound(f"buffer '{name}' was renamed to '{to}'"))
        service.quota.settle(None)
        journal.buffer.name, journal.buffer.made_by = to, request
        if old:
            journal.buffer.interrupt(old.buffer.streams_in_episodes())
        journal.start_afresh()
        self._serve(journal).close_all_learners()  # Their handles follow the old name.
        self._has_discarded = True  # Emptying those syncs the folders' names too.

    async def publish(self, name: str, tree: Any, least_version: int, nonce: str | None, caller: Caller) -> int:
        parameters = self.parameters.get(checked_name(name))
        if parameters is None:
            if len(self.parameters) >= MAX_PARAMETER_NAMES:
                raise OutOfSpace(f"the server is at its limit of {MAX_PARAMETER_NAMES} parameter names")
            parameters = Parameters(name, self._data.new_folder("parameters", name), self.budget)
        await parameters.until_writable(caller)
        request = RequestId.of_nonce(nonce, "publish", name)
        if receipt := self._receipts.find(request):
            return receipt.result[0]
        version = parameters.publish(tree, least_version, nonce)
        self._receipts.record(request, (version, 0))
        self.parameters[name] = parameters
        return version

    def tick(self) -> None:
        """Call once a second."""
        self._receipts.expire()
        for service in self.services.values():
            try:
                service.tick()
            except Exception:  # It would end the server.
                logger.exception("a bug in the background work for %s", service.quota.holder)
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
        journals = [service.journal for service in self.services.values()]
        await self._disk_tasks.finish([*journals, *self.parameters.values()])

    async def _resume(self, service: BufferService, settings: Settings, schema: Schema | None) -> BufferService:
        name = service.buffer.name
        if service.buffer.table is None or settings.layout == service.buffer.settings.layout:
            service.resume(settings, schema)
            return service
        await self._put_on_disk(service)
        rebuild = Rebuild(service.journal, service.quota, settings, self._data)
        self._rebuilding[name] = service.describe()
        self._withdraw(service, _being_rebuilt(name))
        try:
            await rebuild.run()
        except Exception as error:
            if rebuild.journal is None:
                self._note_unreadable(name, error)
            raise
        finally:
            del self._rebuilding[name]
            self._has_discarded = True
            if rebuild.journal:
                self._serve(rebuild.journal).settle()
        return self.services[name]

    async def _put_on_disk(self, service: BufferService) -> None:
        """Returns with no disk task running, and the service still under its name."""
        name = service.buffer.name
        await self._disk_tasks.until_idle(service.journal)
        if self.services.get(name) is service:
            self._disk_tasks.start(service.journal, service.waiters, closing=True)
            await self._disk_tasks.until_idle(service.journal)
        if self.services.get(name) is not service:
            raise _replaced(name)
        if self._disk_tasks.is_failing(service.journal):
            raise OutOfSpace(f"cannot put buffer '{name}' on the disk; the server's log says why")

    def _serve(self, journal: Journal, *, settled: bool = True) -> BufferService:
        buffer = journal.buffer
        service = _SERVICES[table_type(buffer.settings)](journal, Quota(self.budget, buffer.name))
        self.services[buffer.name] = service
        self._receipts.record(buffer.made_by)
        if settled:
            service.quota.settle(buffer.table)
        self._waiters.wake()
        return service

    def _withdraw(self, service: BufferService, reason: ReplayError) -> None:
        del self.services[service.buffer.name]
        service.waiters.dismiss(reason)

    def _retire(self, service: BufferService, reason: ReplayError) -> None:
        self._discard(service.journal.log.directory)
        self._withdraw(service, reason)
        self._disk_tasks.cancel(service.journal)
        service.journal.log.close()
        service.quota.settle(None)

    def _discard(self, folder: Path) -> None:
        self._data.discard(folder)
        self._has_discarded = True

    def _recover_buffer(self, name: str, folders: list[Path]) -> None:
        try:
            for folder in folders:  # More than one only after a crash in the middle of a replace.
                if name not in self.services and (journal := recover(folder, Replay(Quota(self.budget, name)))):
                    journal.buffer.name = name  # So that a folder can be renamed.
                    journal.buffer.describe()  # A state that makes no sense fails here, and not in every listing.
                    self._serve(journal, settled=False)
                    logger.info("recovered buffer '%s' with %d rows", name, journal.buffer.size)
                else:
                    self._discard(folder)
        except Exception as error:  # Whatever is wrong with one buffer, the others are served.
            self._note_unreadable(name, error)

    def _note_unreadable(self, name: str, error: Exception) -> None:
        Quota(self.budget, name).settle(None)
        is_bug = not isinstance(error, ReplayError | OSError)
        story = str(error)
        if is_bug:
            story = f"a bug in replaybank stopped its recovery ({error!r}), and its files are unchanged"
        elif isinstance(error, Damage):
            story += f"; stop the server and run `replaybank salvage {name}`"
        self.unreadable[name] = f"buffer '{name}' is not served: {story}"
        logger.error("%s", self.unreadable[name], exc_info=error if is_bug else None)

    def _recover_parameters(self, name: str, folder: Path) -> None:
        parameters = Parameters(name, folder, self.budget)
        try:
            if not parameters.recover():
                return self._discard(folder)
        except Exception as error:
            trace = None if isinstance(error, ReplayError | OSError) else error
            logger.error(
                "parameters '%s' are not served until they are published again: %s", name, error, exc_info=trace
            )
            parameters = parameters.successor(self._data.new_folder("parameters", name), str(error))
        self._receipts.record(RequestId.of_nonce(parameters.nonce, "publish", name), (parameters.version, 0))
        self.parameters[name] = parameters

    def _require_usable(self, name: str) -> None:
        if name in self._rebuilding:
            raise _being_rebuilt(name)
        if name in self.unreadable:
            raise Conflict(self.unreadable[name])

    def _absence(self, name: str) -> str:
        self._require_usable(name)
        others = f"; there are {', '.join(sorted(self.services)[:10])}" if self.services else ""
        if len(self.services) > 10:
            others += f" and {len(self.services) - 10} more"
        return f"there is no buffer '{name}'{others}"


def _replaced(name: str) -> Unavailable:
    return Unavailable(f"buffer '{name}' was replaced: ask again")


def _being_rebuilt(name: str) -> Unavailable:
    return Unavailable(f"buffer '{name}' is being rebuilt under new settings: ask again")
