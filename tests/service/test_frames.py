import msgpack
import numpy as np
import pytest

import replaybank as rb
from checks import film
from replaybank.protocol import wire
from replaybank.protocol.blocks.frames import stack_of
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema

# How a window of four frames becomes one value, and the frames' shape.
LAYOUTS = {
    "channel first": ((36, 40), lambda frames: frames),
    "channel last": ((36, 40), lambda frames: np.moveaxis(frames, 0, -1)),
    "stacked RGB": ((20, 24, 3), lambda frames: frames),
    "RGB side by side": ((20, 24, 3), lambda frames: np.concatenate(frames, axis=-1)),
    "one image": ((36, 40, 3), lambda frames: frames[-1]),
    "per agent": ((2, 36, 40), lambda frames: np.moveaxis(frames, 0, -1)),
    "flat": ((1500,), lambda frames: frames[-1]),
}


def stacks(frames, layout=LAYOUTS["channel first"][1]):
    values = np.stack([layout(frames[i : i + 4]) for i in range(len(frames) - 3)])
    return {"obs": values[:-1], "next_obs": values[1:]}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_the_same_bytes_come_back(circular, layout, seed):
    rng = np.random.default_rng(seed)
    shape, arrange = LAYOUTS[layout]
    frames = film(400, shape, seed)
    frames[100:160] = rng.integers(256, size=(60, *shape))
    frames[200:260] = frames[rng.integers(200, size=60)]
    rows = stacks(frames, arrange)
    rows = {"n": np.arange(396), "cameras": rows | {"wrist": film(396, (33, 33), seed)}}
    capacity, max_bytes = [(1, None), (27, None), (300, 40_000)][seed]
    buffer = circular(capacity, max_bytes=max_bytes)

    def part(where):
        return {"n": rows["n"][where], "cameras": {name: value[where] for name, value in rows["cameras"].items()}}

    with buffer.writer() as writer:
        for _ in range(40):
            chosen = np.arange(start := rng.integers(396), min(start + rng.choice([1, 3, 60]), 396))
            if rng.random() < 0.5:
                buffer.append(part(chosen))
            else:
                for n in chosen:
                    writer.add(part(n))
                writer.flush()
            for batch in (everything := buffer.at(slice(None)), buffer.sample(9)):
                np.testing.assert_equal(batch.data, part(batch["n"]))
            assert everything["n"][-1] == chosen[-1]
            assert buffer.info()["bytes"]["stored"] <= (max_bytes or np.inf)
            if rng.random() < 0.1:
                buffer.clear()
                assert (buffer.info()["blocks"], buffer.info()["bytes"]["stored"]) == (0, 0)
    blank = part(np.zeros(300, int))
    buffer.append({"n": blank["n"], "cameras": {name: value * 0 for name, value in blank["cameras"].items()}})
    assert buffer.info()["blocks"] <= 4  # A blank frame of each size, and perhaps its key.


@pytest.mark.parametrize("layout", ["channel first", "channel last", "stacked RGB"])
def test_noise_is_stored_once_across_actors_and_requests(client, layout):
    shape, arrange = LAYOUTS[layout]
    frames = np.random.default_rng(0).integers(256, size=(54, *shape), dtype=np.uint8)
    buffer, rows = client.create("a", capacity=1000), stacks(frames, arrange)
    buffer.append(rows)
    for n in range(50):
        client.buffer("a").append({name: value[n : n + 1] for name, value in rows.items()})
    info = buffer.info()
    assert info["blocks"] == 54 and info["bytes"]["raw"] == 100 * 8 * frames[0].size
    assert frames.size < info["bytes"]["stored"] < 1.3 * frames.size


def test_a_plain_client_gets_the_same_saving(client, http):
    rows = stacks(film(204, (84, 84)))
    client.create("ours", capacity=200).append(rows)
    plain = client.create("plain", capacity=200)
    typed = {name: {"dtype": "uint8", "shape": value.shape, "data": value.tobytes()} for name, value in rows.items()}
    headers = {"content-type": "application/msgpack"}
    http.post("/v1/buffers/plain/append", content=msgpack.packb({"rows": typed}), headers=headers)
    reply = http.post("/v1/buffers/plain/at", content=msgpack.packb({"slice": [0, None, 1]}), headers=headers)
    assert msgpack.unpackb(reply.content)["rows"]["obs"]["data"] == rows["obs"].tobytes()
    assert plain.info()["bytes"]["stored"] == client.buffer("ours").info()["bytes"]["stored"]
    assert plain.info()["bytes"]["stored"] < plain.info()["bytes"]["raw"] / 50


def test_the_final_observation_survives_a_reset(circular):
    frames = film(60, (40, 40))
    first, second = frames[[10, 10, 10, 10, 11, 12]], frames[[50, 50, 50, 50, 51]]
    buffer = circular()
    for episode in (first, second):
        count = len(episode) - 4
        flags = {"terminated": [False] * count, "truncated": np.arange(count) == 1}
        buffer.append(stacks(episode) | flags | {"reward": np.ones(count)}, stream="a")
    batch = buffer.sample(50, n_step=3, gamma=1)
    position = batch.ids - buffer.info()["first_id"]
    assert set(position) == {0, 1, 2}
    assert np.all(batch["next_obs"][position < 2] == frames[[10, 10, 11, 12]])
    assert np.all(batch["obs"][position == 2] == frames[50])


@pytest.mark.parametrize("noisy", [False, True])
def test_windows_of_frames_are_padded_with_blanks(circular, noisy):
    frames = np.random.default_rng(0).integers(1, 256, (3, 40, 40), np.uint8) if noisy else film(3, (40, 40))
    buffer = circular(sequences=rb.Sequences(5, stride=5, first_only=["start"]))
    with buffer.writer(num_envs=1, autoreset="disabled") as writer:
        for n in range(3):
            writer.add({"frame": frames[n : n + 1], "start": frames[n : n + 1], "terminated": [n == 2]})
    batch = buffer.sample(2)
    assert np.all(batch["frame"][:, :3] == frames) and not batch["frame"][:, 3:].any()
    assert np.array_equal(batch["start"], frames[[0, 0]])


def test_large_batches_come_through_the_prefetch_threads(prioritized, monkeypatch):
    monkeypatch.setattr("replaybank.reading.batches._THREAD_STEP_SECONDS", 0)
    images = np.random.default_rng(0).integers(256, size=(600, 64, 64, 3), dtype=np.uint8)
    buffer = prioritized(600, min_size=600)
    buffer.append({"n": np.arange(600), "image": images})
    with buffer.batches(600, timeout=0.2) as batches:
        for _ in range(5):
            batch = next(batches)
            assert np.array_equal(batch["image"], images[batch["n"]]) and batch["image"].flags.writeable
            batch.update_priorities(batch["n"] % 2)
        assert (batch["n"] % 2).all()
        buffer.clear()
        with pytest.raises(rb.Timeout):
            for _ in range(3):
                next(batches)
        buffer.append({"n": np.arange(600), "image": images})
        assert len(next(batches)) == 600


def test_max_bytes_evicts_no_more_than_it_must(circular):
    noise = np.random.default_rng(0).integers(256, size=(12, 100, 100), dtype=np.uint8)
    buffer = circular(10_000, max_bytes="150kB", min_size=5000)
    buffer.append({"image": noise[:10]})
    buffer.append({"image": np.zeros((1500, 100, 100), np.uint8)})
    buffer.append({"image": noise[10:]})
    assert 150_000 - 11_000 < buffer.info()["bytes"]["stored"] <= 150_000
    assert len(buffer.sample(1, timeout=0)) == 1  # It is full, so min_size can never be reached.


def test_max_bytes_bounds_plain_rows(circular):
    buffer = circular(10**9, max_bytes=10_160)
    buffer.append({"x": np.zeros((50, 125))})
    assert len(buffer) == 10


def test_a_damaged_block_is_refused(circular, http):
    frames = film(30, (40, 40))
    frames[-1] = np.random.default_rng(0).integers(256, size=(40, 40))
    rows, buffer = stacks(frames), circular(10_000)
    chunk = Packer(first_schema(rows, None, batched=True)).pack_chunk(rows)
    body = b"".join(wire.encode({"packed": chunk.to_message()}))
    start = body.index(chunk.blocks[0].entries.tobytes())
    rng, refused = np.random.default_rng(0), 0
    for position in rng.integers(start, len(body), 300):
        damaged = bytearray(body)
        damaged[position] ^= 1 << rng.integers(8)
        path, headers = f"/v1/buffers/{buffer.name}/append", {"content-type": wire.MEDIA_TYPE}
        status = http.post(path, content=bytes(damaged), headers=headers).status_code
        refused += status == 400
        if status != 400:  # Another offset into a run of equal bytes decodes to the same frame.
            np.testing.assert_equal(buffer.at(slice(None)).data, rows)
            buffer.clear()
    assert refused > 250 and len(buffer) == 0


def test_two_first_appends_of_frames_that_race(client):
    rows = stacks(film(12, (40, 40)))
    first, second = client.create("a", capacity=99), client.buffer("a")
    first.append(rows)
    second.append(dict(reversed(rows.items())))
    np.testing.assert_equal(first.at(slice(8, None)).data, rows)


@pytest.mark.parametrize(
    ("shape", "stack"),
    [
        ((4, 84, 84), (4, 7056, 1)),
        ((84, 84, 4), (1, 7056, 4)),
        ((4, 84, 84, 1), (4, 7056, 1)),
        ((3, 64, 64, 3), (3, 12288, 1)),
        ((1080, 1920, 3), (2, 3110400, 1)),
        ((40, 11, 11), (1, 4840, 1)),
        ((11, 11, 10), (1, 1210, 1)),
        ((7, 7, 3), None),
    ],
)
def test_how_fields_split(shape, stack):
    assert stack_of(shape) == stack


def test_fields_that_only_look_related_are_kept_apart(circular):
    frames, buffer = film(9, (40, 40)), circular()
    steps = [
        {"obs": frames[n : n + 4], "next_obs": np.moveaxis(frames[n : n + 4], 0, -1).reshape(40, 40, 4), "x": frames[n]}
        for n in (0, 0, 1, 3, 4)
    ]
    steps[1]["next_obs"] = steps[1]["obs"].reshape(40, 40, 4)  # The same bytes, split another way.
    with buffer.writer() as writer:
        for step in steps:
            writer.add(step | {"x": step["x"].tolist()} if step is steps[-1] else step)
    np.testing.assert_equal(buffer.at(slice(None)).data, {name: [step[name] for step in steps] for name in steps[0]})


def test_a_later_batch_leaves_an_earlier_one_alone(circular):
    frames, buffer = film(400, (84, 84)), circular(400)
    for frame in frames:  # Each through a new handle, so that none is coded against a key and all come in order.
        buffer.shards[0].append({"frame": frame[None]})
    first, second = buffer.at(slice(200)), buffer.at(slice(200, 400))
    assert np.array_equal(first["frame"], frames[:200]) and np.array_equal(second["frame"], frames[200:])
