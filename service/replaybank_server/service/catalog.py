"""The calls on the names of one server."""

import asyncio
import logging
import shutil
from pathlib import Path

from replaybank.protocol.errors import Conflict, NotFound, OutOfSpace, Unavailable
from replaybank.protocol.limits import checked_name
from replaybank.protocol.schema.schema import Schema

from ..core.budget import Quota
from ..core.buffer import Buffer
from ..core.receipts import RequestId
from ..core.settings import Settings
from ..persistence.files.directory import DataDirectory
from ..persistence.files.log import Log
from ..persistence.journal import Journal
from ..persistence.maintenance import Maintenance
from .buffers.buffer_service import BufferService
from .disk_tasks import LogOwner
from .parameters import Parameters, Publications
from .rebuilding import Rebuilds
from .registry import Registry, replaced
from .snapshots import Snapshots

logger = logging.getLogger("replaybank")


class Catalog(Registry):
    def __init__(self, data: DataDirectory, max_memory: int, max_body: int) -> None:
        super().__init__(data, max_memory)
        self.max_body = max_body
        self.snapshots = Snapshots(data, self.disk_tasks, self.receipts)
        self.rebuilds = Rebuilds(self, self.snapshots)
        self.parameters = Publications(data, self.budget, self.receipts)

    def check_create(self, name: str, settings: Settings, schema: Schema | None, if_exists: str) -> None:
        """Raises what `create` would, short of a failing disk."""
        if not (if_exists == "replace" and self.only_lacks_room(name)):
            self.require_usable(checked_name(name))
        old, quota = self.services.get(name), Quota(self.budget, name)
        if old and if_exists == "error":
            raise Conflict(f"buffer '{name}' exists: pass if_exists='resume' to keep its rows, or 'replace'")
        if not old:
            self.require_room_for_another()
        if old and if_exists == "resume":
            old.check_resume(settings, schema)
        else:
            quota.check_new(settings, schema)

    async def create(
        self, name: str, settings: Settings, schema: Schema | None, if_exists: str, nonce: str | None
    ) -> BufferService:
        old, request = self.services.get(name), RequestId.of_nonce(nonce, "create", name)
        if old and self.receipts.find(request):
            return old
        self.check_create(name, settings, schema, if_exists)
        if old and if_exists == "resume":
            return await self.rebuilds.resume(old, settings, schema)
        buffer, quota = Buffer(name, settings, request), Quota(self.budget, name)
        if old:
            buffer.interrupt(old.buffer.streams_in_episodes())
        if schema:
            buffer.install(quota.make_table(settings, schema, buffer.base))
        if name in self.unreadable:
            self.give_up(name)
        journal = Journal(buffer, Log(self.data.new_folder("buffers", name), self.data.disk), {}, replaces=bool(old))
        try:
            if old:
                self.retire(old, replaced(name))
        except OutOfSpace:  # Left on the disk, the new folder would win at the next start.
            journal.log.close()
            shutil.rmtree(journal.log.directory)
            raise
        return self.serve(Maintenance(journal))

    def delete(self, name: str, nonce: str | None) -> None:
        request = RequestId.of_nonce(nonce, "delete", name)
        if self.receipts.find(request):
            return
        if name in self.unreadable:
            self.give_up(name)
        elif name in self.services or name in self.rebuilding or not self.snapshots.labels(name):
            self.retire(self.find(name), NotFound(f"buffer '{name}' was deleted"))
        self.snapshots.drop_all(name)
        self.receipts.record(request)

    def check_rename(self, name: str, to: str, request: RequestId, *, replace: bool) -> None:
        if self.receipts.find(request):
            return
        self.find(name)
        self.require_usable(checked_name(to))
        if to != name and to in self.services and not replace:
            raise Conflict(f"buffer '{to}' exists: choose another name, or ask to replace it")
        self.snapshots.check_move(name, to)

    async def rename(self, name: str, to: str, request: RequestId, *, replace: bool) -> None:
        """After any crash `to` is the whole of one of the two buffers."""
        if self.receipts.find(request):
            return
        await self.put_on_disk(service := self.find(name))
        self.check_rename(name, to, request, replace=replace)
        if name == to:
            return
        old = self.services.get(to)
        journal, folder = service.journal, service.journal.log.directory
        service.maintenance.move_to(self.data.new_folder("buffers", to))
        try:
            if old:
                self.retire(old, replaced(to))
        except OutOfSpace:
            service.maintenance.move_to(folder)
            raise
        self.withdraw(service, NotFound(f"buffer '{name}' was renamed to '{to}'"))
        service.quota.settle(None)
        journal.buffer.name, journal.buffer.made_by = to, request
        if old:
            journal.buffer.interrupt(old.buffer.streams_in_episodes())
        journal.start_afresh()
        self.serve(service.maintenance).close_all_learners()  # Their handles follow the old name.
        self.snapshots.move(name, to)
        self.data.has_discarded = True  # Emptying those syncs the folders' names too.

    def tick(self) -> None:
        """Call once a second."""
        self.receipts.expire()
        for service in self.services.values():
            try:
                service.tick()
            except Exception:  # It would end the server.
                logger.exception("a bug in the background work for %s", service.quota.holder)
        for parameters in self.parameters.by_name.values():
            self.disk_tasks.start(parameters, parameters.waiters)
        if self.data.has_discarded:
            self.data.has_discarded = False
            asyncio.get_running_loop().run_in_executor(None, self.data.empty_discarded)

    def disk_faults(self) -> list[str]:
        return [owner.log.fault for owner in self._log_owners() if owner.log.fault]

    def dismiss_waiters(self) -> None:
        holders: list[BufferService | Parameters] = [*self.services.values(), *self.parameters.by_name.values()]
        for waiters in (self.waiters, *(holder.waiters for holder in holders)):
            waiters.dismiss(Unavailable("the server is stopping"))

    async def save(self) -> list[Path]:
        """Returns the folders that are not up to date."""
        return [owner.log.directory for owner in await self.disk_tasks.finish(self._log_owners())]

    def _log_owners(self) -> list[LogOwner]:
        return [*(service.maintenance for service in self.services.values()), *self.parameters.by_name.values()]
