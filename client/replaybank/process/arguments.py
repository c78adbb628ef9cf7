"""Command lines, whose errors must not repeat a token that was typed in the wrong place."""

import argparse
import re
from typing import Any, NoReturn


class ArgumentParser(argparse.ArgumentParser):
    """Quotes a value only when it knows which flag the value is for."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(map(without_value, unknown))}")
        return parsed

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(?s)(ambiguous option: [^=]*)=.*( could match)", r"\1\2", message)
        message = re.sub(r"(?s)(invalid choice): .*( \(choose from)", r"\1\2", message)
        super().error(message)


def without_value(argument: str) -> str:
    """`--flag=...` for `--flag=value`, a bare flag as it is, and `...` for anything else."""
    name, equals, _ = argument.partition("=")
    if not re.fullmatch(r"--[\w-]+|-\w", name):
        return "..."
    return f"{name}=..." if equals else name
