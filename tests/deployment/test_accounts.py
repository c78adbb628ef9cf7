"""Without a token, only the server's own account gets in."""

import asyncio
import ctypes
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trustme

import replaybank as rb
from checks import numbered
from isolated import run_isolated
from servers import run_command, run_python

OTHER = 54321
NOBODY = 65534

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not name a socket's owner")
needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("curl"), reason="needs root and curl")


def curl(url, *options, account=None):
    """The status and the body."""
    command = ["curl", "-q", "--silent", "--noproxy", "*", "--globoff", "--write-out", "\n%{http_code}", *options, url]
    output = subprocess.run(command, user=account, capture_output=True, text=True, timeout=60).stdout
    body, _, status = output.rpartition("\n")
    return int(status), body


@contextmanager
def acting_as(account):
    os.seteuid(account)
    try:
        yield
    finally:
        os.seteuid(0)


def in_user_namespace(*mapping):
    """A `preexec_fn`. The namespace maps the test's account to the uid given, if any, and no other."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "--user", "true"]).returncode:
        pytest.skip("needs user namespaces")

    def enter():
        outside = os.geteuid()
        assert ctypes.CDLL(None).unshare(0x10000000) == 0  # CLONE_NEWUSER
        for inside in mapping:
            Path("/proc/self/uid_map").write_text(f"{inside} {outside} 1")

    return enter


@needs_root
def test_another_account_can_only_ask_for_health(client, circular, http):
    buffer = circular()
    buffer.append(numbered(3))
    paths = http.get("/openapi.json").json()["paths"]
    requests = [(method.upper(), path.replace("{name}", buffer.name)) for path in paths for method in paths[path]]
    pages = ["/", "/docs", "/openapi.json", "/metrics", "/dashboard/buffers", "/healthz/../v1/buffers"]
    for method, path in [*requests, *(("GET", page) for page in pages)]:
        status, body = curl(client.url + path, "--path-as-is", "--request", method, account=OTHER)
        if path == "/healthz":
            assert status == 200
        else:
            assert status == 403 and "belongs to another account" in body, (method, path)
    assert len(buffer) == 3
    assert [curl(client.url + page)[0] for page in ("/", "/docs", "/metrics")] == [200, 200, 200]


@needs_root
def test_another_accounts_client_is_told_what_to_do(client):
    with rb.connect(client.url) as other, acting_as(OTHER), pytest.raises(rb.Unauthorized) as raised:
        other.create("a", capacity=10)
    assert raised.value.status == 403 and "--port" in str(raised.value) and "REPLAYBANK_TOKEN" in str(raised.value)
    assert client.buffers() == {}


@needs_root
def test_a_token_lets_another_account_in(serve):
    url = serve("--token=shared").url
    assert curl(f"{url}/v1/buffers", "--user", ":shared", account=OTHER)[0] == 200


@needs_root
@pytest.mark.parametrize(
    ("listen_on", "call", "options"),
    [
        ("127.0.0.1", "[::ffff:127.0.0.1]", ["--header", "host: localhost"]),
        ("127.0.0.1", "127.0.0.1", ["--interface", "127.9.8.7"]),
        ("127.0.0.1", "127.0.0.1", ["--interface", "lo"]),
        ("127.3.2.1", "127.3.2.1", []),
        ("localhost", "localhost", []),
        ("::1", "[::1]", []),
    ],
)
def test_every_way_over_loopback(serve, listen_on, call, options):
    url = f"http://{call}:{serve(f'--host={listen_on}').port}/v1/buffers"
    assert curl(url, *options)[0] == 200
    status, body = curl(url, *options, account=OTHER)
    assert status == 403 and "belongs to another account" in body


@needs_root
def test_over_tls(serve, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    url = serve(f"--tls-cert={tmp_path}/cert.pem").url + "/v1/buffers"
    assert [curl(url, "--insecure", account=account)[0] for account in (0, OTHER)] == [200, 403]


@needs_root
def test_a_caller_that_has_hung_up_is_not_taken_for_root(serve):
    server = serve()
    client = rb.connect(server.url)
    client.create("a", capacity=10)
    server.pause()
    with acting_as(OTHER), socket.socket() as caller:
        caller.connect(("127.0.0.1", server.port))
        caller.sendall(b"DELETE /v1/buffers/a HTTP/1.1\r\nhost: localhost\r\n\r\n")
    server.resume()
    assert curl(f"{server.url}/healthz")[0] == 200  # Connections are taken in turn.
    assert list(client.buffers()) == ["a"]


def test_a_listener_does_not_stand_in_for_a_vanished_connection():
    from replaybank_server.api.http.accounts import _socket_owner

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert _socket_owner(socket.AF_INET, listener.getsockname(), ("127.0.0.1", 1)) is None


def test_a_caller_that_has_only_finished_sending_is_known(serve):
    server = serve()
    client = rb.connect(server.url)
    client.create("a", capacity=10)
    server.pause()
    with socket.create_connection(("127.0.0.1", server.port)) as caller:
        caller.sendall(b"DELETE /v1/buffers/a HTTP/1.1\r\nhost: localhost\r\n\r\n")
        caller.shutdown(socket.SHUT_WR)
        server.resume()
        assert caller.recv(100).startswith(b"HTTP/1.1 200")
    assert client.buffers() == {}


@needs_root
def test_a_user_namespace_that_maps_only_us(serve):
    url = serve(preexec_fn=in_user_namespace(1000)).url + "/v1/buffers"
    assert [curl(url, account=account)[0] for account in (0, OTHER, 1000, NOBODY)] == [200, 403, 403, 403]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def without_netlink(tmp_path, monkeypatch):
    """Servers started from here on find a system like macOS."""
    (tmp_path / "sitecustomize.py").write_text("import socket\ndel socket.AF_NETLINK\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize("mapping", [(), (NOBODY,)], ids=["unmapped", "mapped to the overflow uid"])
def test_a_user_namespace_where_all_accounts_look_alike_needs_a_token(serve, home, mapping):
    server = serve(preexec_fn=in_user_namespace(*mapping))
    assert httpx.get(f"{server.url}/v1/buffers", trust_env=False).status_code == 401
    assert rb.connect(server.url).buffers() == {}


def test_a_generated_token_reaches_only_our_clients(serve, home, without_netlink):
    server = serve()
    [file] = home.rglob("*.token")
    first = file.read_text()
    assert str(file) in server.greeting and first not in server.greeting + server.log.read_text()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    with pytest.raises(rb.Unauthorized, match=r"made its own token.*another account"):
        rb.connect(server.url, token="wrong").buffers()
    client = rb.connect(f"localhost:{server.port}")
    client.create("a", capacity=10)
    assert list(asyncio.run(rb.connect_async(server.url).buffers())) == ["a"]
    assert "in use" in run_command("serve", "--port", server.port, "--data-dir", home / "second").stderr
    assert run_command("ls", "--url", server.url).returncode == 0
    server.crash_and_restart()
    assert file.read_text() != first and list(client.buffers()) == ["a"]
    assert server.stop() == 0 and not file.exists()


def test_the_asyncio_client_follows_a_generated_token_over_a_restart(serve, home, without_netlink):
    server = serve()
    client = rb.connect_async(server.url)
    server.crash_and_restart()
    assert asyncio.run(client.buffers()) == {}


def test_a_generated_token_is_not_sent_to_the_same_port_of_another_address(serve, home, without_netlink):
    port = serve().port
    with socket.create_server(("127.0.0.2", port)) as neighbour:
        with pytest.raises(rb.Unavailable):
            rb.connect(f"127.0.0.2:{port}", timeout=0).buffers()
        with neighbour.accept()[0] as connection:
            request = connection.recv(1000)
    assert request.startswith(b"GET") and b"authorization" not in request


def test_a_local_server_hands_over_its_generated_token(home, without_netlink):
    with rb.local() as client:
        assert client.buffers() == rb.connect(client.url).buffers() == {}
        assert httpx.get(f"{client.url}/v1/buffers", trust_env=False).status_code == 401
    assert not list(home.rglob("*.token"))


def test_without_a_place_for_the_token(home, without_netlink, tmp_path):
    home.write_text("not a directory")
    assert "set REPLAYBANK_TOKEN" in run_command("serve", "--port=0", "--data-dir", tmp_path / "data").stderr
    with rb.local() as client:
        assert client.buffers() == {}
        with pytest.raises(rb.Unauthorized):
            rb.connect(client.url).buffers()


def test_callers_are_known_when_descriptors_run_out():
    code = """if True:
        import os, resource, socket
        from replaybank_server.api.http.accounts import caller_account, can_name_callers
        assert can_name_callers(socket.AF_INET, "127.0.0.1")
        listener = socket.create_server(("127.0.0.1", 0))
        caller = socket.create_connection(listener.getsockname())
        accepted = listener.accept()[0]
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        print(caller_account(accepted) == os.geteuid())
    """
    assert run_python(code).stdout == "True\n"


def readable_by_others(folder):
    """The files with content that an account outside our group could open, if it could reach `folder`."""
    if not folder.stat().st_mode & 0o001:
        return []
    files = [path for path in folder.iterdir() if path.is_file() and path.stat().st_size]
    below = [path for child in folder.iterdir() if child.is_dir() for path in readable_by_others(child)]
    return [path for path in files if path.stat().st_mode & 0o004] + below


@pytest.mark.parametrize("existing", [[], ["buffers", "parameters", "damaged"]], ids=["empty", "restored"])
def test_rows_in_a_shared_directory_are_private(tmp_path, existing):
    shared = tmp_path / "shared"
    for folder in (shared, *(shared / area for area in existing)):
        folder.mkdir()
        folder.chmod(0o755)
    if existing:
        (shared / "damaged" / "old.log").write_text("rows")
    with rb.local(data_dir=shared) as client:
        client.create("a", capacity=10).append(numbered(3))
        client.publish("policy", {"w": [1.0]})
    assert list(shared.glob("buffers/a.*/*.log")) and readable_by_others(shared) == []
    assert shared.stat().st_mode & 0o777 == 0o755


@needs_root
def test_a_folder_that_another_account_left_open_is_refused(tmp_path, monkeypatch):
    from replaybank_server.persistence.files.directory import DataDirectory

    (tmp_path / "buffers").mkdir()
    for folder in (tmp_path, tmp_path / "buffers"):
        folder.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    with acting_as(OTHER), pytest.raises(rb.Conflict, match="chmod o-rwx"):
        DataDirectory(Path())


def ray_shards_are_private():
    import ray

    from replaybank.integrations.ray import start_shards

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=80 * 2**20)
    with start_shards(2, token="\n") as client:  # What an empty token file gives.
        client.create("a", capacity=10).append(numbered(4))
        folders = []
        for url, shard in zip(client.url.split(","), client.actors, strict=True):
            assert httpx.get(f"{url}/v1/buffers", trust_env=False).status_code == 401
            arguments = Path(f"/proc/{ray.get(shard.process_ids.remote())[1]}/cmdline").read_text()
            folders.append(Path(re.search("--data-dir=([^\0]+)", arguments)[1]))
        assert [readable_by_others(folder) for folder in folders] == [[], []]
        assert folders[0].name[:-1] != folders[1].name[:-1]  # Or the second could be foretold, and made first.
    ray.shutdown()


def test_ray_shards_are_private():
    code = f"import runpy; runpy.run_path({__file__!r})['ray_shards_are_private'](); print('done')"
    assert "done" in run_isolated("-c", code)
