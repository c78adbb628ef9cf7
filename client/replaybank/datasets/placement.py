"""Which shard, and which stream there, takes each row of a dataset."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np

from ..protocol.arrays import Array
from ..protocol.rows.stream_keys import CUT, FLAG_BITS, RESET
from .source import GAP_SHIFT, SHARD_SHIFT, Part


class Placement:
    """Made from one pass over the parts. A run stays whole, and runs that do not overlap share a stream.

    Without the sharing, a dataset of many short episodes would be over the server's limit of streams.
    """

    def __init__(self, parts: Iterable[Part], shards: int, exported_shards: int) -> None:
        self.rows, unlinked, (self._numbers, self._firsts, lasts, sizes) = _survey(parts)
        if shards in (1, exported_shards):
            self._shards = (self._numbers % 2**GAP_SHIFT >> SHARD_SHIFT) % shards
        else:
            self._shards = _balance(sizes, shards)
        linked = np.bincount(self._shards, sizes, shards).astype(np.int64)
        self._unlinked_ends = _fill(linked, unlinked).cumsum()
        self._keys = (_share_streams(self._firsts, lasts) + 1) << FLAG_BITS
        # Without CUT, an episode that follows a finished one is linked to it, as a writer would have done.
        self._opening = RESET | (CUT if exported_shards else 0)
        # Shard sizes are capacity // shards, and one more on the first few.
        loads = linked + np.diff(self._unlinked_ends, prepend=0)
        self.least_capacity = int(((loads - 1) * shards + np.arange(shards) + 1).max(initial=1))

    def assign(self, parts: Iterable[Part]) -> Iterator[tuple[Part, Array]]:
        """The same parts with keys for `streams`, and each row's shard."""
        first = unlinked_before = 0
        for part in parts:
            keys, shards = np.zeros((2, len(part.streams)), np.int64)
            linked, unlinked = np.flatnonzero(part.streams), np.flatnonzero(part.streams == 0)
            runs = np.searchsorted(self._numbers, part.streams[linked])
            keys[linked] = self._keys[runs] | self._opening * (self._firsts[runs] == first + linked)
            shards[linked] = self._shards[runs]
            shards[unlinked] = np.searchsorted(self._unlinked_ends, unlinked_before + np.arange(len(unlinked)), "right")
            first, unlinked_before = first + len(keys), unlinked_before + len(unlinked)
            yield part._replace(streams=keys), shards


def _survey(parts: Iterable[Part]) -> tuple[int, int, Array]:
    """The count of rows and of unlinked rows, and for each run its number, first row, last row and size."""
    rows, pieces = 0, [np.empty((4, 0), np.int64)]
    for part in parts:
        places = np.flatnonzero(part.streams)
        pieces.append(_merge_runs(np.stack([part.streams[places], rows + places, rows + places, np.ones_like(places)])))
        rows += len(part.streams)
    runs = _merge_runs(np.concatenate(pieces, axis=1))
    return rows, rows - int(runs[3].sum()), runs


def _merge_runs(pieces: Array) -> Array:
    numbers, firsts, lasts, sizes = pieces[:, np.argsort(pieces[0], kind="stable")]
    starts = np.flatnonzero(np.diff(numbers, prepend=0))
    return np.stack(
        [numbers[starts], firsts[starts], np.maximum.reduceat(lasts, starts), np.add.reduceat(sizes, starts)]
    )


def _balance(sizes: Array, shards: int) -> Array:
    """The longest run first, each to the emptiest shard."""
    chosen, loads = np.empty(len(sizes), np.int64), [(0, shard) for shard in range(shards)]
    for run in np.argsort(-sizes, kind="stable").tolist():
        load, shard = loads[0]
        chosen[run] = shard
        heapq.heapreplace(loads, (load + int(sizes[run]), shard))
    return chosen


def _fill(loads: Array, rows: int) -> Array:
    """How many of `rows` each shard takes, so that the emptiest end up level."""
    taking = np.ones(len(loads), bool)
    while True:
        level, rest = divmod(rows + int(loads[taking].sum()), int(taking.sum()))
        if not (above := taking & (loads > level)).any():
            return taking * (level - loads + (taking.cumsum() <= rest))
        taking &= ~above


def _share_streams(firsts: Array, lasts: Array) -> Array:
    streams, busy = np.empty(len(firsts), np.int64), list[tuple[int, int]]()
    order = np.argsort(firsts)
    for run, first, last in zip(order.tolist(), firsts[order].tolist(), lasts[order].tolist(), strict=True):
        streams[run] = stream = heapq.heappop(busy)[1] if busy and busy[0][0] < first else len(busy)
        heapq.heappush(busy, (last, stream))
    return streams
