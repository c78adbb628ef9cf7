"""Where a server is, and how to be let in."""

import functools
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from ..protocol import wire
from ..protocol.errors import InvalidRequest
from ..protocol.limits import MAX_SHARDS
from .token_files import read_token

DEFAULT_PORT = 8470
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    prefix: str
    tls: bool
    ca_file: str | None
    token: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, token: str | None, ca_file: str | os.PathLike[str] | None) -> "Address":
        """`token` and `ca_file` default to their environment variables. A bare host means HTTP on our port."""
        url = url.strip()
        _refuse_credentials(url)
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
            port = parts.port or {"http": 80, "https": 443, "": DEFAULT_PORT}[parts.scheme]
            host = (parts.hostname or "").encode("idna").decode()
        except (ValueError, KeyError):
            host = ""
        if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("", "http", "https"):
            raise _not_a_url("its scheme, host or port is wrong")
        token = checked_token(os.environ.get("REPLAYBANK_TOKEN", "") if token is None else token)
        ca_file = ca_file or os.environ.get("REPLAYBANK_CA_FILE")
        prefix = quote(parts.path.rstrip("/"), safe="/%")
        return cls(host, port, prefix, parts.scheme == "https", os.fspath(ca_file) if ca_file else None, token)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.prefix}"

    @property
    def headers(self) -> dict[str, str]:
        return self.headers_for(self.host)

    def headers_for(self, ip: str) -> dict[str, str]:
        """For a connection that has reached `ip`. Ask anew for each one: a generated token changes at a restart."""
        headers = {"host": self.authority, "content-type": wire.MEDIA_TYPE}
        if token := self.token or read_token(ip, self.port):
            headers["authorization"] = f"Bearer {token}"
        return headers


def addresses(url: str | Sequence[str] | None, token: str | None, ca_file: Any) -> list[Address]:
    """One for each shard, from a list or from text with commas."""
    urls = (os.environ.get("REPLAYBANK_URL") or DEFAULT_URL) if url is None else url
    if isinstance(urls, str):
        _refuse_credentials(urls)  # Before a comma in a token makes a part of it look like a host.
        urls = urls.strip(", \n").split(",")
    if not isinstance(urls, Sequence) or not all(isinstance(part, str) for part in urls):
        raise _not_a_url(f"this {type(url).__name__} is neither a string nor a list of strings")
    found = [Address.parse(part, token, ca_file) for part in urls]
    if not 0 < len(set(found)) == len(found) <= MAX_SHARDS:
        given = ", ".join(address.url for address in found)
        raise InvalidRequest(f"give 1 to {MAX_SHARDS} different URLs, not {given or 'none'}")
    return found


def _refuse_credentials(url: str) -> None:
    if "@" in url or "?" in url:
        raise _not_a_url("it has an '@' or a '?', but a token goes in REPLAYBANK_TOKEN or `token`")


def _not_a_url(reason: str) -> InvalidRequest:
    """Never quotes the text: there is no telling which part of a wrong URL is a token."""
    return InvalidRequest(f"the url or REPLAYBANK_URL is not a server's URL: {reason}. Write it like {DEFAULT_URL}")


def checked_token(token: str) -> str:
    """Without the line break that a token read from a file ends in."""
    token = token.strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise InvalidRequest("a token may hold only printable ASCII characters")
    return token


@functools.cache
def tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InvalidRequest(f"cannot read the certificate file {ca_file!r}: {error}") from None
