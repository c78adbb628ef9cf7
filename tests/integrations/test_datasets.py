"""Export, and import of what was exported."""

import io
import itertools
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import replaybank as rb
from checks import film, numbered, probabilities, stored
from replaybank.calls.catalog import CatalogCalls
from replaybank.datasets import exporting, source
from replaybank.datasets.loading import Loader
from replaybank.protocol.limits import MAX_STREAMS
from replaybank.sharding.calls import ShardedCatalog
from replaybank.sharding.rounds import on_one
from servers import run_command, run_python

SAMPLE = Path(__file__).parents[1] / "stored" / "export-1.npz"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.npz"


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(source, "_PART_ROWS", 7)


def play(buffer, steps=90):
    """Three interleaved actors, each with episodes of another length and a gap in its stream."""
    writers = [buffer.writer() for _ in range(3)]
    for n in range(steps):
        actor, step = n % 3, n // 3
        row = {"n": n, "reward": n / 8, "next_n": n + 3, "terminated": step % (7 + actor) == 6, "truncated": False}
        writers[actor].add(row, skip=step == 17)
        writers[actor].flush()
    for writer in writers:
        writer.close()
    if buffer.info()["kind"] == "prioritized":
        for shard in buffer.shards:
            rows = shard.at(slice(None))
            shard.update_priorities(rows.ids, rows["n"] % 5 + 1)
    return buffer


def draws(buffer, **options):
    """Every distinct result of a draw."""
    batch = buffer.sample(4000, **options)
    columns = [*batch.data.values(), batch.probabilities.round(9), batch.discounts, batch.valid]
    return np.unique(np.hstack([column.reshape(4000, -1) for column in columns if column is not None]), axis=0).tolist()


def rich_rows():
    frames = film(8, (32, 32))
    return {
        "obs": {"pixels": np.stack([frames[i : i + 4] for i in range(5)]), "pair": (np.arange(5), np.ones((5, 0)))},
        "a/b": {7: np.arange(5, dtype=np.float16)},
        "tokens": [np.arange(2 * n, dtype=np.int32).reshape(n, 2) for n in range(5)],
        "text": ["", "é\0", "two", "3", "four"],
        "blob": [b"", b"\0\xff", b"", b"", b"x"],
    }


def test_rows_keep_their_structure_and_plain_numpy_opens_the_file(client, circular, path):
    buffer = circular(9, seed=3, roles={"action": "text"}, durable=False)
    buffer.append(rich_rows())
    assert buffer.export(path) == (5, 0)
    copy = client.import_dataset("copy", path)
    np.testing.assert_equal(copy.at(slice(None)).data, rich_rows())
    for key in ("schema", "capacity", "kind", "min_size", "seed", "roles", "durable"):
        assert copy.info()[key] == buffer.info()[key]
    with np.load(path, allow_pickle=False) as file:
        assert json.loads(file["replaybank"].item())["parts"] == [5]
        np.testing.assert_equal(file["0/rows/obs.pixels"], rich_rows()["obs"]["pixels"])
        assert file["0/lengths/tokens"].tolist() == [0, 1, 2, 3, 4]


def test_the_first_format_still_opens(client):
    buffer = client.import_dataset("old", SAMPLE)
    rows = buffer.at(slice(None)).data
    assert rows["text"] == ["", "é\0", "two", "3", "four"] and rows["obs"]["pair"][0].tolist() == [0, 1, 2, 3, 4]
    assert [len(tokens) for tokens in rows["tokens"]] == [0, 1, 2, 3, 4]
    assert rows["obs"]["pixels"].sum(axis=(1, 2, 3)).tolist() == [4096 * n for n in range(5)]
    batch = buffer.sample(200, n_step=5, gamma=1.0)
    n = batch["obs.pair.0"]
    assert np.array_equal(batch["reward"], np.array([3, 2, 1, 2, 1])[n])  # Streams of three and two rows.
    assert np.allclose(batch.probabilities, (n + 1) / 15)


def test_n_step_and_probabilities_survive(client, prioritized, path, short_parts):
    buffer = play(prioritized(70))
    newest = buffer.at([-1]).ids
    buffer.update_priorities(newest, [50])
    buffer.update_priorities(newest, [2])
    buffer.export(path)
    copy = client.import_dataset("copy", path)
    assert stored(copy) == stored(buffer)
    assert draws(copy, n_step=4, gamma=0.5) == draws(buffer, n_step=4, gamma=0.5)
    assert copy.info()["max_priority"] == 50
    assert client.import_dataset("uniform", path, kind="circular").sample(1).probabilities == 1 / 70


@pytest.mark.parametrize(
    ("capacity", "stride", "episodes"), [(70, 1, "pad"), (70, 1, "within"), (70, 1, "across"), (99, 3, "pad")]
)
def test_windows_survive(client, prioritized, path, short_parts, capacity, stride, episodes):
    buffer = play(prioritized(capacity, sequences=rb.Sequences(4, stride, episodes, ["next_n"])))
    buffer.export(path)
    assert draws(client.import_dataset("copy", path)) == draws(buffer)


def test_an_empty_buffer(client, circular, path):
    buffer = circular(12)
    assert buffer.export(path) == (0, 0)
    assert client.import_dataset("bare", path).info()["schema"] is None
    buffer.append(numbered(3))
    buffer.clear()
    buffer.export(path, overwrite=True)
    info = client.import_dataset("cleared", path).info()
    assert (info["size"], info["capacity"], list(info["schema"])) == (0, 12, ["n"])


def test_an_overfull_queue_is_not_consumed_and_imports_whole(client, path, short_parts):
    queue = client.create("queue", capacity=10, kind="queue")
    queue.append(numbered(9))
    queue.append(numbered(9, 19))
    assert queue.export(path) == (19, 0) and len(queue) == 19
    assert client.import_dataset("copy", path).sample(19)["n"].tolist() == list(range(19))
    with pytest.raises(rb.InvalidRequest, match="max_bytes"):
        client.import_dataset("tight", path, max_bytes=100)


def test_a_ratio_does_not_hold_the_import_or_count_its_rows(serve, path, short_parts):
    server = serve()
    client = rb.connect(server.url)
    buffer = client.create("rows", capacity=500, samples_per_insert=2, slack=5, min_size=1)
    buffer.append(numbered(300))
    buffer.export(path)
    copy = client.import_dataset("copy", path)
    assert [copy.info()[key] for key in ("size", "samples_per_insert", "slack", "balance")] == [300, 2, 5, 0]
    server.crash_and_restart()
    assert [copy.info()[key] for key in ("size", "samples_per_insert", "slack", "balance")] == [300, 2, 5, 0]


def test_eviction_that_overtakes_an_export_is_reported_and_cuts_the_stream(
    client, circular, path, short_parts, monkeypatch, caplog
):
    def steps(start, stop):
        n = np.arange(start, stop)
        return {"n": n, "reward": np.ones(len(n)), "next_n": n + 1, "terminated": n < 0}

    def with_actor(parts, label, rows):
        yield next(parts)
        buffer.append(steps(30, 40), stream="actor")
        yield from parts

    buffer = circular(30)
    buffer.append(steps(0, 30), stream="actor")
    monkeypatch.setattr(exporting, "with_progress", with_actor)
    assert buffer.export(path) == (27, 3) and "lacks 3 rows" in caplog.text
    copy = client.import_dataset("copy", path)
    assert stored(copy) == [*range(7), *range(10, 30)]
    batch = copy.sample(1000, n_step=30, gamma=1.0)
    assert np.array_equal(batch["next_n"], np.where(batch["n"] < 7, 7, 30))


def test_shards_and_a_small_max_body(client, serve, path):
    servers = [serve("--max-body=4kB") for _ in range(2)]
    shards = rb.connect([server.url for server in servers], timeout=0)
    buffer = play(shards.create("rows", capacity=140, kind="prioritized", alpha=1, eps=0, min_size=1))
    expected = draws(buffer, n_step=4, gamma=0.5)
    buffer.export(path)
    copy = shards.import_dataset("copy", path)
    assert [stored(shard) for shard in copy.shards] == [stored(shard) for shard in buffer.shards]
    single = client.import_dataset("single", path)
    single.export(path, overwrite=True)
    spread = shards.import_dataset("spread", path)
    assert all(len(shard) > 30 for shard in spread.shards)
    assert all(draws(each, n_step=4, gamma=0.5) == expected for each in (copy, single, spread))

    unlinked = client.create("unlinked", capacity=3001)
    unlinked.append(numbered(3001))
    unlinked.export(path, overwrite=True)
    full = shards.import_dataset("full", path, capacity=3001)
    assert full.export(path, overwrite=True) == (3001, 0)
    assert sorted(stored(client.import_dataset("back", path))) == list(range(3001))
    servers[1].kill()
    with pytest.raises(rb.Unavailable):
        buffer.export(path.with_name("half.npz"))
    assert not list(path.parent.glob("*half*"))


def test_more_runs_than_a_buffer_has_streams(client, path):
    n = np.arange(MAX_STREAMS + 1)
    np.savez(path, observations=n, next_observations=-n, actions=n, rewards=n, terminals=n < 0)
    client.import_dataset("first", path).export(path, overwrite=True)
    assert len(client.import_dataset("second", path)) == len(n)


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(client, circular, path):
    buffer = circular()
    path.write_text("precious")
    with pytest.raises(rb.Conflict, match="overwrite"):
        buffer.export(path)
    client.delete(buffer.name)
    with pytest.raises(rb.NotFound):
        buffer.export(path, overwrite=True)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "precious"


def rewritten(data, name, change):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for member in old.namelist():
            if (content := change(old.read(member)) if member == name else old.read(member)) is not None:
                new.writestr(member, content)
    return result.getvalue()


def utf32(text):
    return text.encode("utf-32-le")


DAMAGE = {
    "cut short": lambda data: data[:-40],
    "CRC": lambda data: data.replace(np.float64(19.5).tobytes(), np.float64(19.25).tobytes()),
    "neither an .npz": lambda data: b"",
    "2/rows/x": lambda data: rewritten(data, "2/rows/x.npy", lambda member: None),
    "has 40 bytes": lambda data: rewritten(data, "2/rows/x.npy", lambda member: member[:-8]),
    "header says": lambda data: rewritten(data, "2/rows/x.npy", lambda member: member.replace(b"<f8", b"<i8")),
    "version 2.*upgrade": lambda data: rewritten(
        data, "replaybank.npy", lambda member: member.replace(utf32('"version": 1'), utf32('"version": 2'))
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_costs_no_rows(client, circular, path, short_parts, cause):
    buffer = circular()
    buffer.append({"x": np.arange(20) + 0.5})
    buffer.export(path)
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    for name in ("new", buffer.name):
        with pytest.raises(rb.InvalidRequest, match=f"rows.npz.*{cause}"):
            client.import_dataset(name, path, if_exists="replace")
    assert list(client.buffers()) == [buffer.name] and len(buffer) == 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capacity": 19}, "at least 20"),
        ({"max_bytes": 200}, "max_bytes"),
        ({"capacity": 2**30}, "memory"),
        ({"schema": {"n": rb.Field((), "bool")}}, "cannot hold 2"),
        ({"if_exists": "resume"}, "new buffer"),
    ],
)
def test_a_refused_import_costs_no_rows(client, circular, path, options, cause):
    buffer = circular()
    buffer.append(numbered(20))
    buffer.export(path)
    buffer.append(numbered(20, 25))
    for name in ("new", buffer.name):
        with pytest.raises(rb.ReplayError, match=cause):
            client.import_dataset(name, path, **{"if_exists": "replace"} | options)
    assert list(client.buffers()) == [buffer.name] and len(buffer) == 25
    assert len(client.import_dataset(buffer.name, path, if_exists="replace")) == 20
    assert list(client.buffers()) == [buffer.name]


def test_an_interrupted_import_leaves_no_buffer(client, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Loader, "_set_priorities", interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.import_dataset("new", SAMPLE)
    assert not client.buffers()


def test_the_commands(client, path):
    def run(*arguments):
        result = run_command(*arguments, REPLAYBANK_URL=client.url)
        return result.stdout + result.stderr

    assert run("import", "old", SAMPLE, "--capacity=8") == "Imported 5 rows into old.\n"
    assert json.loads(run("export", "old", path, "--json")) == {"rows": 5, "missed": 0}
    assert run("import", "old", path).startswith("replaybank: buffer 'old' exists")
    assert json.loads(run("import", "old", path, "--if-exists=replace", "--json"))["capacity"] == 8


def test_a_terminal_gets_a_progress_bar(client, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    client.import_dataset("old", SAMPLE)
    assert "importing:" in terminal.getvalue()


def test_npz_files_need_no_extra(client):
    code = "import sys, replaybank as rb; rb.connect(sys.argv[1]).import_dataset('a', sys.argv[2]); print(*sys.modules)"
    modules = set(run_python(code, client.url, SAMPLE).stdout.split())
    assert "zipfile" in modules and not modules & {"h5py", "minari", "tqdm"}


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit, rb.Unavailable("gone")])
def test_a_replaced_buffer_stays_until_the_new_one_is_whole(client, path, short_parts, monkeypatch, interruption):
    source_buffer = client.create("a", capacity=99)
    source_buffer.append(numbered(30))
    source_buffer.export(path)
    source_buffer.clear()
    source_buffer.append(numbered(2))
    send, calls = Loader._send, []

    def fail_at(count):
        def failing(*arguments):
            calls.append(stored(source_buffer))
            if len(calls) == count:
                raise interruption
            send(*arguments)

        calls.clear()
        monkeypatch.setattr(Loader, "_send", failing)

    for count in itertools.count(1):
        fail_at(count)
        with suppress(KeyboardInterrupt, SystemExit, rb.Unavailable):
            client.import_dataset("a", path, if_exists="replace")
            break
        assert list(client.buffers()) == ["a"] and stored(source_buffer) == [0, 1]
    assert count > 3 and calls == [[0, 1]] * len(calls)
    assert list(client.buffers()) == ["a"] and stored(source_buffer) == list(range(30))


def test_an_imported_replacement_outlives_a_crash_and_frees_the_old_memory(serve, path):
    server = serve()
    client = rb.connect(server.url)
    buffer = client.create("a", capacity=99, kind="prioritized", alpha=1, eps=0, min_size=1)
    buffer.append(numbered(2), priorities=[1, 3])
    buffer.export(path)
    memory = httpx.get(f"{server.url}/v1/buffers", trust_env=False).json()["memory"]
    buffer.append(numbered(5))
    client.import_dataset("a", path, if_exists="replace").append(numbered(2, 3), priorities=4)
    assert httpx.get(f"{server.url}/v1/buffers", trust_env=False).json()["memory"] == memory
    server.crash_and_restart()
    assert list(client.buffers()) == ["a"] and probabilities(buffer) == {0: 1 / 8, 1: 3 / 8, 2: 4 / 8}


def test_a_rename_is_safe_to_repeat_and_replaces_only_when_asked(client, http):
    for name, count in (("a", 1), ("b", 2)):
        client.create(name, capacity=9).append(numbered(count))
    assert http.post("/v1/buffers/a/rename", json={"to": "b"}).status_code == 409
    assert http.post("/v1/buffers/a/rename", json={"to": "../b"}).status_code == 400
    for _ in range(2):
        assert http.post("/v1/buffers/a/rename", json={"to": "b", "replace": True, "nonce": "x"}).is_success
    assert {name: info["size"] for name, info in client.buffers().items()} == {"b": 1}


def test_an_export_with_nan_in_a_flag_still_imports_whole(client, path):
    buffer = client.create("a", capacity=9, roles={"terminated": None})
    buffer.append({"terminated": [0, np.nan]})
    buffer.export(path)
    np.testing.assert_equal(stored(client.import_dataset("b", path, roles=None), "terminated"), [0, np.nan])


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_an_import_that_is_interrupted_between_two_shards_replaces_on_both(serve, path, monkeypatch, interruption):
    client = rb.connect([serve().url for _ in range(2)])
    old = client.create("a", capacity=99)
    old.append(numbered(30))
    old.export(path)
    old.clear()
    rename = ShardedCatalog.rename

    def on_the_first_shard_only(catalog, *arguments, **options):
        if not interrupted:
            interrupted.append(True)
            yield from on_one(0, CatalogCalls().rename(*arguments, **options))
            raise interruption
        yield from rename(catalog, *arguments, **options)

    interrupted = []
    monkeypatch.setattr(ShardedCatalog, "rename", on_the_first_shard_only)
    with pytest.raises(interruption):
        client.import_dataset("a", path, if_exists="replace")
    assert {name: info["size"] for name, info in client.buffers().items()} == {"a": 30}
