"""Runs a test's scenario in a network namespace of its own, which has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


def run_isolated(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "PYTHONPATH": str(Path(__file__).parent)}
    environment["RAY_USAGE_STATS_ENABLED"] = "0"
    inside = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*inside, "true"], env=environment).returncode:
        pytest.skip("needs network namespaces and iproute2")
    result = subprocess.run(
        [*inside, sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
