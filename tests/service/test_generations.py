"""Nothing crosses a clear, a replacement or a renaming, and ended streams are let go."""

import asyncio

import httpx
import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, create, sample
from checks import numbered, probabilities, stored
from replaybank.calls.rows import BufferCalls
from replaybank_server.core.receipts import RequestId
from servers import eventually


def replace(client, name):
    client.create(name, capacity=9, min_size=1, if_exists="replace")


def rename_over(client, name):
    client.create("draft", capacity=9, min_size=1)
    client.rename("draft", name, replace=True)


def delete_and_create(client, name):
    client.delete(name)
    replace(client, name)


def clear(client, name):
    client.buffer(name).clear()


def step(reward, terminated=False):
    return {"reward": reward, "terminated": terminated}


@pytest.mark.parametrize("change", [clear, replace, rename_over, delete_and_create])
@pytest.mark.parametrize("size", [1, 10**6], ids=["small", "received by a thread"])
def test_no_prefetched_batch_outlives_our_own_change(client, change, size):
    buffer = client.create("a", capacity=9, min_size=1)
    buffer.append({"x": np.zeros((1, size))})
    generation = buffer.info()["generation"]
    with buffer.batches(2) as batches:
        next(batches), next(batches)
        eventually(lambda: buffer.info()["counters"]["sampled"] == 8)
        change(client, "a")
        buffer.append({"x": np.ones((1, size))})
        assert next(batches)["x"].all() and buffer.info()["generation"] != generation


@pytest.mark.parametrize("change", [replace, rename_over])
def test_an_episode_across_a_replacement_is_not_counted(serve, change):
    server = serve()
    client = rb.connect(server.url)
    buffer = client.create("a", capacity=9)
    with buffer.writer() as within, buffer.writer() as between:
        within.add(step(1)), between.add(step(1, True)), within.flush(), between.flush()
        change(client, "a")
        server.crash_and_restart()
        within.add(step(10, True)), within.add(step(3, True)), between.add(step(5, True))
    episodes = buffer.info()["episodes"]
    assert (episodes["count"], episodes["return"]["min"], episodes["return"]["max"]) == (2, 3, 5)


def test_shards_do_not_bring_a_default_priority_back_after_a_clear(serve):
    client = rb.connect([serve().url for _ in range(2)])
    buffer = client.create("a", capacity=8, kind="prioritized", alpha=1, eps=0, min_size=1)
    buffer.append(numbered(1), priorities=1000)
    buffer.sample(1), buffer.sample(1)
    buffer.clear()
    buffer.append(numbered(1))
    buffer.sample(1), buffer.sample(1)
    assert buffer.info()["max_priority"] == 1


def test_renaming_keeps_the_rows_and_refuses_a_name_that_is_taken(client):
    ids = client.create("a", capacity=9, min_size=1).append(numbered(2))
    client.create("b", capacity=1)
    with pytest.raises(rb.Conflict, match="'b' exists"):
        client.rename("a", "b")

    async def rename():
        async with rb.connect_async(client.url) as other:
            await other.rename("a", "c")

    asyncio.run(rename())
    assert list(client.buffers()) == ["b", "c"] and client.buffer("c").get(ids)["n"].tolist() == [0, 1]
    assert probabilities(client.buffer("c")) == {0: 0.5, 1: 0.5}


def test_a_clear_writes_the_same_however_many_writers_there_were(tmp_path):
    async def run(catalog):
        service, written = await create(catalog, {"capacity": 9}), []
        for writer in range(1, 2001):
            (chunk := chunk_of(numbered(1))).streams[:] = writer << 2
            await service.append(chunk, {"writer": writer, "sequence": 1}, None)
            if writer in (1, 2000):
                before = service.maintenance.disk_bytes
                service.clear(RequestId())
                written.append(service.maintenance.disk_bytes - before)
        assert written[0] == written[1] > 0

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(catalog))


def test_a_writer_for_each_episode_takes_one_place_in_the_server_s_table(circular, monkeypatch):
    buffer, writers, append_call = circular(), set(), BufferCalls.append_call

    def spy(calls, chunk, message, *more):
        writers.add(message["writer"])
        return append_call(calls, chunk, message, *more)

    monkeypatch.setattr(BufferCalls, "append_call", spy)
    for n in range(0, 20, 2):
        with buffer.writer() as writer:
            writer.add({"n": n}), writer.add({"n": n + 1})
    assert len(writers) == 1 and stored(buffer) == list(range(20))


@pytest.mark.parametrize("ends", [True, False], ids=["ended", "abandoned"])
def test_a_stream_for_each_episode_never_stops_a_buffer(tmp_path, monkeypatch, ends):
    for module in ("core.storage.streams", "service.buffers.buffer_service"):
        monkeypatch.setattr(f"replaybank_server.{module}.MAX_STREAMS", 16)

    async def windows(service):
        batch = await sample(service, 3000)
        return {tuple(window[valid].tolist()) for window, valid in zip(batch["n"], batch.valid, strict=True)}

    async def run(catalog):
        service = await create(catalog, {"capacity": 999, "min_size": 1, "sequences": {"length": 2, "stride": 2}})
        for n in range(100):  # One long episode goes on beside the short ones.
            chunk = chunk_of({"n": [n, 1000 + n], "terminated": [ends, False]})
            chunk.streams[:] = (n + 2) << 2, 4
            await append(service, chunk)
        assert len(service.table.store.streams) <= 16
        return await windows(service)

    with OpenCatalog(tmp_path) as catalog:
        found = asyncio.run(run(catalog))
    assert found >= {(n,) for n in range(100 if ends else 84)} | {(n, n + 1) for n in range(1000, 1100, 2)}
    with OpenCatalog(tmp_path) as catalog:
        assert asyncio.run(windows(catalog.services["a"])) == found
        assert len(catalog.services["a"].table.store.streams) <= 16


def test_a_rename_that_is_repeated_after_a_crash_does_nothing(serve):
    server = serve()
    client, message = rb.connect(server.url), {"to": "b", "replace": True, "nonce": "once"}
    client.create("a", capacity=9).append(numbered(3))
    for _ in range(2):
        httpx.post(f"{server.url}/v1/buffers/a/rename", json=message, trust_env=False).raise_for_status()
        client.create("a", capacity=9, if_exists="resume")
        server.crash_and_restart()
    assert (stored(client.buffer("b")), len(client.buffer("a"))) == ([0, 1, 2], 0)


def test_a_renamed_queue_gets_back_what_can_no_longer_be_acknowledged(client):
    queue = client.create("a", capacity=9, kind="queue")
    queue.append(numbered(5))
    queue.sample(1)
    with pytest.raises(rb.NotFound), queue.batches(2) as batches:
        next(batches)
        client.rename("a", "b")
    assert stored(client.buffer("b")) == [1, 2, 3, 4]


def test_a_rename_over_another_buffer_keeps_an_episode_interrupted(client):
    client.create("a", capacity=9).append({"terminated": [False]}, stream="s")
    client.create("a", capacity=9, if_exists="replace")
    client.create("b", capacity=9)
    client.rename("a", "b", replace=True)
    client.buffer("b").append({"terminated": [True, True]}, stream="s")
    assert client.buffer("b").info()["episodes"]["count"] == 1
