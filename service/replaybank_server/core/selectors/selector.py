"""What a selector is. `choice` lists them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.limits import MAX_CAPACITY

from ..storage.store import Store
from ..storage.streams import Windows


class Candidates(NamedTuple):
    """How many rows or windows a selector draws from, their total mass, and the least above 0 if there is one."""

    rows: int
    mass: float
    least_mass: float


class Draw(NamedTuple):
    slots: Array
    probabilities: Array  # Of each of those slots, for one draw.
    least_probability: float  # Over all candidates.


class Selector(ABC):
    """Serves one kind of request for as long as it is repeated, so it reads the store anew at each call."""

    condition = ""  # What it asks of rows, to follow "it has 3 of 5 rows". It starts with a space.
    most_candidates = MAX_CAPACITY  # That it can ever have. No request waits for more.

    @abstractmethod
    def masses_of(self, slots: Array) -> Array:
        """NaN where a slot is no candidate. `store.slots_of(start, stop)` gives the slots of a range of rows."""

    @abstractmethod
    def candidates(self) -> Candidates:
        """Asked before and after each draw, and while requests wait. It changes nothing that a caller could see."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        """With replacement, for a batch that is handed out. Only called when the candidates have some mass."""


class Index(Protocol):
    """What selectors keep between requests, in `Weights.indexes`. It is never saved, and is built again on demand.

    It may refer to the weights only weakly.
    """

    @property
    def nbytes(self) -> int: ...

    def refresh(self, slots: Array) -> None:
        """These slots have other rows or masses now, or none."""


class Weights(Selector):
    """The selector that a table keeps up to date, and that draws unless a request asks for another.

    Its candidates are all rows, or those that start a finished window. `counters` are the table's, and `notes` is
    plain data of the indexes' that the table saves.
    """

    BYTES_PER_SLOT = 0

    def __init__(self, store: Store, counters: dict[str, int]) -> None:
        self.store = store
        self.counters = counters
        self.indexes: dict[type, Index] = {}
        self.notes: dict[str, Any] = {}
        self.max_priority = 1.0
        self.changes = 0  # Of priorities, apart from those that replaying the appends would repeat.

    def add(self, slots: Array, given: Array, windows: Windows) -> None:
        """`slots` hold the last rows of an append with the `given` priorities, perhaps in place of others."""
        for index in self.indexes.values():
            index.refresh(slots)

    def remove(self, slots: Array) -> None:
        for index in self.indexes.values():
            index.refresh(slots)

    def priorities_of(self, slots: Array) -> Array:
        return np.full(len(slots), np.nan)

    def arrays_by_slot(self) -> list[Array]:
        """Reserved ones, in which a slot without a row may be set to zero."""
        return []

    def update(self, ids: Array, priorities: Array) -> int:
        """Sets the priorities of the rows that are live, and returns how many those are."""
        return 0

    def finish(self, slots: Array) -> None:
        """Makes windows drawable as they are. If their streams go on after all, they grow."""

    def restore(self, slots: Array, priorities: Array, finished: Array) -> None:
        """For rows that were placed from a copy."""

    def set_mass_rule(self, alpha: float, eps: float) -> None:
        """A row's mass is `(priority + eps) ** alpha`."""
