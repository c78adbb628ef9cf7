"""How long requests took, and how many were refused. Plain counts, because every request pays for them."""

from bisect import bisect_left
from collections import Counter, defaultdict

BOUNDS = (50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0, 60.0)


class Latency:
    """`counts` has one entry for each of BOUNDS, and a last for anything slower."""

    __slots__ = ("counts", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


class Timings:
    """By the name of the route's handler, and never by anything that a caller wrote."""

    def __init__(self) -> None:
        self.latencies: defaultdict[str, Latency] = defaultdict(Latency)
        self.refusals: Counter[tuple[str, str]] = Counter()  # By route and error.
