"""Blocks on the disk: once each, for no longer than they are needed, and never served if they are damaged."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, create, sample
from checks import block_files, film, noise, numbered, stored
from servers import eventually, run_command

SHAPE = (128, 128, 3)


@pytest.fixture
def server(serve):
    return serve("--max-memory=5MB")


@pytest.fixture
def client(server):
    return rb.connect(server.url, timeout=20)


def block_bytes(server):
    return sum(path.stat().st_size for path in block_files(server.data_dir))


def test_a_buffer_far_larger_than_memory_turns_over_and_keeps_the_disk_near_its_size(server, client):
    buffer, views, blank = client.create("a", capacity=500), noise(2001, SHAPE), noise(1, SHAPE, seed=1)[0]
    with buffer.writer() as writer:
        for n in range(2000):  # The blank stays in use, in a file whose other blocks all go.
            writer.add({"obs": views[n], "next_obs": views[n + 1], "broken_camera": blank})
    live = 502 * views[0].nbytes
    assert buffer.info()["bytes"]["in_files"] == live
    eventually(lambda: block_bytes(server) < live + 9e6 and not block_files(server.data_dir)[0].stem.endswith("01"))
    client.publish("policy", [1])
    server.crash_and_restart()
    rows = buffer.at(slice(None))
    assert np.array_equal(rows["next_obs"], views[-500:]) and (rows["broken_camera"] == blank).all()
    buffer.clear()
    eventually(lambda: block_bytes(server) == 0)


def test_a_batch_that_is_with_a_learner_outlives_its_files_turn(server, client):
    queue, views = client.create("q", capacity=400, kind="queue", max_bytes="1GB"), noise(800, SHAPE)

    def take(count):
        with queue.batches(count) as batches:
            return next(batches)

    queue.append({"view": views[:400]})
    with pytest.raises(ZeroDivisionError), queue.batches(2) as batches:
        next(batches)
        take(398)
        queue.append({"view": views[400:]})
        take(400)
        eventually(lambda: block_bytes(server) == 400 * views[0].nbytes)
        server.crash_and_restart()
        raise ZeroDivisionError
    assert np.array_equal(take(2)["view"], views[:2])
    eventually(lambda: block_bytes(server) == 0)


def test_blocks_of_a_buffer_that_is_not_durable_go_at_a_restart(server, client):
    buffer = client.create("a", capacity=9, durable=False)
    buffer.append({"view": noise(9, SHAPE)})
    buffer.snapshot("kept")
    server.crash_and_restart()
    assert len(buffer) == 0
    eventually(lambda: block_bytes(server) == 0)
    assert np.array_equal(client.restore("a", "kept").at(slice(None))["view"], noise(9, SHAPE))


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size * 7 // 8 + 1)
        file.write(b"\xff\x00\xff")


def truncate(path):
    os.truncate(path, path.stat().st_size * 7 // 8)


def test_a_damaged_block_is_reported_on_every_way_to_a_learner(server, client):
    kinds = {
        "large": lambda: noise(41, SHAPE),
        "compressed": lambda: film(41, (84, 84)),
        "small": lambda: np.random.default_rng(0).random((41, 300), np.float32),
        "text": lambda: [f"text {n}" for n in range(41)],
    }
    for name, make in kinds.items():
        for harm in (overwrite, truncate):
            queue = client.create(f"{name}-{harm.__name__}", capacity=41, kind="queue")
            ids = queue.append({"x": make()})
            seeing = rb.connect(server.url).buffer(queue.name)
            seeing.get(ids)  # From now on it reads large frames itself.
            (path,) = block_files(server.data_dir, queue.name)
            harm(path)
            unseeing = rb.connect(server.url).buffer(queue.name)
            for call in (lambda: seeing.get(ids), lambda: seeing.sample(41), lambda: unseeing.sample(41)):  # noqa: B023
                with pytest.raises(rb.Damaged, match=rf"{path} is damaged at.*salvage"):
                    call()
            url, headers = f"{server.url}/v1/buffers/{queue.name}/sample", {"accept": "application/msgpack"}
            assert httpx.post(url, json={"batch_size": 41}, headers=headers, trust_env=False).status_code == 409
            assert len(queue) == 41
            np.testing.assert_equal(queue.sample(3)["x"], make()[:3])
    assert "does not match its checksum" in server.log.read_text()


@pytest.mark.parametrize("harm", [overwrite, truncate, Path.unlink])
def test_salvage_drops_the_rows_whose_blocks_are_lost_and_cuts_their_streams(server, client, harm):
    buffer, views = client.create("a", capacity=400, min_size=1), noise(300, SHAPE)
    for start in range(0, 300, 100):
        rows = numbered(start, start + 100) | {"view": views[start : start + 100]}
        buffer.append(rows | {"next_n": rows["n"] + 1, "reward": [1] * 100, "terminated": [False] * 100}, stream="s")
    server.stop()
    harm(block_files(server.data_dir)[0])
    server.start()
    with pytest.raises(rb.Damaged, match=r"\.blocks is damaged.*salvage"):
        buffer.at(slice(None))
    server.stop()
    assert "had a block that is damaged" in run_command("salvage", "a", "--data-dir", server.data_dir).stdout
    server.start()
    kept = stored(buffer)
    assert len(kept) == {overwrite: 299, truncate: 275, Path.unlink: 100}[harm]
    batch = buffer.sample(300, n_step=300, gamma=1)
    assert np.array_equal(batch["view"], views[batch["n"]])
    assert all(set(range(n, end)) <= set(kept) for n, end in zip(batch["n"], batch["next_n"], strict=True))


@pytest.mark.parametrize("frames", [noise, film])
def test_a_sound_copy_of_a_damaged_block_heals_its_rows(server, client, frames):
    buffer, views = client.create("a", capacity=100), frames(30, SHAPE)
    for _ in range(2):
        buffer.append({"view": views})
        buffer.at(slice(None))
    with block_files(server.data_dir)[0].open("r+b") as file:
        file.seek(views[0].nbytes // 4)
        file.write(b"\xff\x00\xff")
    for _ in range(2):  # The learner may be the first to find it, and the server the second.
        with pytest.raises(rb.Damaged):
            buffer.at(slice(None))
    buffer.append({"view": views})
    assert np.array_equal(buffer.at(slice(30))["view"], views)
    server.crash_and_restart()
    assert np.array_equal(buffer.at(slice(30))["view"], views)


def test_a_slow_read_from_a_queue_is_not_overtaken(tmp_path):
    async def race(catalog):
        service = await create(catalog, {"capacity": 200, "kind": "queue"})
        await append(service, chunk_of(numbered(200) | {"view": noise(200, SHAPE)}))
        batches = await asyncio.gather(sample(service, 100), *(sample(service, 1) for _ in range(3)))
        assert [batch["n"][0] for batch in batches] == [0, 100, 101, 102]

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(race(catalog))


def test_a_buffer_that_no_longer_fits_the_memory_can_be_replaced(server, client):
    client.create("a", capacity=100_000).append(numbered(2))
    server.flags = ("--max-memory=1MB",)
    server.crash_and_restart()
    with pytest.raises(rb.Conflict, match="max-memory"):
        client.create("a", capacity=9, if_exists="resume")
    client.create("a", capacity=9, if_exists="replace").append(numbered(1))
    server.crash_and_restart()
    assert stored(client.buffer("a")) == [0]


@pytest.mark.parametrize("victims", [["server"], ["server", "owner"]])
def test_a_private_server_keeps_no_log_and_leaves_nothing(tmp_path, victims):
    code = (
        "import numpy as np, replaybank as rb; client = rb.local(); client.publish('policy', np.ones(10**5));"
        "client.create('a', capacity=10**5).append({'x': np.ones((10**5, 9))}); print(client.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as owner:
        pids = {"server": int(owner.stdout.readline()), "owner": owner.pid}
        assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 10_000
        for victim in victims:
            os.kill(pids[victim], signal.SIGKILL)
        eventually(lambda: not list(tmp_path.iterdir()))
        owner.kill()
