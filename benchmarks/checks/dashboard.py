"""What an open dashboard costs a learner that does nothing but sample and set priorities."""

import http.client
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from urllib.parse import urlsplit

import numpy as np

import replaybank as rb
from benchmarks.trial.servers import logged_server

BATCH_SIZE = 256
ROWS_PER_APPEND = 250_000
POLL_SECONDS = 1.0  # The page's.
POLL = ("/dashboard/buffers", "/dashboard/buffers/steps")


def measure(rows: int = 20_000_000, pairs: int = 12) -> Iterator[tuple[str, float, str]]:
    with logged_server(max_memory="4GB") as client:
        buffer = client.create("steps", capacity=rows, kind="prioritized", durable=False)
        rng = np.random.default_rng(0)
        chunk = {"obs": rng.random((ROWS_PER_APPEND, 4), np.float32)}
        for _ in range(0, rows, ROWS_PER_APPEND):
            buffer.append(chunk, priorities=rng.lognormal(size=ROWS_PER_APPEND))
        _learn(buffer)
        rates: dict[bool, list[float]] = {False: [], True: []}
        polls: list[float] = []
        for pair in range(pairs):
            for watched in (False, True) if pair % 2 else (True, False):  # So that drift favours neither.
                with _page_open(client.url, polls) if watched else nullcontext():
                    rates[watched].append(_learn(buffer))
    costs = [100 * (1 - watched / alone) for alone, watched in zip(rates[False], rates[True], strict=True)]
    yield f"learner on {rows:,} rows, no dashboard", statistics.median(rates[False]), "batches/s"
    yield f"learner on {rows:,} rows, dashboard polling", statistics.median(rates[True]), "batches/s"
    yield "cost of the dashboard to the learner", statistics.median(costs), "%"
    yield "one poll, as the page waits for it", 1000 * statistics.median(polls), "ms"


def _learn(buffer: rb.Buffer) -> float:
    priorities = np.random.default_rng(1).lognormal(size=BATCH_SIZE)
    batches, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 2 * POLL_SECONDS:
        buffer.update_priorities(buffer.sample(BATCH_SIZE).ids, priorities)
        batches += 1
    return batches / seconds


@contextmanager
def _page_open(url: str, polls: list[float]) -> Iterator[None]:
    """Sends the page's requests, without a browser to compete for the cores. Adds each poll's seconds to `polls`."""
    closed = threading.Event()

    def poll() -> None:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
            while not closed.is_set():
                started = time.perf_counter()
                for path in POLL:
                    connection.request("GET", path, headers={"accept": "application/msgpack"})
                    response = connection.getresponse()
                    response.read()
                    if response.status != 200:
                        raise RuntimeError(f"{path} gave status {response.status}")
                polls.append(time.perf_counter() - started)
                closed.wait(POLL_SECONDS)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        closed.set()
        thread.join()
