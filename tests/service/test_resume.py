"""Resuming a buffer under another capacity, max_bytes or roles."""

import asyncio
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, contents, create
from checks import film, numbered, probabilities, stored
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
    assert durable or not list(server.data_dir.glob("buffers/*/*.snapshot"))
    server.crash_and_restart()
    assert (stored(buffer), buffer.info()["capacity"]) == (list(range(5, 12)) if durable else [], 9)


def test_a_buffer_that_frames_have_stopped_goes_on_under_max_bytes():
    noise = np.random.default_rng(0).integers(256, size=(30, 1000, 100), dtype=np.uint8)
    with rb.local(max_memory="2MB") as client:
        buffer = client.create("a", capacity=100)
        buffer.append({"image": noise[:15]})
        with pytest.raises(rb.OutOfSpace, match="resume the buffer with a max_bytes"):
            buffer.append({"image": noise[15:]})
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
        return contents(catalog.services["a"].buffer)["rows"]["n"].tolist()

    for failing in range(1, 30):
        calls = []
        with OpenCatalog(tmp_path / str(failing)) as catalog:
            expected = asyncio.run(run(catalog, failing))
        with OpenCatalog(tmp_path / str(failing)) as catalog:
            assert contents(catalog.services["a"].buffer)["rows"]["n"].tolist() == expected
        outcomes.add(tuple(expected))
        if len(calls) < failing:
            break
        with OpenCatalog(tmp_path / f"crash{failing}") as catalog:
            assert contents(catalog.services["a"].buffer)["rows"]["n"].tolist() in (list(range(8)), [4, 5, 6, 7])
    assert outcomes == {tuple(range(9)), (5, 6, 7, 8)}
