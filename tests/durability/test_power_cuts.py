"""What was never synced is lost, in whole or in part, or a sync fails."""

import asyncio
import errno
import os
import shutil

import httpx
import numpy as np
import pytest

import replaybank as rb
from catalogs import SETTINGS, OpenCatalog, act, append, chunk_of, contents, create, in_one_thread
from checks import noise, numbered, stored
from power import Platter
from replaybank_server.core.receipts import RequestId
from servers import eventually

SEEDS = int(os.environ.get("RECOVERY_SEEDS", 1))

pytestmark = pytest.mark.usefixtures("small_files")


@pytest.fixture
def small_files(monkeypatch):
    in_one_thread(monkeypatch)


def rows_of(service):
    if service is None or service.table is None:
        return {}
    found = contents(service)
    rows = {row_id: index for index, row_id in enumerate(found["ids"].tolist())}
    return {row_id: (found["rows"]["frame"][i].tobytes(), found["rows"]["text"][i]) for row_id, i in rows.items()}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_power_cut_at_any_moment_leaves_the_last_synced_state_or_a_later_one(tmp_path, monkeypatch, settings, seed):
    rng, platter = np.random.default_rng(seed), Platter(tmp_path / "data")
    states, snapshots, cuts = [{}], {}, []
    oldest = 0  # Of the states that a cut may leave.

    def cut():
        if rng.random() < 0.08:
            cuts.append((tmp_path / f"cut{len(cuts)}", oldest, len(states), dict(snapshots)))
            platter.leave(cuts[-1][0], rng, rng.choice([0, 0.5, 0.97]))

    async def change(service):
        await act(service, rng)
        states.append(rows_of(service))
        cut()

    async def live(catalog):
        nonlocal oldest
        service = await create(catalog, settings)
        for turn in range(100):
            await change(service)
            if rng.random() < 0.2:
                synced = len(states) - 1
                is_compacting = service.table and rng.random() < 0.2
                work = asyncio.create_task(
                    service.maintenance.compact() if is_compacting else service.maintenance.keep_up()
                )
                while not work.done():
                    await asyncio.sleep(0)
                    if rng.random() < 0.15:
                        await change(service)
                work.result()
                oldest = synced
            elif rng.random() < 0.04:
                await catalog.snapshots.take(service, str(turn), RequestId(), replace=False)
                snapshots[str(turn)] = states[-1]

    with OpenCatalog(tmp_path / "data") as catalog:
        platter.sync_everything()
        platter.before_sync = cut
        monkeypatch.setattr("os.fsync", platter.fsync)
        asyncio.run(live(catalog))
    platter.close()
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    assert len(cuts) > 5
    for path, oldest, count, taken in cuts:
        with OpenCatalog(path) as catalog:
            assert not catalog.unreadable
            found = rows_of(catalog.services.get("a"))
            assert found in states[oldest:count]
            for label, expected in list(taken.items())[-2:]:
                restored = rows_of(asyncio.run(catalog.rebuilds.restore("a", label, f"fork{label}", RequestId())))
                assert restored.items() >= expected.items() and (
                    restored == expected or settings.get("kind") == "queue"
                )
        shutil.rmtree(path)


@pytest.mark.parametrize("suffix", [".log", ".blocks"])
def test_a_zeroed_page_ends_the_log_only_where_it_was_never_synced(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("replaybank_server.persistence.journal.SEGMENT_BYTES", 10**7)
    monkeypatch.setattr("replaybank_server.persistence.files.blocks.FILE_BYTES", 10**7)
    frames = noise(200, (32, 32))

    async def write(service):
        for n in range(200):
            await append(service, chunk_of(numbered(n, n + 1) | {"frame": frames[n : n + 1]}))
            if n == 99:
                await service.maintenance.keep_up()

    with OpenCatalog(tmp_path / "whole") as catalog:
        asyncio.run(write(asyncio.run(create(catalog, {"capacity": 200}))))
    for share in (0.25, 0.75):
        (path,) = shutil.copytree(tmp_path / "whole", tmp_path / str(share)).glob(f"buffers/*/*{suffix}")
        with path.open("r+b") as file:
            file.seek(int(path.stat().st_size * share) // 4096 * 4096)
            file.write(bytes(4096))
    with OpenCatalog(tmp_path / "0.75") as catalog:
        rows = contents(catalog.services["a"])["rows"]
        assert 100 < len(rows["n"]) <= 150 and np.array_equal(rows["frame"], frames[: len(rows["n"])])
    with OpenCatalog(tmp_path / "0.25") as catalog, pytest.raises(rb.Conflict, match="is damaged at offset"):
        contents(catalog.find("a"))


@pytest.mark.parametrize("failing", [".new", ".blocks"])
@pytest.mark.parametrize("pages_are_dropped", [False, True])
def test_a_failed_sync_is_not_repeated_and_believed(tmp_path, monkeypatch, failing, pages_are_dropped):
    """The system counts the pages as written. Only those that are written again reach the disk."""
    platter, frames, skipped = Platter(tmp_path / "data"), noise(3, (32, 32)), set()
    pwrite, has_failed = os.pwrite, False

    def fsync(descriptor):
        nonlocal has_failed
        path, inode = os.readlink(f"/proc/self/fd/{descriptor}"), os.fstat(descriptor).st_ino
        if path.endswith(failing) and not has_failed:
            has_failed = True
            skipped.add(inode)
            if pages_are_dropped:
                with open(path, "r+b") as file:
                    file.write(bytes(os.path.getsize(path)))
            raise OSError(errno.EIO, "Input/output error")
        if inode not in skipped:
            platter.fsync(descriptor)

    def write_again(descriptor, data, offset):
        skipped.discard(os.fstat(descriptor).st_ino)
        return pwrite(descriptor, data, offset)

    async def write(service):
        await append(service, chunk_of({"frame": frames}))
        if not pages_are_dropped:
            return await service.maintenance.keep_up()
        for _ in range(2):
            with pytest.raises(OSError, match="dropped"):
                await service.maintenance.keep_up()
        with pytest.raises(rb.OutOfSpace, match="Restart the server"):
            await append(service, chunk_of({"frame": frames}))

    with OpenCatalog(tmp_path / "data") as catalog:
        platter.sync_everything()
        monkeypatch.setattr("os.fsync", fsync)
        monkeypatch.setattr("os.pwrite", write_again)
        asyncio.run(write(asyncio.run(create(catalog, {"capacity": 9}))))
        platter.leave(tmp_path / "left", np.random.default_rng(0), 0)
    platter.close()
    assert has_failed
    if not pages_are_dropped:
        with OpenCatalog(tmp_path / "left") as catalog:
            assert np.array_equal(contents(catalog.services["a"])["rows"]["frame"], frames)


def test_while_syncs_fail_changes_are_refused_and_the_server_says_so(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "def fsync(descriptor, real=os.fsync):\n"
        f"    if os.path.exists({str(tmp_path / 'failing')!r}):\n"
        "        raise OSError(5, 'Input/output error')\n"
        "    real(descriptor)\n"
        "os.fsync = fsync\n"
    )
    server = serve(env={"PYTHONPATH": str(tmp_path)})
    buffer = rb.connect(server.url).create("a", capacity=9)

    def health():
        return httpx.get(f"{server.url}/healthz", trust_env=False).status_code

    eventually(lambda: not buffer.info()["bytes"]["unsynced"])
    (tmp_path / "failing").touch()
    buffer.append(numbered(2))
    eventually(lambda: health() == 503)
    with pytest.raises(rb.OutOfSpace, match="Input/output error"):
        buffer.append(numbered(2, 3))
    assert len(buffer.sample(2)) == 2
    (tmp_path / "failing").unlink()
    eventually(lambda: health() == 200)
    buffer.append(numbered(3, 4))
    eventually(lambda: not buffer.info()["bytes"]["unsynced"])
    (tmp_path / "failing").touch()
    buffer.append(numbered(4, 5))
    assert server.stop() == 1 and "could not be put on the disk" in server.log.read_text()
    (tmp_path / "failing").unlink()
    server.start()
    assert stored(buffer) == [0, 1, 3, 4]
