"""Holding samples and appends to a ratio."""

from typing import Any

from ..settings import Settings


class Limiter:
    """Counts steps on both sides. Without a ratio it never objects."""

    def __init__(self, settings: Settings) -> None:
        self.ratio = settings.samples_per_insert
        self.slack = settings.slack_in_force
        self.appended = self.sampled = 0
        self.warm_up: int | None = None  # The appended steps that it took to reach `min_size`, once that is known.

    @property
    def balance(self) -> float:
        """The sampled steps that the learners are behind."""
        charged = 0 if self.warm_up is None else self.appended - self.warm_up
        return (self.ratio or 0) * charged - self.sampled

    # The request's own size is left out of both tests on purpose: counting it first can block both sides.

    def why_not_append(self) -> str | None:
        if self.ratio and self.balance > self.slack:
            return f"the learners are {self.balance:,.0f} sampled steps behind samples_per_insert={self.ratio:g}"
        return None

    def why_not_sample(self) -> str | None:
        if self.ratio and self.balance < -self.slack:
            return f"the learners are {-self.balance:,.0f} sampled steps ahead of samples_per_insert={self.ratio:g}"
        return None

    def tally(self) -> dict[str, Any]:
        return {"sampled_steps": self.sampled, "warm_up": self.warm_up}

    def restore_tally(self, tally: dict[str, Any]) -> None:
        self.sampled = tally["sampled_steps"]
        if tally["warm_up"] is not None:  # Later appends may have been replayed, and ended it.
            self.warm_up = tally["warm_up"]
