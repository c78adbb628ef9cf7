import copy
import itertools
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def filled(client, count=27, **settings):
    """Each row carries its number, and has priority number + 1."""
    buffer = client.create("rows", capacity=count, kind="prioritized", alpha=1, eps=0, min_size=1, **settings)
    numbers = np.arange(count)
    pixels = np.broadcast_to(numbers[:, None, None, None], (count, 4, 84, 84)).astype(np.uint8)
    rows = {"obs": {"pixels": pixels, "pair": (numbers, -numbers)}, "reward": numbers, "terminated": numbers % 9 == 8}
    return buffer, buffer.append(rows, priorities=numbers + 1, stream="actor")


@pytest.mark.parametrize("device", DEVICES)
def test_to_torch_keeps_structure_dtypes_and_values(client, device):
    batch = filled(client)[0].sample(16, gamma=0.5)
    moved = batch.to_torch(device)
    assert moved["obs.pixels"] is moved.data["obs"]["pixels"] and type(moved["obs"]["pair"]) is tuple
    assert len(moved) == 16 and moved.ids is batch.ids and moved.valid is None
    pairs = [(moved[name], batch[name]) for name in ("obs.pixels", "obs.pair.1", "reward", "terminated")]
    for tensor, array in [*pairs, (moved.discounts, batch.discounts), (moved.weights(0.4), batch.weights(0.4))]:
        assert tensor.device.type == device
        np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)
    with pytest.raises(KeyError, match="not among the fields"):
        moved["missing"]


def test_cpu_tensors_share_the_batch_s_memory(client):
    batch = filled(client)[0].sample(4)
    assert batch.to_torch()["obs.pixels"].data_ptr() == batch["obs.pixels"].ctypes.data


@pytest.mark.parametrize("device", DEVICES[1:])
def test_copies_to_a_gpu_are_pinned_and_do_not_block(client, device, monkeypatch):
    buffer, _ = filled(client)
    pinned, original = [], torch.Tensor.to

    def spy(tensor, *arguments, **options):
        pinned.append(tensor.is_pinned())
        return original(tensor, *arguments, **options)

    busy = torch.ones(4096, 4096, device=device)
    for _ in range(50):  # The copies queue up behind this work, while their sources are overwritten or freed.
        busy @ busy
    monkeypatch.setattr(torch.Tensor, "to", spy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        kept = []
        for _ in range(20):
            batch = buffer.sample(32)
            kept.append((batch.to_torch(device)["obs.pixels"], batch["reward"].tolist()))
            batch["obs.pixels"][:] = 255
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(pinned) == 20 * 5 and all(pinned)
    for pixels, numbers in kept:
        assert pixels.amin((1, 2, 3)).tolist() == pixels.amax((1, 2, 3)).tolist() == numbers


def test_windows_text_and_variable_lengths(client):
    windows = filled(client, sequences=rb.Sequences(4))[0].sample(64)
    assert windows.to_torch().valid.tolist() == windows.valid.tolist() and not windows.valid.all()
    buffer = client.create("text", capacity=2, schema={"ids": rb.Field((None,), "int32"), "text": rb.Field(dtype=str)})
    buffer.append({"ids": [[1], [2, 3]], "text": ["a", "bc"]})
    batch = buffer.at([0, 1]).to_torch()
    assert batch["text"] == ["a", "bc"] and batch["ids"][1].dtype == torch.int32
    assert [tensor.tolist() for tensor in batch.padded("ids", fill=-1)] == [[[1, -1], [2, 3]], [1, 2]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_with_gradients_are_rows_and_priorities(client, device, dtype):
    buffer = client.create("rows", capacity=4, kind="prioritized", alpha=1, eps=0, min_size=1)
    values = torch.tensor([0.5, 1.5, 3.0], dtype=dtype, device=device, requires_grad=True) * 2
    buffer.append({"x": values[:2]}, priorities=values[:2])
    with buffer.writer() as writer:
        writer.add({"x": values[2]}, priority=values[2])
    rows = buffer.at(slice(None)).to_torch(device)
    assert rows["x"].tolist() == [1, 3, 6] and rows["x"].dtype == torch.float32
    batch = buffer.sample(32)
    np.testing.assert_allclose(batch.probabilities, batch["x"] / 10, rtol=1e-6)
    rows.update_priorities(values**2)
    batch = buffer.sample(32)
    np.testing.assert_allclose(batch.probabilities, batch["x"] ** 2 / 46, rtol=1e-6)


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_loader_workers_draw_their_own_batches_and_priorities_go_back(client, workers, start):
    buffer, ids = filled(client, seed=0)
    dataset = ReplayDataset(buffer, 16, beta=1, gamma=0.5)
    items = iter(DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=start))
    first = list(itertools.islice(items, 6))
    assert len({tuple(item["ids"].tolist()) for item in first}) == 6
    for item in first:
        numbers = item["ids"] - ids[0]
        assert item["data"]["obs"]["pixels"][:, 0, 0, 0].tolist() == numbers.tolist()
        torch.testing.assert_close(item["weights"], (numbers.min() + 1) / (numbers + 1))
        assert item["discounts"].tolist() == (0.5 * (numbers % 9 != 8)).tolist()

    favourite = first[0]["ids"][:1]
    buffer.update_priorities(favourite, torch.tensor([1e15]))
    assert any((item["ids"] == favourite).all() for item in itertools.islice(items, 20))


def test_a_queue_is_read_without_workers(client):
    queue = client.create("queue", capacity=4, kind="queue")
    queue.append({"x": np.arange(4)})
    with pytest.raises(rb.InvalidRequest, match="num_workers=0"):
        next(iter(DataLoader(ReplayDataset(queue, 2), batch_size=None, num_workers=1)))
    items = itertools.islice(DataLoader(ReplayDataset(queue, 2), batch_size=None), 2)
    assert [item["data"]["x"].tolist() for item in items] == [[0, 1], [2, 3]]


def tokens(client, **settings):
    """Row n holds n % 5 copies of its number, in two fields."""
    field = rb.Field((None,), "int32")
    schema = {"prompt": field, "reply": {"tokens": field}, "n": rb.Field((), "int64"), "terminated": rb.Field((), bool)}
    buffer = client.create("tokens", capacity=20, min_size=1, schema=schema, **settings)
    rows = [np.full(n % 5, n, np.int32) for n in range(20)]
    steps = {"prompt": rows, "reply": {"tokens": rows}, "n": np.arange(20), "terminated": np.zeros(20, bool)}
    buffer.append(steps, stream="actor")
    return buffer


@pytest.mark.parametrize("windows", [False, True])
def test_workers_send_token_rows_without_a_descriptor_for_each(client, windows):
    buffer = tokens(client, sequences=rb.Sequences(2) if windows else None)
    items = iter(DataLoader(ReplayDataset(buffer, 256), batch_size=None, num_workers=1, timeout=30))
    before = len(os.listdir("/dev/fd"))
    data = next(items)["data"]
    assert len(os.listdir("/dev/fd")) - before < 30
    for rows in (data["prompt"], data["reply"]["tokens"]):
        assert isinstance(rows, list) and len(rows) == 256
        rows = [step for window in rows for step in window] if windows else rows
        assert {row.dtype for row in rows} == {torch.int32}
        assert [row.tolist() for row in rows] == [[n] * (n % 5) for n in data["n"].flatten().tolist()]


def test_a_pickled_batch_keeps_its_dotted_names(client):
    batch = filled(client)[0].sample(4, gamma=0.5).to_torch()
    loaded = pickle.loads(pickle.dumps(batch))
    assert loaded["obs.pair.1"] is loaded["obs"]["pair"][1] and torch.equal(loaded["obs.pixels"], batch["obs.pixels"])
    assert torch.equal(loaded.weights(0.4), batch.weights(0.4)) and torch.equal(loaded.discounts, batch.discounts)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_copied_batch_keeps_its_token_rows_and_changes_to_them(client, clone):
    batch = tokens(client).at([1, 2]).to_torch()
    batch["reply.tokens"][0] = torch.ones(3, dtype=torch.bfloat16)
    loaded = clone(batch)
    assert [row.tolist() for row in loaded["reply.tokens"]] == [[1, 1, 1], [2, 2]]
    assert loaded.padded("prompt")[0].tolist() == [[1, 0], [2, 2]]
