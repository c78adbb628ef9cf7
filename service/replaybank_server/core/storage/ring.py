"""The rows themselves: packed, in a circle, and named by ids that are never used twice."""

from typing import Annotated

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.schema.schema import PREFIX_BYTES

from ..kernels import (
    BytesOut,
    Ints,
    IntsOut,
    copy_bytes,
    kernel,
    prefetch,
    reads,
)
from .memory import reserve

_PREFETCH_BYTES = 256
_ROWS_AT_ONCE = 64


class Ring:
    """Row number `n` lies in slot `n % slots`. Packing a row's fields together makes a draw one run of memory."""

    def __init__(self, slots: int, width: int) -> None:
        self.slots = slots
        self.rows = reserve((slots, width), np.uint8)

    def store(self, first: int, appended: Array) -> None:
        """Writes at most `slots` appended rows, without their prefixes, from row number `first` on."""
        start = first % self.slots
        room = self.slots - start
        if len(appended) > room:
            self.rows[: len(appended) - room] = appended[room:, PREFIX_BYTES:]
            appended = appended[:room]
        self.rows[start : start + len(appended)] = appended[:, PREFIX_BYTES:]

    def numbers(self, slots: Array, head: int, base: int) -> Array:
        """The numbers of the live rows in `slots`, plus `base`."""
        numbers = np.empty(slots.shape, np.int64)
        _number(slots.ravel(), head % self.slots, self.slots, base + head, numbers.ravel())
        return numbers

    def gather(self, slots: Array, spans: Array, out: Array) -> None:
        """For each span (offset in the row, size, offset in `out`) writes that column of `slots`; zeros for slot -1."""
        _gather(self.rows, slots, spans, out)


@kernel
def _number(slots: Ints, head_slot: int, count: int, first: int, numbers: IntsOut) -> None:
    for i in range(len(slots)):
        numbers[i] = first + slots[i] - head_slot + (count if slots[i] < head_slot else 0)


@kernel
def _gather(
    rows: Annotated[Array, reads("u1", 2)], slots: Ints, spans: Annotated[Array, reads("i8", 2)], out: BytesOut
) -> None:
    if len(spans) == 0:
        return
    width, low = rows.shape[1], spans[0, 0]
    high = min(spans[-1, 0] + spans[-1, 1], low + _PREFETCH_BYTES)
    for start in range(0, len(slots), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(slots))
        for i in range(start, stop):
            for line in range(low, high + 63, 64):
                prefetch(rows, slots[i] * width + min(line, high - 1))
        for span in range(len(spans)):
            offset, size, column = spans[span, 0], spans[span, 1], spans[span, 2]
            for i in range(start, stop):
                if slots[i] >= 0:
                    copy_bytes(out, column + i * size, rows, slots[i] * width + offset, size)
                else:
                    for byte in range(column + i * size, column + (i + 1) * size):
                        out[np.uint64(byte)] = 0
