"""Mutated requests and files against the server's code, in this process.

    python tests/support/fuzz.py wire|log [--seconds 600]

Any exception, 5xx or stall is a failure. From the command line it runs with checked bounds and 6 GB of address space.
"""

import argparse
import asyncio
import copy
import faulthandler
import gc
import itertools
import json
import logging
import os
import random
import reprlib
import resource
import shutil
import tempfile
import time
from pathlib import Path

if __name__ == "__main__":
    os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(Path(__file__).parents[2] / ".pytest_cache/numba")}

import msgpack
import numpy as np

from catalogs import SCHEMA, SETTINGS, OpenCatalog, act, create, random_rows
from replaybank.protocol import wire
from replaybank.protocol.rows.packer import Packer
from replaybank_server.api.app import App
from replaybank_server.persistence import journal
from replaybank_server.persistence.files import records

ODD = [None, True, -1, 0, 1, 7, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e308, float("nan"), "", "a.b", "str", "\0"]
ODD += [
    b"",
    b"\xff" * 24,
    [],
    {},
    [[]],
    [None],
    [2**20, 0],
    "float16",
    "reward",
    {"dtype": "bool", "shape": [], "data": 1},
]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 8, 64])
        data[at : at + size] = rng.choice(
            [rng.randbytes(size), bytes(size), b"\xff" * size, b"", data[at : at + size] * 2]
        )
    return bytes(data)


def mutate_value(node, rng):
    if isinstance(node, dict | list) and node and rng.random() < 0.85:
        node = copy.copy(node)
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if rng.random() < 0.1:
            del node[key]
        else:
            node[key] = mutate_value(node[key], rng)
        return node
    if isinstance(node, np.ndarray) and node.size and rng.random() < 0.8:
        changed = node.copy()
        changed.reshape(-1).view(np.uint8)[rng.randrange(node.nbytes)] = rng.choice([0, 1, 128, 255])
        return rng.choice([changed, changed, changed, node[:-1], node[None], node.astype(np.float16)])
    return mutate_bytes(node, rng) if isinstance(node, bytes) and rng.random() < 0.8 else rng.choice(ODD)


def requests(catalog, name, generator):
    """Sound requests, for the mutations to start from."""
    buffer = catalog.services[name].buffer if name in catalog.services else None
    ids = np.arange(3) + (buffer.describe()["first_id"] if buffer else 0)
    rows, path = random_rows(generator, 3), f"/v1/buffers/{name}"
    chunk = Packer(SCHEMA).pack_chunk(rows)
    chunk.streams[:] = 4
    update = {"ids": ids, "priorities": np.ones(3)}
    settings = SETTINGS[int(name)] | {"if_exists": "replace", "roles": {"next": ["frame"]}, "seed": None}
    on_snapshots = [
        ("POST", f"{path}/snapshot", {"label": "s", "replace": True, "nonce": None}),
        ("POST", f"{path}/snapshot", {"label": "t", "taken_as": "s"}),
        ("POST", f"{path}/restore", {"label": "s", "into": None, "check_only": False}),
        ("POST", f"{path}/drop_snapshot", {"label": "t"}),
    ]
    return [
        ("PUT", path, settings | {"schema": SCHEMA.describe() if generator.random() < 0.5 else None}),
        *[("POST", f"{path}/append", {"packed": chunk.to_message(), "writer": 0, "sequence": 0})] * 4,
        *[("POST", f"{path}/append", {"rows": rows, "stream": ["a", "b", "a"], "cut": [0, 1, 0], "priorities": None})]
        * 3,
        ("POST", f"{path}/sample", {"batch_size": 2, "n_step": 2, "gamma": 0.5, "min_version": 1}),
        ("POST", f"{path}/sample", {"batch_size": 2, "update": update}),
        ("POST", f"{path}/share", {"batch_size": 2, "count": 1, "max_priority": 1, "generation": None}),
        ("PUT", path, SETTINGS[int(name)] | {"if_exists": "resume", "capacity": 40, "roles": {"reward": "version"}}),
        ("POST", f"{path}/sample", {"batch_size": 2, "reader": 1, "sequence": int(generator.integers(1, 9))}),
        ("POST", f"{path}/sample", {"batch_size": 1}),
        ("POST", f"{path}/acknowledge", {"reader": 1, "sequence": 1}),
        ("POST", f"{path}/priorities", update),
        ("POST", f"{path}/update", {"ids": ids, "rows": {"text": rows["text"], "frame": rows["frame"]}}),
        ("POST", f"{path}/update", {"ids": ids, "packed": chunk.to_message()}),
        ("POST", f"{path}/get", {"ids": ids, "details": True}),
        ("POST", f"{path}/at", {"slice": [0, None, 1]}),
        ("POST", f"{path}/at", {"positions": [0, -1]}),
        *(on_snapshots if generator.random() < 0.1 else []),  # They wait for the disk.
        ("PUT", f"/v1/parameters/{name}", {"tree": {"w": [ids, {"$": "tuple", "items": [1]}]}, "version": 0}),
        ("GET", f"/v1/parameters/{name}", {}),
        ("GET", path, {}),
    ]


def typed(array):
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def listed(value):
    return value.hex() if isinstance(value, bytes) else value.tolist()


ENCODERS = {
    wire.MEDIA_TYPE: lambda message: b"".join(wire.encode(message)),
    "application/msgpack": lambda message: msgpack.packb(message, default=typed),
    "application/json": lambda message: json.dumps(message, default=listed).encode(),
}


async def call(app, method, path, media_type, body):
    events, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return events.pop() if events else {"type": "http.disconnect"}  # Whoever would wait hangs up.

    async def send(event):
        sent.append(event)

    headers = {b"host": b"localhost", b"content-type": media_type.encode(), b"content-length": b"%d" % len(body)}
    scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": list(headers.items())}
    await app(scope, receive, send)
    status = sent[0]["status"]
    assert status < 500 or b"hung up" in sent[1]["body"], sent[1]["body"]
    return status


async def fuzz_wire(directory, rounds, seed):
    rng, generator, statuses = random.Random(seed), np.random.default_rng(seed), []
    for batch in iter(lambda: list(itertools.islice(rounds, 2000)), []):
        with OpenCatalog(directory / "data") as catalog:
            assert not catalog.unreadable, catalog.unreadable  # Whatever was accepted must be recoverable.
            app = App(catalog, "")
            for _ in batch:
                method, path, message = rng.choice(requests(catalog, str(rng.randrange(len(SETTINGS))), generator))
                media_type = rng.choice([wire.MEDIA_TYPE, *ENCODERS])
                if media_type == "application/msgpack":
                    message = msgpack.unpackb(ENCODERS[media_type](message))
                for _ in range(rng.choice([0, 0, 1, 1, 2])):
                    message = mutate_value(message, rng)
                body = ENCODERS[media_type](message)
                body = mutate_bytes(body, rng) if rng.random() < 0.2 else body
                try:
                    statuses.append(await call(app, method, path, media_type, body))
                except BaseException as error:
                    error.add_note(f"{method} {path} {media_type} {reprlib.repr(message)}")
                    raise
            catalog.tick()
            await catalog.save()
        del catalog, app
        gc.collect()
    return {"accepted": statuses.count(200), "refused": len(statuses) - statuses.count(200)}


def mutate_records(path, rng):
    """Keeps the checksums sound, so that the mutation gets past them."""
    found = [
        [kind, lot.data[start : start + size].tobytes()]
        for lot in records.read_records(path)
        for kind, start, size in zip(lot.kinds, lot.starts, lot.sizes, strict=True)
    ]
    chosen, how = rng.choice(found), rng.random()
    if how < 0.2:
        found.remove(chosen)
    elif how < 0.4:
        found.insert(rng.randrange(len(found)), chosen)
    elif how < 0.5:
        chosen[0] = rng.randrange(len(records.Kind) + 1)
    elif how < 0.8 or chosen[0] in (records.Kind.APPEND, records.Kind.WRITTEN, records.Kind.SYNCED):
        chosen[1] = mutate_bytes(chosen[1], rng)
    else:
        chosen[1] = b"".join(wire.encode(mutate_value(wire.decode(chosen[1]), rng)))
    return b"".join(part for kind, payload in found for part in records.record(kind, [payload]))


async def fuzz_log(directory, rounds, seed):
    rng, generator, outcomes = random.Random(seed), np.random.default_rng(seed), []
    for batch in iter(lambda: list(itertools.islice(rounds, 25)), []):
        shutil.rmtree(directory / "whole", ignore_errors=True)
        with OpenCatalog(directory / "whole") as catalog:
            service = await create(catalog, rng.choice(SETTINGS))
            for turn in range(40):
                await act(service, generator)
                if turn == 20 and service.table and rng.random() < 0.5:
                    await service.maintenance.compact()
            await catalog.save()
        for _ in batch:
            shutil.rmtree(directory / "copy", ignore_errors=True)
            path = rng.choice(sorted(shutil.copytree(directory / "whole", directory / "copy").glob("buffers/*/*")))
            if path.stat().st_size:
                is_plain = rng.random() < 0.4 or path.suffix == ".blocks"
                path.write_bytes(mutate_bytes(path.read_bytes(), rng) if is_plain else mutate_records(path, rng))
            with OpenCatalog(directory / "copy") as catalog:
                outcomes.append("a" in catalog.services)
                if "a" in catalog.services:
                    catalog.services["a"].describe()
    return {"opened": sum(outcomes), "reported": len(outcomes) - sum(outcomes)}


def timed_rounds(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        faulthandler.dump_traceback_later(120, exit=True)
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["wire", "log"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faulthandler.enable()
    logging.disable(logging.WARNING if arguments.target == "wire" else logging.CRITICAL)
    journal.SEGMENT_BYTES = 20_000 if arguments.target == "log" else journal.SEGMENT_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)
    with tempfile.TemporaryDirectory() as directory:
        fuzz = fuzz_wire if arguments.target == "wire" else fuzz_log
        outcome = asyncio.run(fuzz(Path(directory), timed_rounds(arguments.seconds), arguments.seed))
    print(outcome, f"peak resident memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000} MB")
