"""The command line."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import chart, report, schedule
from benchmarks.contestants import PEERS, REPLAYBANK
from benchmarks.environments import SetupError
from benchmarks.frames import frames_file
from benchmarks.machine import describe_machine
from benchmarks.workloads import GROUPS, WORKLOADS


def comma_separated(text: str) -> list[str]:
    return list(dict.fromkeys(name for name in text.split(",") if name))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure replaybank and its peers in the same run, and print a Markdown report.",
        epilog="Peers are installed on first use under $PEERS_HOME (default: ~/.cache/replay-peers). "
        "The exit status is 1 if a trial failed; a missed target does not change it.",
    )
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(GROUPS | WORKLOADS)} (default: headline)"
    )
    parser.add_argument(
        "--peers",
        type=comma_separated,
        default="reverb,cpprb,machine",
        help=f"any of {','.join(PEERS)}, or '' for none (default: %(default)s)",
    )
    parser.add_argument(
        "--games",
        type=comma_separated,
        default="Pong,MsPacman,Seaquest",
        help="Atari games that supply the frames (default: %(default)s)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="trials per figure (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every trial's figure to FILE")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios as an SVG in FILE")
    arguments = parser.parse_args()

    for kind, chosen, known in (
        ("workload", arguments.workloads, GROUPS | WORKLOADS),
        ("peer", arguments.peers, PEERS),
    ):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not arguments.games:
        parser.error("--games must name at least one game")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: the directory {arguments.json.parent} does not exist")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if shutil.which("unshare") is None:
        raise SetupError("the benchmarks need Linux, with `unshare` (util-linux) and `ip` (iproute2)")
    names = arguments.workloads or ["headline"]
    workloads = [workload for name in names for workload in GROUPS.get(name) or [WORKLOADS[name]]]
    contestants = [REPLAYBANK, *(PEERS[name] for name in arguments.peers)]
    games = arguments.games if any(workload.needs_frames for workload in workloads) else []

    results = schedule.run(workloads, contestants, arguments.repeats, frames_file(games) if games else None)

    conditions = report.Conditions(describe_machine(), arguments.repeats, games)
    print(report.as_markdown(results, conditions))
    if arguments.json:
        arguments.json.write_text(report.as_json(results, conditions))
    if arguments.chart:
        arguments.chart.write_text(chart.as_svg(results))
    return 1 if results.failures() else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"error: {error}")
