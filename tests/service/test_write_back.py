import numpy as np
import pytest

import replaybank as rb
from catalogs import chunk_of
from checks import film, numbered, stored
from replaybank.protocol import wire


def test_only_the_named_fields_of_live_rows_change(circular):
    buffer = circular(3)
    ids = buffer.append(numbered(4) | {"deep": {"a": np.zeros(4), "b": np.zeros(4)}})
    assert buffer.update(ids[[0, 2, 2]], {"deep": {"b": [7, 8, 9]}}) == (2, 1)
    np.testing.assert_equal(buffer.at(slice(None)).data, {"n": [1, 2, 3], "deep": {"a": [0, 0, 0], "b": [0, 9, 0]}})


def test_latents_go_back_by_step_ids(circular):
    buffer = circular(sequences=rb.Sequences(4))
    buffer.append(numbered(1, 4) | {"latent": np.zeros((3, 2)), "note": [""] * 3, "terminated": [0, 0, 1]}, stream="a")
    batch = buffer.sample(20)
    notes = batch["n"].astype(str).tolist()
    assert buffer.update(batch.step_ids, {"latent": batch["n"][..., None] * [1, -1], "note": notes}).stale == 0
    assert stored(buffer, "latent") == [[1, -1], [2, -2], [3, -3]] and buffer.at(slice(None))["note"] == ["1", "2", "3"]


def test_replaced_frames_are_released(circular):
    buffer, frames = circular(), film(20, (40, 40))
    ids = buffer.append({"a": frames[:10], "b": frames[10:]})
    buffer.update(ids, {"b": frames[:10]})
    assert np.array_equal(buffer.get(ids)["b"], frames[:10]) and np.array_equal(buffer.get(ids)["a"], frames[:10])
    buffer.update(ids, {"a": 0 * frames[:10], "b": 0 * frames[:10]})
    assert buffer.info()["blocks"] == 1


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ({"x": [1, 2]}, "not in the schema"),
        ({"n": [1]}, "has shape"),
        ({"n": [5, 5], "terminated": [1, 1]}, "cannot be"),
    ],
)
def test_a_bad_update_changes_nothing(circular, rows, complaint):
    buffer = circular()
    ids = buffer.append(numbered(2) | {"terminated": [False, False]})
    with pytest.raises(rb.InvalidRequest, match=complaint):
        buffer.update(ids, rows)
    assert stored(buffer) == [0, 1]


def test_over_plain_http(circular, http):
    buffer = circular()
    ids = buffer.append(numbered(2)).tolist()
    reply = http.post(f"/v1/buffers/{buffer.name}/update", json={"ids": [[ids[1], -1]], "rows": {"n": [[5, 0]]}})
    assert (reply.json(), stored(buffer)) == ({"applied": 1, "stale": 0}, [0, 5])


def test_ragged_windows_of_text_are_refused(circular):
    buffer = circular()
    ids = buffer.append({"text": list("abcd")}).reshape(2, 2)
    for text in ([["w"], ["x", "y", "z"]], ["wx", "yz"]):
        with pytest.raises(rb.InvalidRequest, match="field 'text'"):
            buffer.update(ids, {"text": text})


def returns(buffer):
    summary = buffer.info()["episodes"]["return"]
    return summary["min"], summary["max"]


@pytest.mark.parametrize("first_reward", [1, np.nan])
def test_episode_returns_follow_written_back_rewards(serve, first_reward):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=100)
    ended = buffer.append({"reward": [first_reward] * 3, "terminated": [0, 0, 1]}, stream="a")
    running = buffer.append({"reward": [first_reward] * 2, "terminated": [0, 0]}, stream="b")
    buffer.update(np.concatenate([running, ended, ended[:1]]), {"reward": [100, 200, 0, 20, 30, 10]})
    assert returns(buffer) == (60, 60)
    buffer.append({"reward": [5], "terminated": [1]}, stream="b")
    assert returns(buffer) == (60, 305)
    server.crash_and_restart()
    assert returns(buffer) == (60, 305)


def test_the_return_of_a_team_s_episode_whose_start_is_evicted(circular):
    buffer = circular(2, roles={"reward": "pay"})
    ids = buffer.append({"pay": np.ones((5, 2)), "terminated": np.arange(5) == 4}, stream="a")
    buffer.update(ids, {"pay": np.full((5, 2), 3)})
    assert returns(buffer) == (18, 18)


@pytest.mark.parametrize("seed", range(5))
def test_returns_agree_with_the_rows_after_any_write_backs(circular, seed):
    rng, buffer = np.random.default_rng(seed), circular(1000)
    ids, rewards, running, ended = [], {}, {name: [] for name in "abc"}, []
    for _ in range(150):
        stream, is_last = str(rng.choice(list(running))), rng.random() < 0.2
        (row,) = buffer.append({"reward": [1], "terminated": [is_last]}, stream=stream).tolist()
        ids.append(row)
        rewards[row] = 1
        running[stream].append(row)
        if is_last:
            ended.append(running[stream])
            running[stream] = []
        chosen, values = rng.choice(ids, 6), rng.integers(9, size=6)
        buffer.update(chosen, {"reward": values})
        rewards |= zip(chosen.tolist(), values.tolist(), strict=True)
    expected = [sum(rewards[row] for row in episode) for episode in ended]
    summary = buffer.info()["episodes"]["return"]
    assert (summary["mean"], summary["std"]) == pytest.approx((np.mean(expected), np.std(expected)))


def test_a_mask_can_be_relabelled_unless_streams_are_built_on_it(circular):
    rows = {"dones": [0, 0], "masks": [1, 1]}
    plain, linked = circular(), circular()
    assert plain.update(plain.append(rows), {"masks": [1, 0]}).applied == 2
    with pytest.raises(rb.InvalidRequest, match="'masks' cannot be updated"):
        linked.update(linked.append(rows, stream="a"), {"masks": [1, 0]})


def test_an_empty_buffer_is_not_called_a_queue(circular, http):
    packed = {"ids": np.zeros(1, np.int64), "packed": chunk_of(numbered(1)).to_message()}
    headers = {"content-type": wire.MEDIA_TYPE, "accept": "application/json"}
    reply = http.post(f"/v1/buffers/{circular().name}/update", content=b"".join(wire.encode(packed)), headers=headers)
    assert "has no rows yet" in reply.json()["message"]
