"""The server's own memory under --max-memory 500MB, and what large values cost on their way to and from the disk."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import replaybank as rb
from benchmarks.checks.rigs import Figures, peak_bytes
from benchmarks.trial import data
from benchmarks.trial.meters import resident_bytes
from benchmarks.trial.servers import hide_files, logged_server

_rng = np.random.default_rng(0)


def _views(count: int) -> np.ndarray:
    return _rng.integers(256, size=(count, *data.CAMERA_SHAPE), dtype=np.uint8)


def _bounded_ring(client: rb.LocalClient) -> None:
    """Its ring alone would fill max_bytes, and the rows that fit beside their blocks go round all of it."""
    buffer = client.create("a", capacity=10**8, kind="prioritized", max_bytes="490MB")
    for first in range(0, 1_500_000, 10_000):
        tags = [b"%0400d" % n for n in range(first, first + 10_000)]
        buffer.append({"x": np.ones((10_000, 200), np.float32), "tag": tags})


def _drained_queue(client: rb.LocalClient) -> None:
    queue = client.create("a", capacity=10**5, kind="queue")
    for _ in range(100):
        queue.append({"tokens": [_rng.integers(10**5, size=size) for size in _rng.integers(200, 4000, 256)]})
    while len(queue):
        queue.sample(256)


def _huge_sample(client: rb.LocalClient) -> None:
    hide_files(client)
    buffer = client.create("a", capacity=1000)
    for _ in range(10):
        buffer.append({"view": _views(100)})
    buffer.sample(42_000)


def _written_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().split("\nwrite_bytes:")[1].split()[0])


def _write_backs(steps_per_second: float) -> Figures:
    """As DreamerV3's: 16 windows of 64 steps, with 13 kB of latents for each."""
    with logged_server() as client:
        buffer = client.create("a", capacity=50_000)
        ids = np.concatenate([buffer.append({"latent": _rng.random((5000, 3200), np.float32)}) for _ in range(10)])
        latents, waits = _rng.random((16, 64, 3200), np.float32), []
        time.sleep(2)
        before, started = _written_bytes(client.pid), time.perf_counter()
        while (now := time.perf_counter()) < started + 20:
            latents[..., 0] += 1
            buffer.update(ids[_rng.integers(len(ids) - 64, size=(16, 1)) + np.arange(64)], {"latent": latents})
            waits.append(time.perf_counter() - now)
            time.sleep(max(now + 1 / steps_per_second - time.perf_counter(), 0))
        written, size = _written_bytes(client.pid) - before, buffer.info()["bytes"]
    yield f"Writing back 13 MB of latents {len(waits) / 20:.0f} times a second: median", np.median(waits) * 1e3, "ms"
    yield "The longest of those calls", max(waits) * 1e3, "ms"
    yield "Bytes for the disk, against those written back", written / (len(waits) * latents.nbytes), "x"
    yield "The disk in use afterwards, against the live blocks", size["disk"] / size["in_files"], "x"


def measure() -> Figures:
    cases: dict[str, Callable[[rb.LocalClient], None]] = {
        "a ring with `max_bytes` of 490 MB": _bounded_ring,
        "a queue of 430 MB of tokens, filled and drained": _drained_queue,
        "a sample of 2 GB over the socket": _huge_sample,
    }
    for what, run in cases.items():
        with logged_server(max_memory="500MB") as client:
            before = resident_bytes(client.pid)
            run(client)
            yield f"Growth to the peak, with {what}", (peak_bytes(client.pid) - before) / 1e6, "MB"
    yield from _write_backs(10)

    with logged_server() as client, tempfile.TemporaryDirectory() as folder:
        buffer = client.create("a", capacity=10_000)
        for _ in range(10):
            views = _views(501)
            buffer.append({"obs": views[:-1], "next_obs": views[1:]})
        started = time.perf_counter()
        buffer.export(path := Path(folder, "a.npz"))
        yield "Exporting noisy frames", path.stat().st_size / 1e6 / (time.perf_counter() - started), "MB/s"
