"""A stream on the wire: a 61-bit number above two flags that tell how a row follows the one before."""

import secrets

import xxhash

from ..errors import InvalidRequest

CUT = 1  # Steps are missing before this row.
RESET = 2  # The environment was reset, so this row begins an episode even if the last one had not ended.
FLAG_BITS = 2
_TOP = 2**60  # Set in every key, so that none is 0.


def random_key() -> int:
    return (secrets.randbits(60) | _TOP) << FLAG_BITS


def named_key(name: str) -> int:
    if not isinstance(name, str):
        raise InvalidRequest(f"a stream's name is a string, not {type(name).__name__}")
    return (xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) % _TOP | _TOP) << FLAG_BITS
