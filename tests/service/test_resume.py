"""Resuming a buffer under another capacity, max_bytes or roles."""

import asyncio
import errno
import gc
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, contents, create, sample
from checks import film, numbered, probabilities, stored
from replaybank_server.core.settings import Settings
from servers import eventually, waiting

PRIORITIZED = {"kind": "prioritized", "alpha": 1, "eps": 0, "min_size": 1, "if_exists": "resume"}


@pytest.mark.parametrize("durable", [True, False])
def test_the_newest_rows_stay_with_their_ids_and_priorities(serve, durable):
    server = serve()
    client, settings = rb.connect(server.url), PRIORITIZED | {"durable": durable}
    ids = client.create("a", capacity=6, **settings).append(numbered(8), priorities=range(8))
    buffer = client.create("a", capacity=3, **settings)
    assert buffer.get(ids[5:])["n"].tolist() == [5, 6, 7] and buffer.info()["counters"]["evicted"] == 5
    assert probabilities(buffer) == pytest.approx({5: 5 / 18, 6: 6 / 18, 7: 7 / 18})
    buffer = client.create("a", capacity=9, **settings)
    assert buffer.append(numbered(8, 12))[0] == ids[-1] + 1 and stored(buffer) == list(range(5, 12))
    eventually(lambda: durable or not list(server.data_dir.glob("buffers/*/*.snapshot")))
    server.crash_and_restart()
    assert (stored(buffer), buffer.info()["capacity"]) == (list(range(5, 12)) if durable else [], 9)


def test_a_new_max_bytes_keeps_the_newest_frames():
    noise = np.random.default_rng(0).integers(256, size=(30, 1000, 100), dtype=np.uint8)
    with rb.local(max_memory="2MB") as client:
        buffer = client.create("a", capacity=100)
        buffer.append({"image": noise[:15]})
        client.create("a", capacity=100, max_bytes="1MB", if_exists="resume")
        assert np.array_equal(buffer.at(slice(None))["image"], noise[6:15])
        buffer.append({"image": noise[15:]})
        assert np.array_equal(buffer.at(slice(None))["image"], noise[21:])


def test_new_roles_hold_for_the_rows_that_are_stored(client):
    rows = numbered(4) | {
        "pay": [1.0, 4, 100, 8],
        "next_n": range(1, 5),
        "over": [0, 1, 0, 0],
        "terminated": [False] * 4,
    }
    client.create("a", capacity=9, min_size=1).append(rows, stream="s")
    buffer = client.create(
        "a", capacity=9, min_size=1, roles={"reward": "pay", "truncated": "over"}, if_exists="resume"
    )
    buffer.append({name: values[:1] for name, values in rows.items()} | {"n": [4], "over": [1]}, stream="s")
    batch = buffer.sample(200, n_step=3, gamma=0.5)
    assert dict(zip(batch["n"], batch["pay"], strict=True)) == {0: 3, 1: 4, 2: 104.25, 3: 8.5, 4: 1}
    assert buffer.info()["episodes"]["return"]["mean"] == 109  # Where the first episode began is not known.


def test_every_step_is_in_a_window_after_a_change_of_roles(client):
    settings = {"capacity": 4, "min_size": 1, "sequences": rb.Sequences(3, 3), "if_exists": "resume"}
    with client.create("a", **settings).writer() as writer:
        for n in range(5):
            writer.add({"n": n, "pay": 1.0, "terminated": False})
    batch = client.create("a", **settings, roles={"reward": "pay"}).sample(50)
    assert set(batch["n"][batch.valid].tolist()) == {1, 2, 3, 4}


def test_actors_and_learners_go_on_through_it(client):
    buffer = client.create("a", capacity=50_000, min_size=40_000)
    with ThreadPoolExecutor() as pool, buffer.writer() as writer:
        batch = pool.submit(buffer.sample, 5)
        eventually(lambda: waiting(buffer))
        for n in range(40_000):
            writer.add({"n": n})
            if n % 10_000 == 5000:
                pool.submit(client.create, "a", capacity=50_000 + n, min_size=40_000, if_exists="resume")
    assert len(batch.result()) == 5 and stored(buffer) == list(range(40_000)) and buffer.info()["capacity"] > 50_000


def test_a_queue_drops_nothing(client, http):
    queue = client.create("q", capacity=8, kind="queue")
    queue.append(numbered(8) | {"frame": film(8, (32, 32))})
    http.post("/v1/buffers/q/sample", json={"batch_size": 5, "reader": 7, "sequence": 1}).raise_for_status()
    with pytest.raises(rb.Conflict, match="holds 3 rows"):
        client.create("q", capacity=2, kind="queue", if_exists="resume")
    client.create("q", capacity=3, kind="queue", min_size=1, if_exists="resume")
    http.post("/v1/buffers/q/acknowledge", json={"reader": 7, "sequence": 0}).raise_for_status()
    assert np.array_equal(np.concatenate([queue.sample(3)["frame"] for _ in range(3)]), film(8, (32, 32)))


@pytest.mark.parametrize(
    ("settings", "error", "complaint"),
    [
        ({"capacity": 9, "roles": {"reward": "typo"}}, rb.InvalidRequest, "'typo'"),
        ({"capacity": 2**30}, rb.OutOfSpace, "max-memory"),
        ({"capacity": 9, "max_bytes": 1}, rb.InvalidRequest, "cannot hold"),
    ],
)
def test_what_cannot_be_is_refused_and_changes_nothing(client, settings, error, complaint):
    (buffer := client.create("a", capacity=5)).append(numbered(3))
    with pytest.raises(error, match=complaint):
        client.create("a", **settings, if_exists="resume")
    assert (stored(buffer), buffer.info()["capacity"]) == ([0, 1, 2], 5)


@pytest.mark.parametrize("call", ["writev", "fsync", "rename"])
def test_a_crash_or_a_full_disk_at_any_point_leaves_the_old_buffer_or_the_new(tmp_path, monkeypatch, call):
    real, outcomes = getattr(os, call), set()

    async def run(catalog, failing):
        def fail(*arguments):
            calls.append(call)
            if len(calls) == failing:
                shutil.copytree(tmp_path / str(failing), tmp_path / f"crash{failing}")
            if len(calls) in (failing, failing + 1):  # The second try has the disk's reserve.
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        await append(await create(catalog, {"capacity": 9}), chunk_of(numbered(8)))
        await catalog.save()
        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail)
            try:
                await create(catalog, {"capacity": 4})
            except rb.OutOfSpace:
                assert catalog.services["a"].buffer.settings.capacity == 9
        await append(catalog.services["a"], chunk_of(numbered(8, 9)))
        return contents(catalog.services["a"])["rows"]["n"].tolist()

    for failing in range(1, 40):
        calls = []
        with OpenCatalog(tmp_path / str(failing)) as catalog:
            expected = asyncio.run(run(catalog, failing))
        with OpenCatalog(tmp_path / str(failing)) as catalog:
            assert contents(catalog.services["a"])["rows"]["n"].tolist() == expected
        outcomes.add(tuple(expected))
        if len(calls) < failing:
            break
        with OpenCatalog(tmp_path / f"crash{failing}") as catalog:
            assert contents(catalog.services["a"])["rows"]["n"].tolist() in (list(range(8)), [4, 5, 6, 7])
    assert outcomes == {tuple(range(9)), (5, 6, 7, 8)}


def test_others_cannot_take_the_memory_that_it_is_about_to_need(tmp_path):
    rows = chunk_of({"x": np.zeros((5, 250), np.float32)})

    async def run(catalog):
        await append(await create(catalog, {"capacity": 9}), rows)
        other = await catalog.create("b", Settings(capacity=70_000), None, "error", None)
        rebuild = asyncio.create_task(create(catalog, {"capacity": 70_000}))
        while "a" in catalog.services:
            await asyncio.sleep(0)
        assert [(info["name"], info["size"]) for info in catalog.describe()] == [("a", 5), ("b", 0)]
        with pytest.raises(rb.OutOfSpace):
            await append(other, rows)
        await rebuild

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(catalog))


def test_one_that_meets_a_delete_is_asked_to_try_again(tmp_path):
    async def run(catalog):
        await append(await create(catalog, {"capacity": 9}), chunk_of(numbered(2)))
        rebuild = asyncio.create_task(create(catalog, {"capacity": 4}))
        await asyncio.sleep(0)
        catalog.delete("a", None)
        with pytest.raises(rb.Unavailable, match="ask again"):
            await rebuild

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(catalog))


@pytest.mark.parametrize("kind", ["circular", "prioritized", "queue"])
@pytest.mark.parametrize("change", ["resume", "replace", "delete"])
def test_the_old_rows_are_freed_without_the_garbage_collector(tmp_path, kind, change):
    """The server freezes what it has recovered, so a cycle among that would stay for good."""

    async def run(catalog):
        service = await create(catalog, {"capacity": 9, "kind": kind})
        await append(service, chunk_of({"version": [1, 2], "frame": film(2, (32, 32))}))
        await sample(service, 1, min_version=2)
        store = weakref.ref(service.buffer.table.store)
        del service
        if change == "delete":
            catalog.delete("a", None)
        else:
            await catalog.create("a", Settings(capacity=5, kind=kind), None, change, None)
        assert store() is None

    gc.disable()
    try:
        with OpenCatalog(tmp_path) as catalog:
            asyncio.run(run(catalog))
    finally:
        gc.enable()


def test_a_long_one_times_callers_out_and_is_finished_after_a_stop(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if 'replaybank_server' in sys.orig_argv:\n"
        "    from replaybank_server.service import rebuilding\n"
        "    recover = rebuilding.recover\n"
        "    rebuilding.recover = lambda *args: print('loading', file=sys.stderr) or time.sleep(4) or recover(*args)\n"
    )
    server = serve(env={"PYTHONPATH": str(tmp_path)})
    client = rb.connect(server.url)
    buffer = client.create("a", capacity=9)
    buffer.append(numbered(8))
    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(client.create, "a", capacity=4, if_exists="resume")
        eventually(lambda: "loading" in server.log.read_text())
        with pytest.raises(rb.Timeout, match="being rebuilt"):
            buffer.sample(1, timeout=0.1)
        server.stop()
        server.start()
        assert stored(resumed.result()) == [4, 5, 6, 7]


def test_no_longer_comparing_observations_keeps_the_episode_statistics(client):
    rows = {"obs": range(30), "next_obs": range(1, 31), "reward": np.ones(30), "terminated": np.arange(30) % 3 == 2}
    client.create("a", capacity=5).append(rows, stream="s")
    assert client.create("a", capacity=5, roles={"obs": None}, if_exists="resume").info()["episodes"]["count"] == 10
