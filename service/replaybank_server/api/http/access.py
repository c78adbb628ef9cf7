"""Who may send a request. Every path passes through here first."""

import base64
import binascii
import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from replaybank.net.token_files import TOKEN_FOLDER
from replaybank.protocol.errors import Unauthorized

Headers = dict[bytes, bytes]

_WRONG_TOKEN = "the token is missing or wrong: set REPLAYBANK_TOKEN, or send 'Authorization: Bearer ...'"
_HOW_TO_SHARE = "To share this server, its owner starts it with REPLAYBANK_TOKEN set, and you set the same"
_WHAT_OTHERS_DO = f"start your own with `replaybank serve --port PORT` and point REPLAYBANK_URL at it. {_HOW_TO_SHARE}"
_WRONG_GENERATED_TOKEN = (
    f"this server made its own token. If you started it, the token is in {TOKEN_FOLDER}, where your clients find it "
    f"unless they are given another. If it belongs to another account, {_WHAT_OTHERS_DO}"
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Lets in those who have the token or, where there is none, this machine's callers from the account `owner`."""

    def __init__(self, token: str, owner: int | None, token_is_generated: bool) -> None:
        self._token = token.encode()
        self._owner = owner
        self._wrong_token = _WRONG_GENERATED_TOKEN if token_is_generated else _WRONG_TOKEN

    def admit(self, headers: Headers, account: int | None) -> None:
        """Raises unless the request may go on. `account` is the caller's, if that is known."""
        host = headers.get(b"host", b"")
        if self._token:
            if not hmac.compare_digest(_presented(headers.get(b"authorization", b"")), self._token):
                raise Unauthorized(self._wrong_token)
        elif account != self._owner:
            if account is None:
                raise Unauthorized(f"this server cannot tell which account is calling. {_HOW_TO_SHARE}", 403)
            raise Unauthorized(f"this server belongs to another account on this machine: {_WHAT_OTHERS_DO}", 403)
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
