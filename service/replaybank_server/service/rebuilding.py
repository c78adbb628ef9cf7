"""Putting another table in a buffer's place: one with a new capacity or new roles, or one from a snapshot.

It is written to a new folder and recovered from there, after the old one has let its memory go. So the rows are never
in memory twice, and after a crash the buffer is the old one or the new one, whole. Blocks stay in the files they have.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from replaybank.protocol.errors import Conflict, OutOfSpace, Unavailable
from replaybank.protocol.limits import format_size
from replaybank.protocol.schema.schema import Schema, decode_schema

from ..core.budget import Budget, Quota
from ..core.receipts import RequestId
from ..core.settings import Settings
from ..core.tables.kinds import Design, design_table
from ..persistence.files.log import Log
from ..persistence.maintenance import Maintenance, write_copy
from ..persistence.recovery import Replay, recover
from ..persistence.snapshots import Snapshot
from .buffers.buffer_service import BufferService
from .registry import Registry, being_rebuilt
from .snapshots import Snapshots


class Rebuilds:
    def __init__(self, registry: Registry, snapshots: Snapshots) -> None:
        self._registry, self._snapshots, self._data = registry, snapshots, registry.data

    async def resume(self, service: BufferService, settings: Settings, schema: Schema | None) -> BufferService:
        registry, name, table = self._registry, service.buffer.name, service.buffer.table
        if table is None or design_table(settings, table.store.schema).fits(table):
            service.resume(settings, schema)
            return service
        await registry.put_on_disk(service)
        table.prepare_for(settings)
        design = service.quota.design(settings, table.store.schema, table.store.index_bytes)
        memory = design.memory_with(table.store.index_bytes)
        del table  # Its memory is to go.
        service.quota.hold(memory)
        with self._data.draft(name) as draft:
            registry.rebuilding[name] = service.describe()
            registry.withdraw(service, being_rebuilt(name))
            try:
                await _write_under(design, service.maintenance, draft)
            finally:
                del registry.rebuilding[name]
                registry.serve(service.maintenance, settled=False)
            return await self._swap_in(name, draft, memory)

    def check_restore(self, name: str, label: str, into: str, request: RequestId) -> Snapshot | None:
        """Raises what `restore` would, short of damage. None for a repeat."""
        registry = self._registry
        if into in registry.services and registry.receipts.find(request):
            return None
        snapshot = self._snapshots.find(name, label)
        if into != name or into in registry.rebuilding:
            registry.require_usable(into)
        if into not in registry.services:
            registry.require_room_for_another()
        elif into != name:
            raise Conflict(f"buffer '{into}' exists: restore into a free name, or delete that buffer first")
        self._memory_for(snapshot, into)
        return snapshot

    async def restore(self, name: str, label: str, into: str, request: RequestId) -> BufferService:
        """The old buffer serves until the snapshot is found to be whole."""
        if snapshot := self.check_restore(name, label, into, request):
            with self._data.draft(into) as draft:
                try:
                    await asyncio.to_thread(snapshot.copy_to, draft, request)
                except (OSError, Conflict) as error:
                    if self._snapshots.find(name, label).folder != snapshot.folder:
                        raise Unavailable(f"snapshot '{label}' was replaced: ask again") from None
                    raise self._data.disk.refusal(error) if isinstance(error, OSError) else error from None
                if old := self._registry.services.get(into):
                    with suppress(OutOfSpace):  # It is only needed again if the snapshot cannot be loaded.
                        await self._registry.put_on_disk(old)
                if self.check_restore(name, label, into, request):
                    return await self._swap_in(into, draft, self._memory_for(snapshot, into))
        return self._registry.find(into)

    async def _swap_in(self, name: str, draft: Path, memory: int) -> BufferService:
        """If the buffer in `draft` cannot be loaded, the one that had the name comes back as after a restart."""
        registry, data = self._registry, self._data
        old, earlier = registry.services.get(name), data.folders("buffers", name).get(name, [])
        folder = data.commit(draft, "buffers", name)
        registry.rebuilding[name] = old.describe() if old else None
        registry.unreadable.pop(name, None)
        if old:
            registry.close(old, being_rebuilt(name))
            old.buffer.table = None
        Quota(registry.budget, name).hold(memory)
        try:
            service = registry.serve(await self._load(folder, name, read_back=True))
        except Exception as error:
            await self._fall_back(name, folder, earlier)
            raise data.disk.refusal(error) if isinstance(error, OSError) else error from None
        finally:
            del registry.rebuilding[name]
        with suppress(OutOfSpace):  # The next start removes them.
            for each in earlier:
                data.discard(each)
        service.settle()
        return service

    async def _fall_back(self, name: str, failed: Path, earlier: list[Path]) -> None:
        Quota(self._registry.budget, name).settle(None)
        try:
            self._data.discard(failed)
            if earlier:
                self._registry.serve(await self._load(earlier[0], name, read_back=False))
        except Exception as error:
            self._registry.note_unreadable(name, error)

    async def _load(self, folder: Path, name: str, *, read_back: bool) -> Maintenance:
        with suppress(OSError):  # `empty_discarded` tries again before the old folder goes.
            await asyncio.to_thread(self._data.sync_area, "buffers")
        quota = Quota(Budget(self._registry.budget.limit), name)  # The thread must not touch the server's own.
        maintenance = await asyncio.to_thread(recover, Replay(quota, Log(folder, self._data.disk), read_back=read_back))
        assert maintenance is not None
        maintenance.journal.buffer.name = name
        return maintenance

    def _memory_for(self, snapshot: Snapshot, name: str) -> int:
        """Raises unless there is that much."""
        if snapshot.schema is None:
            return 0
        settings, schema = Settings.model_validate(snapshot.settings), decode_schema(snapshot.schema)
        design = Quota(self._registry.budget, name).design(settings, schema, snapshot.index_bytes)
        return design.memory_with(snapshot.index_bytes)


async def _write_under(design: Design, old: Maintenance, draft: Path) -> None:
    """A smaller buffer is a way out of a full disk. There, the rows that it would drop go first, to make room."""
    try:
        return await _write_copy_under(design, old, draft)
    except OutOfSpace as error:
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        refusal = error
    table, disk = old.journal.buffer.table, old.log.disk
    assert table is not None
    disk.use_reserve()
    store = table.store
    kept = min(store.size, design.slots)
    needed = store.copied_bytes * kept // max(store.size, 1)
    if needed > disk.free_bytes:
        if 3 * kept > store.size:  # The segment at the border stays too.
            raise OutOfSpace(
                f"{str(refusal).partition('. ')[0]}. The rows that stay are copied, which takes {format_size(needed)}: "
                "make that room, or keep at most a third of the rows"
            )
        table.evict_to(store.end - kept)
        old.journal.start_afresh()
        await old.keep_up(closing=True)
    await _write_copy_under(design, old, draft)


async def _write_copy_under(design: Design, old: Maintenance, draft: Path) -> None:
    """Nobody else may use the buffer meanwhile. Rows that the design has no slots for are left out."""
    copy = await asyncio.to_thread(old.journal.buffer.copy_for, design)
    assert copy.table is not None
    try:
        await write_copy(copy, old.log, draft, copy.table.store.end - design.slots)
    finally:
        copy.table = None
