"""Starting again after `kill -9` with a million rows."""

import asyncio
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import replaybank as rb
from benchmarks.checks.rigs import Figures, atari_steps, filled_with_states, peak_bytes
from benchmarks.trial import data
from benchmarks.trial.meters import resident_bytes
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema
from replaybank_server.core.settings import Settings
from replaybank_server.persistence.files.directory import DataDirectory
from replaybank_server.service.catalog import Catalog

_ROWS = 1_000_000


def _through_a_server(fill: Callable[[rb.Client], object]) -> Callable[[str], None]:
    def write(directory: str) -> None:
        with rb.local(data_dir=directory) as client:
            fill(client)
            os.kill(client.pid, signal.SIGKILL)

    return write


def _atari(client: rb.Client) -> None:
    with client.create("a", capacity=_ROWS, kind="prioritized").writer() as writer:
        for step in atari_steps(_ROWS):
            writer.add(step)


def _one_row_at_a_time(directory: str) -> None:
    """By the server's own code, but without a million HTTP requests. A hundred writers take turns."""
    rows, folder = data.state_rows(1), DataDirectory(Path(directory))
    chunk = Packer(first_schema(rows, None, batched=True)).pack_chunk(rows)

    async def write() -> None:
        settings = Settings(capacity=_ROWS, kind="prioritized")
        service = await Catalog(folder, 10**9, 10**6).create("a", settings, None, "error", None)
        for n in range(_ROWS):
            chunk.streams[:] = (n % 100 + 1) << 2
            await service.append(chunk, {"writer": n % 100 + 1, "sequence": n + 1}, None)

    asyncio.run(write())
    folder.close()


def measure() -> Figures:
    for what, write in (
        ("1M state rows, appended 50,000 at a time", _through_a_server(lambda c: filled_with_states(c, "a", _ROWS))),
        ("1M state rows, appended one at a time", _one_row_at_a_time),
        ("1M Atari steps", _through_a_server(_atari)),
    ):
        with tempfile.TemporaryDirectory() as directory:
            write(directory)
            os.sync()
            started = time.perf_counter()
            with rb.local(data_dir=directory) as client:
                if len(client.buffer("a")) != _ROWS:
                    raise RuntimeError("rows are missing")
                yield f"{what}: from launch to ready", time.perf_counter() - started, "s"
                yield f"{what}: peak memory, against steady", peak_bytes(client.pid) / resident_bytes(client.pid), "x"
