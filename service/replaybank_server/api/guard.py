"""Who may send a request. Every path passes through here first."""

import base64
import binascii
import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from replaybank.protocol.errors import Unauthorized

Headers = dict[bytes, bytes]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def admit(headers: Headers, token: bytes) -> None:
    """Raises unless the request has the token or, where there is none, is meant for this machine."""
    host = headers.get(b"host", b"")
    if token:
        if not hmac.compare_digest(_presented(headers.get(b"authorization", b"")), token):
            raise Unauthorized(
                "the token is missing or wrong: set REPLAYBANK_TOKEN, or send 'Authorization: Bearer ...'"
            )
    elif not _names_loopback(host):
        # A web page can point its own domain at 127.0.0.1, but the Host header gives it away.
        raise Unauthorized("without a token this server answers only to localhost or a loopback address", 403)
    origin = headers.get(b"origin")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise Unauthorized("requests from a web page on another origin are refused", 403)


def _presented(authorization: bytes) -> bytes:
    scheme, _, value = authorization.partition(b" ")
    if scheme.lower() == b"basic":  # What a browser can ask its user for. The token is the password.
        try:
            return base64.b64decode(value).partition(b":")[2]
        except binascii.Error:
            return b""
    return value.strip() if scheme.lower() == b"bearer" else b""


@lru_cache(maxsize=16)
def _names_loopback(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    except ValueError:
        return False
