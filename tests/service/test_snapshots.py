"""Going back to a snapshot, and forking one."""

import asyncio
import errno
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import catalogs
import replaybank as rb
from checks import block_files, noise, numbered, stored
from replaybank_server.core.receipts import RequestId
from replaybank_server.service import rebuilding
from servers import eventually, run_command, waiting

VIEWS = noise(400, (64, 64, 4))


@pytest.fixture(scope="module")
def private():
    with rb.local() as client:
        yield client


@pytest.fixture(params=["logged", "not durable", "private server"])
def create(request, client, private):
    """Buffers without a log take another way to their snapshots."""
    chosen = private if request.param == "private server" else client

    def create(**settings):
        settings = {"capacity": 300, "durable": request.param != "not durable"} | settings
        return chosen, chosen.create("a", **settings)

    yield create
    for name in private.buffers():
        private.delete(name)


def steps(start, stop):
    n = np.arange(start, stop)
    rows = {"n": n, "obs": VIEWS[n], "next_obs": VIEWS[n + 1], "version": n // 20}
    return rows | {"reward": (n % 3).astype("float32"), "terminated": n % 17 == 16}


def run(buffer, start, **options):
    """A learner and an actor in turns. Gives all that the learner saw."""
    seen = []
    for first in range(start, start + 100, 20):
        buffer.append(steps(first, first + 20), stream="actor")
        batch = buffer.sample(8, **options)
        if buffer.info()["kind"] == "prioritized":
            batch.update_priorities(batch.ids % 5 + 1)
        seen.append((batch.ids, batch.probabilities, batch.data))
    return seen


def lasting(info):
    return {key: value for key, value in info.items() if key not in ("name", "generation", "rates", "bytes")}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"min_version": 1}),
        ({"kind": "prioritized", "samples_per_insert": 0.4}, {"n_step": 3, "gamma": 0.9, "min_version": 0}),
        ({"kind": "prioritized", "sequences": rb.Sequences(4, 2), "max_bytes": "2MB"}, {}),
    ],
)
def test_a_restored_run_repeats_exactly_and_a_fork_leaves_the_original_alone(create, settings, options):
    client, buffer = create(capacity=150, seed=3, **settings)
    run(buffer, 20, **options)
    before = buffer.info()
    assert buffer.snapshot(100)["size"] == before["size"]
    expected, after = run(buffer, 120, **options), buffer.info()

    fork = client.restore("a", 100, into="fork")
    assert lasting(fork.info()) == lasting(before) and lasting(buffer.info()) == lasting(after)
    np.testing.assert_equal(run(fork, 120, **options), expected)
    client.restore("a", "100")
    assert lasting(buffer.info()) == lasting(before) and buffer.info()["generation"] != before["generation"]
    np.testing.assert_equal(run(buffer, 120, **options), expected)


def test_this_process_s_unsent_steps_and_priorities_are_in_it_and_its_prefetches_are_not(create):
    client, buffer = create(kind="prioritized", seed=0, alpha=1, eps=0)
    with buffer.writer() as writer, buffer.batches(4) as batches:

        def learn(count):
            seen = []
            for batch in itertools.islice(batches, count):
                batch.update_priorities(batch["n"] + 1)
                seen.append((batch["n"].tolist(), batch.probabilities.tolist()))
            return seen

        for n in range(50):
            writer.add({"n": n})
        learn(3)
        writer.add({"n": 50})
        buffer.snapshot("s")
        expected = learn(20)
        writer.add({"n": 51})
        client.restore("a", "s")
        assert learn(20) == expected
    assert stored(buffer) == list(range(51))


def test_it_is_of_one_moment_while_others_go_on(create):
    client, buffer = create(capacity=200_000)
    buffer.append(numbered(200_000) | {"copy": np.arange(200_000)})
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(lambda: [buffer.snapshot(label)["size"] for label in "abc"])
        for first in itertools.takewhile(lambda _: not taking.done(), itertools.count(200_000, 1000)):
            buffer.append(numbered(first, first + 1000) | {"copy": np.arange(first, first + 1000)})
        assert taking.result() == [200_000] * 3
    for label in "abc":
        rows = client.restore("a", label).at(slice(None))
        assert np.array_equal(rows["n"], np.arange(200_000) + rows["n"][0]) and np.array_equal(rows["n"], rows["copy"])


def test_a_queue_has_its_unacknowledged_rows_again(create):
    client, queue = create(kind="queue")
    queue.append(steps(0, 12))
    with queue.batches(3) as batches:
        assert [next(batches)["n"][0] for _ in range(2)] == [0, 3]
        queue.snapshot("s")
        assert [next(batches)["n"][0] for _ in range(2)] == [6, 9]
        client.restore("a", "s")
        assert [next(batches)["n"][0] for _ in range(2)] == [3, 6]
    assert np.array_equal(queue.sample(3)["obs"], VIEWS[9:12])


@pytest.mark.parametrize("fields", [["n", "reward", "terminated"], ["n", "reward", "terminated", "obs", "next_obs"]])
def test_an_actor_that_went_on_is_not_joined_to_its_saved_steps(client, fields):
    buffer = client.create("a", capacity=99, sequences=rb.Sequences(2, episodes="within"), min_size=1)

    def add(start, stop):
        buffer.append({name: steps(start, stop)[name] for name in fields}, stream="actor")

    add(0, 4)
    buffer.snapshot("s")
    add(4, 8)
    client.restore("a", "s")
    add(8, 17)
    assert (np.diff(buffer.sample(200)["n"]) == 1).all() and buffer.info()["episodes"]["count"] == 0


@pytest.mark.parametrize("through_batches", [False, True])
def test_a_batch_from_before_a_restore_changes_no_row_that_has_its_ids_since(client, through_batches):
    buffer = client.create("a", capacity=9, kind="prioritized", min_size=1)
    buffer.append({"latent": [0]})
    buffer.snapshot("s")
    buffer.append({"latent": [1]})
    learner = client.buffer("a")
    with learner.batches(50, prefetch=0) as batches:
        batch = next(batches) if through_batches else learner.sample(50)
        client.restore("a", "s")
        assert buffer.append({"latent": [77]}) == batch.ids.max()
        batch.update_priorities(np.where(batch["latent"], 9, 1))
        assert learner.update(batch.ids, {"latent": batch["latent"] + 5}) == (25, 25)
    assert (stored(buffer, "latent"), buffer.info()["max_priority"]) == ([5, 77], 1)
    batch = learner.sample(50)
    assert learner.update(batch.ids, batch.data) == (50, 0)


def test_a_snapshot_that_cannot_be_loaded_leaves_the_buffer(tmp_path, monkeypatch):
    recover = rebuilding.recover

    def fail_once(replay):
        monkeypatch.setattr(rebuilding, "recover", recover)
        raise OSError(errno.EMFILE, "Too many open files")

    async def go_back(catalog):
        service = await catalogs.create(catalog, {"capacity": 9})
        await catalog.snapshots.take(service, "s", RequestId(), replace=False)
        await catalogs.append(service, catalogs.chunk_of(steps(0, 3)))
        monkeypatch.setattr(rebuilding, "recover", fail_once)
        with pytest.raises(rb.OutOfSpace, match="Too many open files"):
            await catalog.rebuilds.restore("a", "s", "a", RequestId())

    for is_first in (True, False):
        with catalogs.OpenCatalog(tmp_path) as catalog:
            if is_first:
                asyncio.run(go_back(catalog))
            np.testing.assert_equal(catalogs.contents(catalog.find("a"))["rows"], steps(0, 3))


def test_a_waiting_learner_gets_the_restored_rows(client):
    buffer = client.create("a", capacity=9)
    buffer.append(numbered(2))
    buffer.snapshot("s")
    buffer.clear()
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(buffer.sample, 2)
        eventually(lambda: waiting(buffer))
        client.restore("a", "s")
        assert set(batch.result()["n"]) <= {0, 1}


def test_labels_belong_to_the_name(client):
    buffer = client.create("a", capacity=9)
    buffer.snapshot("empty")
    buffer.append(numbered(2))
    buffer.snapshot("v1.partial")
    with pytest.raises(rb.Conflict, match="has a snapshot 'empty'"):
        buffer.snapshot("empty")
    client.create("a", capacity=5, kind="queue", if_exists="replace").append({"other": [1.0]})
    assert {label: info["size"] for label, info in buffer.snapshots().items()} == {"empty": 0, "v1.partial": 2}
    buffer.snapshot("empty", replace=True)
    assert list(buffer.snapshots()) == ["v1.partial", "empty"]
    assert stored(client.restore("a", "v1.partial")) == [0, 1] and buffer.info()["kind"] == "circular"

    other = client.create("b", capacity=9)
    other.snapshot("empty")
    with pytest.raises(rb.Conflict, match="exists: restore into a free name"):
        client.restore("a", "empty", into="b")
    with pytest.raises(rb.Conflict, match="both have a snapshot 'empty'"):
        client.rename("a", "b", replace=True)
    other.drop_snapshot("empty")
    client.rename("a", "b", replace=True)
    assert (list(other.snapshots()), client.snapshots("a")) == (["v1.partial", "empty"], {})
    for call in (lambda: other.drop_snapshot("none"), lambda: client.restore("b", "none")):
        with pytest.raises(rb.NotFound, match=r"no snapshot 'none'; its latest are v1\.partial, empty"):
            call()
    for label in ("../a", "", None, 1.5):
        with pytest.raises(rb.InvalidRequest, match="not a valid name"):
            other.snapshot(label)
    client.delete("b")
    assert client.create("b", capacity=9).snapshots() == {}


def test_each_call_is_harmless_when_its_reply_is_lost(client, proxy):
    lossy = rb.connect(proxy.url)
    buffer = lossy.create("a", capacity=9)
    buffer.append(numbered(2))
    for call in (
        lambda: buffer.snapshot("s"),
        lambda: lossy.restore("a", "s", into="b"),
        lambda: buffer.drop_snapshot("s"),
    ):
        proxy.drop_replies(1)
        call()
    assert (proxy.faults, stored(client.buffer("b")), buffer.snapshots()) == (3, [0, 1], {})


def test_under_asyncio(client):
    async def main():
        async with rb.connect_async(client.url) as other:
            buffer = await other.create("a", capacity=9)
            await buffer.append(numbered(2))
            await buffer.snapshot("s")
            await buffer.clear()
            assert (await (await other.restore("a", "s")).at([1]))["n"] == 1
            await buffer.drop_snapshot("s")
            assert await buffer.snapshots() == {}

    asyncio.run(main())


def test_on_shards(client, private):
    sharded = rb.connect([client.url, private.url])
    buffer = sharded.create("a", capacity=100, seed=0)
    for start in (0, 10):
        buffer.append(steps(start, start + 10))
    assert buffer.snapshot("s")["size"] == buffer.snapshots()["s"]["size"] == 20
    buffer.sample(16)
    buffer.snapshot("s", replace=True)
    first = buffer.sample(16)
    for handle in (lambda restored: restored, lambda restored: buffer):
        assert np.array_equal(first["obs"], VIEWS[handle(sharded.restore("a", "s")).sample(16)["n"]])
    buffer.clear()
    buffer.shards[1].snapshot("s", replace=True)
    with pytest.raises(rb.Conflict, match="not taken together"):
        sharded.restore("a", "s")
    buffer.shards[1].snapshot("t")
    with pytest.raises(rb.Conflict, match="has a snapshot 't'"):
        buffer.snapshot("t")
    assert len(buffer) == 0 and list(buffer.shards[0].snapshots()) == ["s"] and "fault" in buffer.snapshots()["t"]
    sharded.delete("a")


def test_it_shares_its_files_and_outlives_them_and_a_restart_and_damage(serve):
    server = serve("--max-memory=10MB")
    client = rb.connect(server.url, timeout=20)

    def command(*arguments):
        return run_command(*arguments, "--url", server.url)

    buffer = client.create("a", capacity=150, kind="prioritized", seed=1)
    run(buffer, 0)
    assert "Kept 100 rows" in command("snapshot", "a", "s").stdout
    assert all(path.stat().st_nlink == 2 for path in block_files(server.data_dir))
    expected = run(buffer, 100)
    buffer.clear()
    eventually(lambda: buffer.info()["bytes"]["disk"] < 10_000)
    server.stop()
    max(server.data_dir.glob("buffers/*/*.log")).write_bytes(b"x" * 100)
    server.start()
    assert json.loads(command("snapshots", "a", "--json").stdout)["s"]["size"] == 100
    assert "Restored 100 rows into a" in command("restore", "a", "s").stdout
    server.crash_and_restart()
    np.testing.assert_equal(run(buffer, 100), expected)

    buffer.snapshot("harmed")
    next(server.data_dir.glob("snapshots/a/harmed.*/*.blocks")).unlink()
    with pytest.raises(rb.Damaged, match="the file is missing"):
        client.restore("a", "harmed")
    client.create("large", capacity=400_000, schema={"n": rb.Field((), "int64")})
    client.buffer("large").snapshot("s")
    with pytest.raises(rb.OutOfSpace, match="max-memory"):
        client.restore("large", "s", into="twice")
    assert len(client.restore("large", "s")) == 0 and len(buffer) == 150
    assert command("drop-snapshot", "a", "harmed").returncode == 0 and "harmed" not in command("snapshots", "a").stdout
