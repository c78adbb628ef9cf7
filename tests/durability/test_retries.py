import random
import socket
import threading

import pytest

import replaybank as rb
from checks import numbered, stored
from replaybank.calls.rows import BufferCalls


def test_a_dropped_reply_stores_nothing_twice(client, proxy):
    buffer = rb.connect(proxy.url).create("a", capacity=9)
    proxy.drop_replies(2)
    ids = buffer.append(numbered(3))
    assert proxy.faults == 2
    assert buffer.at(slice(None)).ids.tolist() == ids.tolist()


def test_repeated_creates_and_deletes_succeed(proxy):
    client = rb.connect(proxy.url)
    proxy.drop_replies(1)
    client.create("a", capacity=9)
    proxy.drop_replies(1)
    client.delete("a")
    assert (proxy.faults, client.buffers()) == (2, {})


def test_a_writer_and_a_learner_through_a_bad_link(proxy):
    buffer = rb.connect(proxy.url).create("a", capacity=3000, kind="prioritized")
    rng = random.Random(0)
    proxy.on_request = proxy.on_reply = lambda data: rng.choice([None] * 12 + ["drop", "cut", 0.002])
    with buffer.writer() as writer, buffer.batches(8) as batches:
        for n in range(3000):
            writer.add({"n": n})
            if n % 50 == 49:
                writer.flush()
                batch = next(batches)
                assert len(set(batch.ids - batch["n"])) == 1
                batch.update_priorities(batch["n"])
    assert stored(buffer) == list(range(3000))
    assert proxy.faults > 10


def test_an_unreachable_server_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(rb.Unavailable, match=f"cannot reach {url}.*refused"):
            rb.connect(url, timeout=0.1).buffers()


def test_a_client_waits_for_a_server_that_starts_later(serve):
    server = serve()
    server.kill()
    starter = threading.Timer(0.1, server.start)
    starter.start()
    assert rb.connect(server.url).buffers() == {}
    starter.join()


def test_a_repeated_clear_spares_the_rows_that_came_since(circular, proxy):
    buffer = circular()
    distant = rb.connect(proxy.url).buffer(buffer.name)
    buffer.append(numbered(3))

    def append_and_drop(data):
        proxy.on_reply = lambda data: None
        buffer.append(numbered(3, 4))
        return "drop"

    proxy.on_reply = append_and_drop
    distant.clear()
    assert stored(buffer) == [3]


def test_samples_that_time_out_use_up_no_writers(circular, monkeypatch):
    buffer, writers, append_call = circular(min_size=100), set(), BufferCalls.append_call

    def spy(calls, chunk, message, *more):
        writers.add(message["writer"])
        return append_call(calls, chunk, message, *more)

    monkeypatch.setattr(BufferCalls, "append_call", spy)
    for _ in range(20):
        buffer.append({"n": [0]})
        with pytest.raises(rb.Timeout):
            buffer.sample(1, timeout=0)
    assert len(writers) == 1
