import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import replaybank as rb
from checks import numbered
from servers import eventually, waiting


def test_a_timeout_says_what_it_waited_for(circular):
    buffer = circular(min_size=10)
    buffer.append(numbered(3))
    with pytest.raises(TimeoutError, match="3 of 10"):
        buffer.sample(1, timeout=0.2)


def test_min_size_defaults_to_the_batch_size_or_the_capacity(circular):
    buffer = circular(5, min_size=None)
    buffer.append(numbered(3))
    assert len(buffer.sample(3, timeout=0)) == 3
    with pytest.raises(rb.Timeout, match="3 of 5"):
        buffer.sample(32, timeout=0)
    buffer.append(numbered(2))
    assert len(buffer.sample(32, timeout=0)) == 32


def test_a_long_wait_logs_its_reason(circular, caplog, monkeypatch):
    monkeypatch.setattr("replaybank.net.retry.WAIT_SLICE", 0.02)
    buffer = circular(min_size=10)
    with ThreadPoolExecutor() as pool:
        sample = pool.submit(buffer.sample, 1, timeout=20)
        eventually(lambda: caplog.text.count("0 of 10 rows") > 1)
        buffer.append(numbered(10))
        assert len(sample.result()) == 1


def test_waiters_do_not_use_up_the_server(circular, http):
    buffer = circular()
    with ThreadPoolExecutor(100) as pool:
        samples = [pool.submit(buffer.sample, 1 + n % 3, timeout=30) for n in range(100)]
        eventually(lambda: waiting(buffer) == 100)
        assert http.get("/healthz").status_code == 200
        buffer.append(numbered(7, 8))
        assert {sample.result()["n"][0] for sample in samples} == {7}


def test_actors_may_start_first(client):
    with pytest.raises(rb.NotFound, match="no buffer 'late'"):
        client.buffer("late", timeout=0.05)
    with ThreadPoolExecutor() as pool:
        found = pool.submit(client.buffer, "late")
        with pytest.raises(TimeoutError):
            found.result(0.1)
        client.create("late", capacity=1)
        assert found.result().name == "late"


def test_a_wait_ends_when_the_caller_hangs_up(circular, http):
    buffer = circular()
    with pytest.raises(httpx.ReadTimeout):
        http.post(f"/v1/buffers/{buffer.name}/sample", json={"batch_size": 1}, timeout=0.2)
    eventually(lambda: not waiting(buffer))
    buffer.append(numbered(1))
    assert buffer.info()["counters"]["sampled"] == 0


def test_a_wait_follows_a_replace_and_ends_with_a_delete(client):
    buffer = client.create("a", capacity=9)
    with ThreadPoolExecutor() as pool:
        one, five = pool.submit(buffer.sample, 1), pool.submit(buffer.sample, 5)
        eventually(lambda: waiting(buffer) == 2)
        client.create("a", capacity=9, if_exists="replace").append(numbered(1))
        assert len(one.result()) == 1
        client.delete("a")
        assert isinstance(five.exception(), rb.NotFound)


@pytest.mark.parametrize("prefetching", [False, True])
def test_ctrl_c_leaves_the_client_usable(circular, prefetching):
    buffer = circular()
    batches = buffer.batches(3)

    def interrupt():
        eventually(lambda: waiting(buffer))
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        next(batches) if prefetching else buffer.sample(3, timeout=30)
    signal.signal(signal.SIGINT, previous)
    assert len(buffer.append(numbered(2))) == 2
    assert (len(buffer.sample(5)), len(next(batches))) == (5, 3)


def test_shutdown_tells_the_waiters(serve):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=9)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx.post, f"{server.url}/v1/buffers/a/sample", json={"batch_size": 1}, trust_env=False)
        eventually(lambda: waiting(buffer))
        assert server.stop() == 0
        assert reply.result().json() == {"error": "Unavailable", "message": "the server is stopping"}
    assert "Traceback" not in server.log.read_text()
