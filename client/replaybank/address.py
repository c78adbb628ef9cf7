"""Where a server is, and how to be let in."""

import functools
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from .protocol import wire
from .protocol.errors import InvalidRequest
from .protocol.limits import MAX_SHARDS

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
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
            port = parts.port or {"http": 80, "https": 443, "": DEFAULT_PORT}[parts.scheme]
            host = (parts.hostname or "").encode("idna").decode()
        except (ValueError, KeyError):
            host = ""
        if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("", "http", "https") or parts.username:
            raise InvalidRequest(f"{url!r} is not a server's URL: write it like {DEFAULT_URL}")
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
        headers = {"host": self.authority, "content-type": wire.MEDIA_TYPE}
        return headers | ({"authorization": f"Bearer {self.token}"} if self.token else {})


def addresses(url: str | Sequence[str] | None, token: str | None, ca_file: Any) -> list[Address]:
    """One for each shard, from a list or from text with commas."""
    urls = (os.environ.get("REPLAYBANK_URL") or DEFAULT_URL) if url is None else url
    urls = urls.strip(", \n").split(",") if isinstance(urls, str) else urls
    if not isinstance(urls, Sequence) or not all(isinstance(part, str) for part in urls):
        raise InvalidRequest(f"{url!r} is not a URL or a list of them: write it like {DEFAULT_URL}")
    found = [Address.parse(part, token, ca_file) for part in urls]
    if not 0 < len(set(found)) == len(found) <= MAX_SHARDS:
        raise InvalidRequest(f"give 1 to {MAX_SHARDS} different URLs, not {', '.join(urls) or 'none'}")
    return found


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
