"""Prints pip constraints that hold the client, and the extras named as arguments, to pyproject.toml's lower bounds."""

import re
import sys
import tomllib
from pathlib import Path


def pin(requirement: str) -> str:
    bound = re.match(r"(?P<name>[\w.-]+)[^;]*?>=\s*(?P<version>[\w.]+)", requirement)
    if bound is None:
        sys.exit(f"'{requirement}' in pyproject.toml has no lower bound: add one with >=")
    return f"{bound['name']}=={bound['version']}"


def main(extras: list[str]) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in extras:
        requirements += project["optional-dependencies"][extra]
    print("\n".join(map(pin, requirements)))


if __name__ == "__main__":
    main(sys.argv[1:])
