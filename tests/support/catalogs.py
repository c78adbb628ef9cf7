"""A catalog in the test's own process, for checks that need thousands of recoveries."""

import numpy as np

import replaybank as rb
from checks import film
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.rows.stream_keys import CUT, RESET
from replaybank.protocol.rows.write_back import pack_write_back
from replaybank.protocol.schema.roles import first_schema
from replaybank_server.core.buffer import SampleRequest
from replaybank_server.core.deliveries import Turn
from replaybank_server.core.settings import Settings
from replaybank_server.core.stats.episodes import describe_episodes
from replaybank_server.persistence.directory import DataDirectory
from replaybank_server.service.catalog import Catalog
from replaybank_server.service.waiters import Caller

FRAMES = film(40, (32, 32))
CALLER = Caller(None, lambda size: None, timeout=0)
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


def create(catalog, settings):
    return catalog.create("a", Settings(**settings), None, "resume", None)


async def act(service, rng):
    """One random change."""
    buffer, action = service.buffer, rng.random()
    ids = rng.integers(buffer.head - 2, buffer.end + 1, 3) + buffer.base
    if action < 0.6 or buffer.store is None:
        if buffer.why_not_append() is None:
            chunk = Packer(SCHEMA).pack_chunk(random_rows(rng, rng.integers(1, 12)))
            chunk.streams[:] = rng.integers(bool(buffer.settings.sequences), 4, len(chunk)) << 2
            chunk.streams[:] |= (chunk.streams > 0) * rng.choice([0, CUT, RESET], len(chunk), p=[0.9, 0.05, 0.05])
            if buffer.settings.kind == "prioritized":
                chunk.priorities[:] = rng.choice([np.nan, 0.5, 3.0], len(chunk))
            await service.append(chunk, int(rng.integers(3)), buffer.end + 1, CALLER)
    elif action < 0.62:
        service.clear()
    elif action < 0.66 and buffer.settings.sequences:
        service.end_streams(rng.integers(1, 4, 1) << 2)
    elif buffer.queue:
        reader, wanted = int(rng.integers(3)), SampleRequest(int(rng.integers(1, 9)), min_version=rng.choice([None, 1]))
        if action < 0.66 and reader in buffer.queue.leases:
            service.acknowledge_revocably(reader, buffer.queue.leases[reader].sequence)
        elif action < 0.72:
            service._acknowledge(reader, rng.choice([0, 2**40]), closing=True)
        elif buffer.why_not_sample(wanted) is None:
            await service.sample(wanted, CALLER, Turn(reader, (buffer.counters["sampled"] + 1) * bool(reader)))
    elif action < 0.8:
        rows = random_rows(rng, 3)
        names = ("frame", "text", "reward") if rng.random() < 0.5 else ("frame", "text")
        await service.overwrite(*pack_write_back(SCHEMA, ids, {name: rows[name] for name in names}), CALLER)
    elif buffer.settings.kind == "prioritized":
        service.update_priorities(ids, rng.random(3) * 9)
        if buffer.why_not_sample(SampleRequest(1)) is None:
            buffer.sample(SampleRequest(1), 1)


def contents(buffer):
    """Everything that a caller could find out."""
    store = buffer.store
    if store is None:
        return None
    slots = store.slots_of(store.head, store.end)
    links = store.streams.links[slots]
    queue = buffer.queue
    return {
        "rows": rb.Batch(reply := buffer.at(slice(None), 2**30, details=True), None).data,
        "ids": reply["ids"],
        "priorities": reply["priorities"],
        "masses": store.priorities.tree.masses[slots] if store.priorities else None,
        "links": (links["next"], np.where(links["previous"] <= np.arange(len(slots)), links["previous"], 0)),
        "episodes": describe_episodes(store, ()),
        "counts": (store.drawable, store.max_priority, buffer.limiter.balance, buffer.counters["appended"]),
        "receipts": sorted(buffer.receipts.state()[..., :4].tolist()),
        "revocable": {reader: lease.sequence for reader, lease in queue.revocable.items()} if queue else None,
        "unfinished": [rb.Batch(part, None).data for part in queue.unfinished] if queue else None,
    }
