"""Large fields of any dtype, and the three ways in which their blocks reach a learner."""

import asyncio
import gc
import shutil
import zipfile

import numpy as np
import pytest

import replaybank as rb
from checks import block_files, film, noise, numbered
from replaybank.net import local_files
from replaybank.protocol.blocks.proof import proof_of
from replaybank.protocol.recycling import recycled_bytes
from servers import eventually

SHAPE = (128, 128, 3)


@pytest.fixture
def own_reads(monkeypatch):
    """The number of frames that this process has read from the server's files, call by call."""
    counts, run = [], local_files._Gathering.run

    def counted(gathering):
        frames = run(gathering)
        counts.append(len(gathering._places))
        return frames

    monkeypatch.setattr(local_files._Gathering, "run", counted)
    return counts


def over_the_socket(client, name):
    """A client has to be told where the files are, and this one never looks."""
    other = rb.connect(client.url)
    other._driver.transports[0].files.look_in = lambda directory: None
    return other.buffer(name)


@pytest.mark.parametrize("dtype", ["uint16", "float16", "float32", "float64", "int64", "int8", "bool"])
@pytest.mark.parametrize("shape", [(1024,), (48, 64), (4, 32, 32), (40, 40, 3), (36, 36, 4)])
def test_a_large_field_of_any_dtype_is_stored_once_and_comes_back_bit_for_bit(circular, dtype, shape):
    bits = noise(21, (*shape, np.dtype(dtype).itemsize))
    values = (bits % 2 if dtype == "bool" else bits).view(dtype)[..., 0]  # With NaN of every kind.
    buffer = circular()
    with buffer.writer() as writer:
        for n in range(10):
            writer.add({"obs": values[n], "next_obs": np.asfortranarray(values[n + 1])})
    ids = buffer.append({"obs": values[10:20], "next_obs": values[11:]})
    assert buffer.info()["bytes"]["in_files"] <= values.nbytes
    buffer.update(ids[-1:], {"next_obs": values[:1]})
    rows = buffer.at(slice(None))
    assert rows["obs"].dtype == dtype and rows["obs"].shape == (20, *shape) and rows["obs"].flags.aligned
    assert rows["obs"].tobytes() == values[:20].tobytes()
    assert rows["next_obs"].tobytes() == values[[*range(1, 20), 0]].tobytes()


def test_what_the_server_computes_with_stays_in_the_rows(circular):
    agents = 2000
    obs = np.random.default_rng(0).random((6, agents))
    rows = {"obs": obs[[0, 1, 3]], "next_obs": obs[[1, 2, 4]].astype("float32"), "pay": np.ones((3, agents), "float32")}
    buffer = circular(roles={"reward": "pay"})
    buffer.append(rows | numbered(3) | {"terminated": np.zeros((3, agents), bool)}, stream="a")
    batch = buffer.sample(50, n_step=3, gamma=1)
    assert dict(zip(batch["n"], batch["pay"][:, -1], strict=True)) == {0: 2, 1: 1, 2: 1}


def test_a_patch_over_a_still_background_that_does_not_compress_is_cheap(circular):
    buffer, background, rng = circular(1000), noise(1, SHAPE)[0], np.random.default_rng(0)
    views = np.tile(background, (1001, 1, 1, 1))
    for view, (y, x) in zip(views, rng.integers(118, size=(1001, 2)), strict=True):
        view[y : y + 10, x : x + 10] = 200, 30, 30
    with buffer.writer() as writer:
        for n in range(1000):
            writer.add({"obs": views[n], "next_obs": views[n + 1]})
    assert buffer.info()["bytes"]["stored"] < 1000 * 1000
    assert np.array_equal(buffer.at(slice(None))["next_obs"], views[1:])


@pytest.mark.parametrize("compressed_share", [0, 0.1, 0.6])
@pytest.mark.parametrize("sequences", [None, rb.Sequences(3)])
def test_files_and_socket_give_the_same_batch(client, own_reads, compressed_share, sequences):
    rng, views, depth = np.random.default_rng(0), noise(201, SHAPE), noise(200, (64, 64, 4)).view("float32")
    plain = rng.random(201) < compressed_share
    views[plain] = film(201, SHAPE)[plain]
    rows = numbered(200) | {"obs": views[:-1], "next_obs": views[1:], "depth": depth, "text": list("ab") * 100}
    rows |= {"reward": np.ones(200), "terminated": rng.random(200) < 0.2}
    for name in ("files", "socket"):
        client.create(name, capacity=200, seed=0, sequences=sequences).append(rows, stream="a")
    buffers = client.buffer("files"), over_the_socket(client, "socket")
    for size in (64, 64, 1, 150):
        options = {} if sequences else {"n_step": 2, "gamma": 1}
        ours, theirs = (buffer.sample(size, **options) for buffer in buffers)
        for name in ("n", "obs", "next_obs", "depth"):
            assert ours[name].tobytes() == theirs[name].tobytes() and ours[name].flags.writeable
        real = ours.valid if sequences else slice(None)
        assert np.array_equal(ours["obs"][real], views[ours["n"][real]]) and ours["text"] == theirs["text"]
        assert not sequences or not ours["obs"][~ours.valid].any()
    assert len(own_reads) >= 5  # Two sizes of frame, from the second batch on.

    async def read():
        async with rb.connect_async(client.url) as other:
            return await (await other.buffer("files")).at(slice(None))

    assert np.array_equal(asyncio.run(read())["next_obs"], views[1:])


def test_a_copy_of_the_directory_proves_nothing(serve, tmp_path, own_reads):
    server = serve()
    client, views = rb.connect(server.url), noise(50, SHAPE)
    buffer = client.create("a", capacity=50)
    ids, files = buffer.append({"view": views}), client._driver.transports[0].files
    assert proof_of(shutil.copytree(server.data_dir, tmp_path / "copy")) != proof_of(server.data_dir)
    files.look_in(bytes(tmp_path / "copy"))
    assert np.array_equal(buffer.get(ids)["view"], views) and not own_reads
    assert np.array_equal(buffer.get(ids)["view"], views) and own_reads == [50]
    server.crash_and_restart()
    for _ in range(2):
        assert np.array_equal(buffer.get(ids)["view"], views)
    assert own_reads == [50, 50]


def test_a_batch_whose_files_have_gone_is_asked_for_again(serve, own_reads):
    server = serve()
    client, views = rb.connect(server.url), noise(400, SHAPE)
    buffer = client.create("a", capacity=200)
    buffer.append(numbered(200) | {"view": views[:200]})
    buffer.sample(30)
    with buffer.batches(30) as batches:
        next(batches)
        (first,) = block_files(server.data_dir)
        buffer.append(numbered(200, 400) | {"view": views[200:]})
        eventually(lambda: not first.exists())
        for _ in range(3):
            batch = next(batches)
            assert batch["n"].min() >= 200 and np.array_equal(batch["view"], views[batch["n"]])
    counters = buffer.info()["counters"]
    assert counters["sampled"] - counters["unused"] == 5 * 30 and own_reads


def test_memory_is_used_again_only_once_every_view_is_gone():
    size = 3_456_789
    array = recycled_bytes(size)
    address = array.ctypes.data
    views = [array[5:][::2], array.data[7:], np.ndarray(3, "f4", array.data, 16), np.frombuffer(array.data[8:], "u1")]
    del array
    while views:
        assert recycled_bytes(size).ctypes.data != address
        views.pop()
    assert recycled_bytes(size).ctypes.data == address


@pytest.mark.parametrize("frames", [noise, film])
@pytest.mark.parametrize("sees_files", [True, False])
def test_a_part_of_a_batch_that_is_kept_never_changes(client, frames, sees_files):
    views = frames(100, SHAPE)
    buffer = client.create("a", capacity=100)
    buffer.append(numbered(100) | {"view": views})
    kept, addresses = [], set()
    with (buffer if sees_files else over_the_socket(client, "a")).batches(90) as batches:
        for turn, batch in zip(range(30), batches, strict=False):
            addresses.add(batch["view"].ctypes.data)
            if turn % 6 == 0:
                kept.append((batch["n"][-1], batch["view"][-1, ::2]))
    gc.collect()
    assert all(np.array_equal(part, views[n, ::2]) for n, part in kept) and len(addresses) < 20


def test_an_export_of_noise_is_not_compressed_in_vain(circular, tmp_path):
    buffer = circular()
    buffer.append({"camera": noise(20, SHAPE), "game": film(20, (84, 84)) // 64})
    buffer.export(tmp_path / "a.npz")
    with zipfile.ZipFile(tmp_path / "a.npz") as archive:
        ways = [archive.getinfo(f"0/rows/{name}.npy").compress_type for name in ("camera", "game")]
    assert ways == [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]
