"""Arrays that cost memory only where they are used, and the budget for them all."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import OutOfSpace
from replaybank.protocol.limits import format_size

# Huge pages make random reads faster but are taken 2 MB at a time, so an array's start goes without.
_SMALL_PAGE_BYTES = 2**24
_NO_RESERVE = 0x4000 * (sys.platform == "linux")  # MAP_NORESERVE, which Python names only from 3.13.


def reserve(shape: int | tuple[int, ...], dtype: Any) -> Array:
    """Zeros, aligned to a page. The system provides each page at its first write and gets it back with the array."""
    size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise OutOfSpace(f"the system refused {format_size(size)} of memory: {error.strerror}") from None
    if size > _SMALL_PAGE_BYTES:
        with suppress(AttributeError, OSError):  # Not every system has them.
            memory.madvise(mmap.MADV_HUGEPAGE, _SMALL_PAGE_BYTES)
    return np.ndarray(shape, dtype, memory)


class Budget:
    """The memory that all holders together may use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._shares: dict[str, int] = {}

    def check(self, holder: str, size: int) -> None:
        """Raises unless `holder`'s share may become `size` bytes."""
        share = self._shares.get(holder, 0)
        if size > share and self.used - share + size > self.limit:
            others = self.used - share
            raise OutOfSpace(
                f"{holder} needs {format_size(size)}, but the server's --max-memory is {format_size(self.limit)} "
                f"and others hold {format_size(others)}, so {format_size(others + size - self.limit)} are lacking"
            )

    def assign(self, holder: str, size: int) -> None:
        self.used += size - self._shares.pop(holder, 0)
        if size:
            self._shares[holder] = size
