"""A bug, or the other side's release, is reported as what it is."""

import asyncio

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, create
from checks import film, numbered, stored
from replaybank.protocol import wire
from replaybank.protocol.blocks.frames import Stack
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.schema import Schema
from scripted import ScriptedServer
from servers import eventually


@pytest.mark.parametrize("bug", [AttributeError, KeyError, ValueError])
def test_a_bug_in_recovery_is_not_called_damage(tmp_path, monkeypatch, caplog, bug):
    def fail(*arguments):
        raise bug("oops")

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(append(asyncio.run(create(catalog, {"capacity": 9})), chunk_of(numbered(2))))
    with monkeypatch.context() as patch:
        patch.setattr("replaybank_server.core.storage.store.Store.place", fail)
        with OpenCatalog(tmp_path) as catalog:
            assert "a bug in replaybank" in catalog.unreadable["a"] and "salvage" not in catalog.unreadable["a"]
    assert "Traceback" in caplog.text and "in fail" in caplog.text
    with OpenCatalog(tmp_path) as catalog:
        assert catalog.services["a"].buffer.size == 2


def test_a_bug_in_a_route_or_in_the_background_is_named_and_the_server_goes_on(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'replaybank_server' in sys.orig_argv:\n"
        "    from replaybank_server.service.buffers import ring_service\n"
        "    ring_service.RingService._draw = ring_service.RingService.tick = lambda *_: {}['oops']\n"
    )
    server = serve(env={"PYTHONPATH": str(tmp_path)})
    buffer = rb.connect(server.url).create("a", capacity=9)
    buffer.append(numbered(2))
    with pytest.raises(rb.ServerFault, match=r"a bug in the replaybank server \(KeyError\)") as raised:
        buffer.sample(1)
    assert raised.value.status == 500
    eventually(lambda: "a bug in the background work for buffer 'a'" in server.log.read_text())
    assert server.log.read_text().count("KeyError: 'oops'") >= 2 and stored(buffer) == [0, 1]


@pytest.mark.parametrize(("suffix", "version"), [("", 1), ("; version=3", 3)])
def test_a_client_of_another_release_is_refused_in_its_own_media_type(http, client, suffix, version):
    media_type = wire.MEDIA_FAMILY + suffix
    body = b"".join(wire.encode({"capacity": 1}))
    reply = http.put("/v1/buffers/a", content=body, headers={"content-type": media_type})
    assert (reply.status_code, reply.headers["content-type"], client.buffers()) == (415, media_type, {})
    assert f"the client packs its messages in version {version}" in wire.decode(reply.content)["message"]


def test_a_server_of_the_first_release_is_named():
    answer = b"HTTP/1.1 200 OK\r\ncontent-type: application/x-replaybank\r\ncontent-length: 0\r\n\r\n"
    with ScriptedServer(lambda request: [answer]) as server, pytest.raises(rb.InvalidRequest, match="in version 1"):
        rb.connect(server.url).buffers()


def test_fields_are_cut_as_the_buffer_s_schema_says_whatever_a_newer_rule_would(serve, monkeypatch):
    server, images = serve(), film(12, (32, 32)).reshape(3, 4, 32, 32)
    ids = rb.connect(server.url).create("a", capacity=9).append({"x": images[:1]})
    monkeypatch.setattr("replaybank.protocol.schema.schema.stack_of", lambda shape, itemsize: Stack(1, 2048, 2))
    rb.connect(server.url).create("b", capacity=9).append({"x": images})
    buffer = rb.connect(server.url).buffer("a")
    buffer.append({"x": images[1:]})
    buffer.update(ids, {"x": images[2:]})
    server.crash_and_restart()
    other = rb.connect(server.url).buffer("b")
    assert (buffer.info()["frames"], other.info()["frames"]) == ({"x": [4, 1024, 1]}, {"x": [1, 2048, 2]})
    assert np.array_equal(buffer.at(slice(None))["x"], images[[2, 1, 2]])
    assert np.array_equal(other.at(slice(None))["x"], images)


def test_rows_that_were_cut_another_way_are_converted_or_refused(circular, http):
    buffer, images = circular(), film(8, (32, 32)).reshape(2, 4, 32, 32)
    ids = buffer.append({"x": images[:1]})
    chunk = Packer(Schema({"x": rb.Field((4, 32, 32), "uint8")}, {}, {"x": Stack(1, 2048, 2)})).pack_chunk(
        {"x": images[1:]}
    )
    for route, message, status in [("append", {}, 200), ("update", {"ids": ids}, 400)]:
        body = b"".join(wire.encode(message | {"packed": chunk.to_message()}))
        reply = http.post(f"/v1/buffers/{buffer.name}/{route}", content=body, headers={"content-type": wire.MEDIA_TYPE})
        assert reply.status_code == status
    assert np.array_equal(buffer.at(slice(None))["x"], images)
