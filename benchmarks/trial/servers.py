"""replaybank's server as every benchmark runs it, and its files."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import replaybank as rb


@contextlib.contextmanager
def logged_server(directory: Path | None = None, **flags: Any) -> Iterator[rb.LocalClient]:
    """As `replaybank serve` runs it. Without a data directory, `rb.local` would keep no log."""
    with tempfile.TemporaryDirectory() as temporary, rb.local(data_dir=directory or temporary, **flags) as client:
        client.directory = Path(directory or temporary)
        yield client


def block_files(client: rb.LocalClient) -> list[Path]:
    return list(client.directory.glob("buffers/*/*.blocks"))


def size_of(paths: Iterable[Path]) -> int:
    size = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def drop_from_memory(paths: Iterable[Path]) -> None:
    """Their next reads come from the disk."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hide_files(client: rb.LocalClient) -> None:
    """No client can then show that it sees them, as on another machine."""
    (client.directory / "proof").unlink()
