"""How long requests took, and how many were refused. Plain counts, because every request pays for them."""

from collections import Counter, defaultdict

BOUNDS = (50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0, 60.0)


class Timings:
    """By the name of the route's handler, and never by anything that a caller wrote."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, int]] = Counter()  # By route, and how many of BOUNDS they took longer than.
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.refusals: Counter[tuple[str, str]] = Counter()  # By route and error.
