"""python -m benchmarks.checks [NAME...] prints a table of the named checks: by default all but soak and cameras."""

import argparse
import importlib
import logging
import pkgutil
from pathlib import Path

from benchmarks.kernels import compile_kernels
from benchmarks.machine import describe_machine


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    names = [name for name in names if name not in ("__main__", "rigs")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    chosen = parser.parse_args().names or [name for name in names if name not in ("soak", "cameras")]
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown check {unknown.pop()!r}: choose from {', '.join(names)}")
    logging.getLogger("replaybank").setLevel(logging.ERROR)
    compile_kernels()
    print(f"{describe_machine()}\n\n| Check | What | Figure | Unit |\n|---|---|---:|---|")
    for name in chosen:
        for what, figure, unit in importlib.import_module(f"benchmarks.checks.{name}").measure():
            print(f"| `{name}` | {what} | {float(f'{figure:.3g}'):,.10g} | {unit} |", flush=True)


if __name__ == "__main__":
    main()
