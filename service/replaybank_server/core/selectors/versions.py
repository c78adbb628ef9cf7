"""Keeping rows of an old policy version from being drawn."""

import numpy as np

from replaybank.protocol.arrays import Array

from ..storage.memory import reserve
from .weighted import Priorities

NO_FLOOR = -(2**63)
_BLOCK = 512
_UNFINISHED, _FINISHED, _PASSED_OVER = range(3)


class VersionGate:
    """Stands before `Priorities`, and opens only the rows whose version is at least `floor`.

    Each block of slots knows the range of its versions, so moving the floor looks only where it can matter.
    """

    BYTES_PER_SLOT = 9

    def __init__(self, priorities: Priorities) -> None:
        blocks = -(-len(priorities.values) // _BLOCK)
        self.versions = reserve(blocks * _BLOCK, np.int64)
        self._state = reserve(blocks * _BLOCK, np.uint8)
        self._lowest, self._highest = np.full(blocks, 2**63 - 1), np.full(blocks, NO_FLOOR)
        self._priorities = priorities
        self.floor = NO_FLOOR
        self.finished_rows = 0  # Those that would be drawable without a floor.
        self.passed_over = 0  # Each row counts once.

    def is_finished(self, slots: Array) -> Array:
        return self._state[slots] != _UNFINISHED

    def open(self, slots: Array, versions: Array) -> None:
        self.finished_rows += len(slots) - int(self.is_finished(slots).sum())
        self.versions[slots], self._state[slots] = versions, _FINISHED
        np.minimum.at(self._lowest, slots // _BLOCK, versions)
        np.maximum.at(self._highest, slots // _BLOCK, versions)
        self._priorities.open(slots[versions >= self.floor])
        self._note_passed_over(slots[versions < self.floor])

    def close(self, slots: Array) -> None:
        self.finished_rows -= int(self.is_finished(slots).sum())
        self._state[slots] = _UNFINISHED
        self._priorities.close(slots)

    def move_floor(self, floor: int) -> None:
        if floor == self.floor:
            return
        low, high = sorted((floor, self.floor))
        blocks = np.flatnonzero((self._lowest < high) & (self._highest >= low))
        versions = self.versions.reshape(-1, _BLOCK)[blocks]
        finished = self._state.reshape(-1, _BLOCK)[blocks] != _UNFINISHED
        self._lowest[blocks] = versions.min(axis=1, where=finished, initial=2**63 - 1)
        self._highest[blocks] = versions.max(axis=1, where=finished, initial=NO_FLOOR)
        block, offset = np.nonzero(finished & (versions >= low) & (versions < high))
        slots = blocks[block] * _BLOCK + offset
        if floor > self.floor:
            self._priorities.close(slots)
            self._note_passed_over(slots)
        else:
            self._priorities.open(slots)
        self.floor = floor

    def _note_passed_over(self, slots: Array) -> None:
        self.passed_over += int(np.count_nonzero(self._state[slots] == _FINISHED))
        self._state[slots] = _PASSED_OVER
