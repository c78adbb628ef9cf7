"""Decides which trials a run needs, and runs them interleaved."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import launcher
from benchmarks.contestants import Contestant
from benchmarks.environments import SetupError
from benchmarks.launcher import TrialError
from benchmarks.results import Results, Series
from benchmarks.workloads import WORKLOADS, Workload


def run(workloads: Sequence[Workload], contestants: Sequence[Contestant], repeats: int, frames: Path | None) -> Results:
    results = Results(list(contestants))
    for contestant in contestants:
        _enter(results, contestant, _asked_of(contestant, workloads))
    # Repeats are the outer loop, so that a slow spell of the machine falls on every contestant alike.
    for repeat in range(1, repeats + 1):
        for workload, row in results.series.items():
            for contestant, series in row.items():
                if series.error is None:
                    outcome = _extend(series, contestant, workload, frames)
                    print(f"[{repeat}/{repeats}] {workload.name} on {contestant.title}: {outcome}", file=sys.stderr)
    return results


def _asked_of(contestant: Contestant, workloads: Sequence[Workload]) -> list[Workload]:
    """The chosen workloads, and those of this contestant that their targets are measured against."""
    baselines = [
        target.baseline(workload)
        for workload in workloads
        for target in workload.targets
        if target.contestant == contestant
    ]
    return [workload for workload in WORKLOADS.values() if workload in workloads or workload in baselines]


def _enter(results: Results, contestant: Contestant, workloads: Sequence[Workload]) -> None:
    """Open a series for each workload that the contestant supports. If it cannot start, all of them have failed."""
    try:
        supported, results.versions[contestant] = launcher.describe(contestant)
        error = None
    except (SetupError, TrialError) as failure:
        supported, error = list(WORKLOADS), str(failure)
    for workload in workloads:
        if workload.name in supported:
            results.series.setdefault(workload, {})[contestant] = Series(error=error)


def _extend(series: Series, contestant: Contestant, workload: Workload, frames: Path | None) -> str:
    try:
        series.figures.append(launcher.measure(contestant, workload.name, frames))
    except TrialError as failure:
        series.error = str(failure)
        return f"failed: {failure}"
    return f"{series.figures[-1]:,.0f} {workload.unit}"
