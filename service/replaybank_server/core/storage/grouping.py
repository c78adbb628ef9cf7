"""Sorting an append's rows into their streams, in one pass."""

from typing import Annotated, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.stream_keys import FLAG_BITS

from ..kernels import IntsOut, kernel, reads

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Grouping(NamedTuple):
    names: list[int]  # Of the streams, as they first appear.
    stream_of: Array  # For each row, an index into `names`.
    before: Array  # For each row, the one before it in its stream. For a stream's first row, -1 minus that index.


def group_by_stream(keys: Array) -> Grouping | None:
    """None if no row has a stream."""
    if not np.count_nonzero(keys):
        return None
    names, stream_of, before = np.empty((3, len(keys)), np.int64)
    newest = np.zeros(2 << len(keys).bit_length(), np.int64)
    count = _group(keys, newest, names, stream_of, before)
    return Grouping(names[:count].tolist(), stream_of, before)


@kernel
def _group(
    keys: Annotated[Array, reads("i8", 1, "A")], newest: IntsOut, names: IntsOut, stream_of: IntsOut, before: IntsOut
) -> int:
    """`newest` is a hash table, at most half full, of each stream's newest row plus 1."""
    count, mask = 0, len(newest) - 1
    for row in range(len(keys)):
        name = keys[row] >> FLAG_BITS
        # A writer's environments differ in the low bits, and the streams after a dropped append in the high ones.
        place = np.int64((np.uint64(name ^ name >> 29) * _GOLDEN_RATIO) >> np.uint64(32)) & mask
        while newest[place] and names[stream_of[newest[place] - 1]] != name:
            place = (place + 1) & mask
        if newest[place]:
            stream_of[row], before[row] = stream_of[newest[place] - 1], newest[place] - 1
        else:
            names[count], stream_of[row], before[row] = name, count, -1 - count
            count += 1
        newest[place] = row + 1
    return count
