"""How long importing the client and starting the server take."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

from benchmarks.checks.rigs import Figures
from benchmarks.trial.servers import logged_server


def _seconds_to_ready() -> float:
    started = time.perf_counter()
    with logged_server() as client:
        client.buffers()
        return time.perf_counter() - started


def _seconds_to_import() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import replaybank"], check=True)
    return time.perf_counter() - started


def measure() -> Figures:
    yield "Python with `import replaybank`", statistics.median(_seconds_to_import() for _ in range(5)), "s"
    yield "Server ready", statistics.median(_seconds_to_ready() for _ in range(5)), "s"
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        yield "Server ready, first start after an install", _seconds_to_ready(), "s"
