"""A buffer's recent past, for its rates."""

import time
from collections import deque

from .core.buffer import Buffer

_RATE_SECONDS = 5


class History:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._counters: deque[tuple[float, dict[str, int]]] = deque(maxlen=_RATE_SECONDS)
        self.note()

    def note(self) -> None:
        """Call once a second."""
        self._counters.append((time.monotonic(), dict(self._buffer.counters)))

    def rates(self) -> dict[str, float]:
        """Each counter's growth per second."""
        since, earlier = self._counters[0]
        seconds = max(time.monotonic() - since, 1e-3)
        return {name: (count - earlier[name]) / seconds for name, count in self._buffer.counters.items()}
