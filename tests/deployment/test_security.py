import socket

import httpx
import pytest
import trustme

import replaybank as rb
from checks import numbered
from replaybank.net.address import Address
from servers import run_command


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_a_public_address_needs_a_token(host):
    result = run_command("serve", f"--host={host}", "--port=0", REPLAYBANK_TOKEN=" ")
    assert result.returncode == 2 and "needs a token" in result.stderr


def test_everything_but_the_health_check_needs_the_token(serve, monkeypatch):
    server = serve(env={"REPLAYBANK_TOKEN": "secret"})
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        paths = http.get("/openapi.json", auth=("anyone", "secret")).json()["paths"]
        requests = [(method, path.replace("{name}", "a")) for path in paths for method in paths[path]]
        for method, path in [*requests, ("GET", "/docs"), ("GET", "/openapi.json"), ("GET", "/")]:
            for authorization in ("", "Bearer wrong", "Basic !", "secret"):
                status = http.request(method, path, json={}, headers={"authorization": authorization}).status_code
                assert status == (200 if path == "/healthz" else 401), (method, path)
    with pytest.raises(rb.Unauthorized, match="REPLAYBANK_TOKEN"):
        rb.connect(server.url).buffers()
    monkeypatch.setenv("REPLAYBANK_TOKEN", "secret\n")
    monkeypatch.setenv("REPLAYBANK_URL", server.url.removeprefix("http://") + "/")
    assert rb.connect().buffers() == {}
    assert "secret" not in server.greeting + server.log.read_text() + repr(rb.connect())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "evil.example", "content-type": "application/json"}, 403),
        ({"host": "127.0.0.1.evil.example"}, 403),
        ({"origin": "http://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_a_web_page_cannot_drive_the_server(circular, http, headers, status):
    buffer = circular()
    buffer.append(numbered(1))
    assert http.post(f"/v1/buffers/{buffer.name}/clear", headers=headers).status_code == status
    assert len(buffer) == 1


def test_a_large_body_is_refused_before_it_is_sent(http):
    with socket.create_connection(("127.0.0.1", http.base_url.port), timeout=20) as connection:
        connection.sendall(b"PUT /v1/buffers/a HTTP/1.1\r\nhost: localhost\r\ncontent-length: 300000000\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_large_body_of_unknown_length_is_refused(serve):
    url = serve("--max-body=10kB").url
    assert httpx.put(f"{url}/v1/buffers/a", content=iter([b" " * 4000] * 3), trust_env=False).status_code == 413


def test_tls_is_verified(serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    server = serve(f"--tls-cert={tmp_path}/cert.pem", f"--tls-key={tmp_path}/key.pem")
    with pytest.raises(rb.Unavailable, match="certificate verify failed"):
        rb.connect(server.url).buffers()
    with pytest.raises(rb.Unavailable, match="mismatch"):
        rb.connect(server.url.replace("127.0.0.1", "localhost"), ca_file=tmp_path / "ca.pem").buffers()
    buffer = rb.connect(server.url, ca_file=tmp_path / "ca.pem").create("a", capacity=200_000)
    with buffer.writer() as writer:
        for n in range(200_000):
            writer.add({"n": n})
    assert buffer.at(slice(None))["n"].tolist() == list(range(200_000))
    assert len(next(buffer.batches(200_000))) == 200_000


@pytest.mark.parametrize(
    ("given", "url"),
    [("box", "http://box:8470"), ("https://box/rb/", "https://box:443/rb"), (" [::1]:9\n", "http://[::1]:9")],
)
def test_urls_as_people_write_them(given, url):
    assert Address.parse(given, None, None).url == url


@pytest.mark.parametrize(("url", "token"), [("ftp://box", ""), ("http://box:x", ""), ("a b", ""), ("box", "a\r\nb: c")])
def test_bad_urls_and_tokens(url, token):
    with pytest.raises(rb.InvalidRequest):
        rb.connect(url, token=token)
