from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from checks import numbered, probabilities
from replaybank.protocol.packer import Packer
from replaybank.protocol.schema import Schema
from replaybank_server.core.blueprint import Blueprint
from replaybank_server.core.buffer import Buffer, Wanted
from replaybank_server.core.settings import Settings
from replaybank_server.core.store import Store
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
def test_both_sides_never_wait_at_once(seed):
    rng = np.random.default_rng(seed)
    settings = random_settings(rng)
    buffer, packer = Buffer("a", settings), Packer(SCHEMA)
    buffer.store = Store(Blueprint(settings, SCHEMA), 0, 0)
    batch_size = rng.integers(1, (settings.capacity if buffer.queue else 64) + 1)
    bounded, append_size = rng.random() < 0.3 and not buffer.queue, rng.integers(1, settings.capacity + 1)
    for _ in range(200):
        version = buffer.counters["sampled"] // batch_size // 5
        wanted = Wanted(batch_size, min_version=version if bounded else None)
        reasons = buffer.why_not_sample(wanted), buffer.why_not_append()
        assert None in reasons, (settings, batch_size, reasons)
        if reasons[0] is None and (reasons[1] or rng.random() < 0.5):
            buffer.take(buffer.plan_take(wanted), 0, 0) if buffer.queue else buffer.sample(wanted, batch_size)
        else:
            chunk = packer.pack_chunk({"terminated": rng.random(append_size) < 0.2, "version": [version] * append_size})
            chunk.streams[:] = 4
            buffer.append(chunk)
    assert buffer.counters["sampled"] > 0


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
    assert steps / counters["appended"] == pytest.approx(8, rel=0.02)


def test_whoever_is_ahead_waits_and_spends_nothing(circular):
    buffer = circular(samples_per_insert=2, slack=4)
    buffer.append(numbered(5))
    with pytest.raises(rb.Timeout, match="10 sampled steps behind"):
        buffer.append(numbered(1), timeout=0.01)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(buffer.append, numbered(1))
        eventually(lambda: waiting(buffer))
        (line,) = buffer.info()["waiting"]
        assert line["call"] == "append" and line["seconds"] > 0 and "behind" in line["reason"]
        buffer.sample(20)
        held.result()
    with pytest.raises(rb.Timeout, match="8 sampled steps ahead"):
        buffer.sample(1, timeout=0.01)
    assert (len(buffer), buffer.info()["balance"]) == (6, -8)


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
