"""What each writer was last told, so that a repeated append stores nothing twice."""

import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import Conflict, OutOfSpace
from replaybank.protocol.limits import MAX_WRITERS

# When the table is full, a writer that has been silent for this long makes room.
_FORGET_SECONDS = 600.0


class Receipt(NamedTuple):
    sequence: int
    first: int
    rows: int
    time: int


class Receipts:
    def __init__(self) -> None:
        self._last: OrderedDict[int, Receipt] = OrderedDict()

    def find(self, writer: int, sequence: int) -> Receipt | None:
        """The receipt if this request was stored before. None if it is new and can be recorded."""
        last = self._last.get(writer)
        if last is None:
            if (
                writer
                and len(self._last) >= MAX_WRITERS
                and next(iter(self._last.values())).time > time.time() - _FORGET_SECONDS
            ):
                raise OutOfSpace(
                    f"over the limit of {MAX_WRITERS:,} writers in {_FORGET_SECONDS:.0f} s: keep using one client"
                )
            return None
        if sequence < last.sequence:
            raise Conflict(f"sequence {sequence} comes after {last.sequence} from the same writer")
        return last if sequence == last.sequence else None

    def last(self, writer: int) -> Receipt:
        return self._last[writer]

    def new_rows(self, writer: int, rows_so_far: int, rows: int) -> int:
        """How many of an append's last rows are new, where its sequence number counts the writer's rows."""
        last = self._last.get(writer)
        if last is None:
            self.find(writer, rows_so_far)  # Refuses one writer too many.
            return rows
        return min(max(rows_so_far - last.sequence, 0), rows)

    def record(self, writer: int, sequence: int, first: int, rows: int) -> None:
        if not writer:
            return
        self._last[writer] = Receipt(sequence, first, rows, int(time.time()))
        self._last.move_to_end(writer)
        if len(self._last) > MAX_WRITERS:
            self._last.popitem(last=False)

    def state(self) -> Array:
        return np.array([(writer, *receipt) for writer, receipt in self._last.items()], np.int64)

    def restore(self, state: Array) -> None:
        self._last = OrderedDict((writer, Receipt(*receipt)) for writer, *receipt in state.tolist())
