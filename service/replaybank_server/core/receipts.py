"""Recognising a repeated request. Appends, clears, creations, deletions, renamings and publishes all go by this."""

import itertools
import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.limits import MAX_WRITERS
from replaybank.protocol.rows.stream_keys import named_key

_KEEP_SECONDS = 86_400.0


class RequestId(NamedTuple):
    """A sender's requests come one at a time, under rising numbers. Sender 0 never repeats one."""

    sender: int = 0
    sequence: int = 0

    @classmethod
    def of_nonce(cls, nonce: str | None, call: str, name: str) -> "RequestId":
        return cls(named_key(f"{call} {name} {nonce}"), 1) if nonce else cls()


class Receipt(NamedTuple):
    sequence: int
    result: tuple[int, int]  # An append's first row and count, or a version.
    time: float


class Receipts:
    """The result of each sender's latest request. A buffer saves its own table, and the catalog has one for names."""

    def __init__(self, size: int = MAX_WRITERS, crowded_seconds: float = 600.0) -> None:
        """In a full table, a sender that has been silent for `crowded_seconds` makes room."""
        self.latest: OrderedDict[int, Receipt] = OrderedDict()
        self._size, self._crowded_seconds = size, crowded_seconds

    def new_rows(self, request: RequestId, rows: int, counts_rows: bool = False) -> int:
        """How many of a request's last rows are new. With `counts_rows`, its number counts its sender's rows."""
        last = self.latest.get(request.sender)
        if last is None:
            if request.sender and len(self.latest) >= self._size and self._oldest_age() < self._crowded_seconds:
                raise OutOfSpace(
                    f"over the limit of {self._size:,} writers in {self._crowded_seconds:.0f} s: reuse them"
                )
            return rows
        if counts_rows:
            return min(max(request.sequence - last.sequence, 0), rows)
        if request.sequence < last.sequence:
            raise Conflict(f"sequence {request.sequence} comes after {last.sequence} from the same writer")
        return rows if request.sequence > last.sequence else 0

    def find(self, request: RequestId) -> Receipt | None:
        """None if the request is new."""
        return None if self.new_rows(request, 1) else self.latest[request.sender]

    def record(self, request: RequestId, result: tuple[int, int] = (0, 0)) -> None:
        if request.sender:
            self.latest[request.sender] = Receipt(request.sequence, result, time.monotonic())
            self.latest.move_to_end(request.sender)
            if len(self.latest) > self._size:
                self.latest.popitem(last=False)

    def expire(self) -> None:
        while self.latest and self._oldest_age() > _KEEP_SECONDS:
            self.latest.popitem(last=False)

    def state(self) -> Array:
        lines = ((sender, sequence, *result) for sender, (sequence, result, _) in self.latest.items())
        return np.fromiter(itertools.chain.from_iterable(lines), np.int64).reshape(-1, 4)

    def restore(self, state: Array) -> None:
        """The time for which the server was down does not age them: their senders may be waiting for it."""
        now = time.monotonic()
        self.latest = OrderedDict((line[0], Receipt(line[1], (line[2], line[3]), now)) for line in state.tolist())

    def _oldest_age(self) -> float:
        return time.monotonic() - next(iter(self.latest.values())).time
