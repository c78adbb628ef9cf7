"""A run's results as Markdown for people and as JSON for programs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.contestants import REPLAYBANK, Contestant
from benchmarks.results import Results
from benchmarks.workloads import Target, Workload


@dataclass(frozen=True)
class Conditions:
    machine: str
    repeats: int
    games: Sequence[str]  # empty when no workload used frames


def as_markdown(results: Results, conditions: Conditions) -> str:
    sections = {
        "Failures": _failures(results),
        "Workloads": [f"`{workload.name}`: {workload.work}." for workload in results.series],
        "Conditions": _conditions(results, conditions),
        "Reading the comparison fairly": [f"{entrant.title} {entrant.caveat}" for entrant in results.contestants],
    }
    lists = [
        f"### {title}\n\n" + "\n".join(f"- {line}" for line in lines) for title, lines in sections.items() if lines
    ]
    legend = "In brackets: replaybank's figure over the peer's. An empty cell was not run."
    return "\n\n".join([_table(results), legend, *lists])


def as_json(results: Results, conditions: Conditions) -> str:
    workloads = {
        workload.name: {
            "unit": workload.unit,
            "results": {
                contestant.name: {"median": series.median, "figures": series.figures, "error": series.error}
                for contestant, series in row.items()
            },
            "targets": [
                {
                    "contestant": target.contestant.name,
                    "workload": target.baseline(workload).name,
                    "target": target.ratio,
                    "ratio": results.target_ratio(workload, target),
                    "verdict": results.verdict(workload, target),
                }
                for target in workload.targets
            ],
        }
        for workload, row in results.series.items()
    }
    versions = {contestant.name: found for contestant, found in results.versions.items()}
    return json.dumps({**vars(conditions), "versions": versions, "workloads": workloads}, indent=2) + "\n"


def _table(results: Results) -> str:
    titles = [contestant.title for contestant in results.contestants]
    lines = [
        _line(["Workload", "Unit", *titles, "Target", "Result"]),
        _line(["---", "---", *["---:"] * len(titles), "---", "---"]),
    ]
    for workload in results.series:
        figures = [_figure(results, workload, contestant) for contestant in results.contestants]
        targets = ", ".join(_target(workload, target) for target in workload.targets)
        verdicts = ", ".join(_verdict(results, workload, target) for target in workload.targets)
        lines.append(_line([f"`{workload.name}`", workload.unit, *figures, targets, verdicts]))
    return "\n".join(lines)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _figure(results: Results, workload: Workload, contestant: Contestant) -> str:
    series = results.series[workload].get(contestant)
    if series is None:
        return ""
    if series.median is None:
        return "failed"
    ratio = None if contestant == REPLAYBANK else results.ratio(workload, contestant, workload)
    return _three_digits(series.median) + _in_brackets(ratio)


def _target(workload: Workload, target: Target) -> str:
    bound = "at most " if workload.lower_is_better else ""
    baseline = f" `{target.workload}`" if target.workload else ""
    return f"{bound}{target.ratio:g}x {target.contestant.title}{baseline}"


def _verdict(results: Results, workload: Workload, target: Target) -> str:
    return results.verdict(workload, target) + _in_brackets(results.target_ratio(workload, target))


def _in_brackets(ratio: float | None) -> str:
    return "" if ratio is None else f" ({_three_digits(ratio)}x)"


def _three_digits(number: float) -> str:
    """More digits would claim a precision that no run has."""
    return f"{float(f'{number:.3g}'):,.10g}"


def _failures(results: Results) -> list[str]:
    # A contestant that cannot start fails every workload with the same error: say it once.
    names_by_cause = defaultdict(list)
    for workload, contestant, error in results.failures():
        names_by_cause[contestant.title, " ".join(error.split())].append(f"`{workload.name}`")
    return [f"{title}, {', '.join(names)}: {error}" for (title, error), names in names_by_cause.items()]


def _conditions(results: Results, conditions: Conditions) -> list[str]:
    lines = [
        f"{conditions.machine}.",
        f"Trials per figure: {conditions.repeats}, interleaved across contestants; the median is shown.",
        "Every trial is a fresh process in a network namespace that has only loopback. Client and server share the "
        "cores. Buffers other than the queue are prioritized.",
    ]
    if conditions.games:
        lines.append(f"Frames: {', '.join(conditions.games)}, under a random policy.")
    for contestant, versions in results.versions.items():
        lines.append(f"{contestant.title}: {', '.join(f'{name} {number}' for name, number in versions.items())}.")
    return lines
