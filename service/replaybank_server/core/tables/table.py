"""What a table is. `kinds` builds them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.messages import Rows, SampleOptions
from replaybank.protocol.rows.chunk import Chunk

from ..blueprint import Blueprint
from ..settings import Settings
from ..storage.grouping import Grouping
from ..storage.store import Chaining, Store

# Plain data, which the journal saves and never looks into.
State = dict[str, Any]

# `appended` and `evicted` follow from the rows' numbers. These are counted as they happen, and only rise.
_COUNTED = ("sampled", "updated", "stale", "overwritten", "passed_over", "unused", "cuts")
COUNTERS = ("appended", "evicted", *_COUNTED)


@dataclass(slots=True)
class SampleRequest:
    """`reply_limit` is the most bytes that the reply may hold."""

    batch_size: int
    options: SampleOptions
    reply_limit: int

    def __hash__(self) -> int:
        return self.batch_size  # Options need not be hashable, and few requests are in use at once.


class Table(ABC):
    """Requests and recovery change a table through the same methods, which refuse nothing: input is checked before.

    A method whose name asks something changes nothing. Rows go by their numbers.
    """

    max_bytes: int | None = None  # Past this many, the oldest rows are evicted.

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.counted = dict.fromkeys(_COUNTED, 0)

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def first_linked(self) -> int:
        """The rows that it holds from this number on are in the store, with their links."""
        return self.store.head

    @property
    def max_priority(self) -> float:
        """What a new row gets by default."""
        return 1.0

    @property
    def priority_changes(self) -> int:
        """Rises whenever priorities change in a way that the log does not record."""
        return 0

    @property
    def extra_bytes(self) -> int:
        """Memory beside the store's."""
        return 0

    @property
    def counters(self) -> dict[str, int]:
        return {"appended": self.store.end, "evicted": 0, **self.counted}

    @staticmethod
    def memory_for(settings: Settings, ring_bytes: int, index_bytes: int) -> int:
        return ring_bytes + index_bytes

    def memory_with(self, index_bytes: int) -> int:
        return self.memory_for(self.settings, self.store.slots * self.store.room.row_bytes, index_bytes)

    def chunks_aside(self) -> list[Chunk]:
        """Rows that it holds outside the store. The pools do not count their blocks, whose files must stay."""
        return []

    def priorities_of(self, slots: Array) -> Array:
        """NaN where there is none."""
        return np.full(len(slots), np.nan)

    def restore_priorities(self, first_id: int, priorities: Array) -> None:
        """Of consecutive rows, as `priorities_of` gave them."""

    def raise_max_priority(self, least: float) -> None:
        pass

    @staticmethod
    @abstractmethod
    def check_options(settings: Settings, request: SampleRequest) -> None:
        """Refuses what can be refused before the schema is known."""

    @abstractmethod
    def describe(self) -> State:
        """Its own part of `info`."""

    @abstractmethod
    def numbers_at(self, positions: Array) -> Array:
        """The oldest row is at 0."""

    @abstractmethod
    def holds(self, numbers: Array) -> Array: ...

    @abstractmethod
    def read(self, numbers: Array, limit: int) -> Rows:
        """Rows that it holds, with their `priorities` and `streams`."""

    @abstractmethod
    def why_too_few(self, request: SampleRequest) -> str | None:
        """Raises if no wait can make the sample possible."""

    @abstractmethod
    def why_not_append(self) -> str | None: ...

    @abstractmethod
    def append(self, chunk: Chunk, grouping: Grouping | None) -> None: ...

    @abstractmethod
    def evict_to(self, head: int) -> None:
        """Frees the store's rows before this one."""

    @abstractmethod
    def clear(self) -> None: ...

    def retune(self, settings: Settings) -> None:
        """For settings whose design it fits."""
        self.settings = settings

    def go_back(self, mask: int) -> None:
        """It was just restored, and those who wrote and read it have gone on since it was saved.

        Their next rows must not be linked to the saved ones, unless the observations show whether they follow.
        """
        store = self.store
        if not (store.blueprint.observation_pairs and store.chaining.shows_breaks):
            unfinished = store.streams.in_episodes()
            store.streams.rename_all(mask)
            store.streams.interrupt(unfinished)

    def prepare_for(self, settings: Settings) -> None:
        """Before `copy_for`. Raises if rows would be lost that must not be."""

    def copy_for(self, settings: Settings, blueprint: Blueprint) -> Self:
        """A copy that shares the rows, and is only good for saving. Loading that gives the table under `settings`."""
        table = copy.copy(self)
        table.settings, table.store = settings, copy.copy(self.store)
        table.store.blueprint = blueprint
        if not blueprint.keeps_links_of(self.store.blueprint):
            table._link_again(self)
        return table

    @abstractmethod
    def salvaged(self, survives: Callable[[Array, Chunk], Array]) -> Iterator[Chunk]:
        """The rows that survive, by their numbers and blocks, for a new table to `adopt`. This one is spoiled."""

    @abstractmethod
    def adopt(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def _link_again(self, original: Self) -> None: ...

    def tally(self) -> State:
        """What sampling changes, and what else replaying the appends does not work out again."""
        return {"counted": dict(self.counted), "chaining": tuple(self.store.chaining)}

    def restore_tally(self, tally: State) -> None:
        self.restore_counted(tally["counted"])
        self.store.chaining = Chaining(*tally["chaining"])

    def restore_counted(self, counted: dict[str, int]) -> None:
        for name, count in counted.items():
            self.counted[name] = max(self.counted[name], count)

    def state(self) -> State:
        """Everything but the store's rows."""
        return self.tally() | self.store.state()

    def restore(self, state: State) -> None:
        self.evict_to(min(state["head"], self.store.end))
        self.store.streams.restore(state["streams"])
        self.restore_tally(state)

    def rows_state(self, first: int, stop: int) -> tuple[Chunk, State]:
        slots = self.store.slots_of(first, stop)
        return self.store.export(slots), {"links": self.store.streams.links[slots].view(np.uint8)}

    def restore_rows(self, chunk: Chunk, state: State) -> Array:
        """Returns their slots. Of more rows than fit, the last stay."""
        slots = self.store.place(chunk)
        self.store.restore_links(slots, chunk, state["links"])
        return slots
