import threading

import numpy as np
import pytest

import replaybank as rb
from checks import noise, stored
from proxy import Proxy
from replaybank.writing.backlog import BACKLOG_BYTES
from servers import eventually, run_python


def test_a_step_leaves_with_no_further_call(circular):
    buffer = circular()
    writer = buffer.writer()
    for n in range(2):
        writer.add({"n": n})
        eventually(lambda: len(buffer) == n + 1)  # noqa: B023
        eventually(lambda: not any(thread.name == "replaybank-writer" for thread in threading.enumerate()))


def test_steps_keep_their_order(circular):
    buffer = circular(100_000)
    with buffer.writer() as writer:
        for n in range(100_000):
            writer.add({"n": n})
    assert stored(buffer) == list(range(100_000))
    with pytest.raises(rb.InvalidRequest, match="closed"):
        writer.add({"n": 0})


def test_a_program_that_forgets_to_close_loses_nothing(client, circular):
    buffer = circular()
    code = "import sys, replaybank as rb; rb.connect(sys.argv[1]).buffer(sys.argv[2]).writer().add({'n': 7})"
    assert run_python(code, client.url, buffer.name).stderr == ""
    assert stored(buffer) == [7]


def test_a_paused_server_stops_the_writer_at_its_limit(serve, monkeypatch):
    monkeypatch.setattr("replaybank.net.retry.WAIT_SLICE", 0.1)
    server = serve()
    buffer = rb.connect(server.url, timeout=1).create("a", capacity=5000)
    writer, fillers, added = buffer.writer(), noise(5000, (10_000,)), 0
    server.pause()
    with pytest.raises(rb.Unavailable, match="rows for buffer 'a' are not sent"):
        for added in range(5000):
            writer.add({"n": added, "filler": fillers[added]})
    assert added * fillers[0].nbytes == pytest.approx(BACKLOG_BYTES, rel=0.05)
    with pytest.raises((rb.Timeout, rb.Unavailable), match=f"{added} rows"):
        writer.close(timeout=0.1)
    server.resume()
    writer.close()
    assert stored(buffer) == list(range(added))


def test_a_refusal_reaches_the_actor_and_keeps_the_rows(client):
    writer = client.create("a", capacity=9).writer()
    client.delete("a")
    writer.add({"n": 1})
    with pytest.raises(rb.NotFound, match="1 rows for buffer 'a' are not sent"):
        writer.flush()
    with pytest.raises(rb.NotFound):
        writer.add({"n": 2})
    buffer = client.create("a", capacity=9)
    writer.add({"n": 3})
    writer.close()
    assert stored(buffer) == [1, 3]


def test_chunks_fit_a_small_max_body():
    with rb.local(max_body="20kB") as client:
        buffer = client.create("a", capacity=500)
        with buffer.writer() as writer:
            for n in range(500):
                writer.add({"n": n, "filler": np.zeros(100)})
        assert stored(buffer) == list(range(500))
        with pytest.raises(rb.InvalidRequest, match="max-body of 20 kB"):
            buffer.append({"n": np.arange(50_000), "filler": np.zeros((50_000, 100))})
        with pytest.raises(rb.InvalidRequest, match="max-body"):
            client.create("b", capacity=1).writer().add({"x": np.zeros(5000)})


def test_steps_added_in_an_exit_handler_arrive(client, circular):
    buffer = circular()
    code = "import atexit, sys, replaybank as rb; writer = rb.connect(sys.argv[1]).buffer(sys.argv[2]).writer(); "
    code += "[atexit.register(writer.add, {'n': n}) for n in (2, 1)]"
    assert run_python(code, client.url, buffer.name).stderr == ""
    assert stored(buffer) == [1, 2]


def test_an_oversized_value_spares_its_neighbours():
    with rb.local(max_body="20kB") as client:
        buffer = client.create("a", capacity=9)
        with buffer.writer() as writer:
            writer.add({"text": "a"})
            with pytest.raises(rb.InvalidRequest, match="max-body"):
                writer.add({"text": "b" * 30_000})
            writer.add({"text": "c"})
        assert buffer.at(slice(None))["text"] == ["a", "c"]


def test_rows_that_can_never_be_stored_do_not_block_the_writer(client):
    buffer = client.create("a", capacity=9, sequences=rb.Sequences(2, episodes="across"), min_size=1)
    with buffer.writer() as writer:
        client.buffer("a").append({"n": [-1]}, stream="other")
        writer.add({"n": 0.5})
        with pytest.raises(rb.InvalidRequest, match=r"cannot hold 0\.5"):
            writer.flush()
        writer.add({"n": 1})
        writer.add({"n": 2})
    assert buffer.sample(5)["n"].tolist() == [[1, 2]] * 5


NOISE = np.random.default_rng(0).integers(256, size=(1700, 40, 40), dtype=np.uint8)


@pytest.mark.parametrize("way", ["all skipped", "one stored", "fillers", "refused"])
def test_nothing_is_kept_of_a_step_that_is_left_out(way):
    def step(n, **changes):
        return {
            "n": [n] * 4,
            "image": NOISE[4 * n : 4 * n + 4],
            "text": [f"{n}" * 500] * 4,
            "terminated": [way == "fillers"] * 4,
        } | changes

    with rb.local(max_body="100kB") as client, Proxy(client.url) as proxy:
        buffer, sent = rb.connect(proxy.url).create("a", capacity=2000), []
        proxy.on_request = lambda data: sent.append(len(data))
        with buffer.writer(num_envs=4, autoreset="next_step") as writer:
            writer.add(step(0))
            for n in range(1, 400):
                if way == "refused":
                    with pytest.raises(rb.InvalidRequest):
                        writer.add(step(n), priority=1)
                else:
                    writer.add(step(n), skip={"all skipped": True, "one stored": [0, 1, 1, 1], "fillers": None}[way])
            writer.add(step(400))
        batch = buffer.at(slice(None))
        assert batch["n"][-1] == 400 and np.array_equal(batch["image"][-4:], NOISE[1600:1604])
        assert sum(sent) < 1.5 * len(batch) * (1600 + 1500)


@pytest.mark.parametrize("field", ["text", "tokens"])
@pytest.mark.parametrize("vector", [False, True])
def test_a_value_over_max_bytes_is_refused_alone(circular, field, vector):
    def step(n, size):
        row = {
            "n": n,
            "text": "a" * (size if field == "text" else 1),
            "tokens": [n] * (size if field == "tokens" else 1),
        }
        return {name: [value] for name, value in row.items()} if vector else row

    schema = {"n": rb.Field((), int), "text": rb.Field(dtype=str), "tokens": rb.Field((None,), "int8")}
    buffer = circular(max_bytes=10_000, schema=schema)
    with buffer.writer(num_envs=1, autoreset="same_step") if vector else buffer.writer() as writer:
        writer.add(step(0, 5))
        with pytest.raises(rb.InvalidRequest, match="max_bytes of 10 kB"):
            writer.add(step(1, 20_000))
        writer.add(step(2, 5))
    assert stored(buffer) == [0, 2]
