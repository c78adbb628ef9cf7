"""A learner numbers its requests, so that the server can take back a batch that the learner never got or finished.

A queue hands such a batch to the next reader, and a replay ratio does not count it.
"""

import logging
import threading
from contextlib import suppress
from typing import Any

from ..calls.call import Call, Steps
from ..calls.rows import BufferCalls
from ..calls.senders import Sender, Senders
from ..net.driver import GOODBYE_SECONDS
from ..net.transport import Exchange, Transport
from ..process.forks import restart_in_children
from ..protocol.errors import Damaged, ReplayError, Unavailable
from ..protocol.limits import LEASE_SECONDS, MAX_READERS
from ..protocol.messages import Acknowledge, PriorityUpdate
from ..protocol.rows.replies import Decoded

logger = logging.getLogger("replaybank")


class _Unanswered:
    """The closes that have not reached their servers. They also ride on samples, so that a queue stays in order."""

    def __init__(self) -> None:
        self._start_afresh()
        restart_in_children(self)

    def _start_afresh(self) -> None:
        self.by_path: dict[str, dict[int, int]] = {}


_learners = Senders()
_unanswered = _Unanswered()


def numbered(call: Call, learner: Sender, in_flight: int = 0, update: PriorityUpdate | None = None) -> Call:
    """`learner.sequence` counts the batches that have arrived, and `in_flight` those that were asked for since."""
    turn: dict[str, Any] = {
        "reader": learner.id,
        "sequence": learner.sequence + in_flight + 1,
        "in_flight": in_flight,
        "update": update,
    }
    if closes := _unanswered.by_path.get(call.path):
        turn["closes"] = list(closes.items())[:MAX_READERS]
    return Call("POST", call.path, {**call.message, **turn}, call.wait)


def acknowledgement(calls: BufferCalls, learner: Sender, sequence: int, *, revocable: bool = False) -> Call:
    return Call(
        "POST", f"{calls.path}/acknowledge", Acknowledge(reader=learner.id, sequence=sequence, revocable=revocable)
    )


def give_back(transport: Transport, calls: BufferCalls, learner: Sender, kept: int) -> None:
    """Gives up the batches after number `kept`, and renews the learner. Takes a moment at most, and never raises."""
    if calls.shards > 1:  # They have neither queues nor a ratio.
        return
    call, is_settled = acknowledgement(calls, learner, kept), False
    try:
        learner.renew()
        is_settled = _tell(transport, call, retry_seconds=0.0)
    finally:
        if not is_settled and calls.is_queue:
            _close_in_the_background(transport, calls, call)


class SingleSample:
    """One call of `sample`. Run its `steps`, and call `give_back` if anything at all is raised before it returns."""

    def __init__(self, transport: Transport, calls: BufferCalls) -> None:
        self._transport = transport
        self._calls = calls
        self._learner = _learners.take()
        self._kept = self._learner.sequence

    def steps(self, call: Call) -> Steps[Decoded]:
        learner = self._learner
        rows = yield from self._calls.sample(numbered(call, learner))
        learner.sequence += 1
        self._calls.note_drawn(rows)
        if rows.reply.get("leased"):  # A queue, whatever it was when we last looked.
            yield from self._acknowledge()
        return rows

    def finish(self) -> None:
        _learners.idle.append(self._learner)

    def may_have_drawn(self, error: BaseException) -> bool:
        return isinstance(error, Unavailable | Damaged) or not isinstance(error, ReplayError)

    def give_back(self) -> None:
        give_back(self._transport, self._calls, self._learner, self._kept)

    def _acknowledge(self) -> Steps[None]:
        """Revocably, because the wait for the answer can be interrupted after the server has acted."""
        call = acknowledgement(self._calls, self._learner, self._learner.sequence)
        try:
            yield acknowledgement(self._calls, self._learner, self._learner.sequence, revocable=True)
        except ReplayError as error:
            logger.warning("a batch from queue '%s' is not acknowledged yet: %s", self._calls.name, error)
            self._learner.renew()
            _close_in_the_background(self._transport, self._calls, call)


def _tell(transport: Transport, call: Call, retry_seconds: float) -> bool:
    """Whether the server has answered."""
    try:
        Exchange(transport, call, retry_seconds, GOODBYE_SECONDS).finish()
    except ReplayError as error:
        return not isinstance(error, Unavailable)
    return True


def _close_in_the_background(transport: Transport, calls: BufferCalls, call: Call) -> None:
    """Until the lease has run out anyway."""
    closes, learner = _unanswered.by_path.setdefault(f"{calls.path}/sample", {}), call.message["reader"]
    closes[learner] = call.message["sequence"]

    def close() -> None:
        _tell(transport, call, LEASE_SECONDS)
        closes.pop(learner, None)  # After an interruption, a second thread may be closing the same learner.

    with suppress(RuntimeError):  # The program is ending.
        threading.Thread(target=close, name="replaybank-reader", daemon=True).start()
