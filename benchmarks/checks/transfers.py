"""Large batches and parameters, beside a bare loopback socket."""

import statistics
import time

import numpy as np

from benchmarks.checks.rigs import Figures, rate, rates_in_turn
from benchmarks.trial.processes import bare_socket
from benchmarks.trial.servers import logged_server

_IMAGE = (128, 128, 3)


def _busy(seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def measure() -> Figures:
    with logged_server() as client:
        buffer, rng = client.create("images", capacity=10_000), np.random.default_rng(0)
        for _ in range(10):
            buffer.append({"image": rng.integers(256, size=(1000, *_IMAGE), dtype=np.uint8)})
        time.sleep(3)  # The disk is still taking them.
        with bare_socket(512 * int(np.prod(_IMAGE))) as receive, buffer.batches(512) as batches:
            ours, bare = rates_in_turn(batches.__next__, receive, seconds=0.6, rounds=5)
        yield "25 MB batches of incompressible images", ours, "batches/s"
        yield "The same, against a bare socket", ours / bare, "x"
        for kind, step in (("sleeps", time.sleep), ("holds the GIL", _busy)):
            waits = []
            with buffer.batches(204) as batches:
                for _ in range(45):
                    started = time.perf_counter()
                    batch = next(batches)  # noqa: F841 (a learner holds it)
                    waits.append(time.perf_counter() - started)
                    step(0.05)
            yield f"Mean wait for a 10 MB batch, when a 50 ms step {kind}", statistics.mean(waits[5:]) * 1e3, "ms"

        version = client.publish("policy", {str(n): rng.random(250_000, np.float32) for n in range(100)})
        time.sleep(1)
        with bare_socket(10**8) as receive:
            ours, bare = rates_in_turn(lambda: client.fetch("policy"), receive, rounds=5)
        yield "Fetching 100 MB of parameters, against a bare socket", ours / bare, "x"
        yield "An unchanged `fetch`", 1e6 / rate(lambda: client.fetch("policy", newer_than=version)), "µs"
