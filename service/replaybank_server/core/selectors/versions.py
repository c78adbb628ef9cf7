"""An index of the rows' versions. It is built at the first request with a bound, so other buffers pay nothing.

Each bound in use has a view: a sum tree over the rows that pass it. A learner who raises its bound takes its view
along, which costs as much as the rows that it leaves behind.
"""

import weakref
from typing import Annotated, cast

import numpy as np

from replaybank.protocol.arrays import Array

from ..kernels import BoolsOut, BytesOut, Floats, FloatsOut, Ints, IntsOut, kernel, prefetch, reads, writes
from ..storage.links import Links
from ..storage.memory import reserve
from .selector import Draw, Weights
from .sum_tree import SumTree

# A slot's version is its window's oldest so far. Its mass is NaN if it cannot be drawn under any bound.
SLOT = np.dtype([("version", "i8"), ("mass", "f8")])
# The versions that a span of slots may hold, and the lowest that may not be counted as passed over yet.
SPAN = np.dtype([("lowest", "i8"), ("highest", "i8"), ("uncounted", "i8")])
# How many live rows lie before the new ones, and how far a window reaches.
_RULE = np.dtype([("earlier_rows", "i8"), ("length", "i8"), ("runs_across", "?")], align=True)
_LEAF_SLOTS = 8
_SPAN_SLOTS = 512
_MOST_VIEWS = 8
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_SLICE_ROWS = 2**16

Slots = Annotated[Array, reads(SLOT)]
_SlotsOut = Annotated[Array, writes(SLOT)]
_Rule = Annotated[Array, reads(_RULE)]
_Spans = Annotated[Array, writes(SPAN)]


class View:
    """Each leaf of `tree` stands for a few slots, so a view is small beside its table."""

    def __init__(self, slots: Array) -> None:
        self.tree = SumTree(len(slots) // _LEAF_SLOTS, has_lows=True)
        self.bound = _HIGHEST
        self.rows = 0
        self.unused_for = 0  # Slots that were refreshed since it was last asked for.
        self._slots = slots
        self._counts = reserve(len(slots) // _LEAF_SLOTS, np.uint8)

    def refresh(self, leaves: Array) -> None:
        self.rows += _weigh_leaves(self._slots, self.bound, leaves, self.tree.masses, self.tree.lows, self._counts)
        self.tree.propagate(leaves)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        targets, total = self.tree.spread(rng, count), self.tree.total
        slots = self.tree.find(targets)[0]
        _find_in_leaves(self._slots, self.bound, targets, slots)
        return Draw(slots, targets / total, self.tree.least / total)


class VersionIndex:
    def __init__(self, weights: Weights) -> None:
        store = self._store = weights.store
        self._weights = weakref.proxy(weights)  # A cycle would keep a deleted buffer's rows in memory.
        self._spans = np.full(-(-store.slots // _SPAN_SLOTS), np.array((_HIGHEST, _LOWEST, _HIGHEST), SPAN))
        self.slots = np.full(len(self._spans) * _SPAN_SLOTS, np.array((0, np.nan), SLOT))
        self._is_counted = reserve(len(self.slots), np.bool_)
        self._is_lowered = reserve(len(self.slots), np.bool_)  # Scratch space.
        self._uncounted = _HIGHEST
        self._views: dict[int, View] = {}  # By bound. The one that was used last comes last.
        self._end = store.head
        bound, end = weights.notes.get("passed_over", (_LOWEST, 0))
        self.refresh(store.slots_of(0, 0))
        counted = store.slots_of(store.head, min(max(end, store.head), store.end))
        self._is_counted[counted] = self.slots["version"][counted] < bound

    @classmethod
    def of(cls, weights: Weights) -> "VersionIndex":
        if cls not in weights.indexes:
            weights.indexes[cls] = cls(weights)
        return cast(VersionIndex, weights.indexes[cls])

    @property
    def nbytes(self) -> int:
        return len(self.slots) * (SLOT.itemsize + 1 + 3 * len(self._views))

    def refresh(self, slots: Array) -> None:
        self._end = max(self._end, self._store.head)
        while self._end < self._store.end:
            self._note_masses(self._note_versions(min(self._end + _SLICE_ROWS, self._store.end)))
        self._note_masses(slots)

    def view(self, bound: int) -> View:
        view = self._views.pop(bound, None) or self._moved_view(bound)
        self._views[bound], view.unused_for = view, 0
        return view

    def count_passed_over(self, bound: int) -> None:
        """Counts each row once, when a batch is first handed out under a bound that it fails."""
        notes = self._weights.notes
        if bound >= notes.get("passed_over", (_LOWEST, 0))[0]:
            notes["passed_over"] = bound, self._end  # So that after a restart the same rows count as counted.
        if bound > self._uncounted:
            spans = np.flatnonzero(self._spans["uncounted"] < bound)
            self._weights.counters["passed_over"] += _survey(self.slots, self._spans, spans, self._is_counted, bound)
            self._uncounted = int(self._spans["uncounted"].min())

    def _note_versions(self, end: int) -> Array:
        """Takes in the rows before number `end`. Returns their slots, and those whose windows they made older."""
        store, sequences = self._store, self._store.blueprint.sequences
        slots = store.slots_of(self._end, end)
        self.slots["version"][slots], self.slots["mass"][slots] = store.versions_of(slots), np.nan
        self._is_counted[slots] = False
        if sequences:
            lowered = np.empty(min(len(slots) * sequences.length, store.size), np.int64)
            rule = np.array([(self._end - store.head, sequences.length, sequences.episodes == "across")], _RULE)
            count = _lower_windows(self.slots, store.streams.links, slots, rule, self._is_lowered, lowered)
            slots = np.concatenate([lowered[:count], slots])
        self._end = end
        return slots

    def _note_masses(self, slots: Array) -> None:
        lowest = _set_masses(self.slots, self._spans, slots, self._weights.masses_of(slots))
        self._uncounted = min(self._uncounted, lowest)
        leaves = slots // _LEAF_SLOTS
        for bound, view in list(self._views.items()):
            view.unused_for += len(slots)
            if view.unused_for > len(self.slots):  # Building it again would have been cheaper.
                del self._views[bound]
            else:
                view.refresh(leaves)

    def _moved_view(self, bound: int) -> View:
        """Bounds rise, so the nearest view below is most likely this learner's own."""
        if below := [other for other in self._views if other < bound]:
            view = self._views.pop(max(below))
        elif len(self._views) >= _MOST_VIEWS:
            view = self._views.pop(next(iter(self._views)))
        else:
            view = View(self.slots)
        low, high = sorted((bound, view.bound))
        spans = np.flatnonzero((self._spans["lowest"] <= high) & (self._spans["highest"] >= low))
        _survey(self.slots, self._spans, spans, self._is_counted, _LOWEST)
        view.bound, per_span = bound, _SPAN_SLOTS // _LEAF_SLOTS
        view.refresh((spans[:, None] * per_span + np.arange(per_span)).reshape(-1))
        return view


@kernel
def _set_masses(slots: _SlotsOut, spans: _Spans, changed: Ints, masses: Floats) -> int:
    """Returns the lowest version among the slots that had no mass."""
    lowest = _HIGHEST
    for i in range(len(changed)):
        slot, span = slots[changed[i]], spans[changed[i] // _SPAN_SLOTS]
        is_new = np.isnan(slot["mass"])
        slot["mass"] = masses[i]
        if is_new and not np.isnan(masses[i]):
            span["lowest"], span["highest"] = (
                min(span["lowest"], slot["version"]),
                max(span["highest"], slot["version"]),
            )
            span["uncounted"], lowest = min(span["uncounted"], slot["version"]), min(lowest, slot["version"])
    return lowest


@kernel
def _lower_windows(
    slots: _SlotsOut, links: Links, new: Ints, rules: _Rule, is_lowered: BoolsOut, lowered: IntsOut
) -> int:
    """Gives each new row's version to the windows that hold it."""
    rule, count = rules[0], 0
    for i in range(len(new)):
        slot, earlier, version = new[i], rule["earlier_rows"] + i, slots[new[i]]["version"]
        for _ in range(rule["length"] - 1):
            back = links[slot]["previous"]
            slot, earlier = (slot - back) % len(links), earlier - back
            if back == 0 or earlier < 0 or (links[slot]["ends_episode"] and not rule["runs_across"]):
                break
            if slots[slot]["version"] <= version:  # So are all the windows before it that reach this far.
                break
            slots[slot]["version"], slots[slot]["mass"] = version, np.nan
            if not is_lowered[slot]:
                is_lowered[slot], lowered[count] = True, slot
                count += 1
    for slot in lowered[:count]:
        is_lowered[slot] = False
    return count


@kernel
def _survey(slots: Slots, spans: _Spans, chosen: Ints, is_counted: BoolsOut, bound: int) -> int:
    """Makes the chosen spans exact, after marking their rows below `bound` as counted. Returns how many were not."""
    count = 0
    for index in chosen:
        lowest, highest, uncounted = _HIGHEST, _LOWEST, _HIGHEST
        for slot in range(index * _SPAN_SLOTS, (index + 1) * _SPAN_SLOTS):
            version = slots[slot]["version"]
            if not np.isnan(slots[slot]["mass"]):
                lowest, highest = min(lowest, version), max(highest, version)
                if version < bound and not is_counted[slot]:
                    is_counted[slot] = True
                    count += 1
                if not is_counted[slot]:
                    uncounted = min(uncounted, version)
        spans[index]["lowest"], spans[index]["highest"], spans[index]["uncounted"] = lowest, highest, uncounted
    return count


@kernel
def _weigh_leaves(slots: Slots, bound: int, leaves: Ints, masses: FloatsOut, lows: FloatsOut, counts: BytesOut) -> int:
    """Returns by how many the rows that pass have grown."""
    growth, previous = 0, -1
    for leaf in leaves:
        if leaf == previous:
            continue
        total, low, count, previous = 0.0, np.inf, 0, leaf
        for slot in slots[leaf * _LEAF_SLOTS : (leaf + 1) * _LEAF_SLOTS]:
            if slot["version"] >= bound and not np.isnan(slot["mass"]):
                total, count = total + slot["mass"], count + 1
                low = slot["mass"] if 0 < slot["mass"] < low else low
        growth += count - int(counts[leaf])
        masses[leaf], lows[leaf], counts[leaf] = total, (low if total > 0 else 0.0), count
    return growth


@kernel
def _find_in_leaves(slots: Slots, bound: int, targets: FloatsOut, found: IntsOut) -> None:
    """Turns each leaf in `found` into the slot that covers its target, and the target into that slot's mass."""
    for leaf in found:
        prefetch(slots, leaf * _LEAF_SLOTS * slots.itemsize)
        prefetch(slots, leaf * _LEAF_SLOTS * slots.itemsize + 64)
    for i in range(len(found)):
        left, first = targets[i], found[i] * _LEAF_SLOTS
        for slot in range(first, first + _LEAF_SLOTS):
            if slots[slot]["version"] >= bound and slots[slot]["mass"] > 0 and left >= 0:
                found[i], targets[i] = slot, slots[slot]["mass"]
                left -= slots[slot]["mass"]
