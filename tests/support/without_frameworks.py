"""A pytest plugin that skips whatever fails for want of an optional package, in this process or in a child.

Only `make test-lowest` and `make test-quick` load it, so in the full run a missing package is a failure.
"""

import importlib
import importlib.util
import re
import tomllib
from pathlib import Path

import pytest

IMPORT_NAMES = {"opencv-python-headless": "cv2", "pillow": "PIL", "pygame-ce": "pygame", "pyyaml": "yaml"}


def absent_modules():
    """Those that an extra declares and this environment lacks. A package that nothing declares is not excused."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    modules = set()
    for requirements in project["optional-dependencies"].values():
        for requirement in requirements:
            package = re.match(r"[\w-]+", requirement)[0]
            modules.add(IMPORT_NAMES.get(package, package.replace("-", "_")))
    return {module for module in modules if importlib.util.find_spec(module) is None}


ABSENT = absent_modules()


def pytest_collection_finish():
    # If the server itself came to need a framework, every test would be skipped. This fails the run instead.
    importlib.import_module("replaybank_server.server")


def skip_if_excused(report, path):
    if not report.failed:
        return report
    # pytest marks the error's own lines with an E, which tells them from the source that it quotes.
    missing = set(re.findall(r"^E .*No module named \\?'(\w+)", report.longreprtext, re.MULTILINE))
    if missing and missing <= ABSENT:
        report.outcome = "skipped"
        report.longrepr = (str(path), 1, f"needs {', '.join(sorted(missing))}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_excused((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_excused((yield), item.path)
