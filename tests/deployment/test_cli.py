import json
import os

import pytest

from replaybank.protocol.limits import parse_size
from replaybank_server.config import available_memory
from servers import run_command


def test_ls_info_rm(client):
    def run(*arguments):
        return run_command(*arguments, REPLAYBANK_URL=client.url)

    client.create("pong", capacity=5000, kind="prioritized").append({"obs\x1b[2J": [[1.0, 2.0]] * 1200})
    heading, row = run("ls").stdout.splitlines()
    assert heading.split()[:4] == ["NAME", "KIND", "ROWS", "CAPACITY"]
    assert row.split()[:4] == ["pong", "prioritized", "1,200", "5,000"]
    assert json.loads(run("ls", "--json").stdout)[0]["size"] == 1200
    page = run("info", "pong").stdout
    assert "1,200 of 5,000" in page and r"obs\x1b[2J  float64  (2,)" in page
    mistyped = run("rm", "pong", "pung")
    assert (mistyped.returncode, mistyped.stderr) == (1, "replaybank: there is no buffer 'pung'; there are pong\n")
    assert run("rm", "pong").returncode == 0
    assert run("ls").stdout == "No buffers.\n"


def test_serve_explains_what_stops_it(http, tmp_path):
    assert "in use" in run_command("serve", "--port", http.base_url.port, "--data-dir", tmp_path).stderr
    assert "'lots' is not a size" in run_command("serve", REPLAYBANK_MAX_MEMORY="lots").stderr
    assert "certificate" in run_command("serve", "--port=0", "--tls-cert=missing", "--data-dir", tmp_path).stderr


@pytest.mark.parametrize(("text", "size"), [("256MB", 256e6), ("1.5 gb", 1.5e9), ("8Gi", 2**33), ("100", 100)])
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_container_limit_is_found(tmp_path):
    assert available_memory(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = {"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/box/memory.max": "max\n"}
    for name, text in (files | {"sys/fs/cgroup/pod/memory.max": "1000\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 1000
