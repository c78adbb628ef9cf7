"""A million Atari steps, turned over three times."""

import itertools
import time

import replaybank as rb
from benchmarks.checks.rigs import FORK, Figures, atari_steps, forked
from benchmarks.trial.meters import resident_bytes
from benchmarks.trial.servers import logged_server

_CAPACITY = 1_000_000


def measure() -> Figures:
    longest = FORK.Value("d", 0.0)

    def probe(buffer: rb.Buffer) -> None:
        buffer.sample(1)
        while True:
            started = time.perf_counter()
            buffer.sample(1)
            longest.value = max(longest.value, time.perf_counter() - started)
            time.sleep(0.005)

    with logged_server() as client:
        buffer, levels = client.create("atari", capacity=_CAPACITY, kind="prioritized"), []
        steps = atari_steps(4 * _CAPACITY)
        with forked(probe, buffer), buffer.writer() as writer:
            for _ in range(16):
                for step in itertools.islice(steps, _CAPACITY // 4):
                    writer.add(step)
                writer.flush()
                levels.append(resident_bytes(client.pid))
    yield "Resident memory with 1M Atari steps", levels[3] / 1e6, "MB"
    yield "Its highest level over three turnovers, against that", max(levels[3:]) / levels[3], "x"
    yield "Longest request meanwhile", longest.value * 1e3, "ms"
