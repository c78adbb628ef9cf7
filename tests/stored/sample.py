"""The samples of the storage format, which every later release must open. Never change one that is committed.

To add one for a new format: PYTHONPATH=tests/support python tests/stored/sample.py tests/stored/format-N
"""

import sys
import time
from pathlib import Path

import numpy as np

import replaybank as rb
from servers import Server


def rows(start, stop):
    n = np.arange(start, stop)
    frames = np.tile(np.arange(1024, dtype=np.uint8) // 4, (len(n), 2, 1)).reshape(-1, 2, 32, 32)
    frames[np.arange(len(n)), :, n % 32, 0] = 200
    obs = {"frames": frames, "pair": (n / 4, n.astype(np.int16))}
    return {"n": n, "obs": obs, "text": ["é" * i for i in n], "reward": n, "terminated": n % 5 == 4, "version": n // 10}


def write(path):
    server = Server(path).start()
    client = rb.connect(server.url)
    windows = client.create("windows", capacity=12, kind="prioritized", alpha=1, eps=0, sequences=rb.Sequences(3, 2))
    ids = windows.append(rows(0, 11), stream="a")
    while not list(path.glob("buffers/*/*.snapshot")):
        windows.update([ids[0], ids[0]], {"text": ["x" * 2**24, ""]})  # The last value wins, so it only fills the log.
        time.sleep(2)
    windows.append(rows(11, 16), stream="a", priorities=2)
    windows.update(ids[-1:], {"reward": [-1]})
    windows.update_priorities(ids[[7]], [3])
    queue = client.create("queue", capacity=9, kind="queue")
    queue.append(rows(0, 2))
    queue.clear()
    queue.append(rows(2, 8))
    queue.sample(1)
    reader = queue.batches(2)
    next(reader)
    client.create("volatile", capacity=5, durable=False).append(rows(0, 2))
    client.publish("policy", {"w": np.eye(2), "step": (7,)})
    server.stop()
    server.log.unlink()
    (path / "lock").unlink()


def check(path):
    server = Server(path).start()
    try:
        client = rb.connect(server.url)
        windows, queue = client.buffer("windows"), client.buffer("queue")
        expected = rows(4, 16)
        expected["reward"] = np.where(expected["n"] == 10, -1, expected["n"])
        np.testing.assert_equal(windows.at(slice(None)).data, expected)
        windows.append(rows(16, 18), stream="a", priorities=1)
        batch = windows.sample(110)
        starts, counts = np.unique(batch["n"][:, 0], return_counts=True)
        assert dict(zip(starts, counts, strict=True)) == {7: 30, 9: 10, 10: 20, 12: 20, 14: 20, 15: 10}
        assert windows.info()["episodes"]["return"]["max"] == 60
        assert queue.info()["unacknowledged"] == 2
        np.testing.assert_equal(queue.sample(3).data, rows(5, 8))
        assert (len(client.buffer("volatile")), client.buffer("volatile").info()["capacity"]) == (0, 5)
        np.testing.assert_equal(client.fetch("policy"), (1, {"w": np.eye(2), "step": (7,)}))
    finally:
        server.kill()


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
