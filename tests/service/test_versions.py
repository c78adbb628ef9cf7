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


@pytest.mark.parametrize("seed", range(12))
def test_several_bounds_on_windows_agree_with_a_filter(circular, seed):
    rng = np.random.default_rng(seed)
    sequences = rb.Sequences(int(rng.integers(1, 7)), episodes=["pad", "within", "across"][seed % 3])
    buffer, n = circular(700, kind="prioritized", alpha=1, eps=0, sequences=sequences), 0
    for turn in range(25):
        count = int(rng.integers(10, 120))
        rows = numbered(n, n := n + count) | {"version": turn - rng.choice([0, 1, 6], count, p=[0.9, 0.05, 0.05])}
        buffer.append(rows | {"terminated": rng.random(count) < 0.05}, stream=str(rng.integers(3)))
        ids = buffer.at(slice(None)).ids
        buffer.update_priorities(ids, priorities := rng.integers(1, 3, len(ids)))
        every = buffer.sample(2 * int(priorities.sum()))  # Stratified, so each window comes at least once.
        versions = np.where(every.valid, every["version"], 99).min(axis=1)
        for bound in rng.integers(turn - 12, turn + 1, 10):
            fresh = np.unique(every.ids[versions >= bound])
            masses = priorities[fresh - ids[0]]
            if len(fresh):
                batch = buffer.sample(int(masses.sum()), min_version=bound)
                assert np.array_equal(np.sort(batch.ids), fresh.repeat(masses))
                assert np.allclose(batch.probabilities, priorities[batch.ids - ids[0]] / masses.sum())
                assert np.allclose(batch.weights(1, "buffer"), masses.min() / priorities[batch.ids - ids[0]])


def test_a_field_that_is_merely_named_version_changes_nothing(circular):
    buffers = [circular(seed=0) for _ in range(2)]
    for buffer, name in zip(buffers, ("version", "other"), strict=True):
        buffer.append(numbered(50) | {name: np.arange(50)})
    assert buffers[0].sample(99)["n"].tolist() == buffers[1].sample(99)["n"].tolist()
    assert buffers[0].info()["bytes"]["stored"] == buffers[1].info()["bytes"]["stored"]


def test_one_learner_s_bound_is_no_concern_of_another_s(circular):
    buffer = circular()
    buffer.append({"version": range(10)})
    with pytest.raises(rb.Timeout):
        buffer.sample(1, min_version=99, timeout=0)
    assert buffer.info()["drawable"] == 10 and buffer.info()["counters"]["passed_over"] == 0


def test_counters_hold_over_a_restart_and_no_row_is_passed_over_twice(serve):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=20, min_size=1)
    buffer.append(numbered(5) | {"version": np.arange(5)})
    buffer.clear()
    ids = buffer.append(numbered(30) | {"version": np.arange(30)})
    buffer.update(ids[5:15], numbered(10))
    buffer.sample(1, min_version=17)
    expected = buffer.info()["counters"]
    assert [expected[name] for name in ("evicted", "overwritten", "stale", "passed_over")] == [10, 5, 5, 7]
    for _ in range(2):
        server.stop()
        server.start()
        assert buffer.info()["counters"] == expected
        buffer.sample(1, min_version=17)
        expected["sampled"] += 1
