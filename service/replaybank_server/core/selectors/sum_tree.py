"""Drawing slots in proportion to their mass.

A node has eight children, which fill one cache line. Parents are recomputed from their children in float64, so totals
cannot drift. The kernels go level by level over the whole batch, so that its cache misses overlap.
"""

import numpy as np

from replaybank.protocol.arrays import Array

from ..kernels import kernel, prefetch, reads, writes
from ..storage.memory import reserve

_FAN = 8
BYTES_PER_SLOT = 11


class SumTree:
    """Write to `masses`, then call `propagate` with the slots that changed."""

    def __init__(self, capacity: int) -> None:
        sizes: list[int] = []
        nodes = capacity
        while not sizes or nodes > 1:
            nodes = -(-nodes // _FAN)
            sizes.append(nodes * _FAN)
        self._starts = np.cumsum([0, *sizes])  # Of each level, from the leaves to the root.
        self._sums = reserve(int(self._starts[-1]) + 1, np.float64)
        self._least = reserve(len(self._sums) - sizes[0], np.float64)  # The least positive mass below each parent.
        self.masses = self._sums[:capacity]

    @property
    def total(self) -> float:
        return self._sums.item(-1)

    @property
    def least(self) -> float:
        """The smallest mass above zero."""
        return self._least.item(-1)

    def propagate(self, slots: Array) -> None:
        _propagate(self._sums, self._least, self._starts, slots.copy())

    def find(self, targets: Array) -> Array:
        """The slot that covers each of `targets`. Never one without mass, if `total` is above 0.

        Each target is overwritten with its slot's share of the total.
        """
        slots = np.zeros(len(targets), np.int64)
        _descend(self._sums, self._starts, targets, slots)
        return slots


@kernel(writes("f8"), writes("f8"), reads("i8"), writes("i8"))
def _propagate(sums: Array, least: Array, starts: Array, nodes: Array) -> None:
    leaves, count = starts[1], len(nodes)
    for level in range(len(starts) - 1):
        below, above = starts[level], starts[level + 1]
        lows, low_start = (sums, 0) if level == 0 else (least, below - leaves)
        # Near the root there are fewer parents than changes.
        everything = (above - below) // _FAN <= count
        done, previous = 0, -1
        for i in range((above - below) // _FAN if everything else count):
            parent = i if everything else nodes[i] // _FAN
            if parent == previous:
                continue
            total, low = 0.0, np.inf
            for child in range(parent * _FAN, parent * _FAN + _FAN):
                total += sums[np.uint64(below + child)]
                candidate = lows[np.uint64(low_start + child)]
                low = candidate if 0 < candidate < low else low
            sums[above + parent] = total
            least[above - leaves + parent] = low if total > 0 else 0.0
            nodes[done] = previous = parent
            done += 1
        count = done


@kernel(reads("f8"), reads("i8"), writes("f8"), writes("i8"))
def _descend(sums: Array, starts: Array, targets: Array, nodes: Array) -> None:
    for level in range(len(starts) - 2, -1, -1):
        start, next_start = starts[level], starts[max(level - 1, 0)]
        for i in range(len(nodes)):
            first, target = nodes[i] * _FAN, targets[i]
            passed, skipped, running = 0, 0.0, 0.0
            for child in range(_FAN):
                running += sums[np.uint64(start + first + child)]
                passed += running <= target
                skipped = running if running <= target else skipped
            if passed == _FAN:  # Rounding has put the target at or past the total: take the last child with mass.
                passed, skipped = _FAN - 1, 0.0
                while passed > 0 and sums[start + first + passed] == 0:
                    passed -= 1
            nodes[i], targets[i] = first + passed, target - skipped
            prefetch(sums, (next_start + (first + passed) * _FAN) * 8)
    for i in range(len(nodes)):
        targets[i] = sums[nodes[i]] / sums[-1]
