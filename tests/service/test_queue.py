import asyncio
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, create, sample
from checks import film, numbered
from servers import eventually, waiting


@pytest.fixture
def queue(client):
    return client.create("q", capacity=4, kind="queue")


def test_rows_leave_once_oldest_first(queue):
    queue.append(numbered(3))
    queue.append(numbered(3, 7))
    with pytest.raises(rb.Timeout, match="holds 7 of 4"):
        queue.append(numbered(1), timeout=0.01)
    assert [queue.sample(3)["n"].tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(rb.Timeout, match="1 of 2"):
        queue.sample(2, timeout=0.01)
    assert (len(queue), queue.info()["unacknowledged"]) == (1, 0)


def test_min_size_lets_a_reader_drain(client):
    queue = client.create("q", capacity=9, kind="queue", min_size=1)
    queue.append(numbered(3))
    assert queue.sample(9)["n"].tolist() == [0, 1, 2]


def test_what_a_queue_refuses(client, queue):
    ids = queue.append(numbered(1))
    for call, complaint in [
        (lambda: queue.append(numbered(5)), "more than queue"),
        (lambda: queue.sample(5), "more than the queue"),
        (lambda: queue.sample(1, n_step=2, gamma=1), "does not take n_step"),
        (lambda: queue.batches(1, prefetch=2), "no prefetch"),
        (lambda: queue.update(ids, numbered(1)), "is a queue, whose rows cannot"),
        (lambda: queue.writer(num_envs=5, autoreset="same_step"), "does not fit"),
        (lambda: client.create("r", capacity=4, kind="queue", samples_per_insert=1), "does not apply"),
    ]:
        with pytest.raises(rb.InvalidRequest, match=complaint):
            call()


def test_every_row_once_and_in_order_through_a_bad_link(proxy):
    queue = rb.connect(proxy.url).create("q", capacity=50, kind="queue")
    rng = random.Random(0)
    proxy.on_reply = lambda data: rng.choice([None] * 10 + ["drop", "cut"])

    def write(actor):
        with queue.writer() as writer:
            for n in range(600):
                writer.add({"actor": actor, "n": n})

    def read():
        with queue.batches(8) as batches:
            return [next(batches) for _ in range(100)]

    with ThreadPoolExecutor(7) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        list(pool.map(write, range(4)))
        batches = sorted((batch for reader in readers for batch in reader.result()), key=lambda batch: batch.ids[0])
    actors, numbers = (np.concatenate([batch[name] for batch in batches]) for name in ("actor", "n"))
    assert all(numbers[actors == actor].tolist() == list(range(600)) for actor in range(4))
    assert proxy.faults > 20 and (len(queue), queue.info()["unacknowledged"]) == (0, 0)


def test_a_batch_that_never_arrived_goes_to_the_next_reader(queue, http):
    frames = film(4, (40, 40))
    queue.append(numbered(4) | {"frame": frames, "text": ["a", "bb", "", "d"]})
    request = {"batch_size": 3, "reader": 7, "sequence": 1}
    first, again = (http.post("/v1/buffers/q/sample", json=request).json() for _ in range(2))
    assert first == again and queue.info()["unacknowledged"] == 3
    http.post("/v1/buffers/q/acknowledge", json={"reader": 7, "sequence": 0})
    assert queue.sample(1)["n"].tolist() == [0]
    rest = queue.sample(3)
    assert rest["text"] == ["bb", "", "d"] and np.array_equal(rest["frame"], frames[1:])


def test_ctrl_c_loses_no_batch(queue, proxy):
    distant = rb.connect(proxy.url).buffer("q")
    queue.append(numbered(2))

    def interrupt_and_delay(data):
        proxy.on_reply = lambda data: None
        os.kill(os.getpid(), signal.SIGINT)
        return 1.0

    proxy.on_reply = interrupt_and_delay
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        distant.sample(2)
    signal.signal(signal.SIGINT, previous)
    assert distant.sample(2, timeout=5)["n"].tolist() == [0, 1]


def test_a_silent_reader_expires(tmp_path, monkeypatch):
    async def run(catalog):
        service = await create(catalog, {"capacity": 9, "kind": "queue"})
        await append(service, chunk_of(numbered(3)))
        await sample(service, 2, (7, 1))
        service.tick()
        assert service.buffer.size == 1
        monkeypatch.setattr("replaybank_server.core.tables.leases.LEASE_SECONDS", -1)
        service.tick()
        assert (await sample(service, 3))["n"].tolist() == [0, 1, 2]

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(catalog))


def test_max_bytes_holds_writers_but_never_a_starving_reader(client):
    queue = client.create("q", capacity=100, kind="queue", max_bytes=1000)
    queue.append({"text": [b"a" * 2000]})
    writer = threading.Thread(target=queue.append, args=({"text": [b"b" * 2000]},))
    writer.start()
    eventually(lambda: waiting(queue))
    assert [text[:1] for text in queue.sample(2)["text"]] == [b"a", b"b"]
    writer.join()


def test_a_slow_reader_holds_up_nobody_and_its_rows_can_be_read_once_they_are_back(client, http, tmp_path):
    queue, frames = client.create("q", capacity=4, kind="queue"), film(99, (32, 32))
    request = {"batch_size": 2, "reader": 7, "sequence": 1}
    for first in range(0, 99, 3):
        queue.append(numbered(first, first + 3) | {"frame": frames[first : first + 3]}, timeout=0, stream="s")
        assert http.post("/v1/buffers/q/sample", json=request).json()["rows"]["n"] == [0, 1]
        if 0 < first < 96:
            queue.sample(3)
    http.post("/v1/buffers/q/acknowledge", json={"reader": 7, "sequence": 0}).raise_for_status()
    numbers = [0, 1, 95, 96, 97, 98]
    assert queue.export(tmp_path / "q.npz") == (6, 0)
    for buffer in (queue, client.import_dataset("copy", tmp_path / "q.npz")):
        assert np.array_equal(buffer.at(slice(None))["frame"], frames[numbers])
    assert queue.get(queue.at([2, 0, 2]).ids)["n"].tolist() == [95, 0, 95]
    assert np.array_equal(queue.sample(4)["frame"], frames[numbers[:4]])
