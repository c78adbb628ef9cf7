"""What the machine itself can do: a socket, and a disk, with nothing else in the way."""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.trial import data, meters, processes
from benchmarks.trial.servers import drop_from_memory

_STEP_BYTES = len(data.CAMERAS) * int(np.prod(data.CAMERA_SHAPE))
_ROW_BYTES = 2 * _STEP_BYTES  # A row's views and the next, which lie together.


def camera_learn_socket() -> float:
    with processes.bare_socket(data.CAMERA_BATCH * _ROW_BYTES) as receive:
        return meters.call_rate(receive)


def camera_learn_cold() -> float:
    rng, batch = np.random.default_rng(0), np.ones((data.CAMERA_BATCH, _ROW_BYTES), np.uint8)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        for _ in range(data.CAMERA_STEPS + 1):
            file.write(rng.bytes(_STEP_BYTES))

        def read() -> None:
            offsets = (np.sort(rng.integers(data.CAMERA_STEPS, size=len(batch))) * _STEP_BYTES).tolist()
            for offset in offsets:
                os.posix_fadvise(file.fileno(), offset, _ROW_BYTES, os.POSIX_FADV_WILLNEED)
            for row, offset in zip(batch, offsets, strict=True):
                os.preadv(file.fileno(), [row], offset)

        return meters.prepared_call_rate(read, lambda: drop_from_memory([Path(file.name)]))


WORKLOADS = {workload.__name__: workload for workload in (camera_learn_socket, camera_learn_cold)}
