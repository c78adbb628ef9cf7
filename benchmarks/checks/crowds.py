"""A learner beside a thousand callers who wait, and beside a thousand who append flat out."""

import os
import resource
import statistics
import time
from functools import partial

import numpy as np

from benchmarks.checks.rigs import Figures, filled_with_states, forked, hold_connections, learner, rate
from benchmarks.trial import data
from benchmarks.trial.servers import logged_server
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema

_CROWD = 1000


def _threads(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/task"))


def measure() -> Figures:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with logged_server() as client:
        buffer, empty = filled_with_states(client, "states", 1_000_000), client.create("empty", capacity=1)
        step, ratios, threads = learner(buffer, 256), [], []
        rate(step, 4)
        wait = partial(hold_connections, client.url, "empty/sample", {"batch_size": 1}, _CROWD, repeat=False)
        for _ in range(5):
            alone, before = rate(step), _threads(client.pid)
            with forked(wait):
                while sum(line["callers"] for line in empty.info()["waiting"]) < _CROWD:
                    time.sleep(0.05)
                ratios.append(rate(step) / alone)
                threads.append(_threads(client.pid) - before)
            time.sleep(0.2)
        yield "A learner's rate beside 1,000 waiting callers, against alone", statistics.median(ratios), "x"
        yield "Threads that they add", statistics.median(threads), "threads"

        rows = data.state_rows(64)
        packed = Packer(first_schema(rows, None, batched=True)).pack_chunk(rows).to_message()
        with forked(partial(hold_connections, client.url, "states/append", {"packed": packed}, _CROWD, repeat=True)):
            time.sleep(3)
            waits, appended, first = [], buffer.info()["counters"]["appended"], time.perf_counter()
            while (started := time.perf_counter()) < first + 10:
                buffer.sample(256)
                waits.append(time.perf_counter() - started)
            appended = buffer.info()["counters"]["appended"] - appended
        yield "`sample(256)` beside 1,000 connections appending flat out: median", np.median(waits) * 1e3, "ms"
        yield "The same: 99th percentile", np.percentile(waits, 99) * 1e3, "ms"
        yield "Rows that they append meanwhile", appended / 10, "rows/s"
