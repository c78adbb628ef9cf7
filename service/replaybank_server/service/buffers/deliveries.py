"""Batches that were sent and may never reach their learner, so that they can be taken back."""

from collections import OrderedDict
from typing import NamedTuple

from replaybank.protocol.errors import Conflict
from replaybank.protocol.limits import MAX_READERS

_MOST_IN_FLIGHT = 256


class Turn(NamedTuple):
    """Whose request it is, its number, and how many earlier ones are still on their way. Learner 0 is anybody."""

    learner: int = 0
    sequence: int = 0
    in_flight: int = 0


class Deliveries:
    """Remembers the latest learners. A closed one stays known, because its last request may arrive after its close."""

    def __init__(self) -> None:
        self._sent: OrderedDict[int, dict[int, int]] = OrderedDict()  # By learner, each batch's rows by its number.
        self._closed: OrderedDict[int, None] = OrderedDict()

    def require_open(self, learner: int) -> None:
        if learner in self._closed:
            raise Conflict("this reader was closed: take a new number")

    def note_sent(self, turn: Turn, rows: int) -> None:
        learner, sequence, in_flight = turn
        sent = self._sent.get(learner)
        if sent is None:
            sent = self._sent[learner] = {}
            if len(self._sent) > MAX_READERS:
                self._sent.popitem(last=False)
        self._sent.move_to_end(learner)
        sent[sequence] = rows
        sent.pop(sequence - in_flight - 1, None)  # That one has arrived.
        if len(sent) > _MOST_IN_FLIGHT:
            del sent[min(sent)]

    def take_back(self, turn: Turn) -> int:
        """The rows of an earlier answer to this same request, which must have been lost."""
        sent = self._sent.get(turn.learner)
        return sent.pop(turn.sequence, 0) if sent else 0

    def close(self, learner: int, received: int) -> int:
        """The rows that were sent after batch number `received`."""
        self._closed[learner] = None
        if len(self._closed) > MAX_READERS:
            self._closed.popitem(last=False)
        return sum(rows for number, rows in self._sent.pop(learner, {}).items() if number > received)

    def forget_batches(self) -> None:
        self._sent.clear()
