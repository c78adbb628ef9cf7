"""A real file system that fills up."""

import itertools
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import replaybank as rb
from checks import noise, numbered, stored
from servers import Server, eventually

SHAPE = (128, 128, 3)


@pytest.fixture
def small_disk(tmp_path):
    """Starts a server whose data lie on a tmpfs of so many megabytes, in a mount namespace that we reach into."""
    holders, servers = [], []

    def start(megabytes):
        script = f'mount -t tmpfs -o size={megabytes}000000 none "$1" && echo ready && read line'
        (mount := tmp_path / "disk").mkdir()
        command = [
            "unshare",
            "--mount",
            *(["--map-root-user"] if os.geteuid() else []),
            "sh",
            "-c",
            script,
            "sh",
            mount,
        ]
        holders.append(holder := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("needs mount namespaces")
        servers.append(server := Server(Path(f"/proc/{holder.pid}/root{mount}/data")))
        server.log = tmp_path / "server.log"
        return server.start(), rb.connect(server.url, timeout=30)

    yield start
    for server in servers:
        server.kill()
        assert "Traceback" not in server.log.read_text()
    for holder in holders:
        holder.communicate()


def cameras(start, stop):
    return numbered(start, stop) | {"view": np.concatenate([noise(1, SHAPE, seed=n) for n in range(start, stop)])}


def append_until_refused(buffer, make_rows, start=0, step=20):
    with pytest.raises(rb.OutOfSpace, match=r"No space left.*nothing was changed.*max_bytes"):
        for first in itertools.count(start, step):
            buffer.append(make_rows(first, first + step))
    return first


def fill_up(server):
    """As another program would."""
    with (server.data_dir.parent / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**16))


def is_taken(buffer, rows):
    with suppress(rb.OutOfSpace):
        return len(buffer.append(rows))


@pytest.mark.parametrize("way_out", [{"max_bytes": "10MB"}, {"capacity": 200}])
def test_a_ring_that_fills_the_disk_loses_nothing_and_goes_on_once_it_is_bounded(small_disk, way_out):
    server, client = small_disk(50)
    buffer = client.create("a", capacity=10_000, kind="prioritized")
    count = append_until_refused(buffer, cameras)
    assert count * 49_152 > 45e6
    fill_up(server)
    buffer.update_priorities(buffer.at([-1]).ids, [7])
    assert server.stop() == 0
    server.start()
    np.testing.assert_equal(buffer.at(slice(None)).data, cameras(0, count))
    assert buffer.info()["max_priority"] == 7

    server.stop()
    (server.data_dir.parent / "filler").unlink()
    server.start()
    count = append_until_refused(buffer, cameras, count)
    client.create("a", **{"capacity": 10_000, "kind": "prioritized", "if_exists": "resume"} | way_out)
    eventually(lambda: is_taken(buffer, cameras(count, count + 20)))
    for first in range(count + 20, count + 1500, 20):  # More than the disk holds.
        buffer.append(cameras(first, first + 20))
    np.testing.assert_equal(buffer.at(slice(-190, None)).data, cameras(first - 170, first + 20))


def small_rows(start, stop):
    return numbered(start, stop) | {"x": np.zeros((stop - start, 100))}


@pytest.mark.parametrize(("make_rows", "step"), [(cameras, 20), (small_rows, 1000)])
def test_draining_clearing_and_deleting_make_room(small_disk, make_rows, step):
    server, client = small_disk(40)
    queue, ring = client.create("queue", capacity=10**5, kind="queue"), client.create("ring", capacity=10**5)
    count = append_until_refused(queue, make_rows, step=step)
    fill_up(server)
    taken = [n for _ in range(count // step) for n in queue.sample(step)["n"].tolist()]
    assert taken == list(range(count))
    for make_room in (ring.clear, lambda: client.delete("ring")):
        eventually(lambda: is_taken(ring, make_rows(0, 20 * step)))
        append_until_refused(ring, make_rows, 20 * step, step)
        fill_up(server)
        make_room()
    eventually(lambda: is_taken(queue, make_rows(0, 20 * step)))
    server.crash_and_restart()
    assert stored(queue) == list(range(20 * step)) and list(client.buffers()) == ["queue"]


@pytest.mark.parametrize("width", [200, 2000], ids=["in the rows", "in blocks"])
def test_write_backs_go_on_for_ever_in_the_documented_room(small_disk, width):
    rows, rng = 20_000_000 // (4 * width), np.random.default_rng(0)
    server, client = small_disk(3 * 20 + 50)
    buffer, values = client.create("a", capacity=rows), rng.random((rows, width), np.float32)
    ids = buffer.append({"x": values})
    for _ in range(200):  # 400 MB.
        chosen = rng.choice(rows, rows // 10, replace=False)
        values[chosen] += 1
        buffer.update(ids[chosen], {"x": values[chosen]})
    server.crash_and_restart()
    assert np.array_equal(buffer.get(ids)["x"], values)


def with_goals(start, stop):
    """A goal keeps coming back, so each file has a block that stays in use."""
    goals = [noise(1, SHAPE, seed=10**6 + n % (n // 100 + 1)) for n in range(start, stop)]
    return cameras(start, stop) | {"goal": np.concatenate(goals)}


@pytest.mark.parametrize(("make_rows", "step"), [(with_goals, 20), (small_rows, 1000)])
def test_a_lower_max_bytes_makes_room_whatever_holds_it(small_disk, make_rows, step):
    server, client = small_disk(80)
    buffer = client.create("a", capacity=10**5)
    count = append_until_refused(buffer, make_rows, step=step)
    fill_up(server)
    if make_rows is small_rows:
        with pytest.raises(rb.OutOfSpace, match="keep at most a third"):
            client.create("a", capacity=10**5, max_bytes="60MB", if_exists="resume")
        assert len(buffer) == count
    client.create("a", capacity=10**5, max_bytes="10MB", if_exists="resume")
    eventually(lambda: buffer.info()["bytes"]["disk"] < 35e6)
    eventually(lambda: is_taken(buffer, make_rows(count, count + step)))
    server.crash_and_restart()
    np.testing.assert_equal(buffer.at(slice(-5 * step, None)).data, make_rows(count - 4 * step, count + step))


def test_a_snapshot_that_one_shard_has_no_room_for_replaces_none(small_disk, shared_server):
    server, _ = small_disk(20)
    client = rb.connect([shared_server.url, server.url])
    buffer = client.create("sharded", capacity=100)
    for rows in (2, 4):
        buffer.append(numbered(2))
        assert buffer.snapshot("latest", replace=True)["size"] == rows
    buffer.append(numbered(2))
    fill_up(server)
    with pytest.raises(rb.OutOfSpace):
        buffer.snapshot("latest", replace=True)
    (server.data_dir.parent / "filler").unlink()
    assert list(buffer.snapshots()) == ["latest"] and len(client.restore("sharded", "latest")) == 4
    client.delete("sharded")


def test_priorities_that_cannot_be_saved_are_an_error(small_disk):
    server, client = small_disk(40)
    buffer = client.create("a", capacity=10**6, kind="prioritized")
    ids = buffer.append(numbered(500_000))
    fill_up(server)
    buffer.update_priorities(ids[:1], [2])
    assert server.stop() == 1 and "could not be put on the disk" in server.log.read_text()
