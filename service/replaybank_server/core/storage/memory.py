"""Arrays that cost memory only where they are used."""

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


def give_back(array: Array, start: int, stop: int) -> None:
    """Returns the whole pages among these items of a reserved array to the system. Their values are lost."""
    memory = array
    while isinstance(memory, np.ndarray):
        memory = memory.base  # type: ignore[assignment]
    first, last = -(-start * array.strides[0] // mmap.PAGESIZE), stop * array.strides[0] // mmap.PAGESIZE
    if first < last:
        memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)
