"""The kernels that read a ring of packed rows."""

from typing import Annotated

import numpy as np

from replaybank.protocol.arrays import Array

from ..kernels import BytesOut, Ints, IntsOut, copy_bytes, kernel, prefetch, reads

_PREFETCH_BYTES = 256
_ROWS_AT_ONCE = 64


@kernel
def number_slots(slots: Ints, head_slot: int, count: int, first: int, numbers: IntsOut) -> None:
    """The live rows in a ring of `count` slots, counted from `first` at its head."""
    for i in range(len(slots)):
        numbers[i] = first + slots[i] - head_slot + (count if slots[i] < head_slot else 0)


@kernel
def gather(
    rows: Annotated[Array, reads("u1", 2)], slots: Ints, spans: Annotated[Array, reads("i8", 2)], out: BytesOut
) -> None:
    """For each span (offset in the row, size, offset in `out`) writes that column of `slots`; zeros for slot -1."""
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
