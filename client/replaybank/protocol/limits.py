"""The stated limits, and sizes as people read and write them."""

import re
import reprlib

from .errors import InvalidRequest

MAX_BUFFERS = 1024
MAX_CAPACITY = 2**30
MAX_FIELDS = 1024
MAX_NESTING = 16
MAX_AXES = 16
MAX_FIELD_NAME = 512
MAX_ROW_BYTES = 2**30
MAX_BATCH_ROWS = 2**22
MAX_REPLY_BYTES = 2**31
MAX_JSON_BYTES = 2**24
MAX_MESSAGE_VALUES = 2**22
MAX_WRITERS = 100_000
MAX_STREAMS = 2**18
MAX_READERS = 10_000
LEASE_SECONDS = 3600.0  # A queue's reader that is silent for this long counts as gone.
MAX_PARAMETER_NAMES = 1024
MAX_SNAPSHOTS = 10_000  # Of one buffer.
MAX_SHARDS = 64
SHARD_ID_BITS = 46  # The bits of an id above these name its shard.
# Together these keep the total mass of a full buffer finite in float64.
MAX_PRIORITY = 1e60
MAX_ALPHA = 4.0

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_NAME = re.compile(NAME_PATTERN)
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def checked_name(name: str) -> str:
    """A name that is safe in a URL, a file path and a metric label."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{reprlib.repr(name)} is not a valid name: use 1 to 128 letters, digits, '_', '.' and '-', "
            "not starting with '.' or '-'"
        )
    return name


def parse_size(text: str) -> int:
    """Bytes from '256MB' (powers of 1000), '8GiB' (powers of 1024) or a plain number."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InvalidRequest(f"{reprlib.repr(text)} is not a size: write it like 256MB or 8GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
