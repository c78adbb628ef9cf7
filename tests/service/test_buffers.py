from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from checks import numbered, probabilities, stored


def test_create_list_delete(client):
    client.create("b", capacity=1e3).append(numbered(2))
    client.create("a", capacity=np.int64(5))
    assert [(name, info["size"]) for name, info in client.buffers().items()] == [("a", 0), ("b", 2)]
    with pytest.raises(rb.Conflict, match="resume"):
        client.create("b", capacity=1000)
    client.delete("b")
    with pytest.raises(rb.NotFound, match="no buffer 'b'; there are a"):
        client.delete("b")


def test_a_handle_on_a_deleted_buffer_says_so(client):
    buffer = client.create("a", capacity=1)
    client.delete("a")
    for call in (buffer.__len__, buffer.info, buffer.writer, buffer.clear, lambda: buffer.sample(1)):
        with pytest.raises(rb.NotFound, match="no buffer 'a'"):
            call()


def test_resume_applies_tuning_and_refuses_another_kind_of_buffer(client, caplog):
    settings = {"capacity": 9, "kind": "prioritized", "alpha": 1, "eps": 0, "if_exists": "resume"}
    client.create("a", **settings).append(numbered(2), priorities=[1, 9])
    assert probabilities(client.create("a", **settings | {"alpha": 0.5, "min_size": 2})) == {0: 0.25, 1: 0.75}
    assert "changed alpha from 1.0 to 0.5" in caplog.text
    with pytest.raises(rb.Conflict, match="durable=True, not False"):
        client.create("a", **settings | {"durable": False})
    with pytest.raises(rb.Conflict, match="field 'n'"):
        client.create("a", **settings, schema={"n": rb.Field()})
    assert client.buffer("a").info()["alpha"] == 0.5


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 10**15}, "capacity"),
        ({"capacity": 10**30}, "cannot send"),
        ({"min_size": 11}, "above the capacity"),
        ({"kind": "ring"}, "kind"),
        ({"n_step": 3}, "pass it to sample"),
        ({"roles": {"over": "done"}}, "the roles are reward"),
        ({"sequences": 4}, r"rb\.Sequences"),
        ({"kind": "prioritized", "alpha": float("nan")}, "alpha"),
        ({"schema": {"x": (3,)}}, "must be a Field"),
    ],
)
def test_a_refused_replace_keeps_the_old_rows(client, settings, complaint):
    old = client.create("a", capacity=10)
    old.append(numbered(2))
    with pytest.raises(rb.InvalidRequest, match=complaint):
        client.create("a", if_exists="replace", **{"capacity": 10} | settings)
    assert stored(old) == [0, 1]


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "a\n", "é", "x" * 129, None])
def test_bad_names(client, name):
    with pytest.raises(rb.InvalidRequest, match="not a valid name"):
        client.create(name, capacity=1)


def test_too_large_is_refused_at_once(client):
    with pytest.raises(rb.OutOfSpace, match=r"needs 40 GB.* 4 GB"):
        client.create("a", capacity=40_000_000, schema={"x": rb.Field(246)})
    buffer = client.create("a", capacity=40_000_000)
    with pytest.raises(rb.OutOfSpace, match="needs 40 GB"):
        buffer.append({"x": np.zeros((1, 246), np.float32)})
    buffer.append({"x": np.zeros((1, 8)), "large": np.zeros((1, 10_000))})
    with pytest.raises(rb.InvalidRequest, match="over the limit"):
        buffer.sample(4_000_000)


def test_deleting_returns_the_budget(client):
    settings = {"capacity": 3_000_000, "schema": {"x": rb.Field(246)}}
    client.create("a", **settings)
    client.create("a", **settings, if_exists="replace")
    with pytest.raises(rb.OutOfSpace, match=r"others hold 3(\.\d+)? GB"):
        client.create("b", **settings)
    client.delete("a")
    assert len(client.create("b", **settings)) == 0


def test_reads_by_id_and_position(circular):
    buffer = circular(4)
    assert len(buffer.at(slice(None))) == 0
    ids = buffer.append(numbered(6))
    assert buffer.get(ids[[5, 2]])["n"].tolist() == [5, 2]
    for positions in (slice(1, None), slice(None, None, -2), slice(9, 99), slice(0, 4, 2**62), [0, -1], range(2), []):
        batch = buffer.at(positions)
        assert batch["n"].tolist() == np.arange(2, 6)[positions].tolist()
        assert batch.ids.tolist() == ids[2:][positions].tolist()
    with pytest.raises(rb.NotFound, match=str(ids[1])):
        buffer.get(ids[1:])
    with pytest.raises(rb.NotFound, match="position 4"):
        buffer.at([4])
    with pytest.raises(rb.InvalidRequest, match="no weights"):
        buffer.at([0]).weights(1)
    assert buffer.info()["counters"]["sampled"] == 0


def test_info(prioritized):
    buffer = prioritized(4)
    ids = buffer.append(numbered(6))
    buffer.sample(3)
    buffer.update_priorities(ids, np.ones(6))
    info = buffer.info()
    assert info["counters"].items() >= {"appended": 6, "sampled": 3, "evicted": 2, "updated": 4, "stale": 2}.items()
    assert info["schema"] == {"n": {"dtype": "int64", "shape": []}}
    assert info["bytes"]["raw"] == 32 and info["rates"]["appended"] > 0


def test_rows_are_never_torn(circular):
    buffer = circular(50)

    def write(actor):
        with buffer.writer() as writer:
            for n in range(actor, 8000, 4):
                writer.add({"a": n, "b": np.full(9, n, np.float32), "c": np.int16(n)})
                if n % 100 < 4:
                    writer.flush()

    def read():
        for _ in range(200):
            batch = buffer.sample(64)
            assert np.all(batch["a"] == batch["b"].T) and np.all(batch["c"] == batch["a"])

    with ThreadPoolExecutor(6) as pool:
        for job in [pool.submit(read), pool.submit(read), *(pool.submit(write, actor) for actor in range(4))]:
            job.result()
    assert buffer.info()["counters"]["appended"] == 8000
