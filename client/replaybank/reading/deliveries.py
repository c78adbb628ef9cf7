"""A learner numbers its requests, so that the server can take back a batch that the learner never got or finished.

A queue hands such a batch to the next reader, and a replay ratio does not count it.
"""

import logging
import threading
from contextlib import suppress

from ..calls.rows import BufferCalls, Sender, Senders
from ..calls.sampling import Sampler
from ..calls.steps import Steps, ask_one
from ..net.driver import GOODBYE_SECONDS
from ..net.retry import Call, Reply
from ..net.transport import Exchange, Transport
from ..protocol.errors import ReplayError, Unavailable
from ..protocol.limits import LEASE_SECONDS

logger = logging.getLogger("replaybank")

_readers = Senders()


def numbered(call: Call, reader: Sender, ahead: int = 0) -> Call:
    """`reader.sequence` counts the batches that have arrived, and `ahead` those that were asked for since."""
    turn = {"reader": reader.id, "sequence": reader.sequence + ahead + 1, "ahead": ahead}
    return Call("POST", call.path, call.message | turn, call.wait)


def acknowledgement(calls: BufferCalls, reader: Sender, sequence: int) -> Call:
    return Call("POST", f"{calls.path}/acknowledge", {"reader": reader.id, "sequence": sequence})


def give_back(transport: Transport, calls: BufferCalls, reader: Sender, kept: int) -> None:
    """Gives up the batches after number `kept`, and renews the reader. Takes a moment at most, and raises no error."""
    if calls.shards > 1:  # They have neither queues nor a ratio.
        return
    call, is_settled = acknowledgement(calls, reader, kept), False
    try:
        reader.renew()
        is_settled = _tell(transport, call, retry_seconds=0.0)
    finally:
        if not is_settled and calls.kind == "queue":
            _tell_in_the_background(transport, call)


class SingleSample:
    """One call of `sample`. Run its `steps`, and call `give_back` if anything at all is raised before it returns."""

    def __init__(self, transport: Transport, calls: BufferCalls) -> None:
        self._transport = transport
        self._calls = calls
        self._reader = _readers.take()
        self._kept = self._reader.sequence

    def steps(self, sampler: Sampler, call: Call) -> Steps[Reply]:
        reader = self._reader
        reply = yield from sampler.sample(numbered(call, reader))
        reader.sequence += 1
        if self._calls.shards == 1 and "probabilities" not in reply:  # A queue, whatever it was when we last looked.
            yield from self._acknowledge()
        return reply

    def finish(self) -> None:
        _readers.idle.append(self._reader)

    def may_have_drawn(self, error: BaseException) -> bool:
        return isinstance(error, Unavailable) or not isinstance(error, ReplayError)

    def give_back(self) -> None:
        give_back(self._transport, self._calls, self._reader, self._kept)

    def _acknowledge(self) -> Steps[None]:
        """Revocably, because the wait for the answer can be interrupted after the server has acted."""
        call = acknowledgement(self._calls, self._reader, self._reader.sequence)
        try:
            yield from ask_one(0, Call("POST", call.path, call.message | {"revocable": True}))
        except ReplayError as error:
            logger.warning("a batch from queue '%s' is not acknowledged yet: %s", self._calls.name, error)
            self._reader.renew()
            _tell_in_the_background(self._transport, call)


def _tell(transport: Transport, call: Call, retry_seconds: float) -> bool:
    """Whether the server has answered."""
    try:
        Exchange(transport, call, retry_seconds, GOODBYE_SECONDS).finish()
    except ReplayError as error:
        return not isinstance(error, Unavailable)
    return True


def _tell_in_the_background(transport: Transport, call: Call) -> None:
    """Until the lease has run out anyway."""
    thread = threading.Thread(
        target=_tell, args=(transport, call, LEASE_SECONDS), name="replaybank-reader", daemon=True
    )
    with suppress(RuntimeError):  # The program is ending.
        thread.start()
