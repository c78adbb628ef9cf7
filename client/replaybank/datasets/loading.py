"""Sending a dataset's rows into a new buffer."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..calls.rows import BufferCalls
from ..net.driver import Driver
from ..protocol.arrays import Array
from ..protocol.errors import Conflict, InvalidRequest, ReplayError
from ..protocol.limits import format_size
from ..protocol.rows.packer import Packer
from .source import Part, Source

_ENVELOPE_BYTES = 1024


class Loader:
    def __init__(self, driver: Driver, calls: BufferCalls, source: Source) -> None:
        assert calls.schema is not None
        self._driver = driver
        self._calls = calls
        self._shards, self._one_shard = driver.shards, BufferCalls(calls.summary)
        self._is_export = source.shards > 0
        self._packer = Packer(calls.schema)
        self._chunk_bytes = calls.summary["max_body"] - len(calls.schema.encoded) - _ENVELOPE_BYTES
        self._max_priorities = dict.fromkeys(range(calls.shards), source.max_priority or 0.0)  # Until each is set.
        self._streams: list[set[int]] = [set() for _ in range(calls.shards)]

    def load(self, placed: Iterable[tuple[Part, Array]]) -> None:
        """Raises unless every row is kept."""
        for part, shards in placed:
            for shard in np.unique(shards).tolist():
                self._send(part if (shards == shard).all() else _select(part, np.flatnonzero(shards == shard)), shard)
        for shard, keys in enumerate(self._streams):
            if keys:  # No append continues them, so their last windows are whole.
                self._shards[shard].run(self._one_shard.end_streams(np.fromiter(keys, np.int64)))
        if self._info()["counters"]["evicted"]:
            raise self._lost_rows()

    def _send(self, part: Part, shard: int) -> None:
        calls, chunk = self._calls, self._packer.pack_chunk(part.values)
        if chunk.nbytes > self._chunk_bytes and len(chunk) > 1:
            count = min(chunk.nbytes // max(self._chunk_bytes, 1) + 1, len(chunk))
            for chosen in np.array_split(np.arange(len(chunk)), count):
                self._send(_select(part, chosen), shard)
            return
        # A queue at its max_bytes would keep the append waiting for a reader.
        max_bytes = calls.summary["max_bytes"]
        if calls.is_queue and max_bytes and self._info()["bytes"]["stored"] >= max_bytes:
            raise self._lost_rows()
        chunk.streams[:] = part.streams
        if calls.pads_windows:
            self._streams[shard].update(np.unique(part.streams).tolist())
        ids = self._shards[shard].run(self._one_shard.append_chunk(chunk, {"exported": self._is_export}, math.inf))
        # Not with the append, where a sequence buffer gives a priority to the window that the step completes.
        if calls.has_priorities and part.priorities is not None and (given := ~np.isnan(part.priorities)).any():
            if largest := self._max_priorities.pop(shard, 0.0):  # New rows get the largest priority ever seen.
                self._set_priorities(ids[given][:1], [largest])
            self._set_priorities(ids[given], part.priorities[given])

    def _set_priorities(self, ids: Array, priorities: Any) -> None:
        if self._driver.run(self._calls.send_priorities(self._calls.priority_update(ids, priorities))).stale:
            raise self._lost_rows()

    def _info(self) -> dict[str, Any]:
        return self._driver.run(self._driver.catalog.describe(self._calls.name, 0))

    def _lost_rows(self) -> ReplayError:
        if limit := self._calls.summary["max_bytes"]:
            return InvalidRequest(f"the dataset's rows do not fit a max_bytes of {format_size(limit)}: raise it")
        return Conflict("rows were lost during the import: another client changed the buffer, or a shard went down")


def _select(part: Part, chosen: Array) -> Part:
    values = {
        name: [value[row] for row in chosen.tolist()] if isinstance(value, list) else value[chosen]
        for name, value in part.values.items()
    }
    return Part(values, part.streams[chosen], None if part.priorities is None else part.priorities[chosen])
