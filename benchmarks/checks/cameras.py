"""A camera buffer of 20 GB on a server with 1 GB of memory. It takes 25 GB of disk, and a few minutes."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import replaybank as rb
from benchmarks.checks.rigs import Figures, filled_with_states, forked, peak_bytes, probed, rate
from benchmarks.trial import data
from benchmarks.trial.meters import resident_bytes
from benchmarks.trial.servers import block_files, drop_from_memory, hide_files, logged_server, size_of

_STEP_BYTES = len(data.CAMERAS) * int(np.prod(data.CAMERA_SHAPE))
_CAPACITY = 20 * 10**9 // _STEP_BYTES


def _steps() -> Iterator[data.Step]:
    """Noise with each step's number in a corner, so that no view repeats."""
    noise = np.random.default_rng(0).integers(256, size=(64, len(data.CAMERAS), *data.CAMERA_SHAPE), dtype=np.uint8)
    for n in range(3 * _CAPACITY + 1):
        noise[n % 64].reshape(len(data.CAMERAS), -1)[:, :8] = np.array([n]).view(np.uint8)
        if n:
            obs, next_obs = (dict(zip(data.CAMERAS, noise[at % 64], strict=True)) for at in (n - 1, n))
            yield {"obs": obs, "next_obs": next_obs, "reward": 0.0, "terminated": False}


def _learn_from_a_cold_disk(client: rb.LocalClient) -> None:
    buffer = rb.connect(client.url).buffer("cameras")
    while True:
        drop_from_memory(block_files(client))
        for _ in range(20):  # They touch a twentieth of it.
            buffer.sample(data.CAMERA_BATCH)


def _snapshot(what: str, buffer: rb.Buffer, other_call: Callable[[], object]) -> Figures:
    with probed(other_call) as waits:
        started = time.perf_counter()
        buffer.snapshot("kept")
        seconds = time.perf_counter() - started
    yield f"A snapshot of {what}", seconds, "s"
    yield "The longest call on that buffer meanwhile", max(waits) * 1e3, "ms"


def _beside_cold_reads(client: rb.LocalClient, small: rb.Buffer, how: str) -> Figures:
    drop_from_memory(block_files(client))
    sampled = client.buffer("cameras").info()["counters"]["sampled"]
    with forked(_learn_from_a_cold_disk, client), probed(lambda: small.sample(256)) as waits:
        time.sleep(10)
    batches = (client.buffer("cameras").info()["counters"]["sampled"] - sampled) / data.CAMERA_BATCH
    yield f"Batches from a cold disk, {how}", batches / 10, "batches/s"
    yield "A small buffer's `sample(256)` meanwhile, 99th percentile", np.percentile(waits, 99) * 1e3, "ms"


def measure() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        with logged_server(Path(folder), max_memory="1GB") as client:
            small, empty = filled_with_states(client, "small", 10_000), resident_bytes(client.pid)
            buffer, most_disk = client.create("cameras", capacity=_CAPACITY, kind="prioritized"), 0
            started = time.perf_counter()
            with probed(lambda: small.sample(256)) as waits, buffer.writer() as writer:
                for n, step in enumerate(_steps()):
                    writer.add(step)
                    if n % 1000 == 0:
                        most_disk = max(most_disk, size_of(Path(folder).glob("buffers/cameras.*/*")))
            yield "Filling it, and two turnovers", 3 * _CAPACITY / (time.perf_counter() - started), "steps/s"
            yield "A small buffer's `sample(256)` meanwhile, 99th percentile", np.percentile(waits, 99) * 1e3, "ms"
            yield "The most disk, against the live blocks", most_disk / buffer.info()["bytes"]["in_files"], "x"
            yield from _snapshot("20 GB, straight after that", buffer, lambda: buffer.sample(1))
            yield from _beside_cold_reads(client, small, "read by the learner")
            hide_files(client)
            yield from _beside_cold_reads(client, small, "over the socket")
            yield "The server's peak memory", peak_bytes(client.pid) / 1e6, "MB"
            yield "Its memory before the first step", empty / 1e6, "MB"
            os.kill(client.pid, signal.SIGKILL)
        drop_from_memory(Path(folder).glob("buffers/*/*"))
        started = time.perf_counter()
        with logged_server(Path(folder), max_memory="1GB") as client:
            if len(client.buffer("cameras")) != _CAPACITY:
                raise RuntimeError("rows are missing")
            yield "From launch to ready after `kill -9`, with a cold disk", time.perf_counter() - started, "s"
            yield "Restoring the snapshot", 1 / rate(lambda: client.restore("cameras", "kept")), "s"

    for what, start in (("1M state rows", logged_server), ("1M state rows that have no log", rb.local)):
        with start() as client:
            states = filled_with_states(client, "states", 10**6)
            yield from _snapshot(what, states, lambda: states.append(data.state_rows(1), stream="actor"))  # noqa: B023
