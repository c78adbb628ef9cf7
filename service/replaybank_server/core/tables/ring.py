"""A replay buffer: the oldest rows make room, and a sample leaves the rows where they are."""

import copy
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_BATCH_ROWS
from replaybank.protocol.messages import Rows
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.stream_keys import CUT

from ..blueprint import Blueprint
from ..readers.choice import choose_reader
from ..readers.reader import Reader, check_reply_size, check_row_count
from ..selectors.choice import choose_selector
from ..selectors.selector import Selector, Weights
from ..settings import Settings
from ..storage.grouping import Grouping, group_by_stream
from ..storage.relinking import Relinking
from ..storage.store import Store
from .limiter import Limiter
from .table import SampleRequest, State, Table

_MOST_PLANS = 64
_SLICE_BYTES = 2**22
_TRIM_BYTES = 2**20


class Plan(NamedTuple):
    """A request, compiled."""

    selector: Selector
    reader: Reader


class RingTable(Table):
    def __init__(self, settings: Settings, store: Store, weights: type[Weights]) -> None:
        super().__init__(settings, store)
        self._trimmed_at = 0  # The head, when free slots last gave their memory back.
        self._rng = _generator(settings)
        self._cleared = 0  # Rows, in all.
        self._start_empty(weights)

    @property
    def size(self) -> int:
        return self.store.size

    @property
    def max_priority(self) -> float:
        return self.weights.max_priority

    @property
    def priority_changes(self) -> int:
        return self.weights.changes if self.settings.has_priorities else 0

    @property
    def extra_bytes(self) -> int:
        return sum(index.nbytes for index in self.weights.indexes.values())

    @property
    def counters(self) -> dict[str, int]:
        return super().counters | {"evicted": self.store.head - self._cleared}

    @property
    def is_full(self) -> bool:
        return self.store.size == self.store.slots or self.store.head > self._full_from

    @staticmethod
    def memory_for(settings: Settings, ring_bytes: int, index_bytes: int) -> int:
        return min(ring_bytes + index_bytes, settings.max_bytes or ring_bytes + index_bytes)

    @staticmethod
    def check_options(settings: Settings, request: SampleRequest) -> None:
        n_step, gamma = request.options.get("n_step", 1), request.options.get("gamma")
        if n_step > 1 and gamma is None:
            raise InvalidRequest(f"n_step={n_step} needs gamma, which has no default: pass gamma=0.99, say")
        if gamma is not None and settings.sequences:
            raise InvalidRequest("the buffer hands out sequences, so it takes neither n_step nor gamma")
        check_row_count(request.batch_size * settings.window_length)
        if request.batch_size * n_step > MAX_BATCH_ROWS:
            raise InvalidRequest(f"batch_size times n_step is over the limit of {MAX_BATCH_ROWS:,}")

    def describe(self) -> State:
        described: State = {"drawable": self.weights.candidates().rows}
        if self.limiter.ratio:
            described["balance"] = self.limiter.balance
        return described

    def numbers_at(self, positions: Array) -> Array:
        return positions + self.store.head

    def holds(self, numbers: Array) -> Array:
        return (numbers >= self.store.head) & (numbers < self.store.end)

    def read(self, numbers: Array, limit: int) -> Rows:
        slots = numbers % self.store.slots
        rows = Reader(self.store, limit).read(slots)
        rows["per_row"] |= {"priorities": self.priorities_of(slots), "streams": self.store.streams.chains_of(slots)}
        return rows

    def priorities_of(self, slots: Array) -> Array:
        return self.weights.priorities_of(slots) if self.settings.has_priorities else super().priorities_of(slots)

    def plan(self, request: SampleRequest) -> Plan:
        """Raises if the request cannot be served. A learner asks for the same again and again, so plans are kept."""
        plan = self._plans.get(request)
        if plan is None:
            self.check_options(self.settings, request)
            reader = choose_reader(self.store, request.options, request.reply_limit)
            rows = request.batch_size * reader.steps
            check_reply_size(rows, rows * self.store.schema.raw_bytes, request.reply_limit)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[request] = Plan(choose_selector(self.weights, request.options), reader)
        plan.reader.check()
        return plan

    def why_too_few(self, request: SampleRequest) -> str | None:
        selector = self.plan(request).selector
        lack = self._lack(selector, request.batch_size)
        return lack and lack + selector.condition

    def why_not_append(self) -> str | None:
        if not self.limiter.ratio:
            return None
        reason = self.limiter.why_not_append()
        return None if reason is None or self._lack(self.weights, 1) else reason

    def append(self, chunk: Chunk, grouping: Grouping | None) -> None:
        """Of a chunk larger than the ring, the last rows stay."""
        store = self.store
        first, head = store.end, min(store.head, store.end)  # Recovery may have moved the head past the end.
        slots = store.place(chunk)
        self.weights.add(slots, chunk.priorities, store.link(chunk, first, grouping))
        self.limiter.appended += store.end - first
        if self.limiter.warm_up is None:
            self._end_warm_up_if_due(store.end - first, store.head - head)

    def evict_to(self, head: int) -> None:
        store = self.store
        if head > store.head:
            slots = store.slots_of(store.head, min(head, store.end))
            store.evict_to(head)
            self.weights.remove(slots)
            # Or the rows that max_bytes leaves would touch every page of a long ring in time.
            if self.max_bytes and (head - self._trimmed_at) * store.room.row_bytes >= _TRIM_BYTES:
                store.give_back_free_slots(*self.weights.arrays_by_slot())
                self._trimmed_at = head

    def draw(self, request: SampleRequest, count: int) -> Rows:
        """`count` rows or windows. The request's selector must have some mass."""
        selector, reader = self.plan(request)
        draw = selector.draw(self._rng, count)
        rows = reader.read(draw.slots)
        rows["per_row"]["probabilities"], rows["least_probability"] = draw.probabilities, draw.least_probability
        rows["drawable"] = selector.candidates().rows
        self.counted["sampled"] += count
        self.limiter.sampled += count * reader.steps
        return rows

    def take_back(self, rows: int) -> None:
        """So many sampled rows or windows never reached a learner."""
        self.counted["unused"] += rows
        self.limiter.sampled -= rows * self.settings.window_length

    def unfinished_windows(self, names: Array) -> Array:
        """The ids of the windows that wait for more steps of these streams."""
        slots = self.store.streams.waiting_windows(names, self.store.head)
        return self.store.ids_of(slots[np.isnan(self.weights.masses_of(slots))])

    def finish_windows(self, ids: Array) -> None:
        store = self.store
        self.weights.finish((ids[store.holds(ids)] - store.base) % store.slots)

    def clear(self) -> None:
        self._cleared += self.store.size
        changes = self.weights.changes
        self.store.clear()
        self._start_empty(type(self.weights))
        self.weights.changes = changes

    def retune(self, settings: Settings) -> None:
        if settings.seed != self.settings.seed:
            self._rng = _generator(settings)
        self.limiter = self._limiter_under(settings)
        if settings.max_bytes != self.settings.max_bytes:
            self._full_from = self.store.head
        self.settings = settings
        self.max_bytes = settings.max_bytes if self.store.pools else None  # Without blocks, the slots see to it.
        if settings.has_priorities:
            self.weights.set_mass_rule(settings.alpha, settings.eps)

    def copy_for(self, settings: Settings, blueprint: Blueprint) -> Self:
        table = super().copy_for(settings, blueprint)
        table.limiter, table._full_from = self._limiter_under(settings), self.store.head
        if settings.seed != self.settings.seed:
            table._rng = _generator(settings)
        return table

    def tally(self) -> State:
        own = {
            "max_priority": self.weights.max_priority,
            "notes": {**self.weights.notes},
            "generator": json.dumps(self._rng.bit_generator.state),  # Its numbers are too wide for msgpack.
        }
        return super().tally() | self.limiter.tally() | own

    def restore_tally(self, tally: State) -> None:
        super().restore_tally(tally)
        self.limiter.restore_tally(tally)
        self.raise_max_priority(tally["max_priority"])
        self.weights.notes = tally["notes"]
        if tally["generator"]:
            self._rng.bit_generator.state = json.loads(tally["generator"])

    def raise_max_priority(self, least: float) -> None:
        self.weights.max_priority = max(self.weights.max_priority, least)

    def state(self) -> State:
        counts = {"appended_steps": self.limiter.appended, "cleared": self._cleared, "full_from": self._full_from}
        return super().state() | counts

    def restore(self, state: State) -> None:
        super().restore(state)
        self.limiter.appended, self.limiter.warm_up = state["appended_steps"], state["warm_up"]
        self._cleared, self._full_from = state["cleared"], state["full_from"]

    def rows_state(self, first: int, stop: int) -> tuple[Chunk, State]:
        (chunk, state), slots = super().rows_state(first, stop), self.store.slots_of(first, stop)
        chunk.priorities[:] = self.priorities_of(slots)
        return chunk, state | {"finished": ~np.isnan(self.weights.masses_of(slots))}

    def restore_rows(self, chunk: Chunk, state: State) -> Array:
        slots = super().restore_rows(chunk, state)
        kept = slice(len(chunk) - len(slots), None)
        self.weights.restore(slots, chunk.priorities[kept], state["finished"][kept])
        return slots

    def salvaged(self, survives: Callable[[Array, Chunk], Array]) -> Iterator[Chunk]:
        store, step = self.store, self.store.rows_in(_SLICE_BYTES)
        is_lost = np.zeros(store.slots, bool)
        for first in range(store.head, store.end, step):
            numbers = np.arange(first, min(first + step, store.end))
            chunk = store.export(slots := numbers % store.slots)
            chunk.priorities[:] = self.priorities_of(slots)
            is_lost[slots] = ~survives(numbers, chunk)
            back = store.streams.links["previous"][slots]
            chunk.streams[(back > 0) & is_lost[(slots - back) % store.slots]] |= CUT
            if not is_lost[slots].all():
                yield chunk.select(~is_lost[slots])

    def adopt(self, chunk: Chunk) -> None:
        """A window's priority belongs to its first step, which an append cannot say."""
        first_id, priorities = self.store.base + self.store.end, chunk.priorities.copy()
        chunk.priorities[:] = np.nan
        self.append(chunk, group_by_stream(chunk.streams))
        self.restore_priorities(first_id, priorities)

    def restore_priorities(self, first_id: int, priorities: Array) -> None:
        known = np.flatnonzero(~np.isnan(priorities))
        self.weights.update(known + first_id, priorities[known])

    def _start_empty(self, weights: type[Weights]) -> None:
        self.weights = weights(self.store, self.counted)
        self.limiter = Limiter(self.settings)
        self._plans: dict[SampleRequest, Plan] = {}
        self._full_from = self.store.head  # Once the head has passed this, it has had to make room.
        self.retune(self.settings)

    def _link_again(self, original: Self) -> None:
        """Windows keep their priorities. Any stream may have ended, so the last ones are padded as after a silence."""
        store, old = self.store, original.weights
        self.weights = weights = type(old)(store, self.counted)
        weights.max_priority, weights.notes = old.max_priority, old.notes
        relinking = Relinking(original.store, store)
        for slots, windows in relinking.run():
            weights.add(slots, np.full(len(slots), np.nan), windows)
        if self.settings.pads_windows:
            self.finish_windows(self.unfinished_windows(store.streams.names))
        store.streams.release(relinking.closed)
        self.restore_priorities(store.base + store.head, old.priorities_of(store.slots_of(store.head, store.end)))

    def _limiter_under(self, settings: Settings) -> Limiter:
        """A new ratio starts at 0, and so does one whose warm-up has to go on."""
        needed = settings.min_size or 1
        is_raised = needed > (self.settings.min_size or 1)
        lacks_rows = self.weights.candidates().rows < needed and not self.is_full
        if settings.samples_per_insert != self.settings.samples_per_insert or (is_raised and lacks_rows):
            return Limiter(settings)
        limiter = copy.copy(self.limiter)
        limiter.slack = settings.slack_in_force
        return limiter

    def _end_warm_up_if_due(self, appended: int, evicted: int) -> None:
        """Of the append that reaches `min_size`, or fills the buffer, the ratio counts the steps beyond that."""
        settings = self.settings
        surplus = self.weights.candidates().rows - (settings.min_size or 1)
        if surplus >= 0 or self.is_full:
            stride = settings.sequences.stride if settings.sequences else 1
            self.limiter.warm_up = self.limiter.appended - min(max(surplus, 0) * stride + evicted, appended)

    def _lack(self, selector: Selector, batch_size: int) -> str | None:
        candidates = selector.candidates()
        needed = min(self.settings.rows_needed_for(batch_size), selector.most_candidates)
        if candidates.rows < needed and self.is_full:
            # Not every row starts a window, and a full buffer will never hold many more that do.
            needed = min(needed, max(self.weights.candidates().rows, 1))
        if candidates.rows < needed:
            return self.settings.describe_lack(candidates.rows, needed)
        return None if candidates.mass else "every row has priority 0"


def _generator(settings: Settings) -> np.random.Generator:
    return np.random.default_rng(None if settings.seed is None else [settings.seed, *(settings.shard or ())])
