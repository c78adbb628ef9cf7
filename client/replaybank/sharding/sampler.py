"""Drawing a batch from shards."""

import logging
import time
from typing import Any

import numpy as np

from ..calls.call import Call, Steps, ask
from ..calls.generations import changes_of
from ..net.retry import WAIT_SLICE
from ..process.forks import restart_in_children
from ..protocol.arrays import Array
from ..protocol.errors import Timeout
from ..protocol.messages import Info, PriorityUpdate, SampleOptions, ShardReport
from ..protocol.rows.replies import Decoded, decode_rows
from .rounds import together
from .routing import join_rows, split_update

logger = logging.getLogger("replaybank")

_POLL_SECONDS = 0.05
_REPORT_SECONDS = 0.5  # Older reports of the shards' masses are renewed before a draw.


class Sampler:
    """Splits a batch at random by the shards' last reported shares q of the mass.

    A row's probability is then q times its probability on its shard, so weights match the real draw even while the
    reports lag.
    """

    def __init__(self, name: str, shards: int, seed: int | None) -> None:
        self._name, self._changes = name, changes_of(name)
        self._shards = shards
        self._seed = seed
        self._reports: dict[int, ShardReport] = {}
        self._reported: tuple[float, Any] = (0.0, None)  # When, and for which options.
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self._name, self._shards, self._seed)

    def _start_afresh(self) -> None:
        self._rng, self._changes_seen = np.random.default_rng(self._seed), self._changes.count

    def sample(self, call: Call, summary: Info) -> Steps[Decoded]:
        if self._changes_seen != self._changes.count:  # So that the splits after a snapshot and its restore agree.
            self._start_afresh()
            self._reported = 0.0, None
        started = logged = time.monotonic()
        size, options = call.message["batch_size"], list(map(call.message.get, SampleOptions.__annotations__))
        updates = split_update(update, self._shards) if (update := call.message.get("update")) else {}
        while True:
            shares = self._shares(summary["min_size"] or size, options)[0]
            counts = self._rng.multinomial(size, shares) if shares.any() else shares
            reports = yield from self._ask_shards(call, counts, updates)
            self._reports = {shard: {**report, "rows": None} for shard, report in reports.items()}
            self._reported = time.monotonic(), options
            drawn = np.flatnonzero(counts).tolist()
            # If a shard is down or has been emptied, the whole batch is drawn again by the new shares.
            if drawn and all(shard in reports and reports[shard]["rows"] for shard in drawn):
                return self._join(reports, shares, size)
            updates, now = {}, time.monotonic()
            if obstacle := self._shares(summary["min_size"] or size, options)[1]:
                story = f"sample has waited {now - started:.3g} s on buffer '{summary['name']}': {obstacle}"
                if now - started >= (call.wait or 0):
                    raise Timeout(story)
                if now - logged >= WAIT_SLICE:
                    logged = now
                    logger.warning("%s", story)
                yield _POLL_SECONDS

    def _shares(self, needed: int, options: list[Any]) -> tuple[Array, str | None]:
        """The shards' shares of the mass; or zeros, and why nothing can be drawn."""
        masses, reports = np.zeros(self._shards), self._reports
        if time.monotonic() > self._reported[0] + _REPORT_SECONDS or self._reported[1] != options:
            return masses, None
        drawable = sum(report["drawable"] for report in reports.values())
        # Once a shard is full, writers that are pinned to it add nothing to the total.
        if drawable < needed and not any(report["full"] for report in reports.values()):
            return masses, f"it has {drawable} of {needed} rows"
        masses[list(reports)] = [report["mass"] for report in reports.values()]
        return (masses / masses.sum(), None) if masses.any() else (masses, "no row can be drawn")

    def _ask_shards(
        self, call: Call, counts: Array, updates: dict[int, PriorityUpdate]
    ) -> Steps[dict[int, ShardReport]]:
        """The shards share their default priority, but not from one generation to the next."""
        known, path, steps = self._reports, call.path.removesuffix("sample") + "share", {}
        largest = max((report["max_priority"] for report in known.values()), default=1.0)
        for shard, count in enumerate(counts):
            generation = known[shard]["generation"] if shard in known else None
            share = {
                "count": int(count),
                "max_priority": largest,
                "generation": generation,
                "update": updates.get(shard),
            }
            steps[shard] = ask(Call("POST", path, {**call.message, **share}))
        return together(steps, optional=True)

    def _join(self, reports: dict[int, ShardReport], shares: Array, size: int) -> Decoded:
        parts = {shard: decode_rows(rows) for shard, report in reports.items() if (rows := report["rows"])}
        for shard, part in parts.items():
            part.per_row["probabilities"] *= shares[shard]
        joined = join_rows(list(parts.values()), self._rng.permutation(size))
        joined.reply["generation"] = sum(report["generation"] for report in reports.values())
        joined.reply["least_probability"] = min(
            shares[shard] * report["least_mass"] / report["mass"]
            for shard, report in reports.items()
            if shares[shard] and report["mass"]
        )
        return joined
