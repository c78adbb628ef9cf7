import asyncio
import copy
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from checks import numbered, probabilities
from servers import eventually, run_python, waiting


@pytest.fixture
def buffer(prioritized):
    buffer = prioritized()
    buffer.append(numbered(4))
    return buffer


@pytest.mark.parametrize("prefetch", [0, 1, 2, 5])
def test_updates_ride_on_later_requests(buffer, prefetch):
    with buffer.batches(4, prefetch=prefetch) as batches:
        batch = next(batches)
        batch.update_priorities(batch["n"] == 2)
        later = [next(batches)["n"].tolist() for _ in range(prefetch + 3)]
    assert later[-1] == [2] * 4


def test_leaving_the_loop_sends_the_last_update(buffer):
    for batch in buffer.batches(4):
        given = batch["n"] + 1.0
        batch.update_priorities(given)
        given[:] = 0
        break
    assert probabilities(buffer) == {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}
    batch.update_priorities(np.ones(4))
    assert probabilities(buffer) == dict.fromkeys(range(4), 0.25)


def test_no_more_is_drawn_than_was_asked_for(buffer):
    with buffer.batches(4, prefetch=2) as batches:
        next(batches)
        eventually(lambda: buffer.info()["counters"]["sampled"] == 12)
    assert list(batches) == []


def test_the_iterator_goes_on_after_a_timeout(circular):
    buffer = circular()
    with buffer.batches(2, timeout=0.05) as batches:
        with pytest.raises(rb.Timeout):
            next(batches)
        buffer.append(numbered(1))
        assert next(batches)["n"].tolist() == [0, 0]


def test_a_late_or_repeated_update_never_overwrites_a_newer_one(buffer, http):
    ids = buffer.at(slice(None)).ids.tolist()
    for number, chosen, priority in [(2, ids[:2], 1), (1, ids[1:], 4), (2, ids[:2], 9)]:
        update = {"ids": chosen, "priorities": [priority] * len(chosen), "order": [5, number]}
        http.post(f"/v1/buffers/{buffer.name}/priorities", json=update)
    assert probabilities(buffer) == {0: 0.1, 1: 0.1, 2: 0.4, 3: 0.4}


def test_closing_does_not_undo_a_later_update(buffer):
    with buffer.batches(4) as batches:
        batch = next(batches)
        batch.update_priorities([5] * 4)
        next(batches)
        eventually(lambda: buffer.info()["counters"]["updated"] == 4)
        buffer.update_priorities(batch.ids, batch["n"] + 1)
    assert probabilities(buffer) == {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}


def test_a_close_that_fails_keeps_the_updates(buffer, proxy):
    batches = rb.connect(proxy.url, timeout=0).buffer(buffer.name).batches(4)
    batch = next(batches)
    batch.update_priorities(batch["n"] == 3)
    proxy.on_request = lambda data: "drop"
    with pytest.raises(rb.Unavailable):
        batches.close()
    proxy.on_request = lambda data: None
    batches.close()
    assert probabilities(buffer) == {3: 1}


def test_the_timeout_counts_from_next(circular):
    buffer = circular(samples_per_insert=1, slack=0)
    buffer.append(numbered(1))
    with buffer.batches(2, prefetch=1, timeout=0.01) as batches:
        next(batches)
        time.sleep(0.1)
        buffer.append(numbered(9))
        assert len(next(batches)) == 2


def test_another_thread_can_close_a_waiting_iterator(circular):
    buffer = circular()
    batches = buffer.batches(1)
    with ThreadPoolExecutor() as pool:
        drawn = pool.submit(list, batches)
        eventually(lambda: waiting(buffer))
        batches.close()
        assert drawn.result() == []


def test_a_pickled_batch_still_updates(buffer):
    batch = pickle.loads(pickle.dumps(next(buffer.batches(4))))
    batch.update_priorities(batch["n"] == 1)
    assert probabilities(buffer) == {1: 1}


@pytest.mark.parametrize("duplicate", [lambda batches: pickle.loads(pickle.dumps(batches)), copy.deepcopy])
@pytest.mark.parametrize("kind", ["circular", "queue"])
def test_a_pickled_iterator_yields_batches_under_the_same_options(circular, duplicate, kind):
    buffer = circular(kind=kind)
    buffer.append({"version": [0, 1, 1, 1, 1]})
    with buffer.batches(2) as batches:
        batches.min_version = 1
        next(batches)
        with duplicate(batches) as twin:
            assert next(twin)["version"].tolist() == [1, 1]


def test_no_pickled_batch_holds_the_token(serve):
    token = "the-secret-of-this-test"
    server = serve(env={"REPLAYBANK_TOKEN": token})
    buffer = rb.connect(server.url, token=token).create("a", capacity=4, kind="prioritized", alpha=1, eps=0)
    ids = buffer.append(numbered(4))

    async def sample():
        async with rb.connect_async(server.url, token=token) as client:
            return await (await client.buffer("a")).sample(4)

    batches = [buffer.sample(4), next(buffer.batches(4)), buffer.get(ids), asyncio.run(sample())]
    for batch in [*batches, batches[0].merge_axes("batch"), copy.copy(batches[1])]:
        assert token.encode() not in pickle.dumps(batch)

    pickle.loads(pickle.dumps(batches[2])).update_priorities([0, 0, 1, 0])
    assert probabilities(buffer) == {2: 1}
    code = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).update_priorities([0, 1, 0, 0])"
    assert "Unauthorized" in run_python(code, pickle.dumps(batches[2]).hex()).stderr
    run_python(code, pickle.dumps(batches[2]).hex(), env=os.environ | {"REPLAYBANK_TOKEN": token})
    assert probabilities(buffer) == {1: 1}
