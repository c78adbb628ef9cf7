"""Which rows a sample draws, and with what probability (Schaul et al. 2016)."""

from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array

from ..kernels import f8, flag, i8, kernel, prefetch, reads, writes
from ..storage.memory import reserve
from . import sum_tree
from .sum_tree import SumTree


class Draw(NamedTuple):
    slots: Array
    probabilities: Array
    least_probability: float


def draw_uniformly(rng: np.random.Generator, head: int, size: int, slots: int, count: int) -> Draw:
    numbers = (rng.random(count) * size).astype(np.int64)
    numbers += head
    return Draw(numbers % slots, np.full(count, 1 / size), 1 / size)


def with_defaults(given: Array, default: Any) -> Array:
    """`given` with each NaN replaced by the largest priority before it, and at least by `default`."""
    return np.fmin(given, np.fmax(np.fmax.accumulate(given), default))


class Priorities:
    """Each slot's priority, and whether it may be drawn. A slot's mass is `(priority + eps) ** alpha` if so, else 0."""

    BYTES_PER_SLOT = 9 + sum_tree.BYTES_PER_SLOT

    def __init__(self, slots: int, alpha: float, eps: float) -> None:
        self.values = reserve(slots, np.float64)
        self.is_open = reserve(slots, np.bool_)
        self.tree = SumTree(slots)
        self.alpha, self.eps = alpha, eps
        self.drawable = 0

    def open(self, slots: Array) -> None:
        """Makes distinct rows drawable."""
        self.drawable += _switch(self.is_open, slots, True)
        self.refresh(slots)

    def close(self, slots: Array) -> None:
        """Makes distinct rows undrawable."""
        self.drawable -= _switch(self.is_open, slots, False)
        self.refresh(slots)

    def update(self, ids: Array, priorities: Array, base: int, head: int, end: int) -> tuple[int, float]:
        """Sets the priorities of the rows that are live. Returns their count and their largest priority."""
        slots = np.empty(len(ids), np.int64)
        applied, largest = _assign(self.values, self.tree.masses, ids, priorities, base, head, end, slots)
        self.refresh(slots[:applied])
        return applied, largest

    def refresh(self, slots: Array) -> None:
        _weigh(self.values, self.is_open, self.tree.masses, slots, self.alpha, self.eps)
        self.tree.propagate(slots)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        """One row from each of `count` equal strata of the total mass, in random order."""
        total = self.tree.total
        targets = np.empty(count)
        _stratify(rng.random(2 * count), total, targets)
        slots = self.tree.find(targets)
        return Draw(slots, targets, self.tree.least / total)


@kernel(writes("?"), reads("i8"), flag)
def _switch(is_open: Array, slots: Array, state: bool) -> int:
    changed = 0
    for slot in slots:
        changed += is_open[slot] != state
        is_open[slot] = state
    return changed


@kernel(writes("f8"), reads("f8"), reads("i8"), reads("f8"), i8, i8, i8, writes("i8"))
def _assign(
    values: Array, masses: Array, ids: Array, priorities: Array, base: int, head: int, end: int, slots: Array
) -> tuple[int, float]:
    applied, largest = 0, 0.0
    for i in range(len(ids)):
        if base + head <= ids[i] < base + end:
            slots[applied] = slot = (ids[i] - base) % len(values)
            prefetch(masses, slot * 8)
            values[slot] = priorities[i]
            largest = max(largest, priorities[i])
            applied += 1
    return applied, largest


@kernel(reads("f8"), reads("?"), writes("f8"), reads("i8"), f8, f8)
def _weigh(values: Array, is_open: Array, masses: Array, slots: Array, alpha: float, eps: float) -> None:
    for slot in slots:
        prefetch(is_open, slot)
    priority, mass = -1.0, 0.0
    for slot in slots:
        if not is_open[slot]:
            masses[slot] = 0.0
            continue
        if values[slot] != priority:  # New rows mostly share one priority, and the power is the dear part.
            priority = values[slot]
            mass = (priority + eps) ** alpha if priority + eps != 0 else 0.0  # Not the 1 that 0 ** 0 gives.
        masses[slot] = mass


@kernel(reads("f8"), f8, writes("f8"))
def _stratify(uniform: Array, total: float, targets: Array) -> None:
    count = len(targets)
    for i in range(count):
        other = int(uniform[count + i] * (i + 1))  # Fisher-Yates, from the inside out.
        targets[i] = targets[other]
        targets[other] = (i + uniform[i]) / count * total
