"""/metrics for Prometheus. Everything is read when it is scraped."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from replaybank.protocol.messages import Info

from ...core.tables.table import COUNTERS
from ...service.buffers.buffer_service import BufferService
from ...service.catalog import Catalog
from ..http.timings import BOUNDS, Timings

_BUFFERS_PER_TURN = 16
_WAITING_CALLS = ("append", "sample", "update")

_GAUGES: dict[str, tuple[str, Callable[[Info], float | None]]] = {
    "rows": ("Rows held.", lambda info: info["size"]),
    "capacity_rows": ("The most rows held.", lambda info: info["capacity"]),
    "drawable_rows": ("Rows or windows that a sample can draw.", lambda info: info["drawable"]),
    "unacknowledged_rows": ("A queue's rows that readers have yet to confirm.", lambda info: info["unacknowledged"]),
    "stored_bytes": ("What the rows take, in memory and in block files.", lambda info: info["bytes"]["stored"]),
    "raw_bytes": ("The rows' size as plain arrays.", lambda info: info["bytes"]["raw"]),
    "disk_bytes": ("The log and the block files.", lambda info: info["bytes"]["disk"]),
    "unsynced_bytes": ("Log lag: written, but not yet synced to the disk.", lambda info: info["bytes"]["unsynced"]),
    "ratio_balance_steps": ("Sampled steps that learners are behind samples_per_insert.", lambda info: info["balance"]),
}
_COUNTER_HELP = {
    "appended": "Rows appended.",
    "sampled": "Rows or windows sent to learners.",
    "unused": "Sampled rows or windows that never reached a learner.",
    "cuts": "Streams cut where a row did not follow from the one before.",
    "evicted": "Rows dropped to make room.",
    "updated": "Priority updates applied.",
    "stale": "Priority updates and write-backs that came after their row was gone.",
    "overwritten": "Write-backs applied.",
    "passed_over": "Rows left out for being below min_version.",
}


class _Collected(NamedTuple):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def add_metrics(api: FastAPI, catalog: Catalog, timings: Timings) -> None:
    process = ProcessCollector(registry=None)

    @api.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Sizes, counters, waits and latencies in Prometheus's text format."""
        # The pauses let learners in, however many buffers there are.
        infos, parts = [], []
        for service in list(catalog.services.values()):
            infos.append(_info(service))
            if len(infos) % _BUFFERS_PER_TURN == 0:
                await asyncio.sleep(0)
        for family in itertools.chain(_buffers(infos), _waits(infos), _server(catalog), _requests(timings)):
            parts.append(generate_latest(_Collected(family)))
            await asyncio.sleep(0)
        return Response(b"".join(parts) + generate_latest(process), media_type=CONTENT_TYPE_LATEST)


def _info(service: BufferService) -> Info:
    return service.describe() | {"episodes": service.buffer.episode_count}


def _buffers(infos: list[Info]) -> Iterator[Metric]:
    for name, (text, read) in _GAUGES.items():
        gauge = GaugeMetricFamily(f"replaybank_{name}", text, labels=["buffer"])
        for info in infos:
            if (value := read(info)) is not None:
                gauge.add_metric([info["name"]], value)
        yield gauge
    for name in COUNTERS:
        unit = "" if name == "cuts" else "_rows"
        counter = CounterMetricFamily(f"replaybank_{name}{unit}", _COUNTER_HELP[name], labels=["buffer"])
        for info in infos:
            counter.add_metric([info["name"]], info["counters"][name])
        yield counter
    episodes = CounterMetricFamily("replaybank_episodes", "Episodes that ended.", labels=["buffer"])
    for info in infos:
        episodes.add_metric([info["name"]], info["episodes"])
    yield episodes


def _waits(infos: list[Info]) -> Iterator[Metric]:
    callers = GaugeMetricFamily("replaybank_waiting_callers", "Callers who wait now.", labels=["buffer", "call"])
    longest = GaugeMetricFamily("replaybank_longest_wait_seconds", "The longest wait now.", labels=["buffer", "call"])
    for info, call in itertools.product(infos, _WAITING_CALLS):
        lines = [line for line in info["waiting"] if line["call"] == call]
        callers.add_metric([info["name"], call], sum(line["callers"] for line in lines))
        longest.add_metric([info["name"], call], max((line["seconds"] for line in lines), default=0))
    yield from (callers, longest)


def _server(catalog: Catalog) -> Iterator[Metric]:
    yield GaugeMetricFamily("replaybank_memory_reserved_bytes", "Memory promised to its holders.", catalog.budget.used)
    yield GaugeMetricFamily("replaybank_memory_limit_bytes", "The server's --max-memory.", catalog.budget.limit)
    yield GaugeMetricFamily(
        "replaybank_unreadable_buffers", "Buffers on the disk but not served.", len(catalog.unreadable)
    )


def _requests(timings: Timings) -> Iterator[Metric]:
    seconds = HistogramMetricFamily(
        "replaybank_request_seconds", "From a request's headers to its encoded reply, waits included.", labels=["route"]
    )
    bounds = [*map(str, BOUNDS), "+Inf"]
    for route, total in timings.seconds.items():
        counts = itertools.accumulate(timings.requests[route, index] for index in range(len(bounds)))
        seconds.add_metric([route], list(zip(bounds, counts, strict=True)), total)
    refusals = CounterMetricFamily("replaybank_refusals", "Requests that ended in an error.", labels=["route", "error"])
    for labels, count in timings.refusals.items():
        refusals.add_metric(labels, count)
    yield from (seconds, refusals)
