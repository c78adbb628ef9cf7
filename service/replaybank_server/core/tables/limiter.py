"""Holding samples and appends to a ratio."""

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
