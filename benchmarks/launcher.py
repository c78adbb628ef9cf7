"""Starts `benchmarks.trial` for one contestant, isolated in the same way for all of them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.contestants import Contestant
from benchmarks.trial import FRAMES_VARIABLE

TIMEOUT_SECONDS = 300
_LOG_LINES_SHOWN = 15
_REPOSITORY = Path(__file__).absolute().parent.parent


class TrialError(Exception):
    """A trial raised, crashed or hung."""


def describe(contestant: Contestant) -> tuple[list[str], dict[str, str]]:
    """The workloads that the contestant can run, and the versions it runs them with."""
    answer = _launch(contestant, ["--describe", *contestant.distributions])
    return answer["workloads"], answer["versions"]


def measure(contestant: Contestant, workload: str, frames: Path | None) -> float:
    return float(_launch(contestant, ["--measure", workload], frames)["figure"])


def _launch(contestant: Contestant, arguments: list[str], frames: Path | None = None) -> dict[str, Any]:
    python = contestant.python()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # Peers write to both output streams, so the answer gets a file of its own.
        answer_file, log_file = Path(scratch, "answer.json"), Path(scratch, "trial.log")
        command = [str(python), "-m", "benchmarks.trial", contestant.module, str(answer_file), *arguments]
        status = _run(_loopback_only(command), _variables(scratch, frames), log_file)
        answer: dict[str, Any] = json.loads(answer_file.read_text()) if answer_file.exists() else {}
        if answer and "error" not in answer:
            return answer
        # The cause may be in what a server printed, and the log is about to be deleted.
        last_lines = log_file.read_text(errors="replace").strip().split("\n")[-_LOG_LINES_SHOWN:]
    print(*last_lines, sep="\n", file=sys.stderr)
    raise TrialError(answer.get("error", f"ended with status {status} and no answer: {last_lines[-1]}"))


def _loopback_only(command: list[str]) -> list[str]:
    """Reverb and Ray open ports on every interface, so a trial gets a network that has only loopback."""
    become_root = [] if os.geteuid() == 0 else ["-r"]
    # `ip` may be in a directory that only root has on the PATH.
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return ["unshare", "-n", *become_root, "sh", "-c", script, "trial", *command]


def _variables(scratch: str, frames: Path | None) -> dict[str, str]:
    # No proxy can be reached from the namespace, and REPLAYBANK_* would change the default settings.
    variables = {
        name: value
        for name, value in os.environ.items()
        if not (name.lower().endswith("_proxy") or name.startswith("REPLAYBANK_"))
    }
    variables["TMPDIR"] = scratch
    if frames:
        variables[FRAMES_VARIABLE] = str(frames)
    return variables


def _run(command: list[str], variables: dict[str, str], log_file: Path) -> int:
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=_REPOSITORY,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return process.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise TrialError(f"no answer in {TIMEOUT_SECONDS} s") from None
    finally:
        # A server left behind would take processor time from the next trial.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
