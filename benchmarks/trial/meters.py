"""The clocks and the memory gauge, the same for every contestant."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.trial.data import Step

SECONDS = 2.0
_WARM_UP_CALLS = 5

# Stores the steps, and returns only when the store has acknowledged all of them.
Write = Callable[[Iterable[Step]], None]


def call_rate(call: Callable[[], object]) -> float:
    """Calls per second, after a warm-up."""
    for _ in range(_WARM_UP_CALLS):
        call()
    return cold_call_rate(call)


def cold_call_rate(call: Callable[[], object]) -> float:
    """Calls per second, from the first one on."""
    calls, started = 0, time.perf_counter()
    for _ in _ticks(SECONDS):
        call()
        calls += 1
    return calls / (time.perf_counter() - started)


def prepared_call_rate(call: Callable[[], object], prepare: Callable[[], object]) -> float:
    """Calls per second, each after a preparation that is not timed."""
    times = []
    for _ in _ticks(2 * SECONDS):
        prepare()
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1 / statistics.median(times)


def single_pass_rate(write: Write, steps: Sequence[Step]) -> float:
    """Steps per second when each is written once, for data that a store could recognise the second time."""
    started = time.perf_counter()
    write(steps)
    return len(steps) / (time.perf_counter() - started)


def sustained_rate(write: Write, steps: Sequence[Step]) -> float:
    """Steps per second when they are written over and over."""
    repeated = Repeated(steps, SECONDS)
    started = time.perf_counter()
    write(repeated)
    return repeated.count / (time.perf_counter() - started)


class Repeated:
    """Whole passes over `steps` until the time is up, so that the clock is not read at every step."""

    def __init__(self, steps: Sequence[Step], seconds: float) -> None:
        self._steps = steps
        self._seconds = seconds
        self.count = 0

    def __iter__(self) -> Iterator[Step]:
        return itertools.chain.from_iterable(self._passes())

    def _passes(self) -> Iterator[Sequence[Step]]:
        for _ in _ticks(self._seconds):
            self.count += len(self._steps)
            yield self._steps


def bytes_per_step(server_pid: int, write: Write, steps: Sequence[Step]) -> float:
    """How much the server's resident memory grows during `write`."""
    before = resident_bytes(server_pid)
    write(steps)
    return (resident_bytes(server_pid) - before) / len(steps)


def resident_bytes(pid: int) -> int:
    _, resident_pages, *_ = Path("/proc", str(pid), "statm").read_text().split()
    return int(resident_pages) * os.sysconf("SC_PAGE_SIZE")


def _ticks(seconds: float) -> Iterator[None]:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        yield
