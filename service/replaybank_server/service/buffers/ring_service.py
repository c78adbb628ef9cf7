"""A replay buffer as a service: draws, priorities, write-backs, and windows whose streams have ended."""

from collections import deque
from contextlib import suppress
from typing import Any, cast

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Damaged, InvalidRequest, OutOfSpace
from replaybank.protocol.messages import Applied, Rows, ShardReport, Share
from replaybank.protocol.rows.chunk import Chunk

from ...core.admission import check_write_back
from ...core.budget import Quota
from ...core.selectors.selector import Candidates
from ...core.stats.episodes import corrected_returns, rewards_of
from ...core.stats.histograms import priority_histogram
from ...core.storage.store import Store
from ...core.tables.ring import RingTable
from ...core.tables.table import SampleRequest
from ...persistence.maintenance import Maintenance
from ..disk_tasks import DiskTasks
from ..waiters import Caller
from .buffer_service import BufferService
from .deliveries import Turn
from .update_order import UpdateOrder

# A stream that is silent for this long may have lost its actor, so its last windows are drawn as they are.
SILENT_SECONDS = 30


class RingService(BufferService):
    def __init__(self, maintenance: Maintenance, quota: Quota, disk_tasks: DiskTasks) -> None:
        super().__init__(maintenance, quota, disk_tasks)
        self._update_order = UpdateOrder()
        self._recent_ends = deque([0], maxlen=SILENT_SECONDS + 1)  # The table's end, at each of the last ticks.
        self._silent_before = 0  # Streams whose newest row lies before this one have been dealt with.

    @property
    def table(self) -> RingTable | None:
        return cast("RingTable | None", self.buffer.table)

    async def sample(self, request: SampleRequest, caller: Caller, turn: Turn) -> Rows:
        if (lost := self._deliveries.take_back(turn)) and self.table:
            self.table.take_back(lost)
        if self._why_not_sample(request, turn):
            await self._wait_to_sample(request, turn, caller)
        rows = self._draw(request, request.batch_size, caller)
        if turn.learner:
            self._deliveries.note_sent(turn, request.batch_size)
        self.waiters.wake()
        if rows["blocks"]:
            await self._load_drawn(rows, caller, turn)
        return rows

    def close_learner(self, learner: int, sequence: int) -> None:
        if (unused := self._deliveries.close(learner, sequence)) and self.table:
            self.table.take_back(unused)
        self.waiters.wake()

    async def sample_share(self, request: SampleRequest, share: Share, caller: Caller) -> ShardReport:
        """It never waits: whether the shards together have enough is for the client."""
        table, generation = self.table, self.buffer.generation
        RingTable.check_options(self.buffer.settings, request)
        found, is_full = Candidates(0, 0.0, 0.0), False
        if table:
            selector = table.plan(request).selector
            found = selector.candidates()
            is_full = table.is_full if selector is table.weights else found.rows >= selector.most_candidates
        if table and share["generation"] == generation:
            table.raise_max_priority(share["max_priority"])
        count = min(share["count"], request.batch_size) if found.mass else 0
        report: ShardReport = {
            "generation": generation,
            "mass": found.mass,
            "least_mass": found.least_mass,
            "drawable": found.rows,
            "full": is_full,
            "max_priority": table.max_priority if table else 1.0,
            "rows": self._draw(request, count, caller) if count else None,
        }
        if report["rows"]:
            await self._load_drawn(report["rows"], caller, Turn())
        return report

    def update_priorities(
        self, ids: Array, priorities: Array, order: tuple[int, int] | None, before: SampleRequest | None = None
    ) -> Applied:
        table = self.table
        if not self.buffer.settings.has_priorities:
            return super().update_priorities(ids, priorities, order)
        if table is None:
            return {"applied": 0, "stale": len(ids)}
        if before:
            table.plan(before)
        if order:
            current = self._update_order.current(*order, ids)
            ids, priorities = ids[current], priorities[current]
        applied = table.weights.update(ids, priorities)
        table.counted["updated"] += applied
        table.counted["stale"] += len(ids) - applied
        self.waiters.wake()
        return {"applied": applied, "stale": len(ids) - applied}

    async def overwrite(self, ids: Array, chunk: Chunk, caller: Caller) -> Applied:
        await self.waiters.until_clear("update", None, self._why_not_write, caller)
        if (table := self.table) is None:
            raise InvalidRequest(f"buffer '{self.buffer.name}' has no rows yet, so there are none to update")
        store, live = table.store, table.store.holds(ids)
        check_write_back(store, ids, chunk)
        if chunk.blocks:
            self.quota.check_blocks(table, chunk)
        applied = int(np.count_nonzero(live))
        stale = len(ids) - applied
        counted = {"overwritten": table.counted["overwritten"] + applied, "stale": table.counted["stale"] + stale}
        if applied:
            if chunk.blocks:
                ids, chunk = ids[live], self.journal.write_blocks(store, chunk.select(live))
                live = live[live]
            # Recovery applies appends first, so an id that names no row yet must not reach the log.
            self.journal.write_overwrite(np.where(live, ids, -1), chunk, counted)
            if store.blueprint.reward in chunk.schema.fields and len(store.streams):
                self._overwrite_rewards(store, ids, chunk)
            else:
                store.overwrite(ids, chunk)
        table.restore_counted(counted)
        self.settle()
        return {"applied": applied, "stale": stale}

    def end_streams(self, names: Array) -> None:
        if self.table and self.buffer.settings.pads_windows and len(ids := self.table.unfinished_windows(names)):
            self.journal.write_finished_windows(ids)
            self.table.finish_windows(ids)
            self.waiters.wake()

    def priority_histogram(self) -> dict[str, Any] | None:
        return priority_histogram(self.table) if self.table and self.buffer.settings.has_priorities else None

    def tick(self) -> None:
        super().tick()
        if self.table and self.buffer.settings.pads_windows:
            self._end_silent_streams(self.table.store)

    def _why_not_sample(self, request: SampleRequest, turn: Turn) -> str | None:
        self._deliveries.require_open(turn.learner)
        if table := self.table:
            return table.why_too_few(request) or table.limiter.why_not_sample()
        return self._why_not_sample_yet(request)

    def _draw(self, request: SampleRequest, count: int, caller: Caller) -> Rows:
        table = self.table
        assert table is not None
        caller.check_room_for(count * self.buffer.settings.window_length, table.store.schema)
        rows = table.draw(request, count)
        rows["generation"] = self.buffer.generation
        self.history.note_batch(rows["per_row"]["ids"], table.store.end)
        return rows

    async def _load_drawn(self, rows: Rows, caller: Caller, turn: Turn) -> None:
        try:
            await self._load_blocks(rows, caller)
        except Damaged:
            lost = self._deliveries.take_back(turn) if turn.learner else len(rows["per_row"]["ids"])
            if self.table and rows["generation"] == self.buffer.generation:
                self.table.take_back(lost)
            raise

    def _end_silent_streams(self, store: Store) -> None:
        self._recent_ends.append(store.end)
        silent_before = self._recent_ends[0]
        if silent_before > self._silent_before:
            with suppress(OutOfSpace):  # The next tick tries again.
                self.end_streams(store.streams.last_seen(self._silent_before, silent_before))
                self._silent_before = silent_before

    def _overwrite_rewards(self, store: Store, ids: Array, chunk: Chunk) -> None:
        numbers = np.unique(ids[store.holds(ids)]) - store.base
        old_rewards = rewards_of(store, numbers % store.slots)
        store.overwrite(ids, chunk)
        lasts, returns = corrected_returns(store, numbers, old_rewards)
        if len(lasts):
            store.streams.set_returns(lasts, returns)
            with suppress(OutOfSpace):  # The rows are safe, and the next segment starts with the statistics.
                self.journal.write_returns(lasts, returns)
