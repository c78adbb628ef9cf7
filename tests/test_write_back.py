import numpy as np
import pytest

import replaybank as rb
from checks import film, numbered, stored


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
