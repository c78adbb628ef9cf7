"""Whatever HTTP allows around a reply, and some that it does not, a call gets its own reply and no other."""

import asyncio
import ssl
import threading

import pytest
import trustme

import replaybank as rb
from replaybank.protocol import wire
from scripted import ScriptedServer

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
PROCESSING = b"HTTP/1.1 102 Processing\r\n\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\ncontent-type: text/css\r\nconnection: close\r\n\r\n"
UNASSIGNED = b"HTTP/1.1 199 Anything\r\n\r\n"
WITH_A_LENGTH = b"HTTP/1.1 102 Processing\r\ncontent-length: 7\r\n\r\n"
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: " + wire.MEDIA_TYPE.encode() + b"\r\n"
SIZES = pytest.mark.parametrize("size", [10, 300_000])


def listing(name, size):
    return b"".join(wire.encode({"buffers": [{"name": name, "padding": "x" * size}], "unreadable": {}}))


def sized(body):
    return HEAD + b"content-length: %d\r\n\r\n" % len(body) + body


def chunked(body):
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (body[:5], body[5:]))
    return HEAD + b"transfer-encoding: chunked\r\n\r\n" + chunks + b"0\r\ncontent-type: a/trailer\r\n\r\n"


def numbering(packets, size, frame=sized):
    """Answers the nth request with a list of one buffer named n, in the packets that `packets(reply)` gives."""
    numbers = iter(range(100))
    return lambda request: packets(frame(listing(str(next(numbers)), size)))


def three_calls(url, between=lambda: None, **options):
    names = []
    with rb.connect(url, timeout=2, **options) as client:
        for _ in range(3):
            names += client.buffers()
            between()
    return names


def three_async_calls(url, between=lambda: None, **options):
    async def calls():
        names = []
        async with rb.connect_async(url, timeout=2, **options) as client:
            for _ in range(3):
                names += await client.buffers()
                between()
        return names

    return asyncio.run(calls())


CLIENTS = pytest.mark.parametrize("calls", [three_calls, three_async_calls])
INTERIM = {
    "in an earlier packet": lambda reply: [CONTINUE, reply],
    "in the same packet": lambda reply: [CONTINUE + reply],
    "with headers": lambda reply: [HINTS, reply],
    "with a length": lambda reply: [WITH_A_LENGTH + reply],
    "of an unassigned status": lambda reply: [UNASSIGNED + reply],
    "several": lambda reply: [CONTINUE + PROCESSING, PROCESSING, HINTS + reply],
    "cut anywhere": lambda reply: [*(bytes([byte]) for byte in CONTINUE + reply[:12]), reply[12:]],
}


@CLIENTS
@SIZES
@pytest.mark.parametrize("frame", [sized, chunked])
@pytest.mark.parametrize("how", INTERIM)
def test_interim_replies_are_skipped(how, frame, size, calls):
    with ScriptedServer(numbering(INTERIM[how], size, frame)) as server:
        assert calls(server.url) == ["0", "1", "2"]
        assert server.connections == 1


EXTRAS = {"a reply": sized(listing("stray", 10)), "half a reply": b"HTTP/1.1 2", "no HTTP": b"stray bytes"}


@SIZES
@pytest.mark.parametrize("frame", [sized, chunked])
@pytest.mark.parametrize("extra", EXTRAS)
def test_a_connection_is_dropped_when_more_comes_with_the_reply(extra, frame, size):
    with ScriptedServer(numbering(lambda reply: [reply + EXTRAS[extra]], size, frame)) as server:
        assert three_calls(server.url) == ["0", "1", "2"]
        assert server.connections == 3


@CLIENTS
@pytest.mark.parametrize("tls", [False, True])
def test_a_connection_is_dropped_when_more_comes_while_it_is_idle(calls, tls, tmp_path):
    answered, strayed = threading.Semaphore(0), threading.Semaphore(0)

    def packets(reply):
        yield reply
        answered.acquire(timeout=20)
        yield EXTRAS["a reply"]
        strayed.release()

    def let_it_stray():
        answered.release()
        assert strayed.acquire(timeout=20)

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with ScriptedServer(numbering(packets, 10), context if tls else None) as server:
        assert calls(server.url, let_it_stray, ca_file=tmp_path / "ca.pem") == ["0", "1", "2"]


def test_an_interim_reply_without_an_end_is_given_up():
    endless = b"HTTP/1.1 103 Early Hints\r\n" + b"a: b\r\n" * 30_000
    with ScriptedServer(lambda request: [endless]) as server, pytest.raises(rb.Unavailable, match="not HTTP"):
        rb.connect(server.url, timeout=0).buffers()
