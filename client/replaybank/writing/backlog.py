"""A writer's unsent rows, cut into appends."""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest
from ..protocol.limits import format_size
from ..protocol.messages import Info
from ..protocol.rows.chunk import Chunk
from ..protocol.rows.packer import Packer

BACKLOG_BYTES = 2**25
_CHUNK_BYTES = 2**19
_MOST_CHUNK_BYTES = 2**22
_CHUNK_STEPS = 8


class PendingAppend(NamedTuple):
    """`rows_so_far` counts the writer's rows up to the chunk's last. By it the server stores none of them twice."""

    chunk: Chunk
    rows_so_far: int
    ended: Array | None  # The keys of the streams that stop after these rows.
    weight: int  # Its share of the backlog.


def _rows_per_chunk(settings: Info, rows_at_once: int) -> float:
    """A long backlog would hide a ratio or a full queue from the actor, who would go on with an old policy."""
    if settings["kind"] == "queue":
        capacity = settings["capacity"]
        if rows_at_once > capacity:
            raise InvalidRequest(f"a step of {rows_at_once} environments does not fit a queue of {capacity} rows")
        return max(min(capacity // 2, capacity - rows_at_once + 1), 1)
    if settings["samples_per_insert"]:
        return max(settings["slack"] // settings["samples_per_insert"], rows_at_once)
    return math.inf


class Backlog:
    """For one thread at a time. A Ctrl-C or a signal handler finds it whole at any point."""

    def __init__(self, settings: Info, rows_at_once: int, rows_so_far: int) -> None:
        self._max_body = settings["max_body"]
        self._chunk_bytes = 0
        self._chunk_rows = _rows_per_chunk(settings, rows_at_once)
        self._seal_bytes = 0.0  # Where either of the two is reached.
        self._packer: Packer | None = None
        self._has_blocks = False
        self.open: list[bytes | memoryview] = []
        self._open_bytes = 0
        self.opened_at = 0.0
        self.ended: Array | None = None
        self.sealed: deque[PendingAppend] = deque()
        self.sealed_bytes = 0
        self.rows_so_far = self._rows_before = rows_so_far  # Sealed under the writer's number.

    @property
    def has_unsealed(self) -> bool:
        return bool(self.open) or self.ended is not None

    def use(self, packer: Packer) -> None:
        """Sets the packer of the rows to come."""
        self.seal()
        self._packer, self._has_blocks = packer, bool(packer.schema.groups)
        # Each append repeats the frames that its first step shares with the step before.
        wanted = min(max(_CHUNK_BYTES, _CHUNK_STEPS * packer.schema.raw_bytes), _MOST_CHUNK_BYTES)
        self._chunk_bytes = min(wanted, self._max_body // 4)
        self._seal_bytes = min(self._chunk_bytes, self._chunk_rows * packer.schema.record.itemsize)

    def put(self, rows: bytes | memoryview) -> bool:
        """Takes packed rows. Returns whether they are an append's first, or its last."""
        before = self._open_bytes
        size = before + len(rows)
        is_full = self._has_blocks and self._fills_with_blocks(size)
        self._open_bytes, self.ended = size, None
        self.open.append(rows)
        return not before or size >= self._seal_bytes or is_full

    @property
    def is_full(self) -> bool:
        return self._open_bytes >= self._seal_bytes or (self._has_blocks and self._fills_with_blocks(self._open_bytes))

    def end_streams(self, keys: Array) -> None:
        """These stop after the rows so far. The next rows say so themselves, if any come before this is sealed."""
        if self.open or self.rows_so_far > self._rows_before:
            if not self.has_unsealed:
                self.opened_at = time.monotonic()
            self.ended = keys

    def drop_unused_blocks(self) -> None:
        """Those of a step that was packed, in whole or in part, and not put."""
        if self._has_blocks and self._packer:
            self._packer.keep_blocks_of(self._open_rows())

    def seal(self) -> None:
        if self.has_unsealed and self._packer:
            pending = self._open_append()
            # No call comes between these lines, so neither can a Ctrl-C or a signal handler.
            self.open, self._open_bytes, self.ended = [], 0, None
            self.sealed_bytes += pending.weight
            self.rows_so_far = pending.rows_so_far
            self.sealed.append(pending)
            self._packer.clear()

    def drop_oldest(self) -> None:
        self.sealed_bytes -= self.sealed[0].weight
        self.sealed.popleft()

    def pending_appends(self) -> list[PendingAppend]:
        """All rows, sealed or not. Changes nothing."""
        return [*self.sealed, self._open_append()] if self.has_unsealed else list(self.sealed)

    def _fills_with_blocks(self, row_bytes: int) -> bool:
        """A step that is too large to send is refused here, or it would take its append's other rows with it."""
        assert self._packer is not None
        size = row_bytes + self._packer.block_bytes
        if size > self._max_body * 0.95:
            raise InvalidRequest(f"a step of {format_size(size)} is too large for the server's --max-body")
        return size >= self._chunk_bytes

    def _open_rows(self) -> Array:
        assert self._packer is not None
        return np.frombuffer(b"".join(self.open), np.uint8).reshape(-1, self._packer.schema.record.itemsize)

    def _open_append(self) -> PendingAppend:
        assert self._packer is not None
        chunk = self._packer.chunk(self._open_rows())
        # Where the server paces its writers, two appends fill the backlog.
        weight = max(chunk.nbytes, math.ceil(BACKLOG_BYTES * len(chunk) / (2 * self._chunk_rows)), 1)
        return PendingAppend(chunk, self.rows_so_far + len(chunk), self.ended, weight)
