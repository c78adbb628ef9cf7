import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaybank as rb
from checks import assert_frequencies, film, numbered, stored
from servers import Server, eventually, run_command

MASS_IS_PRIORITY = {"kind": "prioritized", "alpha": 1, "eps": 0, "min_size": 1, "seed": 0}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(Server.start, [Server(tmp_path_factory.mktemp("shard")) for _ in range(3)]))
    yield servers
    for server in servers:
        server.kill()


@pytest.fixture
def sharded(servers):
    client = rb.connect([server.url for server in servers], timeout=20)
    yield client
    with rb.connect(client.url, timeout=1) as fresh:
        for name in fresh.buffers():
            fresh.delete(name)


def fill_unequally(buffer, priorities=None):
    """Shards of 2, 20 and 5 rows."""
    for shard, (start, stop) in zip(buffer.shards, [(0, 2), (2, 22), (22, 27)], strict=True):
        shard.append(numbered(start, stop), priorities=None if priorities is None else priorities[start:stop])


@pytest.mark.parametrize("kind", ["circular", "prioritized"])
def test_draws_match_one_buffer_with_the_same_rows(sharded, client, kind):
    priorities = np.r_[50, 0, np.arange(25) % 5 + 0.5] if kind == "prioritized" else None
    settings = {"capacity": 90, "kind": kind, "min_size": 1, "seed": 0}
    buffer, single = sharded.create("a", **settings), client.create("a", **settings)
    fill_unequally(buffer, priorities)
    single.append(numbered(27), priorities=priorities)
    masses = np.ones(27) if priorities is None else (priorities + 1e-6) ** 0.6
    reference = single.sample(20_000)
    np.testing.assert_allclose(reference.probabilities, (masses / masses.sum())[reference["n"]])
    with buffer.batches(64) as batches:
        drawn = [next(batches) for _ in range(600)]
    for batch in drawn:
        np.testing.assert_allclose(batch.probabilities, (masses / masses.sum())[batch["n"]])
    np.testing.assert_allclose(batch.weights(1, "buffer"), masses.min() / masses[batch["n"]], rtol=1e-6)
    assert_frequencies(np.concatenate([batch["n"] for batch in drawn]), masses / masses.sum())
    shard_of_first_row = np.searchsorted([2, 22], [batch["n"][0] for batch in drawn], "right")
    assert_frequencies(shard_of_first_row, np.add.reduceat(masses, [0, 2, 22]) / masses.sum())


def test_probabilities_tell_the_real_draw_while_the_shares_lag(sharded, monkeypatch):
    monkeypatch.setattr("replaybank.sharding.sampler._REPORT_SECONDS", 1e9)
    buffer = sharded.create("a", capacity=9, **MASS_IS_PRIORITY)
    ids = [shard.append({"n": [n]})[0] for n, shard in enumerate(buffer.shards)]
    buffer.sample(1)
    buffer.update_priorities(ids[:1], [98])
    stale, fresh = buffer.sample(3000), buffer.sample(3000)
    assert np.allclose(stale.probabilities, 1 / 3) and np.allclose(fresh.probabilities[fresh["n"] == 0], 0.98)
    assert_frequencies(stale["n"], [1 / 3] * 3)


def test_totals_reads_and_updates(sharded):
    buffer = sharded.create("a", capacity=100, max_bytes="1MB", **MASS_IS_PRIORITY | {"min_size": 6})
    ids = np.concatenate([buffer.append({"n": [n], "text": [str(n)]}) for n in range(5)])
    with pytest.raises(rb.Timeout, match="5 of 6"):
        buffer.sample(1, timeout=0.1)
    info = buffer.info()
    assert (info["capacity"], info["max_bytes"], info["size"], len(buffer)) == (100, 10**6, 5, 5)
    assert sorted(part["size"] for part in info["shards"]) == [1, 2, 2]
    assert buffer.update(ids[::-1], {"n": [14, 13, 12, 11, 10]}) == (5, 0)
    batch = pickle.loads(pickle.dumps(buffer)).get(ids[[3, 0, 4, 1]])
    assert (batch["n"].tolist(), batch["text"]) == ([13, 10, 14, 11], list("3041"))
    assert "5 of 100" in run_command("info", "a", REPLAYBANK_URL=sharded.url).stdout
    buffer.clear()
    assert buffer.update_priorities(ids, np.ones(5)) == (0, 5)


def test_the_default_priority_is_shared(sharded):
    buffer = sharded.create("a", capacity=9, **MASS_IS_PRIORITY)
    for n, shard in enumerate(buffer.shards):
        shard.append({"n": [n]})
    with buffer.batches(30) as batches:
        batch = next(batches)
        batch.update_priorities(np.where(batch["n"] == 0, 7, 1))
        eventually(lambda: next(batches) and {part["max_priority"] for part in buffer.info()["shards"]} == {7})


def test_writers_spread_evenly_and_keep_their_streams(sharded):
    frames = film(60, (40, 40))
    plain = sharded.create("plain", capacity=300)
    windows = sharded.create("windows", capacity=300, sequences=rb.Sequences(3, episodes="within"))
    for buffer in (plain, windows):
        for first in range(0, 60, 10):
            with rb.connect(sharded.url).buffer(buffer.name).writer() as writer:
                for n in range(first, first + 10):
                    step = {"n": n, "frame": frames[n], "next_n": n + 1, "reward": first, "terminated": n % 10 == 9}
                    writer.add(step)
        assert [len(shard) for shard in buffer.shards] == [20] * 3
    batch = plain.sample(60, n_step=3, gamma=0.5)
    assert np.array_equal(batch["next_n"], np.minimum(batch["n"] + 3, batch["n"] // 10 * 10 + 10))
    assert batch.discounts.shape == (60,) and np.array_equal(batch["frame"], frames[batch["n"]])
    batch = windows.sample(48)
    assert np.all(np.diff(batch["n"]) == 1) and np.array_equal(batch["frame"], frames[batch["n"]]) and batch.valid.all()
    returns = np.arange(0, 600, 100)
    assert plain.info()["episodes"]["return"] == pytest.approx(
        {"mean": 250, "std": returns.std(), "min": 0, "max": 500}
    )


def test_what_shards_refuse(sharded, servers):
    for settings in ({"kind": "queue"}, {"samples_per_insert": 1}, {"min_size": 10}):
        with pytest.raises(rb.InvalidRequest, match=r"single server|above the capacity"):
            sharded.create("a", capacity=9, **settings)
    rb.connect(servers[1].url).create("taken", capacity=1)
    with pytest.raises(rb.Conflict):
        sharded.create("taken", capacity=9)
    assert rb.connect(servers[0].url).buffers() == {}
    with pytest.raises(rb.InvalidRequest, match="no common order"):
        sharded.create("a", capacity=9).at([0])
    with pytest.raises(rb.Conflict, match="same URLs in the same order"):
        rb.connect([server.url for server in servers[::-1]]).buffer("a")


def test_shards_with_different_schemas_are_not_mixed(sharded):
    buffer = sharded.create("a", capacity=9, min_size=1)
    for shard, value in zip(buffer.shards, [1, 0.5, 1], strict=True):
        shard.append({"x": [value]})
    with pytest.raises(rb.Conflict, match="schema="):
        buffer.sample(100)


def test_a_shard_goes_down_and_comes_back(sharded, servers, caplog):
    buffer = sharded.create("a", capacity=90, **MASS_IS_PRIORITY)
    fill_unequally(buffer)
    writer, first = buffer.shards[1].writer(), sharded.publish("policy", 1)
    with buffer.batches(200) as batches:
        next(batches).update_priorities(np.ones(200))
        servers[1].kill()
        writer.add({"n": 27})
        batch = [next(batches) for _ in range(4)][-1]
        assert set(batch["n"]) == {0, 1, 22, 23, 24, 25, 26} and np.allclose(batch.probabilities, 1 / 7)
        assert caplog.text.count("going on without shard 1") == 1 and buffer.info()["shards"][1] is None
        assert sharded.publish("policy", 2) == first + 1
        assert len(np.concatenate([buffer.append(numbered(0)) for _ in range(3)])) == 0
        servers[1].start()
        writer.close()
        eventually(lambda: np.allclose(next(batches).probabilities, 1 / 28))
    assert stored(buffer.shards[1]) == [*range(2, 22), 27]
    assert {sharded.fetch("policy") for _ in range(10)} == {(first + 1, 2)}


def test_with_every_shard_down_it_is_as_with_one_server(sharded, servers):
    buffer = sharded.create("a", capacity=90, min_size=1)
    fill_unequally(buffer)
    for server in servers:
        server.kill()
    with pytest.raises(rb.Unavailable, match="every shard is down"):
        buffer.sample(1, timeout=0.1)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(buffer.sample, 5)
        list(pool.map(Server.start, servers))
        assert len(batch.result()) == 5


def test_versions_do_not_go_back_when_shards_take_turns_being_down(servers):
    client = rb.connect([server.url for server in servers[:2]])
    client.publish("turns", 1)
    servers[0].kill()
    assert [client.publish("turns", n) for n in (2, 3)] == [2, 3]
    servers[0].start()
    servers[1].kill()
    assert client.fetch("turns") is None and client.publish("turns", 4) == 4
    servers[1].start()


@pytest.mark.parametrize("if_exists", ["resume", "replace"])
@pytest.mark.parametrize(
    "settings", [{"capacity": 60, "roles": {"reward": "typo"}}, {"capacity": 2 * 10**7}], ids=["role", "memory"]
)
def test_a_create_that_one_shard_refuses_changes_none(serve, if_exists, settings):
    client = rb.connect([serve().url, serve("--max-memory=50MB").url])
    buffer = client.create("a", capacity=20)
    buffer.shards[1].append(numbered(3))
    before = [(shard.info()["generation"], shard.info()["capacity"]) for shard in buffer.shards]
    schema = {"n": rb.Field((), "int64")} if if_exists == "replace" else None
    with pytest.raises((rb.InvalidRequest, rb.OutOfSpace), match=r"typo|--max-memory"):
        client.create("a", **settings, schema=schema, if_exists=if_exists)
    assert [(shard.info()["generation"], shard.info()["capacity"]) for shard in buffer.shards] == before


def test_a_rename_that_one_shard_refuses_changes_none(sharded, servers):
    buffer = sharded.create("a", capacity=30)
    buffer.append(numbered(3))
    rb.connect(servers[1].url).create("taken", capacity=1)
    with pytest.raises(rb.Conflict, match="'taken' exists"):
        sharded.rename("a", "taken")
    assert len(buffer) == 3
    sharded.rename("a", "taken", replace=True)
    assert len(sharded.buffer("taken")) == 3
