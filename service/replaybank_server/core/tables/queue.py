"""Handing each row out once, oldest first.

The line is the rows that were given back, and then the store's from `cursor` on. A row that was handed out stays in
the store until it is acknowledged, or until it would hold others up. Then it is copied aside.
"""

import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Self

import numpy as np

from replaybank.protocol.arrays import NO_NUMBERS, Array
from replaybank.protocol.errors import Conflict, InvalidRequest
from replaybank.protocol.limits import format_size
from replaybank.protocol.messages import Rows
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.stream_keys import FLAG_BITS

from ..readers.reader import Reader, check_reply_size
from ..settings import Settings
from ..storage.grouping import Grouping, group_by_stream
from ..storage.relinking import Relinking
from ..storage.store import Store
from .leases import Aside, Lease, aside_state, count_rows, numbers_of, restored_aside, select
from .table import SampleRequest, State, Table

_MOST_IN_STORE = 16  # Leases, which every take looks at.

# A learner is done with its batches up to some number, and goes on; or it closes; or it may still take that back.
Acknowledgement = Literal["done", "closing", "revocable"]


class Taking(NamedTuple):
    """The rows `numbers` leave the line for a learner. So do all others before `stop`, which are passed over."""

    numbers: Array
    stop: int


class QueueTable(Table):
    cursor: int

    def __init__(self, settings: Settings, store: Store) -> None:
        super().__init__(settings, store)
        self.clear()

    @property
    def size(self) -> int:
        return count_rows(self.returned) + self.store.end - self.cursor

    @property
    def first_linked(self) -> int:
        return self.cursor

    @property
    def extra_bytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks_aside())

    def chunks_aside(self) -> list[Chunk]:
        parts = [*self.returned, *(part for lease in self.leases.values() for part in lease.aside)]
        return [part.chunk for part in parts]

    @staticmethod
    def check_options(settings: Settings, request: SampleRequest) -> None:
        for name, value in request.options.items():
            if name != "min_version" and value is not None and (name, value) != ("n_step", 1):
                raise InvalidRequest(f"the buffer is a queue, so it does not take {name}")
        if request.batch_size > settings.capacity:
            raise InvalidRequest(f"a batch of {request.batch_size} is more than the queue holds: {settings.capacity}")

    def describe(self) -> State:
        unacknowledged = sum(lease.rows for lease in self.leases.values() if not lease.is_revocable)
        return {"drawable": self.size, "unacknowledged": unacknowledged}

    def numbers_at(self, positions: Array) -> Array:
        returned = numbers_of(self.returned)
        numbers = positions - len(returned) + self.cursor
        numbers[positions < len(returned)] = returned[positions[positions < len(returned)]]
        return numbers

    def holds(self, numbers: Array) -> Array:
        return ((numbers >= self.cursor) & (numbers < self.store.end)) | np.isin(numbers, numbers_of(self.returned))

    def read(self, numbers: Array, limit: int) -> Rows:
        return self._read(numbers, self.returned, limit, details=True)

    def read_taken(self, taking: Taking, limit: int) -> Rows:
        """Before they are taken."""
        return self._read(taking.numbers, self.returned, limit)

    def read_lease(self, lease: Lease, limit: int) -> Rows:
        return self._read(np.concatenate([numbers_of(lease.aside), lease.in_store]), lease.aside, limit)

    def why_too_few(self, request: SampleRequest) -> str | None:
        settings, bound = self.settings, request.options.get("min_version")
        self.check_options(settings, request)
        check_reply_size(request.batch_size, request.batch_size * self.store.schema.raw_bytes, request.reply_limit)
        needed = settings.rows_needed_for(request.batch_size)
        if bound is None:
            return settings.describe_lack(self.size, needed) if self.size < needed else None
        self.store.blueprint.require_version()
        present = len(self._first_fresh(needed, bound))
        return f"{settings.describe_lack(present, needed)} of version {bound} or later" if present < needed else None

    def why_not_append(self) -> str | None:
        settings = self.settings
        if self.size >= settings.capacity:
            return f"the queue holds {self.size} of {settings.capacity} rows"
        if settings.max_bytes and self.store.stored_bytes >= settings.max_bytes:
            return f"the queue holds its max_bytes of {format_size(settings.max_bytes)}"
        return None

    def plan_take(self, count: int, bound: int | None) -> Taking:
        """With fewer than `count` rows to be had, every other row is passed over."""
        numbers = self._first_fresh(count, bound)
        return Taking(numbers, int(numbers[-1]) + 1 if len(numbers) == count else self.store.end)

    def plan_take_all(self, bound: int | None = None) -> Taking:
        return self.plan_take(self.size + 1, bound)

    @property
    def is_clogged(self) -> bool:
        """Whether the store has no room for an append until rows leave the line."""
        return self.store.end - self.cursor >= self.settings.capacity

    def append(self, chunk: Chunk, grouping: Grouping | None) -> None:
        store, first = self.store, self.store.end
        self.evict_to(first + len(chunk) - store.slots)
        store.place(chunk)
        store.link(chunk, first, grouping)

    def evict_to(self, head: int) -> None:
        if head > self.store.head:
            for lease in list(self._in_store.values()):
                self._set_aside(lease)
            self._in_store.clear()
            self.store.evict_to(head)
            self.cursor = max(self.cursor, head)

    def take(self, taking: Taking, learner: int, sequence: int) -> None:
        """Learner 0 has nobody to repeat its request, so its batch is not kept."""
        lease = self._remove(taking, sequence)
        self.counted["sampled"] += len(taking.numbers)
        if learner:
            self._replace_lease(learner, lease)
        self._free_finished_rows()

    def keep_only(self, taking: Taking) -> None:
        """Passes over all the other rows in line."""
        self._give_back(self._remove(taking, 0))
        self._free_finished_rows()

    def acknowledge(self, learner: int, sequence: int, how: Acknowledgement) -> None:
        """If the learner closes, a batch after number `sequence` goes back."""
        lease = self.leases.get(learner)
        if lease is None:
            return
        if how == "closing":
            if lease.sequence > sequence:
                self._give_back(lease)
            self._replace_lease(learner, None)
        elif how == "revocable" and lease.sequence == sequence:
            lease.is_revocable, lease.since = True, time.monotonic()
        elif how == "done" and lease.sequence <= sequence and not lease.is_revocable:
            self._replace_lease(learner, Lease(lease.sequence))
        self._free_finished_rows()

    def clear(self) -> None:
        """A learner that asks for its lost batch again gets a new one."""
        self.store.clear()
        self.cursor = self.store.end
        self.returned: list[Aside] = []
        self.leases: dict[int, Lease] = {}
        self._in_store: dict[int, Lease] = {}  # Those of `leases` that have rows there.

    def go_back(self, mask: int) -> None:
        super().go_back(mask)
        self._close_all()

    def prepare_for(self, settings: Settings) -> None:
        if self.size > settings.capacity and settings.capacity < self.settings.capacity:
            raise Conflict(f"the queue holds {self.size} rows and drops none: take some before its capacity is lowered")
        self.evict_to(self.cursor)

    def state(self) -> State:
        leases = [[learner, lease.state()] for learner, lease in self.leases.items()]
        return super().state() | {"cursor": self.cursor, "returned": aside_state(self.returned), "leases": leases}

    def restore(self, state: State) -> None:
        self.leases, self._in_store = {}, {}
        super().restore(state)
        self.cursor = min(max(state["cursor"], self.store.head), self.store.end)
        self.returned = restored_aside(state["returned"])
        for learner, saved in state["leases"]:
            lease = Lease.restored(saved)
            # Only an older segment's start can name rows that are in no file, and the newest one's overrules it.
            lease.in_store = lease.in_store[(lease.in_store >= self.store.head) & (lease.in_store < self.cursor)]
            self._replace_lease(learner, lease)

    def salvaged(self, survives: Callable[[Array, Chunk], Array]) -> Iterator[Chunk]:
        """Unacknowledged rows too."""
        self._close_all()
        self.keep_only(self.plan_take_all())
        for part in self.returned:
            yield from (kept.chunk for kept in select([part], survives(*part)))

    def adopt(self, chunk: Chunk) -> None:
        self.append(chunk, group_by_stream(chunk.streams))
        self.keep_only(self.plan_take_all())  # Aside, any number of rows fit.

    def _close_all(self) -> None:
        for learner, lease in list(self.leases.items()):
            self.acknowledge(learner, lease.last_finished, "closing")

    def _link_again(self, original: Self) -> None:
        relinking = Relinking(original.store, self.store)
        for _ in relinking.run():
            pass
        self.store.streams.release(relinking.closed)

    def _first_fresh(self, count: int, bound: int | None) -> Array:
        """The numbers of the first rows in line that are new enough: `count` of them, or all."""
        store, returned = self.store, numbers_of(self.returned) if self.returned else NO_NUMBERS
        if bound is not None and self.returned:
            versions = [part.chunk.column(store.blueprint.version or "").reshape(-1) for part in self.returned]
            returned = returned[np.concatenate(versions).astype(np.int64) >= bound]
        span = lacking = max(count - len(returned), 0)
        while True:
            numbers = np.arange(self.cursor, min(self.cursor + span, store.end))
            if bound is not None:
                numbers = numbers[store.versions_of(numbers % store.slots) >= bound]
            if len(numbers) >= lacking or self.cursor + span >= store.end:
                return np.concatenate([returned[:count], numbers[:lacking]])
            span *= 4

    def _remove(self, taking: Taking, sequence: int) -> Lease:
        before, lease = self.size, Lease(sequence, in_store=taking.numbers)
        if self.returned:
            returned = numbers_of(self.returned)
            is_taken = np.isin(returned, taking.numbers)
            lease.aside, lease.in_store = select(self.returned, is_taken), taking.numbers[taking.numbers >= self.cursor]
            self.returned = select(self.returned, returned >= taking.stop)
        self.cursor = max(self.cursor, taking.stop)
        self.counted["passed_over"] += before - self.size - len(taking.numbers)
        return lease

    def _replace_lease(self, learner: int, lease: Lease | None) -> None:
        self._in_store.pop(learner, None)
        if lease is None:
            del self.leases[learner]
            return
        self.leases[learner] = lease
        if len(lease.in_store):
            self._in_store[learner] = lease

    def _give_back(self, lease: Lease) -> None:
        self._set_aside(lease)
        self.returned = sorted(lease.aside + self.returned, key=lambda part: part.numbers[0])

    def _set_aside(self, lease: Lease) -> None:
        if len(lease.in_store):
            lease.aside.append(Aside(lease.in_store, self.store.export(lease.in_store % self.store.slots)))
            lease.in_store = NO_NUMBERS

    def _free_finished_rows(self) -> None:
        """Up to the oldest that a learner holds, unless copying those aside costs little beside what it frees."""
        held = [lease.in_store for lease in self._in_store.values()]
        oldest = min((int(numbers[0]) for numbers in held), default=self.cursor)
        if len(held) > _MOST_IN_STORE or self.settings.max_bytes or self.cursor - oldest > 3 * sum(map(len, held)):
            self.evict_to(self.cursor)
        else:
            self.store.evict_to(oldest)

    def _read(self, numbers: Array, aside: list[Aside], limit: int, *, details: bool = False) -> Rows:
        store, slots = self.store, numbers % self.store.slots
        chains = store.streams.chains_of(slots) if details else NO_NUMBERS
        if aside and (is_aside := np.isin(numbers, numbers_of(aside))).any():
            parts = select(aside, np.isin(numbers_of(aside), numbers))
            others = np.unique(numbers[~is_aside])
            parts.append(Aside(others, store.export(others % store.slots)))
            # A store of their own puts them together.
            held = numbers_of(parts)
            store = Store(store.blueprint, store.room._replace(slots=len(held)), 0)
            for part in parts:
                store.place(part.chunk)
            order = np.argsort(held)
            slots = order[np.searchsorted(held, numbers, sorter=order)]
            chains = np.concatenate([part.chunk.streams for part in parts])[slots] >> FLAG_BITS
        rows = Reader(store, limit).read(slots)
        rows["per_row"]["ids"] = numbers + self.store.base
        if details:
            rows["per_row"] |= {"priorities": self.priorities_of(slots), "streams": chains}
        return rows
