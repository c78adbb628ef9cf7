"""A token appears in no message, traceback, log or list of processes, wherever it was typed."""

import asyncio
import base64
import sys
import traceback
from pathlib import Path

import pytest

import replaybank as rb
from replaybank.protocol import wire
from replaybank_server.config import parse_config
from scripted import ScriptedServer
from servers import run_command

TOKEN = "hush4hush"
HOST = "127.0.0.1:1"


def everything_said_by(error):
    """Also by the exceptions behind it that a traceback leaves out, which error trackers record all the same."""
    said = ""
    while error is not None:
        said += repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return said


@pytest.mark.parametrize("connect", [rb.connect, rb.connect_async])
@pytest.mark.parametrize(
    "url",
    [
        f"http://user:{TOKEN}@{HOST}",
        f"http://{TOKEN}@{HOST}",
        f"http://:{TOKEN}@{HOST}",
        f"user:{TOKEN}@{HOST}",
        f"http://{TOKEN}/{TOKEN}@{HOST}",
        f"http://user:{TOKEN},{TOKEN}@{HOST}",
        f"http://{HOST}/?token={TOKEN}",
        f"http://{HOST}:{TOKEN}",
        f"http://{HOST} {TOKEN}",
        f"ftp://{HOST}#{TOKEN}",
        [f"http://{HOST}#{TOKEN}"] * 2,
        [HOST, f"http://user:{TOKEN}@{HOST}"],
        [f"http://user:{TOKEN}@{HOST}", None],
        f"http://user:{TOKEN}@{HOST}".encode(),
        {"url": HOST, "token": TOKEN},
    ],
    ids=str,
)
def test_a_wrong_url_is_not_repeated(connect, url):
    with pytest.raises(rb.InvalidRequest, match="URL") as raised:
        connect(url)
    assert "hush" not in everything_said_by(raised.value)


def test_a_url_in_the_environment_is_not_repeated():
    result = run_command("ls", REPLAYBANK_URL=f"http://user:{TOKEN}@{HOST}")
    assert "REPLAYBANK_TOKEN" in result.stderr and "hush" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "explanation"),
    [
        (f"--token {TOKEN} ls", "invalid choice"),
        (f"--token={TOKEN} ls", "--token=..."),
        (f"ls --tokne {TOKEN}", "--tokne ..."),
        (f"ls -t{TOKEN}", "unrecognized"),
        (f"ls --t={TOKEN}", "could match --token, --timeout"),
        (f"ls {TOKEN}", "unrecognized"),
        (f"ls --url http://user:{TOKEN}@{HOST}", "REPLAYBANK_TOKEN"),
        (f"salvage a --token {TOKEN}", "--token ..."),
        (f"serve --t={TOKEN}", "ambiguous"),
        (f"serve --url=http://user:{TOKEN}@{HOST}", "--url=..."),
        (f"serve --host=user:{TOKEN}@127.0.0.1", "--host"),
        (f"serve --port={TOKEN}", "--port"),
    ],
)
def test_a_wrong_command_line_is_not_repeated(arguments, explanation):
    result = run_command(*arguments.split())
    assert result.returncode != 0 and explanation in result.stderr
    assert "hush" not in result.stdout + result.stderr


def test_a_misspelt_setting_is_named_without_its_value(capfd):
    with pytest.raises(rb.InvalidRequest, match="--api-token") as raised:
        rb.local(api_token=TOKEN)
    assert "hush" not in everything_said_by(raised.value) + capfd.readouterr().err


def test_the_settings_print_without_the_token(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["serve", f"--token={TOKEN}"])
    config = parse_config()
    assert config.token == TOKEN and "hush" not in repr(config)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("flags", [["--token", TOKEN], [f"--token={TOKEN}"]])
def test_the_process_list_does_not_show_a_servers_token(serve, flags):
    server = serve(*flags, env={"REPLAYBANK_TOKEN": "overridden"})
    assert rb.connect(server.url, token=TOKEN).buffers() == {}
    assert "hush" not in Path(f"/proc/{server.process.pid}/cmdline").read_text()


def list_buffers(url):
    rb.connect(url, token=TOKEN, timeout=0).buffers()


def list_buffers_async(url):
    asyncio.run(rb.connect_async(url, token=TOKEN, timeout=0).buffers())


@pytest.mark.parametrize("call", [list_buffers, list_buffers_async])
@pytest.mark.parametrize(
    ("status", "media_type"), [(200, "text/plain"), (400, "text/html"), (502, "text/html"), (200, wire.MEDIA_TYPE)]
)
def test_a_page_that_repeats_the_request_is_not_quoted(call, status, media_type, caplog):
    def echo(request):
        assert TOKEN.encode() in request
        body = base64.b64encode(TOKEN.encode()) + request[request.lower().index(b"authorization") :]
        yield (
            f"HTTP/1.1 {status} X\r\ncontent-type: {media_type}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
        )

    with ScriptedServer(echo) as server, pytest.raises(rb.ReplayError) as raised:
        call(server.url)
    said = everything_said_by(raised.value) + caplog.text
    assert "hush" not in said and base64.b64encode(TOKEN.encode()).decode() not in said


@pytest.mark.parametrize("call", [list_buffers, list_buffers_async])
def test_a_malformed_answer_that_repeats_the_request_is_not_quoted(call):
    answer = f"HTTP/1.1 400 X\r\ntransfer-encoding: chunked\r\n\r\nauthorization: Bearer {TOKEN}\r\n".encode()
    with ScriptedServer(lambda request: [answer]) as server, pytest.raises(rb.Unavailable) as raised:
        call(server.url)
    assert "hush" not in everything_said_by(raised.value)
