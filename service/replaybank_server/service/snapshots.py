"""The snapshots of one server, by their buffers' names and their labels. The catalog restores them."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from replaybank.protocol.errors import Conflict, NotFound, OutOfSpace, Unavailable
from replaybank.protocol.limits import MAX_SNAPSHOTS, checked_name
from replaybank.protocol.messages import Info

from ..core.receipts import Receipts, RequestId
from ..persistence.files.directory import DataDirectory, snapshots_of
from ..persistence.files.records import Damage
from ..persistence.snapshots import Snapshot, write_snapshot
from .buffers.buffer_service import BufferService
from .disk_tasks import DiskTasks


class Snapshots:
    """They are only on the disk, and belong to a name: one that replaces a buffer has its snapshots."""

    def __init__(self, data: DataDirectory, disk_tasks: DiskTasks, receipts: Receipts) -> None:
        self._data, self._disk_tasks, self._receipts = data, disk_tasks, receipts

    def labels(self, name: str) -> dict[str, list[Path]]:
        return self._data.folders(snapshots_of(checked_name(name)))

    def find(self, name: str, label: str) -> Snapshot:
        return Snapshot.read(self._require(name, label)[0])

    async def describe(self, name: str) -> dict[str, Info]:
        """Oldest first. One that cannot be read has only its `fault`."""

        def read_all() -> dict[str, Info]:
            labels, infos = self.labels(name), {}
            for label in _oldest_first(labels):
                try:
                    infos[label] = Snapshot.read(labels[label][0]).info
                except (Conflict, OSError) as error:
                    infos[label] = {"fault": str(error)}
            return infos

        return await asyncio.to_thread(read_all)

    async def take(self, service: BufferService, label: str, request: RequestId, *, replace: bool) -> Info:
        name = service.buffer.name
        await self._disk_tasks.until_idle(service.maintenance)
        service.waiters.require_open()
        if earlier := self._taken_by(name, label, request):
            return earlier.info
        area = self._data.path / snapshots_of(name)
        if self._folders(name, label):
            if not replace:
                raise Conflict(f"buffer '{name}' has a snapshot '{label}': choose another label, or ask to replace it")
        elif area.exists() and len(os.listdir(area)) >= MAX_SNAPSHOTS:
            raise OutOfSpace(f"buffer '{name}' is at the limit of {MAX_SNAPSHOTS:,} snapshots: drop some")
        task = self._disk_tasks.run_alone(service.maintenance, service.waiters, self._write(service, label, request))
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable(f"buffer '{name}' was replaced or deleted: ask again")
        return task.result()

    async def relabel(self, name: str, old_label: str, label: str, request: RequestId) -> Info:
        """In place of any that has the new label. `request` is the one that took it."""
        if self._taken_by(name, label, request) is None:
            await self._commit(self._require(name, old_label)[0], name, label)
        return self.find(name, label).info

    def drop(self, name: str, label: str, request: RequestId) -> None:
        if not self._receipts.find(request):
            self._discard(self._require(name, label))
            self._receipts.record(request)

    def drop_all(self, name: str) -> None:
        for folders in self.labels(name).values():
            self._discard(folders)
        self._remove_area(name)

    def check_move(self, name: str, to: str) -> None:
        if name != to and (shared := sorted(self.labels(name).keys() & self.labels(to).keys())):
            raise Conflict(f"buffers '{name}' and '{to}' both have a snapshot '{shared[0]}': drop one of the two")

    def move(self, name: str, to: str) -> None:
        labels = self.labels(name)
        for label in _oldest_first(labels):
            self._discard(labels[label][1:])
            self._data.commit(labels[label][0], snapshots_of(to), label)
        self._remove_area(name)

    async def _write(self, service: BufferService, label: str, request: RequestId) -> Info:
        name = service.buffer.name
        try:
            with self._data.draft(name) as draft:
                info = await write_snapshot(service.maintenance, draft, request)
                await self._commit(draft, name, label)
        except FileNotFoundError as error:
            raise Damage(Path(error.filename), 0, "the file is missing") from None
        except OSError as error:
            raise self._data.disk.refusal(error) from None
        return info

    async def _commit(self, folder: Path, name: str, label: str) -> None:
        self._data.commit(folder, snapshots_of(name), label)
        try:
            await asyncio.to_thread(self._data.sync_area, snapshots_of(name))
        except OSError as error:
            raise self._data.disk.refusal(error) from None
        self._discard(self._folders(name, label)[1:])

    def _folders(self, name: str, label: str) -> list[Path]:
        """The latest first."""
        return self._data.folders(snapshots_of(checked_name(name)), checked_name(label)).get(label, [])

    def _require(self, name: str, label: str) -> list[Path]:
        if folders := self._folders(name, label):
            return folders
        labels = _oldest_first(self.labels(name))
        others = f"; its latest are {', '.join(labels[-5:])}" if labels else ""
        raise NotFound(f"buffer '{name}' has no snapshot '{label}'{others}")

    def _taken_by(self, name: str, label: str, request: RequestId) -> Snapshot | None:
        if request.sender and (folders := self._folders(name, label)):
            with suppress(Conflict):
                if (snapshot := Snapshot.read(folders[0])).made_by == request:
                    return snapshot
        return None

    def _discard(self, folders: list[Path]) -> None:
        for folder in reversed(folders):  # The one that counts goes last.
            self._data.discard(folder)

    def _remove_area(self, name: str) -> None:
        with suppress(OSError):
            (self._data.path / snapshots_of(name)).rmdir()


def _oldest_first(labels: dict[str, list[Path]]) -> list[str]:
    return sorted(labels, key=lambda label: int(labels[label][0].suffix[1:]))
