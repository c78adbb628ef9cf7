"""Memory for large arrays that is used again: the system takes as long to provide fresh pages as we to fill them."""

import weakref
from collections import deque

import numpy as np

from .arrays import Array

_LEAST_BYTES = 2**17
_MOST_IDLE_BYTES = 2**28
_MOST_IDLE = 8

_idle: deque[Array] = deque()  # No lock guards it: a finalizer can run in any thread, at any moment.


def recycled_bytes(size: int) -> Array:
    """Like `np.empty(size, np.uint8)`. The memory comes back when nothing refers to the array or to a view of it."""
    if size < _LEAST_BYTES:
        return np.empty(size, np.uint8)
    memory = _take_idle(size)
    if memory is None:
        memory = np.empty(size + size // 8, np.uint8)
    # Views refer to the last array in a chain of arrays, and the memoryview ends that chain here.
    array = np.frombuffer(memory.data[:size], np.uint8)
    weakref.finalize(array, _keep, memory).atexit = False
    return array


def _take_idle(size: int) -> Array | None:
    for _ in range(len(_idle)):
        try:
            memory = _idle.pop()
        except IndexError:
            break
        if size <= len(memory) <= size + size // 2:
            return memory
        _idle.appendleft(memory)
    return None


def _keep(memory: Array) -> None:
    _idle.append(memory)
    try:
        while len(_idle) > _MOST_IDLE or sum(map(len, _idle.copy())) > _MOST_IDLE_BYTES:
            _idle.popleft()
    except IndexError:
        pass
