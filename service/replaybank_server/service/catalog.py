"""The buffers and parameters of one server, by name."""

import asyncio
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from replaybank.protocol.errors import Conflict, NeverCreated, NotFound, OutOfSpace, ReplayError, Timeout, Unavailable
from replaybank.protocol.limits import MAX_BUFFERS, checked_name
from replaybank.protocol.messages import Info
from replaybank.protocol.schema.schema import Schema, decode_schema

from ..core.budget import Budget, Quota
from ..core.buffer import Buffer
from ..core.receipts import Receipts, RequestId
from ..core.settings import Settings
from ..core.tables.kinds import design_table, table_type
from ..core.tables.queue import QueueTable
from ..core.tables.ring import RingTable
from ..persistence.files.directory import DataDirectory
from ..persistence.files.log import Log
from ..persistence.files.records import Damage
from ..persistence.journal import Journal
from ..persistence.maintenance import Maintenance
from ..persistence.recovery import Replay, recover
from ..persistence.snapshots import Snapshot
from .buffer_service import BufferService
from .disk_tasks import DiskTasks, LogOwner
from .parameters import Parameters, Publications
from .queue_service import QueueService
from .rebuilding import load, write_under
from .ring_service import RingService
from .snapshots import Snapshots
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
        self._data = data
        self._waiters = Waiters("the server")
        self._disk_tasks = DiskTasks()
        self._receipts = Receipts(_NONCES, 0.0)
        self._rebuilding: dict[str, Info | None] = {}  # Each buffer as it was last served, if it was.
        self._too_large: set[str] = set()  # Unreadable ones that only lack room, and may be replaced.
        self.snapshots = Snapshots(data, self._disk_tasks, self._receipts)
        for name, folders in sorted(data.folders("buffers").items()):
            self._recover_buffer(name, folders)
        # Only now, so that what grew past the budget while serving keeps no other buffer from coming back.
        for service in self.services.values():
            service.quota.settle(service.buffer.table)
        self.parameters = Publications(data, self.budget, self._receipts)

    def check_create(self, name: str, settings: Settings, schema: Schema | None, if_exists: str) -> None:
        """Raises what `create` would, short of a failing disk."""
        if not (if_exists == "replace" and name in self._too_large and name in self.unreadable):
            self._require_usable(checked_name(name))
        old, quota = self.services.get(name), Quota(self.budget, name)
        if old and if_exists == "fork":
            raise Conflict(f"buffer '{name}' exists: restore into a free name, or delete that buffer first")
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
        if name in self.unreadable:
            self._give_up(name)
        journal = Journal(buffer, Log(self._data.new_folder("buffers", name), self._data.disk), {}, replaces=bool(old))
        try:
            if old:
                self._retire(old, _replaced(name))
        except OutOfSpace:  # Left on the disk, the new folder would win at the next start.
            journal.log.close()
            shutil.rmtree(journal.log.directory)
            raise
        return self._serve(Maintenance(journal))

    def describe(self) -> list[Info]:
        infos = self._rebuilding | {name: service.describe() for name, service in self.services.items()}
        return [info for name in sorted(infos) if (info := infos[name])]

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
            self._give_up(name)
        elif name in self.services or name in self._rebuilding or not self.snapshots.labels(name):
            self._retire(self.find(name), NotFound(f"buffer '{name}' was deleted"))
        self.snapshots.drop_all(name)
        self._receipts.record(request)

    def check_rename(self, name: str, to: str, request: RequestId, *, replace: bool) -> None:
        if self._receipts.find(request):
            return
        self.find(name)
        self._require_usable(checked_name(to))
        if to != name and to in self.services and not replace:
            raise Conflict(f"buffer '{to}' exists: choose another name, or ask to replace it")
        self.snapshots.check_move(name, to)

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
        service.maintenance.move_to(self._data.new_folder("buffers", to))
        try:
            if old:
                self._retire(old, _replaced(to))
        except OutOfSpace:
            service.maintenance.move_to(folder)
            raise
        self._withdraw(service, NotFound(f"buffer '{name}' was renamed to '{to}'"))
        service.quota.settle(None)
        journal.buffer.name, journal.buffer.made_by = to, request
        if old:
            journal.buffer.interrupt(old.buffer.streams_in_episodes())
        journal.start_afresh()
        self._serve(service.maintenance).close_all_learners()  # Their handles follow the old name.
        self.snapshots.move(name, to)
        self._data.has_discarded = True  # Emptying those syncs the folders' names too.

    def check_restore(self, name: str, label: str, into: str, request: RequestId) -> Snapshot | None:
        """Raises what `restore` would, short of damage. None for a repeat."""
        if into in self.services and self._receipts.find(request):
            return None
        snapshot = self.snapshots.find(name, label)
        if into != name:
            self.check_create(into, Settings.model_validate(snapshot.settings), None, "fork")
        elif into in self._rebuilding:
            raise _being_rebuilt(into)
        self._memory_for(snapshot, into)
        return snapshot

    async def restore(self, name: str, label: str, into: str, request: RequestId) -> BufferService:
        """The old buffer serves until the snapshot is found to be whole."""
        if snapshot := self.check_restore(name, label, into, request):
            with self._data.draft(into) as draft:
                try:
                    await asyncio.to_thread(snapshot.copy_to, draft, request)
                except OSError as error:
                    self.snapshots.find(name, label)  # It may have been dropped meanwhile.
                    raise self._data.disk.refusal(error) from None
                if self.check_restore(name, label, into, request):
                    await self._swap_in(into, draft, self._memory_for(snapshot, into))
        return self.find(into)

    def tick(self) -> None:
        """Call once a second."""
        self._receipts.expire()
        for service in self.services.values():
            try:
                service.tick()
            except Exception:  # It would end the server.
                logger.exception("a bug in the background work for %s", service.quota.holder)
        for parameters in self.parameters.by_name.values():
            self._disk_tasks.start(parameters, parameters.waiters)
        if self._data.has_discarded:
            self._data.has_discarded = False
            asyncio.get_running_loop().run_in_executor(None, self._data.empty_discarded)

    def disk_faults(self) -> list[str]:
        return [owner.log.fault for owner in self._log_owners() if owner.log.fault]

    def dismiss_waiters(self) -> None:
        holders: list[BufferService | Parameters] = [*self.services.values(), *self.parameters.by_name.values()]
        for waiters in (self._waiters, *(holder.waiters for holder in holders)):
            waiters.dismiss(Unavailable("the server is stopping"))

    async def save(self) -> list[Path]:
        """Returns the folders that are not up to date."""
        return [owner.log.directory for owner in await self._disk_tasks.finish(self._log_owners())]

    def _log_owners(self) -> list[LogOwner]:
        return [*(service.maintenance for service in self.services.values()), *self.parameters.by_name.values()]

    async def _resume(self, service: BufferService, settings: Settings, schema: Schema | None) -> BufferService:
        name, table = service.buffer.name, service.buffer.table
        if table is None or design_table(settings, table.store.schema).fits(table):
            service.resume(settings, schema)
            return service
        await self._put_on_disk(service)
        table.prepare_for(settings)
        design = service.quota.design(settings, table.store.schema, table.store.index_bytes)
        memory = design.memory_with(table.store.index_bytes)
        del table
        service.quota.hold(memory)
        with self._data.draft(name) as draft:
            self._rebuilding[name] = service.describe()
            self._withdraw(service, _being_rebuilt(name))
            try:
                await write_under(design, service.journal, draft)
            finally:
                del self._rebuilding[name]
                self._serve(service.maintenance, settled=False)
            await self._swap_in(name, draft, memory)
        return self.services[name]

    async def _swap_in(self, name: str, draft: Path, memory: int) -> None:
        """Serves the buffer in `draft` in place of any that has the name. Past the commit there is no way back."""
        old, quota = self.services.get(name), Quota(self.budget, name)
        earlier = self._data.folders("buffers").get(name, [])
        folder = self._data.commit(draft, "buffers", name)
        self._rebuilding[name] = old.describe() if old else None
        self.unreadable.pop(name, None)
        if old:
            self._close(old, _being_rebuilt(name))
            old.buffer.table = None
        quota.hold(memory)
        try:
            maintenance = await load(self._data, folder, name, self.budget.limit)
        except Exception as error:
            self._note_unreadable(name, error)
            raise
        finally:
            del self._rebuilding[name]
            with suppress(OutOfSpace):  # The next start removes them.
                for each in earlier:
                    self._data.discard(each)
        self._serve(maintenance).settle()

    def _memory_for(self, snapshot: Snapshot, name: str) -> int:
        """Raises unless there is that much."""
        if snapshot.schema is None:
            return 0
        settings, schema = Settings.model_validate(snapshot.settings), decode_schema(snapshot.schema)
        design = Quota(self.budget, name).design(settings, schema, snapshot.index_bytes)
        return design.memory_with(snapshot.index_bytes)

    async def _put_on_disk(self, service: BufferService) -> None:
        """Returns with no disk task running, and the service still under its name."""
        name, maintenance = service.buffer.name, service.maintenance
        await self._disk_tasks.until_idle(maintenance)
        if self.services.get(name) is service:
            self._disk_tasks.start(maintenance, service.waiters, closing=True)
            await self._disk_tasks.until_idle(maintenance)
        if self.services.get(name) is not service:
            raise _replaced(name)
        if self._disk_tasks.is_failing(maintenance):
            raise OutOfSpace(f"cannot put buffer '{name}' on the disk; the server's log says why")

    def _serve(self, maintenance: Maintenance, *, settled: bool = True) -> BufferService:
        buffer = maintenance.journal.buffer
        quota = Quota(self.budget, buffer.name)
        service = self.services[buffer.name] = _SERVICES[table_type(buffer.settings)](
            maintenance, quota, self._disk_tasks
        )
        self._receipts.record(buffer.made_by)
        if settled:
            quota.settle(buffer.table)
        self._waiters.wake()
        return service

    def _withdraw(self, service: BufferService, reason: ReplayError) -> None:
        del self.services[service.buffer.name]
        service.waiters.dismiss(reason)

    def _retire(self, service: BufferService, reason: ReplayError) -> None:
        self._data.discard(service.journal.log.directory)
        self._close(service, reason)

    def _close(self, service: BufferService, reason: ReplayError) -> None:
        self._withdraw(service, reason)
        self._disk_tasks.cancel(service.maintenance)
        service.journal.log.close()
        service.quota.settle(None)

    def _give_up(self, name: str) -> None:
        """An unreadable buffer."""
        for folder in reversed(self._data.folders("buffers").get(name, [])):
            self._data.discard(folder)
        del self.unreadable[name]
        self._too_large.discard(name)

    def _recover_buffer(self, name: str, folders: list[Path]) -> None:
        try:
            for folder in folders:  # More than one only after a crash in the middle of a replace.
                replay = Replay(Quota(self.budget, name), Log(folder, self._data.disk))
                if name not in self.services and (maintenance := recover(replay)):
                    buffer = maintenance.journal.buffer
                    buffer.name = name  # So that a folder can be renamed.
                    buffer.describe()  # A state that makes no sense fails here, and not in every listing.
                    self._serve(maintenance, settled=False)
                    logger.info("recovered buffer '%s' with %d rows", name, buffer.size)
                else:
                    self._data.discard(folder)
        except Exception as error:  # Whatever is wrong with one buffer, the others are served.
            self._note_unreadable(name, error)

    def _note_unreadable(self, name: str, error: Exception) -> None:
        Quota(self.budget, name).settle(None)
        is_bug = not isinstance(error, ReplayError | OSError)
        story = str(error)
        if is_bug:
            story = f"a bug in replaybank stopped its recovery ({error!r}), and its files are unchanged"
        elif isinstance(error, Damage):
            story += f"; stop the server and run `replaybank salvage {name}`, or restore a snapshot"
        elif isinstance(error, OutOfSpace):
            self._too_large.add(name)
        self.unreadable[name] = f"buffer '{name}' is not served: {story}"
        logger.error("%s", self.unreadable[name], exc_info=error if is_bug else None)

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
