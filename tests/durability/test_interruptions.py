"""Exceptions, Ctrl-C, cancellation and signal handlers lose no row."""

import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import signal
import sys
import threading

import pytest

import replaybank as rb
from checks import film, numbered, stored
from servers import eventually, run_python

# Python swallows a Ctrl-C that comes while it discards a generator.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

FRAMES = film(40, (32, 32))


@pytest.fixture
def queue(client):
    queue = client.create("q", capacity=2000, kind="queue", min_size=1)
    queue.append(numbered(6))
    return queue


def drain(queue):
    return queue.sample(2000, timeout=0)["n"].tolist() if len(queue) else []


@contextlib.contextmanager
def interrupt_at(count, interruption):
    """Runs `interruption` where a signal handler could: as the client's `count`th function starts or C call ends."""
    events, fired = itertools.count(1), []

    def profile(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith("replaybank.")
        if ours and event in ("call", "c_return") and next(events) == count:
            sys.setprofile(None)
            fired.append(True)
            interruption()

    sys.setprofile(profile)
    try:
        yield fired
    finally:
        sys.setprofile(None)


def ctrl_c():
    raise KeyboardInterrupt


def in_a_with(queue, work):
    with queue.batches(2) as batches:
        for batch in batches:
            work(batch)


def in_a_bare_loop(queue, work):
    for batch in queue.batches(2):
        work(batch)


def with_a_finally(queue, work):
    batches = queue.batches(2)
    try:
        for batch in batches:
            work(batch)
    finally:
        batches.close()


def under_closing(queue, work):
    with contextlib.closing(queue.batches(2)) as batches:
        for batch in batches:
            work(batch)


def through_a_generator(queue, work):
    def generate():
        with queue.batches(2) as batches:
            yield from batches

    for batch in generate():
        work(batch)


@pytest.mark.parametrize("loop", [in_a_with, in_a_bare_loop, with_a_finally, under_closing, through_a_generator])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_the_batch_in_hand_goes_back_at_once(queue, loop, error):
    def work(batch):
        if batch["n"][0] == 2:
            raise error

    with pytest.raises(error):
        loop(queue, work)
    assert drain(queue) == [2, 3, 4, 5]


def test_a_clean_close_acknowledges_also_while_an_older_error_is_handled(queue):
    try:
        raise KeyError
    except KeyError:
        with queue.batches(2) as batches:
            next(batches)
    assert (queue.info()["unacknowledged"], drain(queue)) == (0, [2, 3, 4, 5])


def test_an_error_after_asking_for_the_next_repeats_nothing(queue):
    with pytest.raises(rb.Timeout), queue.batches(6, timeout=0) as batches:
        for _ in batches:
            pass
    assert (queue.info()["unacknowledged"], len(queue)) == (0, 0)


def forgets_its_arguments(batches):
    def handler(number, frame):
        del number, frame
        batches.close()

    return handler


def is_no_plain_function(batches):
    return functools.partial(lambda target, *_: target.close(), batches)


@pytest.mark.parametrize("handler_for", [forgets_its_arguments, is_no_plain_function])
def test_a_close_in_a_signal_handler_gives_the_batch_back(queue, handler_for):
    batches = queue.batches(2)
    next(batches)
    previous = signal.signal(signal.SIGTERM, handler_for(batches))
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)
    assert drain(queue) == list(range(6))


@pytest.mark.parametrize("tidying", ["pass", "atexit.register(batches.close)"])
def test_a_program_that_crashes_gives_the_batch_back(client, queue, tidying):
    code = "import atexit, sys, replaybank as rb; batches = rb.connect(sys.argv[1]).buffer('q').batches(2); "
    code += f"next(batches); {tidying}; 1 / 0"
    assert "ZeroDivisionError" in run_python(code, client.url).stderr
    assert drain(queue) == list(range(6))


@pytest.mark.parametrize("call", ["sample", "next", "close in a handler"])
def test_an_interruption_at_any_point_of_a_read_loses_nothing(queue, call):
    queue.append(numbered(6, 1500))
    got = []
    for count in itertools.count(1):
        with queue.batches(1) as batches:
            got += next(batches).ids.tolist() if call == "next" else []
            interruption = batches.close if call == "close in a handler" else ctrl_c
            with contextlib.suppress(KeyboardInterrupt, StopIteration), interrupt_at(count, interruption) as fired:
                batch = queue.sample(1) if call == "sample" else next(batches)
                got += batch.ids.tolist()
        if not fired:
            break
    got += queue.sample(2000).ids.tolist()
    assert count > 50 and len(set(got)) == 1500
    # A handler cannot know that the batch which has just arrived will be finished.
    assert len(got) <= 1500 + (call == "close in a handler")


def test_cancelling_at_any_await_loses_and_repeats_nothing(client, queue):
    queue.append(numbered(6, 1000))

    async def main():
        got, cancelled = [], 0
        async with rb.connect_async(client.url) as distant:
            reader = await distant.buffer("q")
            for turns in range(300):
                task = asyncio.create_task(reader.sample(1))
                for _ in range(turns):
                    await asyncio.sleep(0)
                for _ in range(1 + turns % 2):
                    task.cancel()
                    await asyncio.sleep(0)
                try:
                    got += (await task)["n"].tolist()
                except asyncio.CancelledError:
                    cancelled += 1
        return got, cancelled

    got, cancelled = asyncio.run(main())
    assert cancelled > 10 and sorted(got + drain(queue)) == list(range(1000))


def test_a_wait_for_that_runs_out_during_the_acknowledgement(queue, proxy):
    async def main():
        async with rb.connect_async(proxy.url) as client:
            reader, delays = await client.buffer("q"), [2.0, None]
            proxy.on_reply = lambda data: delays.pop() if delays else None
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reader.sample(2), 0.5)

    asyncio.run(main())
    assert drain(queue) == list(range(6))


@pytest.mark.parametrize("read", [lambda queue: queue.sample(2), lambda queue: next(queue.batches(2))])
def test_a_read_that_fails_while_the_server_is_paused(serve, monkeypatch, read):
    monkeypatch.setattr("replaybank.net.retry.WAIT_SLICE", 0.1)
    server = serve()
    queue = rb.connect(server.url, timeout=0).create("q", capacity=2000, kind="queue", min_size=1)
    queue.append(numbered(4))
    server.pause()
    with pytest.raises(rb.Unavailable):
        read(queue)
    server.resume()
    eventually(lambda: not any(thread.name == "replaybank-reader" for thread in threading.enumerate()))
    assert drain(queue) == list(range(4))


def test_a_batch_goes_back_once_a_crashed_server_has_returned(serve):
    server = serve()
    queue = rb.connect(server.url).create("q", capacity=2000, kind="queue", min_size=1)
    queue.append(numbered(4))
    with pytest.raises(KeyError), queue.batches(2) as batches:
        next(batches)
        server.kill()
        raise KeyError
    server.start()
    eventually(lambda: len(queue) == 4)


@pytest.mark.parametrize("call", ["sample", "batches"])
def test_a_batch_whose_return_is_late_still_comes_first(queue, proxy, call):
    remote = rb.connect(proxy.url, timeout=0.2).buffer("q")
    batches = remote.batches(2)
    read = {"sample": lambda: remote.sample(2), "batches": lambda: next(batches)}[call]
    proxy.on_request = lambda data: "drop" if b"/acknowledge" in data and b"revocable\xc2" in data else None
    proxy.on_reply = lambda data: "drop"
    with pytest.raises(rb.Unavailable):
        read()
    assert queue.info()["unacknowledged"] == 2
    proxy.on_reply = lambda data: None
    assert read()["n"].tolist() == [0, 1]
    proxy.on_request = lambda data: None
    batches.close()


def test_a_request_that_arrives_after_its_reader_s_close_takes_nothing(queue, http):
    http.post("/v1/buffers/q/acknowledge", json={"reader": 7, "sequence": 0})
    assert http.post("/v1/buffers/q/sample", json={"batch_size": 2, "reader": 7, "sequence": 1}).status_code == 409
    assert len(queue) == 6


def test_a_handle_from_before_the_buffer_became_a_queue_takes_no_row_unseen(client):
    old = client.create("a", capacity=2000)
    queue = client.create("a", capacity=2000, kind="queue", min_size=1, if_exists="replace")
    queue.append(numbered(9))
    with pytest.raises(rb.InvalidRequest, match="is a queue"), old.batches(2) as batches:
        got = next(batches)["n"].tolist()
        next(batches)
    assert got + old.sample(1)["n"].tolist() + drain(queue) == list(range(9))
    assert queue.info()["unacknowledged"] == 0


def row(n):
    return {"n": n, "frame": FRAMES[n % 40], "text": str(n)}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_flush_or_close_in_a_signal_handler_sends_each_step_once(circular, goes_on):
    buffer, numbers, added = circular(10_000), itertools.count(), []
    buffer.append({name: [value] for name, value in row(next(numbers)).items()})
    added.append(0)

    def handler():
        writer.flush(timeout=20) if goes_on else writer.close(timeout=20)
        assert set(added) <= set(stored(buffer))

    for count in itertools.count(1):
        with buffer.writer() as writer, contextlib.suppress(rb.InvalidRequest):
            writer.add(row(n := next(numbers)))
            added.append(n)
            with interrupt_at(count, handler) as fired:
                for _ in range(2):
                    writer.add(row(n := next(numbers)))
                    added.append(n)
                    writer.flush()
        if not fired:
            break
    batch = buffer.at(slice(None))
    assert count > 100 and batch["n"].tolist() == added and batch["text"] == list(map(str, added))
    assert (batch["frame"] == FRAMES[batch["n"] % 40]).all()


@pytest.mark.timeout(120)
def test_ctrl_c_at_any_point_of_a_write_leaves_the_writer_working(circular):
    buffer, numbers, added = circular(10_000), itertools.count(), []
    with buffer.writer() as writer:
        for count in itertools.count(1):
            with contextlib.suppress(KeyboardInterrupt), interrupt_at(count, ctrl_c) as fired:
                writer.add(row(n := next(numbers)))
                added.append(n)
                writer.flush()
            writer.flush()
            if not fired:
                break
    batch = buffer.at(slice(None))
    found = batch["n"].tolist()
    assert count > 50 and found == sorted(set(found)) and set(added) <= set(found)
    assert batch["text"] == list(map(str, found)) and (batch["frame"] == FRAMES[batch["n"] % 40]).all()


STOPPED_BY_A_SIGNAL = """
import itertools, os, signal, sys, replaybank as rb
writer, added = rb.connect(sys.argv[1]).buffer(sys.argv[2]).writer(), 0
def stop(*_):
    writer.close(timeout=20)
    print(added, flush=True)
    os._exit(0)
signal.signal(signal.SIGALRM, stop)
signal.setitimer(signal.ITIMER_REAL, 0.05)
for n in itertools.count():
    writer.add({"n": n})
    added += 1
"""


def test_a_real_signal_handler_closes_a_busy_writer(client, circular):
    for _ in range(6):
        buffer = circular(1_000_000)
        added = int(run_python(STOPPED_BY_A_SIGNAL, client.url, buffer.name).stdout)
        assert stored(buffer) in (list(range(added)), list(range(added + 1)))


def test_a_writer_never_asks_whether_the_main_thread_is_alive(circular, monkeypatch):
    """A Ctrl-C inside that call makes Python take the main thread for dead."""
    askers, is_alive = [], threading.Thread.is_alive

    def spy(thread):
        askers.append(threading.current_thread())
        return is_alive(thread)

    monkeypatch.setattr(threading.Thread, "is_alive", spy)
    with circular().writer() as writer:
        for n in range(3):
            writer.add({"n": n})
            writer.flush()
    assert threading.main_thread() not in askers


def add_without_closing(buffer, n, vector):
    if vector:
        buffer.writer(num_envs=1, autoreset="same_step").add({"n": [n]})
    else:
        buffer.writer().add({"n": n})


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("method", "vector"), [("fork", False), ("fork", True), ("spawn", False)])
def test_a_writer_that_is_dropped_in_a_pool_s_task_sends_its_steps(circular, method, vector):
    buffer = circular()
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.starmap(add_without_closing, [(buffer, n, vector) for n in range(6)])
    assert sorted(stored(buffer)) == list(range(6))


@pytest.mark.parametrize("callback", ["on_message_begin", "on_headers_complete", "on_message_complete"])
@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit, ZeroDivisionError])
def test_a_signal_while_a_reply_is_parsed_is_not_taken_for_a_bad_reply(queue, callback, interruption):
    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == callback:
            raise interruption  # Which also ends the profiling.

    try:
        with pytest.raises(interruption):
            sys.setprofile(profile)
            len(queue)
    finally:
        sys.setprofile(None)
    assert len(queue) == 6
