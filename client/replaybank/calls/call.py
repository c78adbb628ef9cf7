"""What a call yields to its driver, and the checks that calls share."""

import math
import numbers
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..protocol.errors import InvalidRequest

Result = TypeVar("Result")
# Yields a Call, and is sent the reply or thrown the error. `sharding` yields more, to a driver of its own.
Steps = Generator[Any, Any, Result]


class Call(NamedTuple):
    """A request that is safe to send twice. `wait` is how long the server may hold it; None if it never does."""

    method: str
    path: str
    message: Mapping[str, Any] = {}
    wait: float | None = None


def ask(call: Call) -> Steps[Any]:
    return (yield call)


def checked_count(value: Any, what: str, least: int = 1) -> int:
    if (type(value) is not int and not isinstance(value, np.integer)) or value < least:
        raise InvalidRequest(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def checked_timeout(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InvalidRequest(f"timeout must be None or a number of seconds, not {timeout!r}")
    return float(timeout)
