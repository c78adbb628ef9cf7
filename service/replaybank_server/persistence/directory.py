"""The data directory, which one process at a time may use."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaybank.protocol.errors import Conflict, OutOfSpace

from .records import sync_path

_DRAFT = ".partial"


class DataDirectory:
    """Each buffer and each parameter name has a folder `NAME.SERIAL`. Of two with one name, the later one counts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise Conflict(f"another replaybank is using {path}: stop it, or pass another --data-dir") from None
        for area in ("buffers", "parameters", "discarded"):
            (path / area).mkdir(mode=0o700, exist_ok=True)
        # The directory itself may be shared and is not ours to change. A restored backup may have opened these.
        for area in ("buffers", "parameters", "discarded", "damaged"):
            if (path / area).exists():
                _make_private(path / area)
        for draft in path.glob(f"buffers/*{_DRAFT}"):
            shutil.rmtree(draft, ignore_errors=True)
        self._serial = max((_split(folder)[1] for folder in self._folders("*")), default=0)

    def folders(self, area: str) -> dict[str, list[Path]]:
        """By name, the latest first."""
        by_name: dict[str, list[Path]] = {}
        for folder in sorted(self._folders(area), key=_split, reverse=True):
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
            shutil.rmtree(draft, ignore_errors=True)

    def commit(self, draft: Path) -> Path:
        """For a draft that is whole and on the disk. It now counts, in place of any other folder of its name."""
        folder = move(draft, draft.with_suffix(""))
        with suppress(OSError):  # `empty_discarded` tries again before the old folder goes.
            sync_path(folder.parent)
        return folder

    def discard(self, folder: Path) -> None:
        """Takes effect at once. `empty_discarded` frees the space."""
        move(folder, self.path / "discarded" / folder.name)

    def empty_discarded(self) -> None:
        with suppress(OSError):
            sync_path(self.path / "buffers")  # Or a power cut could bring back a part of a deleted buffer.
        for folder in self._folders("discarded"):
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        os.close(self._lock)

    def _folders(self, area: str) -> list[Path]:
        return [folder for folder in self.path.glob(f"{area}/*.*") if folder.suffix[1:].isdecimal()]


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
