"""Samples of format 1 with every kind of field, and of queues in use. Never change one that is committed.

`stopped` and `killed` hold the same buffers, and differ in how their server ended. They and the export were written
with the first release's packages and tests/support on PYTHONPATH: python tests/stored/fields.py tests/stored/fields-1
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import httpx
import msgpack
import numpy as np

import replaybank as rb
from servers import Server, eventually

# The size of a segment is no part of the format. Small ones roll and compact without megabytes of filler.
SITECUSTOMIZE = """
import sys
if "serve" in sys.orig_argv or "replaybank_server" in sys.orig_argv:
    from replaybank_server.persistence import journal
    journal.SEGMENT_BYTES = 2**15
    print("serving with", journal.__file__, file=sys.stderr)
"""
FILLER = "filler" * 2**16
MAX_BYTES = 6000
# Row numbers. Each write-back gives its fields the values of row n + 100.
WRITTEN_BACK = {
    "in the snapshot": {3: ["planes", "text"], 4: ["last", "tokens", "reward"], 6: ["rgb", "depth", "blob"]},
    "in the log": {4: ["planes", "flat", "blob"], 5: ["pair", "text", "reward"], 8: ["last", "tokens"]},
}
# By reader: its last request, and the rows that it got.
LEASES = {
    11: ({"sequence": 1, "batch_size": 2}, [1, 2]),  # In the last segment's start state.
    13: ({"sequence": 1, "batch_size": 2, "min_version": 2}, [6, 7]),  # Likewise, and it passed over row 5.
    15: ({"sequence": 1, "batch_size": 3}, [3, 4, 8]),  # A take record, of rows given back and one from the ring.
    17: ({"sequence": 1, "batch_size": 1, "min_version": 4}, [12]),  # A take record that passed over 9 to 11.
}


def frame(n, shape):
    """Like a game's: a fixed background, and a few pixels that change."""
    pixels = (np.arange(np.prod(shape)) // 256 * 9).astype(np.uint8)
    pixels[[n, 7 * n + 1]] = 200, 255 - n
    return pixels.reshape(shape)


def noise(n):
    """A frame that does not compress."""
    return np.frombuffer(hashlib.shake_128(bytes([n])).digest(1024), np.uint8)


def stack(n, count, axis):
    return np.stack([frame(n + i, (32, 32)) for i in range(count)], axis)


def wide_row(n):
    return {
        "n": np.int64(n),
        "next_n": np.int64(n + 1),
        "planes": stack(n, 4, 0),
        "last": stack(n, 4, -1),
        "pair": stack(n, 2, -1),
        "rgb": frame(n, (20, 20, 3)),
        "flat": frame(n, (1100,)),
        "depth": (np.arange(17 * 16, dtype=np.float32) / 8 + n).reshape(17, 16),
        "text": "é" * (n % 5) + str(n) * (n % 3),
        "blob": bytes(range(n % 7)),
        "tokens": np.arange(n, n + n % 4, dtype=np.int32),
        "reward": np.float32(n / 2),
        "terminated": np.bool_(n % 4 == 3),
    }


def small_row(n):
    return {"n": np.int64(n), "terminated": np.bool_(n % 5 == 4), "version": np.int64(n // 3)}


def noisy_row(n):
    return {"n": np.int64(n), "obs": noise(n)}


def queued_row(n):
    return {"n": np.int64(n), "obs": stack(n, 4, 0), "text": f"prompt {n % 4}é", "version": np.int64(n // 3)}


# By buffer: its rows, and how many were appended.
BUFFERS = {
    "wide": (wide_row, 10),
    "versions": (small_row, 11),
    "windows": (small_row, 9),
    "bounded": (noisy_row, 8),
    "cleared": (queued_row, 5),
    "queue": (queued_row, 16),
}


def columns(rows):
    lists = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: values if name in ("text", "blob", "tokens") else np.stack(values) for name, values in lists.items()}


def append(client, name, numbers, **options):
    stream = None if name == "queue" else "a"
    return client.buffer(name).append(columns([BUFFERS[name][0](n) for n in numbers]), stream=stream, **options)


def post(client, route, **message):
    url, headers = f"{client.url}/v1/buffers/queue/{route}", {"Content-Type": "application/msgpack"}
    response = httpx.post(url, content=msgpack.packb(message), headers=headers, trust_env=False)
    assert response.is_success or response.status_code == 408, response.content
    return msgpack.unpackb(response.content)


def write_back(buffer, first_id, place):
    for n, names in WRITTEN_BACK[place].items():
        buffer.update([first_id + n], columns([{name: wide_row(n + 100)[name] for name in names}]))


def write_wide(client, path):
    wide = client.create("wide", capacity=8, kind="prioritized", alpha=1, eps=0, min_size=1)
    ids = append(client, "wide", range(7), priorities=np.arange(7) + 1)
    write_back(wide, ids[0], "in the snapshot")
    wide.update(ids[[2, 2]], {"text": [FILLER, wide_row(2)["text"]]})  # The last value wins, so it only fills the log.
    (folder,) = path.glob("buffers/wide.*")
    eventually(lambda: list(folder.glob("*.snapshot")) and not holds_filler(folder))
    append(client, "wide", range(7, 10), priorities=np.arange(7, 10) + 1)
    write_back(wide, ids[0], "in the log")


def write_queue(client, path):
    def take(reader):
        post(client, "sample", reader=reader, **LEASES[reader][0])

    def segments():
        return {file.stem for file in path.glob("buffers/queue.*/*")}

    client.create("queue", capacity=20, kind="queue")
    append(client, "queue", range(8))
    post(client, "sample", reader=10, sequence=1, batch_size=1)
    take(11)
    post(client, "sample", reader=12, sequence=1, batch_size=2)
    take(13)
    post(client, "acknowledge", reader=12, sequence=0)
    # Reader 10 asks in vain. Each time that is logged as an acknowledgement, which fills the segment.
    before = segments()
    for _ in range(1000):
        if segments() <= before:
            post(client, "sample", reader=10, sequence=2, batch_size=20, timeout=0)
    eventually(lambda: not segments() & before)  # So the start state is all that is left of those batches.
    append(client, "queue", range(8, 16))
    take(15)
    take(17)
    post(client, "sample", reader=18, sequence=1, batch_size=2)
    post(client, "acknowledge", reader=18, sequence=0)


def holds_filler(folder):
    try:
        return any(b"fillerfiller" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    except FileNotFoundError:  # The server is at work.
        return True


def write_rings(client):
    client.create("versions", capacity=7, min_size=1)
    client.create("windows", capacity=20, min_size=1, sequences=rb.Sequences(3))
    client.create("bounded", capacity=100, max_bytes=MAX_BYTES)
    for name in ("versions", "windows", "bounded"):
        for n in range(BUFFERS[name][1]):
            append(client, name, [n])
    cleared = client.create("cleared", capacity=9)
    append(client, "cleared", range(3))
    cleared.clear()
    append(client, "cleared", range(3, 5))


def write(path):
    path.mkdir()
    for ending in ("stopped", "killed"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "sitecustomize.py").write_text(SITECUSTOMIZE)
            server = Server(path / ending, env={"PYTHONPATH": folder + os.pathsep + os.environ["PYTHONPATH"]}).start()
        try:
            client = rb.connect(server.url)
            write_rings(client)
            write_wide(client, path / ending)
            write_queue(client, path / ending)
            if ending == "stopped":
                client.buffer("wide").export(path / "wide.npz")
                server.stop()
        finally:
            server.kill()
        print(server.log.read_text())  # It says whose code served.
        server.log.unlink()
        (path / ending / "lock").unlink()
    assert not holds_filler(path)


def append_one_more(client):
    for name, (_, count) in BUFFERS.items():
        append(client, name, [count], priorities=count + 1 if name == "wide" else None)


def assert_rows(found, rows):
    expected = columns(rows)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        for value, wanted in zip(found[name], values, strict=True):
            assert type(value) is type(wanted), name
            np.testing.assert_array_equal(value, wanted, err_msg=name, strict=True)


def written_back_row(n):
    names = [name for changes in WRITTEN_BACK.values() for name in changes.get(n, [])]
    return wide_row(n) | {name: wide_row(n + 100)[name] for name in names}


def check_wide(buffer, more=0):
    numbers = np.arange(2 + more, 10 + more)
    assert_rows(buffer.at(slice(None)).data, [written_back_row(n) for n in numbers.tolist()])
    batch = buffer.sample(int(sum(numbers + 1)), n_step=2, gamma=1, timeout=5)
    assert set(batch["n"]) == set(numbers)
    np.testing.assert_allclose(batch.probabilities, (batch["n"] + 1) / sum(numbers + 1))
    for n, reward in zip(batch["n"].tolist(), batch["reward"], strict=True):
        steps = [n] if n % 4 == 3 or n == numbers[-1] else [n, n + 1]
        assert reward == sum(written_back_row(step)["reward"] for step in steps)


def check_versions(buffer, more):
    assert_rows(buffer.at(slice(None)).data, [small_row(n) for n in range(4 + more, 11 + more)])
    for bound, oldest in ((2, 6), (3, 9), (None, 4 + more)):
        assert set(buffer.sample(500, min_version=bound, timeout=5)["n"]) == set(range(oldest, 11 + more))


def check_windows(buffer, more):
    assert_rows(buffer.at(slice(None)).data, [small_row(n) for n in range(9 + more)])
    windows = [(0, 1, 2), (1, 2, 3), (2, 3, 4), (3, 4), (4,), (5, 6, 7), (6, 7, 8)]
    if more:
        windows += [(7, 8, 9), (8, 9), (9,)]
    for bound in (1, 2, 0):
        batch = buffer.sample(500, min_version=bound, timeout=5)
        drawn = {tuple(window[valid]) for window, valid in zip(batch["n"], batch.valid, strict=True)}
        assert drawn == {window for window in windows if window[0] // 3 >= bound}


def check_bounded(buffer, more):
    # What a row costs beside its frame may change, but not by enough to make room for a sixth.
    assert_rows(buffer.at(slice(None)).data, [noisy_row(n) for n in range(3 + more, 8 + more)])
    assert buffer.info()["max_bytes"] == MAX_BYTES


def check_queue(client, more):
    for reader, (request, numbers) in LEASES.items():
        rows = post(client, "sample", reader=reader, timeout=5, **request)["rows"]
        for name in rows.keys() - {"text"}:
            rows[name] = np.frombuffer(rows[name]["data"], rows[name]["dtype"]).reshape(rows[name]["shape"])
        assert_rows(rows, [queued_row(n) for n in numbers])
    info = client.buffer("queue").info()
    assert (info["size"], info["unacknowledged"], info["counters"]["passed_over"]) == (3 + more, 8, 4)


def check(client, more=0):
    """Changes no row. `more` is 1 after `append_one_more`."""
    assert client.buffers().keys() == BUFFERS.keys()
    check_wide(client.buffer("wide"), more)
    returns = client.buffer("wide").info()["episodes"]["return"]
    # In that release, a reward that was written back did not change its episode's return.
    assert (returns["min"], returns["max"]) == ((0 + 1 + 2 + 3) / 2, (4 + 5 + 6 + 7) / 2)
    check_versions(client.buffer("versions"), more)
    check_windows(client.buffer("windows"), more)
    check_bounded(client.buffer("bounded"), more)
    assert_rows(client.buffer("cleared").at(slice(None)).data, [queued_row(n) for n in range(3, 5 + more)])
    check_queue(client, more)


def check_giving_back(client, more=0):
    """Empties the queue. Rows 13 and 14 were given back before the server ended."""
    queue = client.buffer("queue")
    for reader, (_, numbers) in LEASES.items():
        post(client, "acknowledge", reader=reader, sequence=0)
        assert_rows(queue.sample(len(numbers), timeout=5).data, [queued_row(n) for n in numbers])
    assert_rows(queue.sample(3 + more, timeout=5).data, [queued_row(n) for n in range(13, 16 + more)])
    assert (len(queue), queue.info()["unacknowledged"]) == (0, 0)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
