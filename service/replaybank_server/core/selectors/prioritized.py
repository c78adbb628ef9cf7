"""Rows, or windows, in proportion to their mass (Schaul et al. 2016)."""

from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array

from ..kernels import Bools, BoolsOut, Floats, FloatsOut, Ints, IntsOut, kernel, prefetch
from ..storage.links import NO_ROW
from ..storage.memory import reserve
from ..storage.store import Store
from ..storage.streams import Windows
from . import sum_tree
from .selector import Candidates, Draw, Weights


def with_defaults(given: Array, default: Any) -> Array:
    """`given` with each NaN replaced by the largest priority before it, and at least by `default`."""
    return np.fmin(given, np.fmax(np.fmax.accumulate(given), default))


class Prioritized(Weights):
    """Each slot has a priority, and is open if it may be drawn. Until a mass rule is set, every open slot's is 1."""

    BYTES_PER_SLOT = 9 + sum_tree.BYTES_PER_SLOT

    def __init__(self, store: Store, counters: dict[str, int]) -> None:
        super().__init__(store, counters)
        self._priorities = reserve(store.slots, np.float64)
        self._is_open = reserve(store.slots, np.bool_)
        self._open_count = 0
        self._tree = sum_tree.SumTree(store.slots)
        self._mass_rule = 0.0, 0.0

    def candidates(self) -> Candidates:
        return Candidates(self._open_count, self._tree.total, self._tree.least)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        tree = self._tree
        slots, shares = tree.find(tree.spread(rng, count))
        return Draw(slots, shares, tree.least / tree.total)

    def masses_of(self, slots: Array) -> Array:
        return np.where(self._is_open[slots], self._tree.masses[slots], np.nan)

    def add(self, slots: Array, given: Array, windows: Windows) -> None:
        is_any_given = np.count_nonzero(given == given)
        self._priorities[slots] = self._fill(given)[len(given) - len(slots) :] if is_any_given else self.max_priority
        self._is_open[slots], self._open_count = True, self.store.size
        self._refresh(slots)

    def remove(self, slots: Array) -> None:
        self._open_count -= _switch(self._is_open, slots, False)
        self._refresh(slots)

    def priorities_of(self, slots: Array) -> Array:
        return self._priorities[slots]

    def arrays_by_slot(self) -> list[Array]:
        return [self._priorities, self._is_open, self._tree.masses]

    def update(self, ids: Array, priorities: Array) -> int:
        store, slots = self.store, np.empty(len(ids), np.int64)
        applied, largest = _assign(self._priorities, ids, priorities, store.base, store.head, store.end, slots)
        self.max_priority = max(self.max_priority, largest)
        self.changes += applied
        self._refresh(slots[:applied])
        return applied

    def restore(self, slots: Array, priorities: Array, finished: Array) -> None:
        self._priorities[slots] = priorities
        self._open_count -= _switch(self._is_open, slots, False)
        self.finish(slots[finished])
        self._refresh(slots[~finished])

    def finish(self, slots: Array) -> None:
        lacking = slots[np.isnan(self._priorities[slots])]
        self._priorities[lacking] = self.max_priority
        self.changes += len(lacking)
        self._open_count += _switch(self._is_open, slots, True)
        self._refresh(slots)

    def set_mass_rule(self, alpha: float, eps: float) -> None:
        if self._mass_rule != (alpha, eps):
            self._mass_rule = alpha, eps
            self._refresh(self.store.slots_of(self.store.head, self.store.end))

    def _fill(self, given: Array) -> Array:
        filled = with_defaults(given, self.max_priority)
        self.max_priority = max(self.max_priority, filled.item(filled.argmax()))
        return filled

    def _refresh(self, slots: Array) -> None:
        _weigh(self._priorities, self._is_open, self._tree.masses, slots, *self._mass_rule)
        self._tree.propagate(slots)
        for index in self.indexes.values():
            index.refresh(slots)


class PrioritizedWindows(Prioritized):
    """A window is drawn by the slot of its first step, which opens once the window is finished."""

    def add(self, slots: Array, given: Array, windows: Windows) -> None:
        filled = self._fill(given)
        self._priorities[slots] = np.nan  # Unless an update comes first, it is set when the window is whole.
        self.remove(slots)
        by_row = windows.completed_by != NO_ROW
        starts, rows = windows.slots[by_row], windows.completed_by[by_row]
        was_updated, is_given = ~np.isnan(self._priorities[starts]), ~np.isnan(given[rows])
        # The last checkpoint may hold the value that is replaced here, and recovery lays that over the appends.
        self.changes += int(np.count_nonzero(was_updated & is_given))
        is_new = is_given | ~was_updated
        self._priorities[starts[is_new]] = filled[rows[is_new]]
        self.finish(windows.slots)


@kernel
def _switch(is_open: BoolsOut, slots: Ints, state: bool) -> int:
    changed = 0
    for slot in slots:
        changed += is_open[slot] != state
        is_open[slot] = state
    return changed


@kernel
def _assign(
    values: FloatsOut, ids: Ints, priorities: Floats, base: int, head: int, end: int, slots: IntsOut
) -> tuple[int, float]:
    applied, largest = 0, 0.0
    for i in range(len(ids)):
        if base + head <= ids[i] < base + end:
            slots[applied] = slot = (ids[i] - base) % len(values)
            values[slot] = priorities[i]
            largest = max(largest, priorities[i])
            applied += 1
    return applied, largest


@kernel
def _weigh(values: Floats, is_open: Bools, masses: FloatsOut, slots: Ints, alpha: float, eps: float) -> None:
    for slot in slots:
        prefetch(is_open, slot)
        prefetch(masses, slot * 8)
    priority, mass = -1.0, 0.0
    for slot in slots:
        if not is_open[slot]:
            masses[slot] = 0.0
            continue
        if values[slot] != priority:  # New rows mostly share one priority, and the power is the dear part.
            priority = values[slot]
            mass = (priority + eps) ** alpha if priority + eps != 0 else 0.0  # Not the 1 that 0 ** 0 gives.
        masses[slot] = mass
