"""Temporary storage that goes however its owner ends."""

import os
import subprocess
from pathlib import Path

# The input closes when we end. A server may still hold the directory's lock then, for a moment.
_SCRIPT = 'exec 3<&0; (read -r line <&3; flock "$1/lock" rm -rf -- "$1" || rm -rf -- "$1") &'


def remove_after_this_process(directory: Path) -> None:
    """By a shell that waits in a session of its own, so that a `kill -9` leaves nothing either."""
    closes, _ = os.pipe()  # The other end stays open for as long as we live.
    command, quiet = ["/bin/sh", "-c", _SCRIPT, "replaybank-cleanup", str(directory)], subprocess.DEVNULL
    subprocess.run(command, stdin=closes, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
    os.close(closes)
