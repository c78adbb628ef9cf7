"""Answers one question about one contestant, as a JSON file. Started by `benchmarks.launcher`."""

import argparse
import importlib
import importlib.metadata
import json
import os
import platform
import traceback
from pathlib import Path
from typing import Any


def installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"  # A source tree on PYTHONPATH has no metadata.


def answer(arguments: argparse.Namespace) -> dict[str, Any]:
    workloads = importlib.import_module(arguments.module).WORKLOADS
    if arguments.measure:
        return {"figure": workloads[arguments.measure]()}
    versions = {name: installed_version(name) for name in (*arguments.describe, "numpy")}
    return {"workloads": list(workloads), "versions": {**versions, "Python": platform.python_version()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("answer_file", type=Path)
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--measure", metavar="WORKLOAD")
    question.add_argument("--describe", nargs="+", metavar="DISTRIBUTION")
    arguments = parser.parse_args()
    try:
        content = answer(arguments)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        content = {"error": f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"}
    arguments.answer_file.write_text(json.dumps(content))
    # A normal exit would hang on TensorFlow's reader threads, which keep calling a server that has stopped.
    os._exit(0)


if __name__ == "__main__":
    main()
