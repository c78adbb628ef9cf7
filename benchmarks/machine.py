"""The hardware that the figures belong to."""

import os
import platform
import re
from pathlib import Path


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores ({processor}), {memory / 2**30:.0f} GiB of memory, Linux {platform.release()}"
