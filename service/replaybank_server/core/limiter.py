"""Holding samples and appends to a ratio."""

from .settings import Settings


class Limiter:
    """Counts steps on both sides. Without a ratio it never objects."""

    def __init__(self, settings: Settings) -> None:
        self.ratio = settings.samples_per_insert
        self.slack = settings.slack_in_force
        self.appended = self.sampled = 0

    @property
    def balance(self) -> float:
        """The sampled steps that the learners are behind."""
        return (self.ratio or 0) * self.appended - self.sampled

    # The request's own size is left out of both tests on purpose: counting it first can block both sides.

    def why_not_append(self) -> str | None:
        if self.ratio and self.balance > self.slack:
            return f"the learners are {self.balance:,.0f} sampled steps behind samples_per_insert={self.ratio:g}"
        return None

    def why_not_sample(self) -> str | None:
        if self.ratio and self.balance < -self.slack:
            return f"the learners are {-self.balance:,.0f} sampled steps ahead of samples_per_insert={self.ratio:g}"
        return None
