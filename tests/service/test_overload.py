import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, create, sample
from checks import noise, numbered
from replaybank_server.api.http.backpressure import Allowance, AppendGate
from replaybank_server.core import receipts
from servers import eventually, waiting


@pytest.fixture
def impatient(serve, tmp_path):
    """A server that drops a stalled connection at its second look."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'replaybank_server' in sys.orig_argv:\n"
        "    from replaybank_server import server\n"
        "    from replaybank_server.api.http import connections\n"
        "    server._SWEEP_SECONDS, connections.STALL_SECONDS = 1, 0\n"
    )
    return serve("--max-body=20MB", "--max-memory=200MB", env={"PYTHONPATH": str(tmp_path)})


def test_stalled_callers_are_dropped_but_waiting_ones_are_not(impatient):
    client = rb.connect(impatient.url)
    client.create("big", capacity=1, min_size=1).append({"x": np.zeros((1, 10**6))})
    empty = client.create("empty", capacity=1)
    head = "POST /v1/buffers/big/{} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    head += "accept: application/msgpack\r\ncontent-length: {}\r\n\r\n"
    starts = ["", "GET /hea", head.format("append", 10**7) + "{", head.format("sample", 17) + '{"batch_size": 9}']
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(empty.sample, 1)
        stalled = [socket.create_connection(("127.0.0.1", impatient.port), timeout=30) for _ in starts]
        for connection, start in zip(stalled, starts, strict=True):
            connection.sendall(start.encode())
        assert stalled[-1].recv(12) == b"HTTP/1.1 200"
        with pytest.raises(rb.Timeout, match="large replies"):
            client.buffer("big").sample(1, timeout=0)
        assert len(client.buffer("big").sample(1)) == 1  # Once the reader that stalled has been dropped.
        for connection in stalled[:-1]:
            assert connection.recv(1) == b""
        assert waiting(empty) == 1
        empty.append(numbered(1))
        patient.result()


def test_endless_headers_end_the_connection(http):
    with socket.create_connection(("127.0.0.1", http.base_url.port), timeout=20) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            for _ in range(100):
                connection.sendall(b"x" * 2**20)


@pytest.mark.parametrize(
    ("media_type", "body", "complaint"),
    [
        ("application/json", b" " * (2**24 + 1), "JSON's limit"),
        ("application/msgpack", b"\xdd\0\x20\0\0" + b"\x90" * 2**21, "over 4,194,304 values"),
    ],
    ids=["json", "msgpack"],
)
def test_a_small_body_cannot_stand_for_huge_objects(circular, http, media_type, body, complaint):
    headers = {"content-type": media_type, "accept": "application/json"}
    assert (
        complaint in http.post(f"/v1/buffers/{circular().name}/append", content=body, headers=headers).json()["message"]
    )


def test_limits_on_rows_fields_and_nesting(circular):
    nested = {"x": [1]}
    for _ in range(16):
        nested = {"x": nested}
    for rows, complaint in [
        (nested, "limit of 16"),
        ({str(n): [1] for n in range(1025)}, "1 to 1024 fields"),
        ({"x": np.zeros((2**30, 0))}, "rows are over the limit"),
    ]:
        with pytest.raises(rb.InvalidRequest, match=complaint):
            circular().append(rows)


def test_the_limit_on_buffers(client):
    for n in range(1024):
        client.create(str(n), capacity=1)
    with pytest.raises(rb.OutOfSpace, match="limit of 1024 buffers"):
        client.create("more", capacity=1)


def test_the_limit_on_writers_gives_way_to_silence_and_receipts_expire(monkeypatch):
    table = receipts.Receipts(2)
    for writer in (1, 2):
        table.record(receipts.RequestId(writer, 1))
    with pytest.raises(rb.OutOfSpace, match="limit of 2 writers"):
        table.find(receipts.RequestId(3, 1))
    table._crowded_seconds = 0
    assert table.find(receipts.RequestId(3, 1)) is None
    table.expire()
    assert table.find(receipts.RequestId(1, 1))
    monkeypatch.setattr(receipts, "_KEEP_SECONDS", -5)
    table.expire()
    assert not table.latest


def test_the_limit_on_a_queue_s_readers(tmp_path, monkeypatch):
    async def run(catalog):
        service = await create(catalog, {"capacity": 9, "kind": "queue"})
        await append(service, chunk_of({"n": [1, 2]}))
        await sample(service, 1, (1, 1))
        with pytest.raises(rb.OutOfSpace, match="limit of 1 readers"):
            await sample(service, 1, (2, 1))

    monkeypatch.setattr("replaybank_server.service.buffers.queue_service.MAX_READERS", 1)
    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(catalog))


def test_an_index_that_outgrows_the_budget_is_refused_and_loses_nothing():
    texts = [str(n) for n in range(50_000)]
    with rb.local(max_memory="3MB") as client:
        buffer = client.create("a", capacity=50_000)
        buffer.append({"text": texts[:25_000]})
        with pytest.raises(rb.OutOfSpace, match=r"max-memory of 3 MB.*lower capacity"):
            buffer.append({"text": texts[25_000:]})
        assert buffer.at(slice(None))["text"] == texts[:25_000]
        client.create("a", capacity=15_000, if_exists="resume")
        for start in range(25_000, 50_000, 5000):
            buffer.append({"text": texts[start : start + 5000]})
        assert buffer.at(slice(None))["text"] == texts[-15_000:]


def test_a_reply_may_be_larger_than_memory_only_where_it_is_sent_as_it_is_read():
    with rb.local(max_memory="4MB", max_body="1MB") as client:
        frames, rows = client.create("frames", capacity=1), client.create("rows", capacity=1)
        frames.append({"x": noise(1, (100, 100))})
        rows.append({"x": np.zeros((1, 100))})
        assert (frames.sample(10_000)["x"] == noise(1, (100, 100))).all()
        with pytest.raises(rb.OutOfSpace, match="would take 8 MB of the server's memory"):
            rows.sample(10_000)


def test_refusals_for_size_name_what_to_change():
    with rb.local(max_memory="2MB", max_body="100kB") as client:
        with pytest.raises(rb.InvalidRequest, match="max-body of 100 kB: it has to fit one request"):
            client.publish("policy", np.zeros(50_000))
        with pytest.raises(rb.OutOfSpace, match="24 bytes are set aside for each of 84,000 rows, so lower its"):
            client.create("a", capacity=84_000, max_bytes="9GB", schema={"text": rb.Field(dtype=str)})
        client.create("b", capacity=10**6, max_bytes="1.999MB", schema={"text": rb.Field(dtype=str)})
        with pytest.raises(rb.OutOfSpace, match="so 15 kB are lacking"):
            client.create("c", capacity=1000)


def test_appends_pass_in_order_a_few_at_a_time():
    async def main():
        append_gate, passed, seen = AppendGate(), [], []

        async def append(n):
            await append_gate.enter()
            passed.append(n)

        tasks = [asyncio.create_task(append(n)) for n in range(30)]
        while len(passed) < 30:
            await asyncio.sleep(0)
            seen.append(len(passed))
        assert passed == list(range(len(tasks))) and max(np.diff([0, *seen])) == 4

    asyncio.run(main())


def test_large_bodies_wait_for_room():
    async def main():
        allowance = Allowance(10)
        await allowance.reserve(6)
        second = asyncio.create_task(allowance.reserve(6))
        await asyncio.sleep(0.01)
        assert not second.done()
        allowance.release(6)
        await second

    asyncio.run(main())


def test_waiting_appends_keep_nobody_out():
    rows = {"x": noise(1, (800_000,))}
    with rb.local(max_body="1MB", max_memory="20MB") as client, ThreadPoolExecutor(6) as pool:
        queue, other = client.create("q", capacity=1, kind="queue"), client.create("other", capacity=1)
        appends = [pool.submit(queue.append, rows) for _ in range(6)]
        eventually(lambda: waiting(queue) == 2)
        assert client.publish("policy", rows) == 1 and len(other.append(rows, timeout=0)) == 1
        assert sum(append.done() for append in appends) == 1
        assert sum(len(queue.sample(1)) for _ in appends) == 6
