"""The one-time compilation after an install, which no figure should include by accident."""

import subprocess
import sys


def compile_kernels() -> None:
    code = "from replaybank_server import server; server.warm_up(float('inf'))"
    subprocess.run([sys.executable, "-c", code], check=True)
