"""A catalog in the test's own process, for checks that need thousands of recoveries."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np

import replaybank as rb
from checks import film, noise
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.rows.replies import decode_rows
from replaybank.protocol.rows.stream_keys import CUT, RESET
from replaybank.protocol.rows.write_back import pack_write_back
from replaybank.protocol.schema.roles import first_schema
from replaybank_server.core.receipts import RequestId
from replaybank_server.core.settings import Settings
from replaybank_server.core.stats.episodes import describe_episodes
from replaybank_server.core.tables.table import SampleRequest
from replaybank_server.persistence.files.directory import DataDirectory
from replaybank_server.service.buffers.block_replies import load_blocks
from replaybank_server.service.buffers.deliveries import Turn
from replaybank_server.service.catalog import Catalog
from replaybank_server.service.waiters import Caller

FRAMES = np.concatenate([film(40, (32, 32)), noise(10, (32, 32))])
CALLER = Caller(lambda: asyncio.sleep(1), lambda size: None, timeout=0)
SETTINGS = [
    {"capacity": 27},
    {"capacity": 50, "kind": "prioritized", "samples_per_insert": 2, "slack": 1e9},
    {"capacity": 30, "kind": "prioritized", "sequences": {"length": 4, "stride": 2}},
    {"capacity": 200, "max_bytes": 9000},
    {"capacity": 20, "kind": "queue", "min_size": 1},
]


class OpenCatalog:
    def __init__(self, path):
        self.data = DataDirectory(path)
        self.catalog = Catalog(self.data, 10**8, 10**8)

    def __enter__(self):
        return self.catalog

    def __exit__(self, *exception):
        for service in self.catalog.services.values():
            service.journal.log.close()
        self.data.close()


def in_one_thread(monkeypatch):
    """With small files, and with no clock, so that a seed alone decides how changes and disk work interleave."""

    async def in_a_later_turn(function, *arguments, **options):
        await asyncio.sleep(0)
        result = function(*arguments, **options)
        await asyncio.sleep(0)
        return result

    clock = SimpleNamespace(monotonic=itertools.count(step=0.1).__next__)
    monkeypatch.setattr("asyncio.to_thread", in_a_later_turn)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for name, value in {
        "maintenance.time": clock,
        "compaction.time": clock,
        "compaction._SLICE_BYTES": 1000,
        "journal.SEGMENT_BYTES": 5000,
        "files.blocks.FILE_BYTES": 1000,
    }.items():
        monkeypatch.setattr(f"replaybank_server.persistence.{name}", value)


def random_rows(rng, count):
    return {
        "frame": FRAMES[rng.integers(len(FRAMES), size=count)],
        "text": [rng.bytes(size) for size in rng.integers(0, 200, count)],
        "reward": rng.integers(5, size=count),
        "terminated": rng.random(count) < 0.15,
        "version": rng.integers(3, size=count),
    }


SCHEMA = first_schema(random_rows(np.random.default_rng(0), 5), None, batched=True)


def chunk_of(rows):
    return Packer(first_schema(rows, None, batched=True)).pack_chunk(rows)


def batch_of(rows):
    return rb.Batch(decode_rows(rows), None)


def request_for(batch_size, **options):
    return SampleRequest(batch_size, options, 2**30)


async def create(catalog, settings):
    return await catalog.create("a", Settings(**settings), None, "resume", None)


async def append(service, chunk):
    return await service.append(chunk, {}, CALLER)


async def sample(service, batch_size, turn=(0, 0), **options):
    return batch_of(await service.sample(request_for(batch_size, **options), CALLER, Turn(*turn)))


async def act(service, rng):
    """One random change."""
    with suppress(rb.Timeout):
        await _act(service, rng)


async def _act(service, rng):
    buffer, table, settings, action = service.buffer, service.table, service.buffer.settings, rng.random()
    end = buffer.counters["appended"]
    ids = rng.integers(end - buffer.size - 2, end + 1, 3) + buffer.base
    bound = [None, 1, 2][rng.integers(3)]
    if action < 0.6 or table is None:
        chunk = Packer(SCHEMA).pack_chunk(random_rows(rng, rng.integers(1, 12)))
        chunk.streams[:] = rng.integers(bool(settings.sequences), 4, len(chunk)) << 2
        chunk.streams[:] |= (chunk.streams > 0) * rng.choice([0, CUT, RESET], len(chunk), p=[0.9, 0.05, 0.05])
        if settings.has_priorities:
            chunk.priorities[:] = rng.choice([np.nan, 0.5, 3.0], len(chunk))
        await service.append(chunk, {"writer": int(rng.integers(3)), "sequence": end + 1}, CALLER)
    elif action < 0.62:
        service.clear(RequestId())
    elif action < 0.66 and settings.sequences:
        service.end_streams(rng.integers(1, 4, 1))
    elif settings.kind == "queue":
        learner = int(rng.integers(4))
        if action < 0.66 and learner in table.leases:
            service.acknowledge_revocably(learner, table.leases[learner].sequence)
        elif action < 0.72:
            service._acknowledge(learner, [0, 2**40][rng.integers(2)], "closing")
        else:
            turn = learner, (buffer.counters["sampled"] + 1) * bool(learner)
            await sample(service, int(rng.integers(1, 9)), turn, min_version=bound)
    elif action < 0.8:
        rows = random_rows(rng, 3)
        names = ("frame", "text", "reward") if rng.random() < 0.5 else ("frame", "text")
        await service.overwrite(*pack_write_back(SCHEMA, ids, {name: rows[name] for name in names}), CALLER)
    else:
        if settings.has_priorities:
            service.update_priorities(ids, rng.random(3) * 9, None)
        await sample(service, 1, min_version=bound)


def loaded(service, rows):
    """Also from inside a coroutine."""
    if rows["blocks"]:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, load_blocks(rows, service.journal.log, "a", CALLER)).result()
    return batch_of(rows)


def contents(service):
    """Everything that a caller could find out."""
    buffer, table = service.buffer, service.table
    if table is None:
        return None
    rows, info = buffer.read(buffer.numbers_at(slice(None)), 2**30), buffer.describe()
    found = {
        "rows": loaded(service, rows).data,
        "ids": rows["per_row"]["ids"],
        "priorities": rows["per_row"]["priorities"],
        "neighbours": [buffer.nearest_row(row_id) for row_id in rows["per_row"]["ids"].tolist()],
        "episodes": describe_episodes(table, ()),
        "info": {key: value for key, value in info.items() if key not in ("bytes", "blocks")},
        "receipts": sorted(buffer.receipts.state().tolist()),
    }
    if info["kind"] != "queue":
        return found | {"masses": table.weights.masses_of(table.store.slots_of(table.store.head, table.store.end))}
    leases = {
        learner: (lease.sequence, lease.is_revocable, loaded(service, table.read_lease(lease, 2**30)).data)
        for learner, lease in table.leases.items()
    }
    return found | {"leases": leases}
