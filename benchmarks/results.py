"""The figures of one run, and how they stand against the targets."""

import statistics
from dataclasses import dataclass, field

from benchmarks.contestants import REPLAYBANK, Contestant
from benchmarks.workloads import Target, Workload


@dataclass
class Series:
    """The repeats of one workload on one contestant."""

    figures: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def median(self) -> float | None:
        """None after any failure: the repeats that happened to survive would flatter the contestant."""
        return statistics.median(self.figures) if self.figures and self.error is None else None


@dataclass
class Results:
    contestants: list[Contestant]
    versions: dict[Contestant, dict[str, str]] = field(default_factory=dict)
    series: dict[Workload, dict[Contestant, Series]] = field(default_factory=dict)

    def median(self, workload: Workload, contestant: Contestant) -> float | None:
        return self.series.get(workload, {}).get(contestant, Series()).median

    def ratio(self, workload: Workload, contestant: Contestant, their_workload: Workload) -> float | None:
        """replaybank's figure over the contestant's, or None if either is missing."""
        ours, theirs = self.median(workload, REPLAYBANK), self.median(their_workload, contestant)
        return ours / theirs if ours is not None and theirs else None

    def target_ratio(self, workload: Workload, target: Target) -> float | None:
        return self.ratio(workload, target.contestant, target.baseline(workload))

    def verdict(self, workload: Workload, target: Target) -> str:
        ratio = self.target_ratio(workload, target)
        if ratio is None:
            return "not measured"
        reached = ratio <= target.ratio if workload.lower_is_better else ratio >= target.ratio
        return "met" if reached else "missed"

    def failures(self) -> list[tuple[Workload, Contestant, str]]:
        return [
            (workload, contestant, series.error)
            for workload, row in self.series.items()
            for contestant, series in row.items()
            if series.error is not None
        ]
