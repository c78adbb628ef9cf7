"""The data directory, which one process at a time may use."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaybank.protocol.errors import Conflict, OutOfSpace

from .disk import Disk
from .records import sync_path

_DRAFT = ".partial"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EXDEV)
_AREAS = ("buffers", "parameters", "snapshots", "discarded")


class DataDirectory:
    """Each buffer and each parameter name has a folder `NAME.SERIAL`. Of two with one name, the later one counts.

    A buffer's snapshots are such folders too, by their labels, in the area that `snapshots_of` names.
    """

    def __init__(self, path: Path, *, is_temporary: bool = False) -> None:
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise Conflict(f"another replaybank is using {path}: stop it, or pass another --data-dir") from None
        for area in _AREAS:
            (path / area).mkdir(mode=0o700, exist_ok=True)
        # The directory itself may be shared and is not ours to change. A restored backup may have opened these.
        for area in (*_AREAS, "damaged"):
            if (path / area).exists():
                _make_private(path / area)
        for draft in path.glob(f"buffers/*{_DRAFT}"):
            shutil.rmtree(draft, ignore_errors=True)
        folders = [*self._folders("*"), *self._folders(snapshots_of("*"))]
        self._serial = max((_split(folder)[1] for folder in folders), default=0)
        self.has_discarded = True  # Since `empty_discarded` last began.
        self.disk = Disk(path, is_temporary=is_temporary)

    def folders(self, area: str, name: str = "*") -> dict[str, list[Path]]:
        """By name, the latest first."""
        by_name: dict[str, list[Path]] = {}
        for folder in sorted(self._folders(area, name), key=_split, reverse=True):
            by_name.setdefault(_split(folder)[0], []).append(folder)
        return by_name

    def new_folder(self, area: str, name: str) -> Path:
        self._serial += 1
        return self.path / area / f"{name}.{self._serial}"

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A folder that no start will open, and that is removed unless it was given to `commit`."""
        folder = self.new_folder("buffers", name)
        draft = folder.with_name(folder.name + _DRAFT)
        try:
            yield draft
        finally:
            if draft.exists():
                self.has_discarded = True
                with suppress(OSError):  # The next start removes it.
                    draft.rename(self.path / "discarded" / folder.name)

    def commit(self, draft: Path, area: str, name: str) -> Path:
        """For a folder that is whole and on the disk. It now counts, in place of any other of its name."""
        with suppress(OSError):  # The move says why.
            (self.path / area).mkdir(exist_ok=True)
        return move(draft, self.new_folder(area, name))

    def sync_area(self, area: str) -> None:
        """Waits until the names of its folders are on the disk."""
        sync_path(self.path / area)
        sync_path((self.path / area).parent)

    def discard(self, folder: Path) -> None:
        """Takes effect at once. `empty_discarded` frees the space."""
        self.has_discarded = True
        try:
            move(folder, self.path / "discarded" / folder.name)
        except OutOfSpace:  # Even a name takes room.
            self.disk.use_reserve()
            move(folder, self.path / "discarded" / folder.name)

    def empty_discarded(self) -> None:
        folders = self._folders("discarded")
        for area in (self.path / "buffers", *self.path.glob(snapshots_of("*"))):
            with suppress(OSError):
                sync_path(area)  # Or a power cut could bring back a part of what was deleted.
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self.disk.close()
        os.close(self._lock)

    def _folders(self, area: str, name: str = "*") -> list[Path]:
        return [folder for folder in self.path.glob(f"{area}/{name}.*") if folder.suffix[1:].isdecimal()]


def snapshots_of(name: str) -> str:
    return f"snapshots/{name}"


def share(paths: Iterable[Path], folder: Path) -> None:
    """Gives files that will not change a second name, in `folder`. Waits for the disk."""
    for path in paths:
        try:
            os.link(path, folder / path.name)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            sync_path(shutil.copyfile(path, folder / path.name))
    sync_path(folder)


def move(folder: Path, to: Path) -> Path:
    try:
        return folder.rename(to)
    except OSError as error:
        raise OutOfSpace(f"cannot move {folder}: {error.strerror}") from None


def _make_private(area: Path) -> None:
    mode = area.stat().st_mode
    if not mode & (stat.S_IRWXG | stat.S_IRWXO):
        return
    try:
        area.chmod(0o700)
    except OSError as error:
        if mode & stat.S_IRWXO:  # A group's access is how a volume is lent to a container.
            raise Conflict(
                f"every account can reach {area}, and this one cannot change that ({error.strerror}): "
                "have its owner run chmod o-rwx on it, or pass another --data-dir"
            ) from None


def _split(folder: Path) -> tuple[str, int]:
    return folder.stem, int(folder.suffix[1:])
