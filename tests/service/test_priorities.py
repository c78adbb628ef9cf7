import numpy as np
import pytest

import replaybank as rb
from checks import assert_frequencies, numbered, probabilities, stored


def test_totals_do_not_drift(prioritized):
    buffer = prioritized()
    ids = buffer.append(numbered(4), priorities=1)
    buffer.update_priorities(ids[:1], [1e20])
    buffer.update_priorities(ids[:1], [1])
    assert probabilities(buffer) == dict.fromkeys(range(4), 0.25)


@pytest.mark.parametrize("kind", ["circular", "prioritized"])
@pytest.mark.parametrize("capacity", [1, 3, 5, 7, 1000])
def test_every_row_is_drawn_and_no_padding(circular, kind, capacity):
    buffer = circular(capacity, kind=kind, seed=0)
    for size in (capacity // 2 + 1, capacity):
        buffer.append(numbered(len(buffer) + 1, size + 1))
        assert set(buffer.sample(30 * capacity)["n"]) == set(range(1, size + 1))


def test_frequencies_follow_the_mass(prioritized):
    buffer = prioritized(27, alpha=0.7, seed=1)
    given = np.arange(27.0) % 9
    buffer.append(numbered(27), priorities=given)
    drawn = np.concatenate([buffer.sample(100)["n"] for _ in range(500)])
    assert_frequencies(drawn, given**0.7 / (given**0.7).sum())


def test_a_circular_buffer_is_uniform_after_wrapping(circular):
    buffer = circular(27, seed=1)
    buffer.append(numbered(40))
    batch = buffer.sample(50_000)
    assert_frequencies(batch["n"], [0] * 13 + [1 / 27] * 27)
    assert set(batch.probabilities) == {1 / 27}
    assert set(batch.weights(0.4)) == {1}


def test_draws_are_stratified_then_shuffled(prioritized):
    buffer = prioritized(8, seed=2)
    buffer.append(numbered(8))
    batches = np.array([buffer.sample(8)["n"] for _ in range(800)])
    assert np.all(np.sort(batches) == np.arange(8))
    for position in (0, 7):
        assert_frequencies(batches[:, position], [1 / 8] * 8)


def test_nothing_has_mass(prioritized):
    buffer = prioritized()
    ids = buffer.append(numbered(3), priorities=0)
    with pytest.raises(rb.Timeout, match="priority 0"):
        buffer.sample(1, timeout=0)
    buffer.update_priorities(ids[2:], [1])
    assert probabilities(buffer) == {2: 1}


@pytest.mark.parametrize(("bad", "named"), [(np.nan, "nan"), (np.inf, "inf"), (-0.5, "-0.5"), (1e308, r"1e\+308")])
def test_a_bad_priority_is_refused_where_it_is_given(prioritized, bad, named):
    buffer = prioritized()
    ids = buffer.append(numbered(2))
    with buffer.writer() as writer, buffer.batches(2) as batches:
        for call in (
            lambda: buffer.update_priorities(ids, [5, bad]),
            lambda: buffer.append(numbered(2), priorities=[5, bad]),
            lambda: writer.add({"n": 1}, priority=bad),
            lambda: next(batches).update_priorities([5, bad]),
        ):
            with pytest.raises(rb.InvalidRequest, match=named):
                call()
    assert probabilities(buffer) == {0: 0.5, 1: 0.5}
    assert buffer.info()["max_priority"] == 1


def test_a_late_update_misses_the_new_row(prioritized):
    buffer = prioritized(2)
    a, _ = buffer.append(numbered(2))
    buffer.append(numbered(2, 3))
    assert buffer.update_priorities([a], [100]) == (0, 1)
    buffer.append(numbered(3, 4))
    assert probabilities(buffer) == {2: 0.5, 3: 0.5}


def test_ids_are_never_reused(client):
    seen = []
    for _ in range(2):
        buffer = client.create("a", capacity=2, kind="prioritized", if_exists="replace")
        for _ in range(2):
            ids = buffer.append(numbered(2))
            assert buffer.update_priorities(np.array(seen, np.int64), np.ones(len(seen))) == (0, len(seen))
            seen += ids.tolist()
            buffer.clear()
    assert len(set(seen)) == 8 and max(seen) < 2**53


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float64])
def test_narrowed_ids_are_refused(prioritized, dtype):
    buffer = prioritized()
    ids = buffer.append(numbered(2)).astype(dtype)
    with pytest.raises(rb.InvalidRequest, match="int64"):
        buffer.update_priorities(ids, [1, 1])
    with pytest.raises(rb.InvalidRequest, match="int64"):
        buffer.get(ids)


def test_the_last_value_of_a_repeated_id_wins(prioritized):
    buffer = prioritized()
    ids = buffer.append(numbered(2))
    assert buffer.update_priorities(ids[[0, 0, 0]], [5, 9, 3]).applied == 3
    assert probabilities(buffer) == {0: 0.75, 1: 0.25}


def test_alpha_is_applied_once(prioritized):
    buffer = prioritized(alpha=0.5)
    with buffer.writer() as writer:
        writer.add({"n": 0}, priority=16)
        writer.add({"n": 1})
    buffer.append(numbered(2, 4))
    assert probabilities(buffer) == dict.fromkeys(range(4), 0.25)


def test_weights_ignore_empty_slots(prioritized):
    buffer = prioritized(8)
    buffer.append(numbered(2), priorities=[1, 4])
    batch = buffer.sample(10)
    assert probabilities(buffer) == {0: 0.2, 1: 0.8}
    assert dict(zip(batch["n"], batch.weights(1), strict=True)) == {0: 1, 1: 0.25}


def test_weights_over_the_buffer(prioritized):
    buffer = prioritized(seed=0)
    buffer.append(numbered(3), priorities=[0, 1, 1e8])
    batch = buffer.sample(1)
    assert batch.weights(0.5) == 1
    assert batch.weights(0.5, normalize="buffer") == pytest.approx(1e-4)


def test_a_batch_larger_than_the_capacity(prioritized):
    buffer = prioritized(4)
    assert len(buffer.append(numbered(10), priorities=np.arange(10))) == 10
    assert stored(buffer) == [6, 7, 8, 9]
    assert probabilities(buffer) == {n: n / 30 for n in range(6, 10)}


def test_priorities_may_be_a_column_but_not_a_mean(prioritized):
    buffer = prioritized()
    ids = buffer.append(numbered(2))
    buffer.update_priorities(ids, np.float32([[1], [3]]))
    for wrong in (2.0, [1, 2, 3], np.ones((2, 2))):
        with pytest.raises(rb.InvalidRequest, match="one for each"):
            buffer.update_priorities(ids, wrong)
    assert probabilities(buffer) == {0: 0.25, 1: 0.75}


def test_priorities_on_a_circular_buffer_are_refused(circular):
    buffer = circular()
    ids = buffer.append(numbered(2))
    for call in (
        lambda: buffer.append(numbered(2), priorities=[1, 2]),
        lambda: buffer.update_priorities(ids, [1, 2]),
        lambda: buffer.writer().add({"n": 1}, priority=1.0),
        lambda: circular(alpha=0.9),
    ):
        with pytest.raises(rb.InvalidRequest, match="prioritized"):
            call()


@pytest.mark.parametrize("kind", ["circular", "prioritized"])
def test_a_seed_repeats_the_draws(circular, kind):
    def draws(seed):
        buffer = circular(kind=kind, seed=seed)
        buffer.append(numbered(100))
        return [buffer.sample(10)["n"].tolist() for _ in range(3)]

    assert draws(7) == draws(7) != draws(8)


@pytest.mark.parametrize("way", ["append", "update", "resume", "window"])
def test_priority_0_is_never_drawn_at_alpha_0(client, way):
    settings = {"capacity": 9, "kind": "prioritized", "eps": 0, "min_size": 1, "if_exists": "resume"}
    if way == "window":
        settings["sequences"] = rb.Sequences(1, episodes="across", first_only=["n"])
    buffer = client.create("a", alpha=int(way == "resume"), **settings)
    ids = buffer.append(numbered(3), priorities=1 if way == "update" else [5, 0, 9], stream="a")
    if way == "update":
        buffer.update_priorities(ids, [5, 0, 9])
    assert probabilities(client.create("a", alpha=0, **settings)) == {0: 0.5, 2: 0.5}
