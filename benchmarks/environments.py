"""Virtual environments for everything that replaybank does not depend on, installed on first use."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The newest Python that Reverb 0.14 has wheels for.
PEER_PYTHON = "python3.11"


class SetupError(Exception):
    """Something that a trial needs could not be installed or recorded."""


def peers_home() -> Path:
    return Path(os.environ.get("PEERS_HOME") or "~/.cache/replay-peers").expanduser().absolute()


def run_setup(purpose: str, *command: str | Path) -> None:
    """Run one slow preparation step, keeping its output out of the report on stdout."""
    print(f"{purpose} ...", file=sys.stderr, flush=True)
    if status := subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise SetupError(f"{purpose} ended with status {status}")


@dataclass(frozen=True)
class Environment:
    name: str
    requirements: tuple[str, ...]

    def python(self) -> Path:
        """The environment's interpreter. An install that was cut short starts again from nothing."""
        directory = peers_home() / self.name
        python, marker = directory / "bin" / "python", directory / "ready"
        if not marker.exists():
            if shutil.which(PEER_PYTHON) is None:
                raise SetupError(f"installing {self.name} needs {PEER_PYTHON} on the PATH")
            run_setup(f"creating {directory}", PEER_PYTHON, "-m", "venv", "--clear", directory)
            run_setup(f"installing {self.name}", python, "-m", "pip", "install", "--quiet", *self.requirements)
            marker.touch()
        return python
