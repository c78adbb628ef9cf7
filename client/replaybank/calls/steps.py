"""What a call yields to its driver, and the checks that calls share."""

from collections.abc import Generator, Mapping
from typing import Any, TypeVar

import numpy as np

from ..net.retry import Call, Reply
from ..protocol.errors import InvalidRequest, ReplayError, Unavailable

Result = TypeVar("Result")
Outcomes = dict[int, Reply | ReplayError]
# Yields requests by shard, which are sent at the same time, or seconds to sleep.
Steps = Generator[Mapping[int, Call] | float, Outcomes, Result]


def ask(calls: Mapping[int, Call]) -> Steps[dict[int, Reply]]:
    """The replies by shard. A shard that is down is left out if its call is `optional`; any other error is raised."""
    replies = {}
    for shard, outcome in (yield calls).items():
        if not isinstance(outcome, ReplayError):
            replies[shard] = outcome
        elif not (calls[shard].optional and isinstance(outcome, Unavailable)):
            raise outcome
    return replies


def ask_one(shard: int, call: Call) -> Steps[Reply]:
    return (yield from ask({shard: call}))[shard]


def ask_each(shards: int, call: Call) -> Steps[dict[int, Reply]]:
    return (yield from ask(dict.fromkeys(range(shards), call)))


def ask_those_up(shards: int, call: Call) -> Steps[dict[int, Reply]]:
    """At least one reply, from the shards that answer."""
    return (yield from ask_each(shards, Call(call.method, call.path, call.message, call.wait, shards > 1)))


def checked_count(value: Any, what: str, least: int = 1) -> int:
    if (type(value) is not int and not isinstance(value, np.integer)) or value < least:
        raise InvalidRequest(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)
