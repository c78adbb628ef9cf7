import msgpack
import numpy as np
import pytest

import replaybank as rb

SCHEMA = {"tokens": rb.Field((None,), "int32"), "boxes": rb.Field((None, 2)), "text": rb.Field(dtype=str)}


def test_values_come_back_as_lists_or_padded(circular):
    buffer = circular(schema=SCHEMA | {"blob": rb.Field(dtype=bytes)})
    with buffer.writer() as writer:
        writer.add({"tokens": [1, 2, 3], "boxes": [], "text": "héllo\0", "blob": b"\0\xff\0"})
    buffer.append({"tokens": np.array([[4], [4]]), "boxes": [[[1, 2]], []], "text": ["", "x"], "blob": [b"", b"x"]})
    batch = buffer.at(slice(None))
    assert batch["text"] == ["héllo\0", "", "x"] and batch["blob"] == [b"\0\xff\0", b"", b"x"]
    assert [value.shape for value in batch["boxes"]] == [(0, 2), (1, 2), (0, 2)]
    batch["tokens"][1][0] = 9
    padded, lengths = batch.padded("tokens", fill=-1)
    assert padded.tolist() == [[1, 2, 3], [9, -1, -1], [4, -1, -1]] and lengths.tolist() == [3, 1, 1]
    assert padded.dtype == np.int32 and batch.padded("boxes", length=5)[0].shape == (3, 5, 2)
    with pytest.raises(rb.InvalidRequest, match="does not fit 2"):
        batch.padded("tokens", length=2)


def test_text_and_ragged_rows_are_inferred(circular):
    buffer = circular()
    buffer.append({"tokens": [[], [1, 2], [3]], "reward": [[1], [], [2, 3]], "text": np.array(["a", "b", "c"])})
    assert buffer.info()["schema"] == {
        "tokens": {"dtype": "int64", "shape": [None]},
        "reward": {"dtype": "float32", "shape": [None]},
        "text": {"dtype": "str", "shape": []},
    }


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tokens": [[0.5]]}, "cannot hold 0.5"),
        ({"tokens": [1]}, r"stores \(None,\)"),
        ({"boxes": [[1, 2]]}, r"stores \(None, 2\)"),
        ({"text": [b"a"]}, "stores str, not bytes"),
        ({"text": ["\ud800"]}, "not valid text"),
        ({"text": "a"}, "no leading axis"),
        ({"text": ["a", "b"]}, "has 2 rows"),
    ],
)
def test_bad_values(circular, change, complaint):
    with pytest.raises(rb.InvalidRequest, match=complaint):
        circular(schema=SCHEMA).append({"tokens": [[1]], "boxes": [[]], "text": ["a"]} | change)


def test_another_length_names_the_fix(circular):
    writer = circular().writer()
    writer.add({"tokens": [1, 2]})
    with pytest.raises(rb.InvalidRequest, match=r"Field\(\(None,\)"):
        writer.add({"tokens": [1, 2, 3]})
    writer.close()
    with pytest.raises(rb.InvalidRequest, match=r"unequal length.*Field\(\(None,\)"):
        circular(schema={"tokens": rb.Field(2)}).append({"tokens": [[1, 2, 3], [4]]})


def test_they_are_stored_unpadded_and_count_toward_max_bytes(circular):
    buffer = circular(10_000, max_bytes=100_000, schema={"tokens": SCHEMA["tokens"]})
    buffer.append({"tokens": [np.arange(15_000), *([n] for n in range(100))]})
    assert len(buffer) == 101 and buffer.info()["bytes"]["raw"] == 60_400
    buffer.append({"tokens": [np.arange(1, 15_001)]})
    assert len(buffer) == 101 and buffer.at([0])["tokens"][0].tolist() == [0]
    with pytest.raises(rb.InvalidRequest, match=r"over .* max_bytes"):
        buffer.append({"tokens": [np.arange(30_000)]})


def test_windows_and_n_step(circular):
    rows = {
        "text": ["a", "b"],
        "next_text": ["b", "c"],
        "tokens": [[1], [2, 3]],
        "reward": [1, 1],
        "terminated": [0, 1],
    }
    windows, plain = circular(sequences=rb.Sequences(3, stride=3)), circular()
    for buffer in (windows, plain):
        buffer.append(rows, stream="a")
    batch = windows.sample(1)
    assert batch["text"] == [["a", "b", ""]] and batch.merge_axes("batch", "time")["text"] == ["a", "b", ""]
    assert batch.padded("tokens")[0].tolist() == [[[1, 0], [2, 3], [0, 0]]]
    assert plain.sample(5, n_step=2, gamma=1)["next_text"] == ["c"] * 5


def test_over_plain_http(http):
    http.put(
        "/v1/buffers/a",
        json={"capacity": 9, "schema": {"t": {"dtype": "int16", "shape": [None]}, "s": {"dtype": "str"}}},
    )
    typed = {"dtype": "int16", "shape": [1], "data": b"\7\0"}
    headers = {"content-type": "application/msgpack"}
    http.post("/v1/buffers/a/append", content=msgpack.packb({"rows": {"t": [typed], "s": ["é"]}}), headers=headers)
    http.post("/v1/buffers/a/append", json={"rows": {"t": [[1, 2]], "s": ["b"]}})
    assert http.post("/v1/buffers/a/at", json={"positions": [0, 1]}).json()["rows"] == {
        "t": [[7], [1, 2]],
        "s": ["é", "b"],
    }
