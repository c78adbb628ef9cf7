"""Costs that must not grow with the rows, the writers or the streams that a buffer has seen."""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

import httpx
import numpy as np

import replaybank as rb
from benchmarks.checks.rigs import Figures, forked, learner, peak_bytes, rates_in_turn
from benchmarks.trial import data
from benchmarks.trial.servers import logged_server

_VERSIONS = 100
_WINDOW_ROWS = 1_000_000


def _with_versions(client: rb.Client, rows: int, **settings: object) -> rb.Buffer:
    buffer = client.create("a", capacity=rows, kind="prioritized", if_exists="replace", roles={"obs": None}, **settings)
    step = data.state_rows(rows // _VERSIONS)
    for version in range(_VERSIONS):
        buffer.append(step | {"version": np.full(rows // _VERSIONS, version)}, stream="actor")
    return buffer


def _in_turn(*learners: Callable[[], None]) -> Callable[[], None]:
    def step() -> None:
        for each in learners:
            each()

    return step


def _wait_for_a_future_version(url: str) -> None:
    buffer = rb.connect(url).buffer("a")
    while True:
        with suppress(rb.Timeout):
            buffer.sample(256, min_version=_VERSIONS, timeout=0.1)


def _bounds(client: rb.Client, rows: int) -> Figures:
    buffer, size = _with_versions(client, rows), f"{rows // 10**6}M rows"
    one, same, other = (learner(buffer, 256, min_version=bound) for bound in (20, 20, 80))
    alike, unlike, alone = rates_in_turn(_in_turn(one, same), _in_turn(one, other), one)
    yield f"`batches(256, min_version=)` from {size}", alone, "batches/s"
    yield f"{size}: cost of two learners with different bounds, against one bound", alike / unlike, "x"
    with forked(_wait_for_a_future_version, client.url):
        (beside,) = rates_in_turn(one)
    yield f"{size}: cost of a learner beside one that waits for a future version", alone / beside, "x"


def _windows(length: int) -> Figures:
    """With a bound in use, so that the versions are indexed."""
    with tempfile.TemporaryDirectory() as directory:
        with rb.local(data_dir=directory) as client:
            idle = peak_bytes(client.pid)
            buffer = _with_versions(client, _WINDOW_ROWS, sequences=rb.Sequences(length, episodes="across"))
            buffer.sample(1, min_version=50)
            stored, serving = buffer.info()["bytes"]["stored"], peak_bytes(client.pid) - idle
            os.kill(client.pid, signal.SIGKILL)
        with rb.local(data_dir=directory) as client:
            client.buffer("a").sample(1, min_version=50)
            peak = max(serving, peak_bytes(client.pid) - idle)
    yield (
        f"Windows of {length:,} with versions: peak memory, restart included, against stored bytes",
        peak / stored,
        "x",
    )


def _clears(client: rb.Client) -> Figures:
    buffer = client.create("a", capacity=1000, if_exists="replace")

    def milliseconds() -> float:
        buffer.append({"x": [1]})
        started = time.perf_counter()
        buffer.clear()
        return 1000 * (time.perf_counter() - started)

    yield "`clear` after one writer", statistics.median(milliseconds() for _ in range(200)), "ms"
    with httpx.Client(base_url=client.url, trust_env=False) as http:
        for writer in range(1, 50_001):
            message = {"rows": {"x": [1]}, "stream": str(writer), "writer": writer, "sequence": 1}
            http.post("/v1/buffers/a/append", json=message).raise_for_status()
    yield "`clear` after 50,000 writers", statistics.median(milliseconds() for _ in range(200)), "ms"


def _streams(client: rb.Client) -> Figures:
    client.create("a", capacity=1_000_000, if_exists="replace")
    rows, durations = {"terminated": [True] * 1000}, []
    with httpx.Client(base_url=client.url, trust_env=False) as http:
        for first in range(0, 1_000_000, 1000):
            message = {"rows": rows, "stream": [str(name) for name in range(first, first + 1000)]}
            durations.append(http.post("/v1/buffers/a/append", json=message).raise_for_status().elapsed)
    yield "1M streams, 1,000 new ones in each append: the longest append", 1000 * max(durations).total_seconds(), "ms"


def measure() -> Figures:
    with logged_server() as client:
        yield from _bounds(client, 1_000_000)
        yield from _bounds(client, 10_000_000)
        yield from _clears(client)
        yield from _streams(client)
    yield from _windows(64)
    yield from _windows(1024)
