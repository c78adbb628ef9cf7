"""One, two and four shards under the same actors and learners. It takes 14 cores to let four run at full speed."""

import contextlib
import os
import time
from pathlib import Path

import replaybank as rb
from benchmarks.checks.rigs import Figures, forked, learner, rate
from benchmarks.trial import data
from benchmarks.trial.servers import logged_server

_WORKERS = max(len(os.sched_getaffinity(0)) - 5, 2)
_SECONDS = 3


def _append(buffer: rb.Buffer) -> None:
    rows = data.state_rows(64)
    while True:
        buffer.append(rows)


def _write(buffer: rb.Buffer) -> None:
    step, writer = data.state_rows(64), buffer.writer(num_envs=64, autoreset="same_step")
    while True:
        writer.add(step)


def _learn(buffer: rb.Buffer, batch_size: int) -> None:
    step = learner(buffer, batch_size)
    while True:
        step()


def _processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _throughput(buffer: rb.Buffer, pids: list[int], roles: list[tuple]) -> tuple[float, float]:
    """Rows a second in and out together, and the servers' processor time for each row."""

    def reading() -> tuple[float, int, float]:
        counters = buffer.info()["counters"]
        return time.perf_counter(), counters["appended"] + counters["sampled"], sum(map(_processor_seconds, pids))

    with contextlib.ExitStack() as stack:
        for role, *arguments in roles:
            stack.enter_context(forked(role, buffer, *arguments))
        time.sleep(1)
        before = reading()
        time.sleep(_SECONDS)
        seconds, rows, processor = (late - early for early, late in zip(before, reading(), strict=True))
    return rows / seconds, processor / rows


def measure() -> Figures:
    actors = _WORKERS * 2 // 3
    loads = {
        f"{actors} actors appending 64 rows, {_WORKERS - actors} learners of 256": [(_append,)] * actors
        + [(_learn, 256)] * (_WORKERS - actors),
        f"{_WORKERS} actors appending 64 rows": [(_append,)] * _WORKERS,
        f"{_WORKERS} writers of 64 environments": [(_write,)] * _WORKERS,
        f"{_WORKERS} learners of 256": [(_learn, 256)] * _WORKERS,
        f"{_WORKERS} learners of 4,096": [(_learn, 4096)] * _WORKERS,
    }
    single = {}
    for count in (1, 2, 4):
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(logged_server()) for _ in range(count)]
            buffer = rb.connect([server.url for server in servers]).create("a", capacity=1_000_000, kind="prioritized")
            for shard in buffer.shards:
                shard.append(data.state_rows(1_000_000 // count))
            for load, roles in loads.items():
                rows, cost = _throughput(buffer, [server.pid for server in servers], roles)
                against = f"{rows / single.setdefault(load, rows):.2f}x one shard; {cost * 1e9:.0f} ns of server a row"
                yield f"{count} shard{'s' * (count > 1)}, {load}", rows, f"rows/s ({against})"
            step, started = learner(buffer, 256), time.process_time()
            batches = rate(step, 1)
            yield (
                f"{count}: a learner's own processor time",
                (time.process_time() - started) / batches * 1e6,
                "µs a batch",
            )
