"""A queue's rows that have left its line: those that learners hold, and those that they gave back."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import NO_NUMBERS, Array
from replaybank.protocol.limits import LEASE_SECONDS
from replaybank.protocol.rows.chunk import Chunk

from ..storage.inspection import check_placed

_REVOCABLE_SECONDS = 30.0


class Aside(NamedTuple):
    """Rows that were copied out of the store, oldest first, so that they keep nothing there from being freed."""

    numbers: Array
    chunk: Chunk


@dataclass(slots=True)
class Lease:
    """A learner's latest batch: the rows `aside`, then those still `in_store`. It has none once it is acknowledged.

    A revocable one was acknowledged by a call that may yet be interrupted before it returns the rows.
    """

    sequence: int
    aside: list[Aside] = field(default_factory=list)
    in_store: Array = field(default_factory=lambda: NO_NUMBERS)
    is_revocable: bool = False
    since: float = field(default_factory=time.monotonic)

    @property
    def rows(self) -> int:
        return count_rows(self.aside) + len(self.in_store)

    @property
    def has_expired(self) -> bool:
        return time.monotonic() - self.since > (_REVOCABLE_SECONDS if self.is_revocable else LEASE_SECONDS)

    @property
    def last_finished(self) -> int:
        """The number to close it with, if its learner is gone."""
        return self.sequence if self.is_revocable else 0

    def state(self) -> list[Any]:
        return [self.sequence, aside_state(self.aside), self.in_store, self.is_revocable]

    @classmethod
    def restored(cls, state: list[Any]) -> "Lease":
        sequence, aside, in_store, is_revocable = state
        return cls(sequence, restored_aside(aside), in_store, is_revocable)


def count_rows(parts: list[Aside]) -> int:
    return sum(len(part.numbers) for part in parts)


def numbers_of(parts: list[Aside]) -> Array:
    return np.concatenate([NO_NUMBERS, *(part.numbers for part in parts)])


def select(parts: list[Aside], chosen: Array) -> list[Aside]:
    """The rows in a mask over all of `parts`."""
    selected, start = [], 0
    for numbers, chunk in parts:
        mask, start = chosen[start : start + len(numbers)], start + len(numbers)
        if mask.any():
            selected.append(Aside(numbers, chunk) if mask.all() else Aside(numbers[mask], chunk.select(mask)))
    return selected


def aside_state(parts: list[Aside]) -> list[Any]:
    return [[numbers, chunk.to_message()] for numbers, chunk in parts]


def restored_aside(state: list[Any]) -> list[Aside]:
    parts = [Aside(numbers, Chunk.from_message(packed)) for numbers, packed in state]
    for part in parts:
        check_placed(part.chunk)
    return parts
