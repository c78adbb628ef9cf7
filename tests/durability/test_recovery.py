"""What recovery gives, against the buffer that wrote the files."""

import asyncio
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import replaybank as rb
from catalogs import SETTINGS, OpenCatalog, act, append, chunk_of, contents, create, in_one_thread, sample
from checks import numbered
from replaybank_server.core.settings import Settings
from replaybank_server.persistence.files.records import Kind
from replaybank_server.persistence.migration import upgrade
from replaybank_server.persistence.salvage import salvage
from stored import episodes
from stored.sample import check

SEEDS = int(os.environ.get("RECOVERY_SEEDS", 6))


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    in_one_thread(monkeypatch)


async def live(catalog, settings, rng, actions):
    service = await create(catalog, settings)
    for _ in range(actions):
        await act(service, rng)
        if rng.random() < 0.03 and service.table:
            compaction = asyncio.create_task(service.maintenance.compact())
            while not compaction.done():  # The buffer changes under the snapshot.
                await asyncio.sleep(0)
                if rng.random() < 0.3:
                    await act(service, rng)
            compaction.result()
        elif rng.random() < 0.1:
            await service.maintenance.keep_up()
    await service.maintenance.keep_up(closing=True)
    return contents(service)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_recovery_gives_the_same_buffer(tmp_path, settings, seed):
    rng, expected = np.random.default_rng(seed), None
    for _ in range(8):
        with OpenCatalog(tmp_path) as catalog:
            assert not catalog.unreadable
            if expected:
                np.testing.assert_equal(contents(catalog.services["a"]), expected)
            expected = asyncio.run(live(catalog, settings, rng, rng.integers(1, 80)))
    assert len(list(tmp_path.glob("buffers/*/*.log"))) < 12
    assert sum(path.stat().st_size for path in tmp_path.glob("buffers/*/*.blocks")) < 50_000


def test_a_priority_given_with_a_step_outlives_an_older_checkpoint(tmp_path):
    async def add(service, priority):
        chunk = chunk_of({"terminated": [False]})
        chunk.streams[:], chunk.priorities[:] = 4, priority
        return (await append(service, chunk))["first_id"]

    async def write(service):
        unfinished = await add(service, np.nan)
        service.update_priorities(np.array([unfinished]), np.array([6.8]), None)
        await service.maintenance.keep_up(closing=True)
        await add(service, 0.5)
        await service.maintenance.keep_up(closing=True)

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(
            write(asyncio.run(create(catalog, {"capacity": 9, "kind": "prioritized", "sequences": {"length": 2}})))
        )
        assert contents(catalog.services["a"])["priorities"][0] == 0.5
    with OpenCatalog(tmp_path) as catalog:
        assert contents(catalog.services["a"])["priorities"][0] == 0.5


def history(path, settings, actions):
    """The buffer's contents after each change, none of which is synced."""

    async def run(service, rng):
        states = [None]
        for _ in range(actions):
            await act(service, rng)
            states.append(service.table and contents(service)["ids"].tolist())
        return states

    with OpenCatalog(path) as catalog:
        return asyncio.run(run(asyncio.run(create(catalog, settings)), np.random.default_rng(0)))


@pytest.mark.parametrize("zeros", [False, True])
def test_a_power_cut_leaves_an_earlier_state(tmp_path, zeros):
    states = history(tmp_path / "whole", SETTINGS[0], 40)
    segments = sorted(path.relative_to(tmp_path / "whole") for path in tmp_path.glob("whole/buffers/*/*.new"))
    assert len(segments) > 2
    rng = np.random.default_rng(0)
    for trial in range(60):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        path = copy / (segments[-1] if zeros else rng.choice(segments))
        data = path.read_bytes()
        kept = rng.integers(len(data)) // 512 * 512 if zeros else rng.integers(len(data))
        path.write_bytes(data[:kept] + bytes(len(data) - kept) * zeros)
        with OpenCatalog(copy) as catalog:
            assert not catalog.unreadable
            service = catalog.services.get("a")
            assert service is None or service.table is None or contents(service)["ids"].tolist() in [[], *states]


@pytest.mark.parametrize("settings", SETTINGS)
def test_any_damage_is_noticed_and_can_be_salvaged(tmp_path, settings):
    rng = np.random.default_rng(1)
    with OpenCatalog(tmp_path / "whole") as catalog:
        expected = asyncio.run(live(catalog, settings, rng, 150))
    names = sorted(path.relative_to(tmp_path / "whole") for path in tmp_path.glob("whole/buffers/*/*"))
    names = [
        name
        for name in names
        if name.suffix in (".log", ".snapshot", ".checkpoint") and (tmp_path / "whole" / name).stat().st_size
    ]
    salvaged = 0
    for trial in range(25):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        path = copy / rng.choice(names)
        data = bytearray(path.read_bytes())
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        with (opened := OpenCatalog(copy)) as catalog:
            assert str(path) in catalog.unreadable["a"] and path.read_bytes() == data
            salvage(opened.data, "a", 10**8)
        with OpenCatalog(copy) as catalog:
            salvaged += len(contents(catalog.services["a"])["ids"])
    assert salvaged >= 25 / 2 * len(expected["ids"])


def test_a_missing_segment_is_noticed(tmp_path):
    async def write(service):
        for first in range(0, 1000, 100):
            await append(service, chunk_of(numbered(first, first + 100)))

    with OpenCatalog(tmp_path / "whole") as catalog:
        asyncio.run(write(asyncio.run(create(catalog, {"capacity": 1000}))))
    for path in tmp_path.glob("whole/buffers/*/*.new"):
        path.rename(path.with_suffix(".log"))
    for trial, name in enumerate(sorted(tmp_path.glob("whole/buffers/*/*.log"))[:-1]):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        (copy / name.relative_to(tmp_path / "whole")).unlink()
        with OpenCatalog(copy) as catalog:
            assert "missing" in catalog.unreadable["a"]
    assert trial > 0


def test_the_committed_sample_of_each_format_opens(tmp_path):
    samples = list(Path(__file__).parents[1].glob("stored/format-*"))
    assert samples
    for path in samples:
        check(shutil.copytree(path, tmp_path / path.name))


def test_rows_that_the_first_release_linked_stop_at_today_s_flags(tmp_path):
    episodes.check(shutil.copytree(Path(__file__).parents[1] / "stored" / "episodes-1", tmp_path / "data"))


def flip_and_salvage(directory, path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    with (opened := OpenCatalog(directory)):
        salvage(opened.data, "a", 10**8)


def test_salvage_keeps_the_rows_on_both_sides_of_a_damaged_snapshot_record(tmp_path):
    async def write(service):
        await append(service, chunk_of(numbered(1000)))
        await service.maintenance.compact()

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(write(asyncio.run(create(catalog, {"capacity": 1000}))))
    (path,) = tmp_path.glob("buffers/*/*.snapshot")
    flip_and_salvage(tmp_path, path, path.stat().st_size * 3 // 4)
    with OpenCatalog(tmp_path) as catalog:
        rows = contents(catalog.services["a"])["rows"]["n"]
    assert len(rows) > 950 and (rows[0], rows[-1]) == (0, 999) and np.all(np.diff(rows) > 0)


@pytest.mark.parametrize(("lost", "kept"), [(5, [1, 2, 3, 7, 8, 9]), (8, [1, 2, 3, 4, 5, 6])])
def test_salvage_invents_no_rows_for_a_queue(tmp_path, lost, kept):
    async def write(service):
        for first in (1, 4, 7):
            await append(service, chunk_of(numbered(first, first + 3) | {"text": ["a", "b", "c"]}))
        await sample(service, 7, (1, 1))
        await service.maintenance.keep_up()

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(write(asyncio.run(create(catalog, {"capacity": 9, "kind": "queue"}))))
    (path,) = tmp_path.glob("buffers/*/*.log")
    flip_and_salvage(tmp_path, path, path.read_bytes().index(bytes(8) + np.int64(lost).tobytes()))
    with OpenCatalog(tmp_path) as catalog:
        batch = asyncio.run(sample(catalog.services["a"], 6))
        assert catalog.services["a"].buffer.size == 0
    assert (batch["n"].tolist(), batch["text"]) == (kept, ["a", "b", "c"] * 2)


def test_a_later_format_is_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as later, OpenCatalog(tmp_path) as catalog:
        later.setattr("replaybank_server.persistence.files.log.FORMAT", 3)
        asyncio.run(create(catalog, {"capacity": 9}))
    with (opened := OpenCatalog(tmp_path)) as catalog:
        assert "later release" in catalog.unreadable["a"] and "salvage" not in catalog.unreadable["a"]
        with pytest.raises(rb.Conflict, match="later release"):
            salvage(opened.data, "a", 10**8)


def test_shared_blocks_do_not_make_compaction_endless(tmp_path):
    async def write(service):
        await append(service, chunk_of({f"text{k}": [bytes([k, n % 20]) for n in range(3000)] for k in range(8)}))
        await service.maintenance.compact()
        number = service.journal.log.number
        assert service.maintenance.log_bytes > 3 * service.table.store.copied_bytes
        await service.maintenance.keep_up()
        assert service.journal.log.number == number

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(write(asyncio.run(create(catalog, {"capacity": 3000}))))


def test_roles_with_the_empty_next_that_an_old_pydantic_made_still_open():
    identity = {"name": "a", "nonce": None, "schema": None}
    settings = Settings(capacity=9).describe() | {"roles": {"reward": "n", "next": []}}
    _, upgraded = upgrade(Kind.SETTINGS, identity | {"settings": settings}, None)
    assert Settings(**upgraded["settings"]).roles == {"reward": "n"}


@pytest.mark.parametrize("sizes", [[860], [180, 680], [20] * 43])
def test_a_warm_up_that_was_never_saved_is_worked_out_again(tmp_path, sizes):
    async def fill(catalog):
        service = await create(catalog, {"capacity": 500, "samples_per_insert": 2, "slack": 10**4, "min_size": 100})
        for size in sizes:
            await append(service, chunk_of({"x": np.zeros(size)}))

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(fill(catalog))
    with OpenCatalog(tmp_path) as catalog:
        assert catalog.services["a"].describe()["balance"] == 2 * (860 - 100)


def test_a_cut_without_a_stream_s_name_is_stored_and_recovered(tmp_path):
    chunk = chunk_of(numbered(3))
    chunk.streams[:] = [4, 1, 4]
    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(append(asyncio.run(create(catalog, {"capacity": 9})), chunk))
    with OpenCatalog(tmp_path) as catalog:
        assert contents(catalog.services["a"])["rows"]["n"].tolist() == [0, 1, 2]
