import msgpack
import numpy as np
import pytest

from checks import numbered, probabilities
from replaybank.protocol import wire
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema

MSGPACK = {"content-type": "application/msgpack"}
PACKED = {"content-type": wire.MEDIA_TYPE}


@pytest.fixture
def buffer(prioritized):
    """A buffer that the test must leave unchanged."""
    buffer = prioritized()
    buffer.append(numbered(2))
    yield buffer
    assert probabilities(buffer) == {0: 0.5, 1: 0.5}


def typed(dtype, shape, data):
    return {"dtype": dtype, "shape": shape, "data": data}


@pytest.mark.parametrize(
    ("verb", "message", "complaint"),
    [
        ("append", {}, "needs 'rows'"),
        ("append", [], "dictionary"),
        ("append", {"rows": {"n": [1]}, "typo": 1}, "typo"),
        ("append", {"rows": {"n": [0.5]}}, "cannot hold 0.5"),
        ("append", {"rows": {"n": [[1]]}}, "shape"),
        ("append", {"rows": {"n": ["1"]}}, "field 'n'"),
        ("append", {"rows": {"n": typed("int64", [2], bytes(8))}}, "8 bytes of data"),
        ("append", {"rows": {"n": typed("object", [1], bytes(8))}}, "dtype 'object'"),
        ("append", {"rows": {"n": typed("int64", [-1], b"")}}, "not a shape"),
        ("append", {"rows": {"n": typed("int64", [2**40, 0], b"")}}, "not a shape"),
        ("append", {"rows": {"n": [1]}, "priorities": [float("nan")]}, "priority nan"),
        ("append", {"rows": {"n": [1]}, "writer": 5}, "together"),
        ("sample", {"batch_size": 0}, "batch_size"),
        ("sample", {"batch_size": 10**12}, "batch_size"),
        ("sample", {"batch_size": 1, "timeout": float("nan")}, "timeout"),
        ("sample", {"batch_size": 1, "update": {"ids": [1], "priorities": []}}, "one for each"),
        ("priorities", {"ids": [1.5], "priorities": [1]}, "int64"),
        ("priorities", {"ids": None, "priorities": None}, "ids is None"),
        ("get", {"ids": {"a": 1}}, "ids"),
        ("at", {}, "either"),
        ("at", {"slice": [0, 1, 0]}, "step"),
        ("at", {"positions": [True]}, "integers"),
    ],
)
def test_bad_requests_name_their_cause(buffer, http, verb, message, complaint):
    reply = http.post(f"/v1/buffers/{buffer.name}/{verb}", content=msgpack.packb(message), headers=MSGPACK)
    assert reply.status_code == 400
    assert complaint in msgpack.unpackb(reply.content)["message"]


@pytest.mark.parametrize("media_type", ["application/json", "application/msgpack", wire.MEDIA_TYPE])
@pytest.mark.parametrize("body", [b"{", b"\xc1", b"\xdd\xff\xff\xff\xff", b"[" * 9999, b"\x91" * 9999, b"\x81\x01\x02"])
def test_malformed_bodies(buffer, http, media_type, body):
    reply = http.post(f"/v1/buffers/{buffer.name}/append", content=body, headers={"content-type": media_type})
    assert reply.status_code == 400


def test_packed_rows_are_checked_again_by_the_server(buffer, http):
    chunk = Packer(first_schema(numbered(1), None, batched=True)).pack_chunk(numbered(2))
    chunk.priorities[1] = -1
    for packed in (chunk.to_message(), chunk.to_message() | {"rows": np.zeros((2, 8), np.uint8)}):
        body = b"".join(wire.encode({"packed": packed}))
        assert http.post(f"/v1/buffers/{buffer.name}/append", content=body, headers=PACKED).status_code == 400


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v1/buffers/missing", 404),
        ("POST", "/v1/buffers/missing/clear", 404),
        ("GET", "/v1/buffers/a%20b", 400),
        ("GET", "/v1/buffers/a/sample", 405),
        ("GET", "/v2", 404),
    ],
)
def test_errors_have_one_form(http, method, path, status):
    reply = http.request(method, path)
    assert (reply.status_code, list(reply.json())) == (status, ["error", "message"])


def test_json_and_python_share_a_buffer(client, http):
    buffer = client.create("a", capacity=9)
    rows = {"obs": {"x": typed("float32", [1, 2], [1, 2])}, "obs.y": [3], "reward": [0]}
    assert http.post("/v1/buffers/a/append", json={"rows": rows}).json()["count"] == 1
    buffer.append({"obs": {"x": [[np.nan, np.inf]], "y": [4]}, "reward": [0.5]})
    np.testing.assert_equal(buffer.at([0]).data, {"obs": {"x": [[1, 2]], "y": [3]}, "reward": [0]})
    reply = http.post("/v1/buffers/a/at", json={"positions": [-1]}).json()
    assert reply["rows"] == {"obs.x": [["NaN", "Infinity"]], "obs.y": [4], "reward": [0.5]}


def test_the_docs_show_both_formats_on_every_route(http):
    assert "swagger" in http.get("/docs").text
    paths = http.get("/openapi.json").json()["paths"]
    for verb in ("append", "sample", "priorities", "get", "at", "clear"):
        content = paths[f"/v1/buffers/{{name}}/{verb}"]["post"]["requestBody"]["content"]
        assert list(content) == ["application/json", "application/msgpack"]
    assert list(paths["/v1/buffers/{name}"]) == ["put", "get", "delete"]
