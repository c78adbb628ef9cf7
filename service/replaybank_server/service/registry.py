"""Which buffer has which name, and the steps by which that changes."""

import logging
from pathlib import Path

from replaybank.protocol.errors import (
    Conflict,
    Damaged,
    NeverCreated,
    NotFound,
    OutOfSpace,
    ReplayError,
    Timeout,
    Unavailable,
)
from replaybank.protocol.limits import MAX_BUFFERS, checked_name
from replaybank.protocol.messages import Info

from ..core.budget import Budget, Quota
from ..core.receipts import Receipts
from ..core.tables.kinds import table_type
from ..core.tables.queue import QueueTable
from ..core.tables.ring import RingTable
from ..persistence.files.directory import DataDirectory
from ..persistence.files.log import Log
from ..persistence.files.records import Damage
from ..persistence.maintenance import Maintenance
from ..persistence.recovery import Replay, recover
from .buffers.buffer_service import BufferService
from .buffers.queue_service import QueueService
from .buffers.ring_service import RingService
from .disk_tasks import DiskTasks
from .waiters import Caller, Waiters

logger = logging.getLogger("replaybank")

_SERVICES = {RingTable: RingService, QueueTable: QueueService}
_NONCES = 10_000


class Registry:
    """`unreadable` says why a buffer on the disk is not served. Its files stay until someone gives it up by name."""

    def __init__(self, data: DataDirectory, max_memory: int) -> None:
        self.data = data
        self.budget = Budget(max_memory)
        self.services: dict[str, BufferService] = {}
        self.rebuilding: dict[str, Info | None] = {}  # Each buffer as it was last served, if it was.
        self.unreadable: dict[str, str] = {}
        self.disk_tasks = DiskTasks()
        self.receipts = Receipts(_NONCES, 0.0)
        self.waiters = Waiters("the server")
        self._causes: dict[str, type[Exception]] = {}  # Of the unreadable.
        for name, folders in sorted(data.folders("buffers").items()):
            self._recover_buffer(name, folders)
        # Only now, so that what grew past the budget while serving keeps no other buffer from coming back.
        for service in self.services.values():
            service.quota.settle(service.buffer.table)

    def describe(self) -> list[Info]:
        infos = self.rebuilding | {name: service.describe() for name, service in self.services.items()}
        return [info for name in sorted(infos) if (info := infos[name])]

    def find(self, name: str) -> BufferService:
        try:
            return self.services[name]
        except KeyError:
            raise NotFound(self._absence(checked_name(name))) from None

    async def wait_for(self, name: str, caller: Caller) -> BufferService:
        checked_name(name)
        try:
            await self.waiters.until_clear(
                "a caller", name, lambda: None if name in self.services else self._absence(name), caller
            )
        except Timeout:
            raise NeverCreated(self._absence(name)) from None
        return self.services[name]

    def only_lacks_room(self, name: str) -> bool:
        return name in self.unreadable and issubclass(self._causes[name], OutOfSpace)

    def require_room_for_another(self) -> None:
        if len(self.services) + len(self.rebuilding) >= MAX_BUFFERS:
            raise OutOfSpace(f"the server is at its limit of {MAX_BUFFERS} buffers")

    def require_usable(self, name: str) -> None:
        if name in self.rebuilding:
            raise being_rebuilt(name)
        if name in self.unreadable:
            raise (Damaged if issubclass(self._causes[name], Damaged) else Conflict)(self.unreadable[name])

    async def put_on_disk(self, service: BufferService) -> None:
        """Returns with no disk task running, and the service still under its name."""
        name, maintenance = service.buffer.name, service.maintenance
        await self.disk_tasks.until_idle(maintenance)
        if self.services.get(name) is service:
            self.disk_tasks.start(maintenance, service.waiters, closing=True)
            await self.disk_tasks.until_idle(maintenance)
        if self.services.get(name) is not service:
            raise replaced(name)
        if self.disk_tasks.is_failing(maintenance):
            raise OutOfSpace(f"cannot put buffer '{name}' on the disk; the server's log says why")

    def serve(self, maintenance: Maintenance, *, settled: bool = True) -> BufferService:
        buffer = maintenance.journal.buffer
        quota = Quota(self.budget, buffer.name)
        service = self.services[buffer.name] = _SERVICES[table_type(buffer.settings)](
            maintenance, quota, self.disk_tasks
        )
        self.receipts.record(buffer.made_by)
        if settled:
            quota.settle(buffer.table)
        self.waiters.wake()
        return service

    def withdraw(self, service: BufferService, reason: ReplayError) -> None:
        del self.services[service.buffer.name]
        service.waiters.dismiss(reason)

    def retire(self, service: BufferService, reason: ReplayError) -> None:
        self.data.discard(service.journal.log.directory)
        self.close(service, reason)

    def close(self, service: BufferService, reason: ReplayError) -> None:
        self.withdraw(service, reason)
        self.disk_tasks.cancel(service.maintenance)
        service.journal.log.close()
        service.quota.settle(None)

    def give_up(self, name: str) -> None:
        """An unreadable buffer."""
        for folder in reversed(self.data.folders("buffers").get(name, [])):
            self.data.discard(folder)
        del self.unreadable[name]

    def note_unreadable(self, name: str, error: Exception) -> None:
        Quota(self.budget, name).settle(None)
        is_bug = not isinstance(error, ReplayError | OSError)
        story = str(error)
        if is_bug:
            story = f"a bug in replaybank stopped its recovery ({error!r}), and its files are unchanged"
        elif isinstance(error, Damage):
            story += f"; stop the server and run `replaybank salvage {name}`, or restore a snapshot that is whole"
        self._causes[name] = type(error)
        self.unreadable[name] = f"buffer '{name}' is not served: {story}"
        logger.error("%s", self.unreadable[name], exc_info=error if is_bug else None)

    def _recover_buffer(self, name: str, folders: list[Path]) -> None:
        try:
            for folder in folders:  # More than one only after a crash in the middle of a replace.
                replay = Replay(Quota(self.budget, name), Log(folder, self.data.disk))
                if name not in self.services and (maintenance := recover(replay)):
                    buffer = maintenance.journal.buffer
                    buffer.name = name  # So that a folder can be renamed.
                    buffer.describe()  # A state that makes no sense fails here, and not in every listing.
                    self.serve(maintenance, settled=False)
                    logger.info("recovered buffer '%s' with %d rows", name, buffer.size)
                else:
                    self.data.discard(folder)
        except Exception as error:  # Whatever is wrong with one buffer, the others are served.
            self.note_unreadable(name, error)

    def _absence(self, name: str) -> str:
        self.require_usable(name)
        others = f"; there are {', '.join(sorted(self.services)[:10])}" if self.services else ""
        if len(self.services) > 10:
            others += f" and {len(self.services) - 10} more"
        return f"there is no buffer '{name}'{others}"


def replaced(name: str) -> Unavailable:
    return Unavailable(f"buffer '{name}' was replaced: ask again")


def being_rebuilt(name: str) -> Unavailable:
    return Unavailable(f"buffer '{name}' is being rebuilt, under new settings or from a snapshot: ask again")
