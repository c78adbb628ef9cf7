import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import replaybank as rb
from checks import film, numbered, probabilities, stored
from servers import eventually, run_command, waiting


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def client(server):
    return rb.connect(server.url, timeout=20)


def files(server):
    return {path: path.read_bytes() for path in (server.data_dir / "buffers").rglob("*") if path.is_file()}


def segment(server, name):
    return max(server.data_dir.glob(f"buffers/{name}.*/0*"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def test_a_restored_buffer_is_usable_and_not_doubled(server, client):
    buffer = client.create("a", capacity=4, kind="prioritized", alpha=1, eps=0)
    ids = buffer.append(numbered(6), priorities=np.arange(6))
    server.crash_and_restart()
    server.crash_and_restart()
    assert buffer.append(numbered(6, 7)) == ids[-1] + 1
    assert probabilities(buffer) == {3: 3 / 17, 4: 4 / 17, 5: 5 / 17, 6: 5 / 17}


def test_every_kind_of_change_survives_a_kill(server, client):
    frames = film(6, (40, 40))
    windows = client.create("windows", capacity=9, sequences=rb.Sequences(2), min_size=1)
    ids = windows.append(numbered(3) | {"frame": frames[:3], "terminated": [0] * 3, "reward": [1] * 3}, stream="a")
    windows.update(ids[:1], {"frame": frames[5:]})
    cleared, deleted, replaced = (client.create(name, capacity=9) for name in ("cleared", "deleted", "replaced"))
    queue, volatile = (
        client.create("queue", capacity=9, kind="queue"),
        client.create("volatile", capacity=9, durable=False),
    )
    old_ids = [buffer.append(numbered(6)) for buffer in (cleared, deleted, replaced, queue, volatile)][-1]
    cleared.clear()
    cleared.append(numbered(7, 8))
    client.delete("deleted")
    client.create("replaced", capacity=5, if_exists="replace")
    client.create("cleared", capacity=9, min_size=7, if_exists="resume")
    reader = queue.batches(2)
    assert [next(reader)["n"][0], queue.sample(1)["n"][0]] == [0, 2]
    for n in range(3):
        client.publish("policy", {"w": np.full(3, n)})
    server.crash_and_restart()

    windows.append(numbered(3, 4) | {"frame": frames[3:4], "terminated": [1], "reward": [1]}, stream="a")
    batch = windows.sample(4)
    assert sorted(batch["n"].tolist()) == [[0, 1], [1, 2], [2, 3], [3, 0]]
    assert np.array_equal(batch["frame"][:, 0], frames[[5, 1, 2, 3]][batch["n"][:, 0]])
    assert windows.info()["episodes"]["return"]["mean"] == 4
    assert (stored(cleared), cleared.info()["min_size"], "deleted" in client.buffers()) == ([7], 7, False)
    assert (len(replaced), replaced.info()["capacity"]) == (0, 5)
    assert (queue.info()["unacknowledged"], next(reader)["n"].tolist(), len(queue)) == (2, [3, 4], 1)
    assert len(volatile) == 0 and volatile.info()["schema"] and volatile.append(numbered(1)) not in old_ids
    assert client.fetch("policy")[1]["w"].tolist() == [2] * 3 and client.publish("policy", None) == 4


@pytest.mark.parametrize("clean", [False, True])
def test_priorities_and_counters_are_checkpointed(server, client, clean):
    buffer = client.create("a", capacity=3, kind="prioritized", alpha=1, eps=0, min_size=1)
    ids = buffer.append(numbered(3))
    buffer.sample(5)
    buffer.update_priorities(ids, [9, 2, 1])
    if clean:
        assert server.stop() == 0
        server.start()
    else:
        eventually(lambda: list(server.data_dir.glob("buffers/*/*.checkpoint")))
    buffer.append(numbered(3, 4))
    server.crash_and_restart()
    assert buffer.info()["counters"].items() >= {"appended": 4, "sampled": 5, "updated": 3, "evicted": 1}.items()
    assert probabilities(buffer) == {1: 2 / 12, 2: 1 / 12, 3: 9 / 12}


def test_a_retry_across_a_restart_stores_nothing_twice(server, client):
    client.create("a", capacity=9)
    message = {"rows": {"n": [0, 1, 2]}, "writer": 5, "sequence": 1}
    first = httpx.post(f"{server.url}/v1/buffers/a/append", json=message, trust_env=False).json()
    server.crash_and_restart()
    assert httpx.post(f"{server.url}/v1/buffers/a/append", json=message, trust_env=False).json() == first
    assert stored(client.buffer("a")) == [0, 1, 2]


def test_a_waiting_learner_and_a_writer_carry_on(server, client):
    buffer = client.create("a", capacity=9)
    with ThreadPoolExecutor() as pool, buffer.writer() as writer:
        batch = pool.submit(next, buffer.batches(2))
        eventually(lambda: waiting(buffer))
        server.stop()
        writer.add({"n": 1})
        writer.add({"n": 2})
        server.start()
        assert set(batch.result()["n"]) <= {1, 2}


def test_a_torn_last_record_is_dropped(server, client):
    buffer = client.create("a", capacity=9)
    for n in range(3):
        buffer.append({"n": [n]})
    server.kill()
    path = segment(server, "a")
    path.write_bytes(path.read_bytes()[:-5])
    server.start()
    buffer.append({"n": [9]})
    server.crash_and_restart()
    assert stored(buffer) == [0, 1, 9]


def test_damage_is_reported_kept_and_salvaged(server, client):
    healthy = client.create("healthy", capacity=9)
    buffer = client.create("a", capacity=9, kind="prioritized", alpha=1, eps=0, min_size=1)
    healthy.append(numbered(2))
    frames = film(6, (40, 40))
    for n in range(6):
        rows = {"n": [n], "next_n": [n + 1], "reward": [1], "terminated": [False], "frame": frames[n : n + 1]}
        buffer.append(rows | {"mark": np.frombuffer(b"<%d>" % n, np.uint8)[None]}, priorities=n + 1, stream="s")
    server.stop()
    path = segment(server, "a")
    flip(path, path.read_bytes().index(b"<2>"))
    before = files(server)
    server.start()
    for call in (lambda: buffer.sample(1), lambda: client.create("a", capacity=9, if_exists="replace")):
        with pytest.raises(rb.Conflict, match=rf"{path} is damaged at offset \d+.*replaybank salvage a"):
            call()
    assert stored(healthy) == [0, 1] and "salvage" in run_command("ls", "--url", server.url).stderr
    assert "another replaybank is using" in run_command("salvage", "a", "--data-dir", server.data_dir).stderr
    server.stop()
    assert files(server) == before

    assert "now has 5 rows" in run_command("salvage", "a", "--data-dir", server.data_dir).stdout
    assert next(server.data_dir.glob("damaged/*/0*")).read_bytes() == before[path]
    server.start()
    assert probabilities(buffer) == {n: (n + 1) / 18 for n in (0, 1, 3, 4, 5)}
    batch = buffer.sample(50, n_step=9, gamma=1)
    assert dict(zip(batch["n"], batch["next_n"], strict=True)) == {0: 2, 1: 2, 3: 6, 4: 6, 5: 6}
    assert np.array_equal(batch["frame"], frames[batch["n"]])


def test_a_damaged_buffer_can_be_deleted_and_parameters_published_again(server, client):
    client.create("a", capacity=9).append(numbered(2))
    client.publish("policy", [1])
    server.stop()
    flip(segment(server, "a"), 3)
    flip(next(server.data_dir.glob("parameters/*/0*")), 30)
    server.start()
    assert run_command("rm", "a", "--url", server.url).returncode == 0
    assert len(client.create("a", capacity=9)) == 0
    with pytest.raises(rb.Conflict, match="published again"):
        client.fetch("policy")
    version = client.publish("policy", [2])
    server.crash_and_restart()
    assert version > 1 and client.fetch("policy") == (version, [2])


def test_a_full_disk_changes_nothing_and_heals(serve):
    server = serve(preexec_fn=lambda: signal.signal(signal.SIGXFSZ, signal.SIG_IGN))
    client = rb.connect(server.url)
    buffer, fresh = client.create("a", capacity=10_000), client.create("fresh", capacity=10_000)
    ids = buffer.append(numbered(2))
    # Writes past this size fail part of the way through, as on a full disk.
    limit = segment(server, "a").stat().st_size + 100
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for call in (
        lambda: buffer.append(numbered(1000)),
        lambda: fresh.append(numbered(1000)),
        lambda: buffer.update(ids, numbered(5, 7)),
        lambda: client.publish("policy", np.zeros(1000)),
    ):
        with pytest.raises(rb.OutOfSpace, match="nothing was changed"):
            call()
    assert (stored(buffer), fresh.info()["schema"], client.fetch("policy")) == ([0, 1], None, None)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    buffer.append(numbered(2, 3))
    server.crash_and_restart()
    assert stored(buffer) == [0, 1, 2]


def test_a_second_server_on_the_directory_is_refused(server):
    result = run_command("serve", "--port=0", "--data-dir", server.data_dir)
    assert result.returncode == 1 and f"another replaybank is using {server.data_dir}" in result.stderr
    assert str(server.data_dir) in server.greeting and server.data_dir.stat().st_mode & 0o077 == 0


def test_too_little_memory_after_a_restart_deletes_nothing(server, client):
    client.create("a", capacity=10**6).append(numbered(2))
    server.stop()
    server.flags = ("--max-memory=1MB",)
    server.start()
    with pytest.raises(rb.Conflict, match="needs 24 MB"):
        client.buffer("a")
    server.flags = ()
    server.crash_and_restart()
    assert stored(client.buffer("a")) == [0, 1]


def test_the_disk_stays_bounded(server, client):
    def disk_bytes():
        return int(subprocess.run(["du", "-sb", server.data_dir], capture_output=True).stdout.split()[0])

    turning, updated = client.create("turning", capacity=10), client.create("updated", capacity=10)
    value = np.zeros((10, 2**15))
    ids = updated.append({"x": value})
    for n in range(60):  # 157 MB each.
        turning.append({"x": value + n})
        updated.update(ids, {"x": value + n})
        client.publish("policy", value + n)
    eventually(lambda: disk_bytes() < 110e6)
    server.crash_and_restart()
    for array in (turning.at(slice(None))["x"], updated.get(ids)["x"], client.fetch("policy")[1]):
        assert np.array_equal(array, value + 59)
