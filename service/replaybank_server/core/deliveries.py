"""Batches that were sent and may never reach their learner, so that they can be taken back."""

from collections import OrderedDict
from typing import NamedTuple

from replaybank.protocol.errors import Conflict
from replaybank.protocol.limits import MAX_READERS

_MOST_IN_FLIGHT = 256


class Turn(NamedTuple):
    """Whose request it is, its number, and how many earlier ones are still on their way. Reader 0 is anybody."""

    reader: int = 0
    sequence: int = 0
    ahead: int = 0


class Readers:
    """Remembers the latest readers. A closed one stays known, because its last request may arrive after its close."""

    def __init__(self) -> None:
        self._sent: OrderedDict[int, dict[int, int]] = OrderedDict()  # By reader, each batch's rows by its number.
        self._closed: OrderedDict[int, None] = OrderedDict()

    def require_open(self, reader: int) -> None:
        if reader in self._closed:
            raise Conflict("this reader was closed: take a new number")

    def note_sent(self, turn: Turn, rows: int) -> None:
        reader, sequence, ahead = turn
        sent = self._sent.get(reader)
        if sent is None:
            sent = self._sent[reader] = {}
            if len(self._sent) > MAX_READERS:
                self._sent.popitem(last=False)
        self._sent.move_to_end(reader)
        sent[sequence] = rows
        sent.pop(sequence - ahead - 1, None)  # That one has arrived.
        if len(sent) > _MOST_IN_FLIGHT:
            del sent[min(sent)]

    def take_back(self, turn: Turn) -> int:
        """The rows of an earlier answer to this same request, which must have been lost."""
        sent = self._sent.get(turn.reader)
        return sent.pop(turn.sequence, 0) if sent else 0

    def close(self, reader: int, received: int) -> int:
        """The rows that were sent after batch number `received`."""
        self._closed[reader] = None
        if len(self._closed) > MAX_READERS:
            self._closed.popitem(last=False)
        return sum(rows for number, rows in self._sent.pop(reader, {}).items() if number > received)

    def forget_batches(self) -> None:
        self._sent.clear()
