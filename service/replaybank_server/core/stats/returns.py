"""Episode returns over a run of any length, in bounded memory."""

import math
from typing import Any, NamedTuple

_SPANS = 256


class _Span(NamedTuple):
    last: float  # When its latest episodes were noted.
    episodes: int
    mean: float
    least: float
    most: float

    def joined(self, later: "_Span") -> "_Span":
        episodes = self.episodes + later.episodes
        mean = self.mean * (self.episodes / episodes) + later.mean * (later.episodes / episodes)
        return _Span(later.last, episodes, mean, min(self.least, later.least), max(self.most, later.most))


class Returns:
    """Time is cut into equal spans, which double in length whenever they run out."""

    def __init__(self, start: float) -> None:
        self.episodes = 0
        self._start = start
        self._seconds = 1.0
        self._spans: dict[int, _Span] = {}

    def add(self, now: float, episodes: int, returns: list[float]) -> None:
        """`returns` stands for all `episodes` that ended since the last call, and may hold fewer."""
        self.episodes += episodes
        while now - self._start >= _SPANS * self._seconds:
            self._seconds *= 2
            spans, self._spans = self._spans, {}
            for span in spans.values():
                self._place(span)
        if finite := list(filter(math.isfinite, returns)):
            self._place(_Span(now, episodes, sum(finite) / len(finite), min(finite), max(finite)))

    def describe(self, now: float) -> list[dict[str, Any]]:
        """Oldest first."""
        return [
            {"ago": now - last, "episodes": episodes, "mean": mean, "min": least, "max": most}
            for last, episodes, mean, least, most in self._spans.values()
        ]

    def _place(self, span: _Span) -> None:
        index = int((span.last - self._start) / self._seconds)
        self._spans[index] = self._spans[index].joined(span) if index in self._spans else span
