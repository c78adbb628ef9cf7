from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from checks import numbered


@pytest.mark.parametrize("kind", ["circular", "prioritized"])
def test_the_bound_agrees_with_a_filter(circular, kind):
    rng, buffer, versions = np.random.default_rng(0), circular(1500, kind=kind), np.zeros(0, int)
    for turn in range(60):
        new = rng.integers(max(turn - 5, 0), turn + 1, rng.integers(1, 200))
        buffer.append(numbered(len(versions), len(versions) + len(new)) | {"version": new})
        versions = np.concatenate([versions, new])
        bound = rng.choice([new.max(), turn - 6, 0])
        live = np.arange(len(versions))[-1500:]
        fresh = live[versions[live] >= bound]
        batch = buffer.sample(2 * len(fresh), min_version=bound)
        assert sorted(batch["n"]) == fresh.repeat(2).tolist() and np.allclose(batch.probabilities, 1 / len(fresh))


def test_old_rows_are_counted_once_and_the_wait_says_why(circular):
    buffer = circular(4, min_size=2, roles={"version": "policy"})
    buffer.append({"policy": [1, 1, 1, 2]})
    with pytest.raises(rb.Timeout, match="1 of 2 rows of version 2"):
        buffer.sample(1, min_version=2, timeout=0)
    assert buffer.info()["counters"]["passed_over"] == 0
    buffer.append({"policy": [2]})
    for bound in (2, 1, 2):
        buffer.sample(1, min_version=bound)
    assert buffer.info()["counters"]["passed_over"] == 2


def test_no_step_of_a_window_or_a_return_is_too_old(circular):
    rows = numbered(4) | {"version": [5, 5, 1, 5], "reward": [1] * 4, "terminated": [False] * 4, "next_n": range(1, 5)}
    windows, plain = circular(sequences=rb.Sequences(2)), circular()
    for buffer in (windows, plain):
        buffer.append(rows, stream="a")
    assert windows.sample(9, min_version=5)["n"].tolist() == [[0, 1]] * 9
    batch = plain.sample(9, n_step=4, gamma=1, min_version=5)
    assert dict(zip(batch["n"], batch["reward"], strict=True)) == {0: 2, 1: 1, 3: 1}


def test_raising_the_bound_drops_prefetched_batches(circular):
    buffer = circular()
    buffer.append({"version": range(10)})
    with buffer.batches(20) as batches:
        for bound in range(10):
            batches.min_version = bound
            assert next(batches)["version"].min() == bound


def test_a_queue_full_of_old_rows_still_gives_a_whole_batch(client):
    queue = client.create("q", capacity=4, kind="queue")
    versions = [2, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0, 0, 3, 1, 2]

    def write():
        for n, version in enumerate(versions):
            queue.append({"n": [n], "version": [version]})

    with ThreadPoolExecutor() as pool:
        pool.submit(write)
        assert queue.sample(3, min_version=2, timeout=20)["n"].tolist() == [0, 5, 12]
    assert queue.sample(2)["n"].tolist() == [13, 14]
    assert queue.info()["counters"]["passed_over"] == 10


@pytest.mark.parametrize(("rows", "complaint"), [({"n": [1]}, "roles={'version'"), ({"version": [0.5]}, "one integer")])
def test_a_bound_needs_the_role(circular, rows, complaint):
    buffer = circular()
    buffer.append(rows)
    with pytest.raises(rb.InvalidRequest, match=complaint):
        buffer.sample(1, min_version=0)


def test_a_sample_that_times_out_drops_nothing_but_writers_get_in(client):
    queue = client.create("q", capacity=4, kind="queue")
    queue.append(numbered(4) | {"version": [0, 0, 5, 0]})
    with pytest.raises(rb.Timeout):
        queue.sample(2, min_version=5, timeout=0.01)
    assert (len(queue), queue.info()["counters"]["passed_over"]) == (4, 0)
    queue.append({"n": [4], "version": [5]}, timeout=0)
    assert (len(queue), queue.info()["counters"]["passed_over"]) == (2, 3)
    assert queue.sample(2, min_version=5, timeout=0)["n"].tolist() == [2, 4]


def test_a_reader_with_a_lower_bound_still_gets_the_rows_that_another_timed_out_on(client):
    queue = client.create("q", capacity=4, kind="queue")
    queue.append(numbered(4) | {"version": [0, 1, 1, 0]})
    for bound in (1, 5):
        with queue.batches(3, min_version=bound, timeout=0) as batches, pytest.raises(rb.Timeout):
            next(batches)
    queue.append({"n": [4], "version": [1]}, timeout=0)
    assert queue.sample(3, min_version=1, timeout=0)["n"].tolist() == [1, 2, 4]
