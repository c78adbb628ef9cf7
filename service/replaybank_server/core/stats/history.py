"""A buffer's recent past: its rates, its episodes' returns and the ages of the rows drawn. None of it is saved."""

import itertools
import time
from collections import deque
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array

from ..buffer import Buffer
from .returns import Returns

_RATE_SECONDS = 5
_TRAFFIC_SECONDS = 120
_BATCHES = 32
_IDS_PER_BATCH = 256


class History:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._counters: deque[tuple[float, dict[str, int]]] = deque(maxlen=_RATE_SECONDS)
        self._traffic: deque[tuple[float, int, int]] = deque(maxlen=_TRAFFIC_SECONDS + 1)
        self._batches: deque[tuple[int, Array]] = deque(maxlen=_BATCHES)
        self.forget_rows()
        self.note()

    def forget_rows(self) -> None:
        """Call when the buffer is cleared."""
        self.returns = Returns(time.monotonic())
        self._batches.clear()

    def note(self) -> None:
        """Call once a second."""
        now, counters, store = time.monotonic(), self._buffer.counters, self._buffer.table and self._buffer.table.store
        self._counters.append((now, counters))
        self._traffic.append((now, counters["appended"], counters["sampled"] - counters["unused"]))
        if store and store.blueprint.reward and (new := store.streams.episode_count - self.returns.episodes):
            self.returns.add(now, new, store.streams.recent_episodes["reward"][:new].tolist())

    def note_batch(self, ids: Array, end: int) -> None:
        """`end` is the number of the next row. Every sample pays for this, so the arithmetic is left to `ages`."""
        if len(ids) > _IDS_PER_BATCH:
            ids = ids[:: len(ids) // _IDS_PER_BATCH + 1].copy()
        self._batches.append((end, ids))

    def ages(self) -> Array:
        """For rows of the latest batches, how many newer rows had been appended when each was drawn."""
        ages = [self._buffer.base + end - 1 - ids for end, ids in self._batches]
        return np.concatenate(ages) if ages else np.empty(0, np.int64)

    def rates(self) -> dict[str, float]:
        """Each counter's growth per second."""
        since, earlier = self._counters[0]
        seconds = max(time.monotonic() - since, 1e-3)
        return {name: (count - earlier[name]) / seconds for name, count in self._buffer.counters.items()}

    def traffic(self) -> list[dict[str, Any]]:
        """The append and sample rates of each recent second, oldest first."""
        now = time.monotonic()
        return [
            {"ago": now - stop, "appended": (appended - a) / (stop - start), "sampled": (sampled - s) / (stop - start)}
            for (start, a, s), (stop, appended, sampled) in itertools.pairwise(self._traffic)
            if stop > start
        ]
