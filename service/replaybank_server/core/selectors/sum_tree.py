"""Drawing slots in proportion to their mass.

A node has eight children, which fill one cache line. Parents are recomputed from their children in float64, so totals
cannot drift. The kernels go level by level over the whole batch, so that its cache misses overlap.
"""

import numpy as np

from replaybank.protocol.arrays import Array

from ..kernels import Floats, FloatsOut, Ints, IntsOut, kernel, prefetch
from ..storage.memory import reserve

_FAN = 8
BYTES_PER_SLOT = 11


class SumTree:
    """Write to `masses`, then call `propagate` with the leaves that changed.

    A leaf that stands for several rows has the least of their masses in `lows`.
    """

    def __init__(self, capacity: int, *, has_lows: bool = False) -> None:
        sizes: list[int] = []
        nodes = capacity
        while not sizes or nodes > 1:
            nodes = -(-nodes // _FAN)
            sizes.append(nodes * _FAN)
        self._starts = np.cumsum([0, *sizes])  # Of each level, from the leaves to the root.
        self._sums = reserve(int(self._starts[-1]) + 1, np.float64)
        self._least = reserve(len(self._sums) - sizes[0], np.float64)  # The least positive mass below each parent.
        self.masses = self._sums[:capacity]
        self.lows = reserve(sizes[0], np.float64) if has_lows else self._sums

    @property
    def total(self) -> float:
        return self._sums.item(-1)

    @property
    def least(self) -> float:
        """The smallest mass above zero."""
        return self._least.item(-1)

    def propagate(self, slots: Array) -> None:
        _propagate(self._sums, self._least, self.lows, self._starts, slots)

    def spread(self, rng: np.random.Generator, count: int) -> Array:
        """One target from each of `count` equal strata of the total mass, in random order."""
        targets = np.empty(count)
        _stratify(rng.random(2 * count), self.total, targets)
        return targets

    def find(self, targets: Array) -> tuple[Array, Array]:
        """The leaf that covers each of `targets`, and its share of the total. Never one without mass, if any has some.

        Each target is overwritten with how far into its leaf's mass it lies.
        """
        leaves, shares = np.zeros(len(targets), np.int64), np.empty(len(targets))
        _descend(self._sums, self._starts, targets, leaves, shares)
        return leaves, shares


@kernel
def _stratify(uniform: Floats, total: float, targets: FloatsOut) -> None:
    count = len(targets)
    for i in range(count):
        other = int(uniform[count + i] * (i + 1))  # Fisher-Yates, from the inside out.
        targets[i] = targets[other]
        targets[other] = (i + uniform[i]) / count * total


@kernel
def _propagate(sums: FloatsOut, least: FloatsOut, leaf_lows: FloatsOut, starts: Ints, changed: Ints) -> None:
    leaves, count, nodes = starts[1], len(changed), changed.copy()
    for level in range(len(starts) - 1):
        below, above = starts[level], starts[level + 1]
        lows, low_start = (leaf_lows, 0) if level == 0 else (least, below - leaves)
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


@kernel
def _descend(sums: Floats, starts: Ints, targets: FloatsOut, nodes: IntsOut, shares: FloatsOut) -> None:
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
        shares[i] = sums[nodes[i]] / sums[-1]
