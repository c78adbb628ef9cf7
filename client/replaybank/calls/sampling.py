"""Drawing a batch from one server or from shards."""

import logging
import time
from typing import Any

import numpy as np

from ..net.retry import WAIT_SLICE, Call, Reply, checked_timeout
from ..process.forks import restart_in_children
from ..protocol.errors import InvalidRequest, Timeout
from .rows import BufferCalls, PriorityUpdate
from .steps import Steps, ask, ask_one, checked_count

logger = logging.getLogger("replaybank")

_POLL_SECONDS = 0.05
_REPORT_SECONDS = 0.5  # Older reports of the shards' masses are renewed before a draw.


def sample_call(calls: BufferCalls, batch_size: int, timeout: float | None, **options: Any) -> Call:
    """`options` are n_step, gamma and min_version."""
    message = {"batch_size": checked_count(batch_size, "batch_size")}
    if checked_count(options["n_step"], "n_step") == 1:
        del options["n_step"]
    message |= {name: value for name, value in options.items() if value is not None}
    return Call("POST", f"{calls.path}/sample", message, checked_timeout(timeout))


class Sampler:
    """Splits a batch at random by the shards' last reported shares q of the mass.

    A row's probability is then q times its probability on its shard, so weights match the real draw even while the
    reports lag.
    """

    def __init__(self, calls: BufferCalls) -> None:
        self._calls = calls
        self._reports: dict[int, Reply] = {}
        self._reported: tuple[float, Any] = (0.0, None)  # When, and for which min_version.
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self._calls,)

    def _start_afresh(self) -> None:
        self._rng = np.random.default_rng(self._calls.summary["seed"]) if self._calls.shards > 1 else None

    def sample(self, call: Call, update: PriorityUpdate | None = None) -> Steps[Reply]:
        if self._rng is None:
            call = Call("POST", call.path, {**call.message, "update": update}, call.wait) if update else call
            return (yield from ask_one(0, call))
        started = logged = time.monotonic()
        updates = self._calls.split_update(update) if update else {}
        while True:
            shares, obstacle = self._shares(call.message)
            counts = self._rng.multinomial(call.message["batch_size"], shares) if shares.any() else shares
            replies = yield from self._ask_shards(call, counts, updates)
            drawn = [shard for shard, count in enumerate(counts) if count]
            # If a shard is down or has been emptied, the whole batch is drawn again by the new shares.
            if drawn and all("ids" in replies.get(shard, ()) for shard in drawn):
                return _joined(replies, shares, drawn, self._rng)
            updates, now = {}, time.monotonic()
            if obstacle := self._shares(call.message)[1]:
                story = f"sample has waited {now - started:.3g} s on buffer '{self._calls.name}': {obstacle}"
                if now - started >= (call.wait or 0):
                    raise Timeout(story)
                if now - logged >= WAIT_SLICE:
                    logged = now
                    logger.warning("%s", story)
                yield _POLL_SECONDS

    def _shares(self, message: Reply) -> tuple[Any, str | None]:
        """The shards' shares of the mass; or zeros, and why nothing can be drawn."""
        masses, reports = np.zeros(self._calls.shards), self._reports
        if time.monotonic() > self._reported[0] + _REPORT_SECONDS or self._reported[1] != message.get("min_version"):
            return masses, None
        drawable = sum(report["drawable"] for report in reports.values())
        needed = self._calls.summary["min_size"] or message["batch_size"]
        # Once a shard is full, writers that are pinned to it add nothing to the total.
        if drawable < needed and not any(report["full"] for report in reports.values()):
            return masses, f"it has {drawable} of {needed} rows"
        masses[list(reports)] = [report["mass"] for report in reports.values()]
        return (masses / masses.sum(), None) if masses.any() else (masses, "no row can be drawn")

    def _ask_shards(self, call: Call, counts: Any, updates: dict[int, PriorityUpdate]) -> Steps[dict[int, Reply]]:
        largest = max((report["max_priority"] for report in self._reports.values()), default=1.0)
        requests = {}
        for shard, count in enumerate(counts):
            share = {"count": int(count), "max_priority": largest}
            message = {**call.message, "share": share, "update": updates.get(shard)}
            requests[shard] = Call("POST", call.path, message, optional=True)
        replies = yield from ask(requests)
        self._reports = {shard: reply["report"] for shard, reply in replies.items()}
        self._reported = time.monotonic(), call.message.get("min_version")
        return replies


def _joined(replies: dict[int, Reply], shares: Any, drawn: list[int], rng: np.random.Generator) -> Reply:
    parts = [replies[shard] | {"probabilities": replies[shard]["probabilities"] * shares[shard]} for shard in drawn]
    least = min(
        shares[shard] * report["least_mass"] / report["mass"]
        for shard, reply in replies.items()
        if shares[shard] and (report := reply["report"])["mass"]
    )
    places = rng.permutation(sum(len(part["ids"]) for part in parts))
    return {"parts": parts, "places": places, "least_probability": least}


def checked_prefetch(calls: BufferCalls, prefetch: int | None) -> int:
    if calls.kind != "queue":
        return 2 if prefetch is None else checked_count(prefetch, "prefetch", least=0)
    if prefetch:
        raise InvalidRequest("a queue has no prefetch: it would take rows that the learner may never see")
    return 0
