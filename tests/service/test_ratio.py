import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, create, sample
from checks import numbered, probabilities
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.schema import Schema
from replaybank_server.core.settings import Settings
from servers import eventually, waiting

SCHEMA = Schema.declare({"terminated": rb.Field((), bool), "version": rb.Field((), int)})


def random_settings(rng):
    capacity = int(rng.choice([1, 7, 50, 300]))
    settings = {"capacity": capacity, "min_size": rng.choice([None, 1, rng.integers(1, capacity + 1), capacity])}
    if rng.random() < 0.3:
        return Settings(kind="queue", **settings)
    if rng.random() < 0.5:
        length = rng.integers(1, min(capacity, 6) + 1)
        settings["sequences"] = {"length": length, "stride": rng.integers(1, length + 1)}
    return Settings(samples_per_insert=rng.choice([0.1, 1, 8, 64]), slack=rng.choice([None, 0, 5]), **settings)


@pytest.mark.parametrize("seed", range(150))
def test_both_sides_never_wait_at_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    settings, packer = random_settings(rng), Packer(SCHEMA)
    batch_size = int(rng.integers(1, (settings.capacity if settings.kind == "queue" else 64) + 1))
    bounded, append_size = rng.random() < 0.3, rng.integers(1, settings.capacity + 1)

    async def run(service):
        for _ in range(200):
            version = service.buffer.counters["sampled"] // batch_size // 5
            chunk = packer.pack_chunk({"terminated": rng.random(append_size) < 0.2, "version": [version] * append_size})
            chunk.streams[:] = 4
            if rng.random() < 0.5:
                with suppress(rb.Timeout):
                    await append(service, chunk)
            try:
                await sample(service, batch_size, min_version=version if bounded else None)
            except rb.Timeout:
                await append(service, chunk)  # Raises if it has to wait too.
        assert service.buffer.counters["sampled"] > 0

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(asyncio.run(create(catalog, settings.describe() | {"durable": False}))))


@pytest.mark.parametrize("length", [1, 4])
def test_a_real_run_holds_the_ratio(circular, length):
    sequences = rb.Sequences(length, episodes="across") if length > 1 else None
    buffer = circular(5000, samples_per_insert=8, min_size=1000, sequences=sequences)

    def append():
        for _ in range(40):
            buffer.append(numbered(256), stream="a")

    def write():
        with buffer.writer() as writer:
            for n in range(10_000):
                writer.add({"n": n})

    with ThreadPoolExecutor() as pool, buffer.batches(32, timeout=0.3) as batches:
        actors, steps = [pool.submit(append), pool.submit(write)], 0
        while not all(actor.done() for actor in actors):
            try:
                steps += next(batches)["n"].size
            except rb.Timeout:
                continue
        counters = buffer.info()["counters"]
    assert counters["appended"] == 20_240
    assert steps / (counters["appended"] - 1000) == pytest.approx(8, rel=0.02)


def test_whoever_is_ahead_waits_and_spends_nothing(circular):
    buffer = circular(samples_per_insert=2, slack=4)
    buffer.append(numbered(5))
    with pytest.raises(rb.Timeout, match="8 sampled steps behind"):
        buffer.append(numbered(1), timeout=0.01)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(buffer.append, numbered(1))
        eventually(lambda: waiting(buffer))
        (line,) = buffer.info()["waiting"]
        assert line["call"] == "append" and line["seconds"] > 0 and "behind" in line["reason"]
        buffer.sample(20)
        held.result()
    with pytest.raises(rb.Timeout, match="10 sampled steps ahead"):
        buffer.sample(1, timeout=0.01)
    assert (len(buffer), buffer.info()["balance"]) == (6, -10)


def test_a_riding_update_applies_before_the_wait(client, prioritized):
    buffer = prioritized(samples_per_insert=1, slack=0)
    buffer.append(numbered(2))
    with buffer.batches(4, prefetch=0, timeout=0.01) as batches:
        batch = next(batches)
        batch.update_priorities(batch["n"])
        with pytest.raises(rb.Timeout):
            next(batches)
        client.create(buffer.name, capacity=100, kind="prioritized", alpha=1, eps=0, min_size=1, if_exists="resume")
        assert probabilities(buffer) == {1: 1}


def test_a_held_writer_does_not_run_far_ahead(circular):
    buffer = circular(10_000, samples_per_insert=1)
    writer, added = buffer.writer(), []
    with ThreadPoolExecutor() as pool:
        actor = pool.submit(lambda: [added.append(writer.add({"n": n})) for n in range(2000)])
        eventually(lambda: waiting(buffer))
        with pytest.raises(TimeoutError):
            actor.result(0.2)
        assert len(added) <= 500
        buffer.sample(2000)
        actor.result()
    writer.close()


@pytest.mark.parametrize("rows_at_once", [50_500, 500])
def test_the_rows_up_to_min_size_are_not_charged(circular, rows_at_once):
    buffer = circular(100_000, min_size=50_000, samples_per_insert=8)
    for _ in range(2):
        for _ in range(50_500 // rows_at_once):
            buffer.append(numbered(rows_at_once), timeout=0)
        assert buffer.info()["balance"] == 8 * 500
        buffer.clear()


def test_nor_are_the_steps_that_many_environments_need_for_their_first_windows(circular):
    buffer = circular(10_000, min_size=50, samples_per_insert=8, sequences=rb.Sequences(20, episodes="across"))
    with buffer.writer(num_envs=50, autoreset="same_step") as writer:
        for _ in range(21):
            writer.add(numbered(50))
            writer.flush(timeout=5)
    assert buffer.info()["balance"] == 8 * 50


def test_a_buffer_that_is_full_below_min_size_is_warm(circular):
    buffer = circular(10, min_size=10, samples_per_insert=2, sequences=rb.Sequences(4, episodes="across"))
    for _ in range(3):
        buffer.append(numbered(5), stream="a")
    assert buffer.info()["balance"] == 2 * 5


@pytest.mark.parametrize("stop", ["stop", "kill"])
def test_the_warm_up_stays_free_over_restarts(serve, stop):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=1000, min_size=100, samples_per_insert=8, slack=1e6)
    for balance in (0, 8 * 20, 8 * 80):
        buffer.append(numbered(60))
        getattr(server, stop)()
        server.start()
        assert buffer.info()["balance"] == balance


@pytest.fixture
def roomy(circular):
    """Its balance is minus the steps that were charged to the learners."""

    def create(**settings):
        buffer = circular(min_size=100 - 3 * bool(settings), samples_per_insert=1, slack=1e9, **settings)
        buffer.append(numbered(100) | {"version": [50] * 100}, stream="a")
        return buffer

    return create


@pytest.mark.parametrize("prefetch", [1, 2, 5])
def test_raising_min_version_charges_no_dropped_batch(roomy, prefetch):
    buffer = roomy()
    with buffer.batches(8, prefetch=prefetch) as batches:
        for version in range(20):
            batches.min_version = version
            next(batches)
    info = buffer.info()
    assert info["balance"] == -20 * 8 == info["counters"]["unused"] - info["counters"]["sampled"]


@pytest.mark.parametrize("leave", ["break", "raise"])
@pytest.mark.parametrize("length", [1, 4])
def test_short_loops_charge_only_what_they_got(roomy, leave, length):
    buffer = roomy(sequences=rb.Sequences(4, episodes="across")) if length > 1 else roomy()

    def loop():
        for count, _ in enumerate(buffer.batches(8), 1):
            if count == 3 and leave == "break":
                break
            if count == 3:
                raise KeyError

    for _ in range(10):
        with suppress(KeyError):
            loop()
    assert buffer.info()["balance"] == -10 * 3 * 8 * length


def test_a_lost_reply_is_charged_once(roomy, proxy):
    buffer = roomy()
    distant = rb.connect(proxy.url).buffer(buffer.name)
    proxy.drop_replies(3)
    distant.sample(8)
    with distant.batches(8) as batches:
        for _ in range(5):
            proxy.drop_replies(1)
            next(batches)
    proxy.on_reply = lambda data: None
    assert proxy.faults > 3 and buffer.info()["balance"] == -6 * 8


def test_a_cancelled_sample_is_not_charged(roomy, proxy):
    buffer = roomy()

    async def main():
        async with rb.connect_async(proxy.url) as client:
            distant, delays = await client.buffer(buffer.name), [1.0]
            proxy.on_reply = lambda data: delays.pop() if delays else None
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(distant.sample(8), 0.3)

    asyncio.run(main())
    assert (buffer.info()["counters"]["sampled"], buffer.info()["balance"]) == (8, 0)


def test_a_min_size_that_resume_raises_is_free_too(client):
    settings = {"capacity": 1000, "samples_per_insert": 8, "if_exists": "resume"}
    client.create("a", min_size=10, **settings).append(numbered(20))
    buffer = client.create("a", min_size=500, **settings)
    buffer.append(numbered(490))
    assert buffer.info()["balance"] == 8 * 10
