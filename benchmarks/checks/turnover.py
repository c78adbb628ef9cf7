"""A million Atari steps, turned over three times."""

import itertools

import numpy as np

from benchmarks.checks.rigs import Figures, atari_steps, probed
from benchmarks.trial.meters import resident_bytes
from benchmarks.trial.servers import block_files, logged_server, size_of

_CAPACITY = 1_000_000


def measure() -> Figures:
    with logged_server() as client:
        buffer, levels = client.create("atari", capacity=_CAPACITY, kind="prioritized"), []
        steps = atari_steps(4 * _CAPACITY)
        buffer.append({name: np.asarray(value)[None] for name, value in next(atari_steps(1)).items()})
        with probed(lambda: buffer.sample(1)) as waits, buffer.writer() as writer:
            for _ in range(16):
                for step in itertools.islice(steps, _CAPACITY // 4):
                    writer.add(step)
                writer.flush()
                levels.append(resident_bytes(client.pid) + size_of(block_files(client)))
    yield "Memory and block files with 1M Atari steps", levels[3] / 1e6, "MB"
    yield "Its highest level over three turnovers, against that", max(levels[3:]) / levels[3], "x"
    yield "Longest request meanwhile", max(waits) * 1e3, "ms"
