"""Running one server's calls on several shards at once."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..calls.call import Call, Result, Steps
from ..protocol.errors import NotFound, ReplayError, Unavailable


class Round(NamedTuple):
    """Requests by shard, sent at the same time. `optional` ones are given up quickly if other shards answer."""

    calls: Mapping[int, Call]
    optional: bool


def outcomes_of(
    steps: Mapping[int, Steps[Result]], *, optional: bool = False
) -> Steps[dict[int, Result | ReplayError]]:
    """Each shard's result, or its error."""
    results: dict[int, Result | ReplayError] = {}
    replies: dict[int, Any] = dict.fromkeys(steps)
    while True:
        calls = {}
        for shard, reply in replies.items():
            try:
                calls[shard] = steps[shard].throw(reply) if isinstance(reply, ReplayError) else steps[shard].send(reply)
            except StopIteration as stop:
                results[shard] = stop.value
            except ReplayError as error:
                results[shard] = error
        if not calls:
            return dict(sorted(results.items()))
        replies = yield Round(calls, optional)


def together(steps: Mapping[int, Steps[Result]], *, optional: bool = False) -> Steps[dict[int, Result]]:
    """If `optional`, a shard that is down is left out. Any other error is raised."""
    results = {}
    for shard, outcome in (yield from outcomes_of(steps, optional=optional)).items():
        if not isinstance(outcome, ReplayError):
            results[shard] = outcome
        elif not (optional and isinstance(outcome, Unavailable)):
            raise outcome
    return results


def on_each(shards: int, make: Callable[[], Steps[Result]], *, optional: bool = False) -> Steps[dict[int, Result]]:
    """If `optional`, at least one result, from the shards that answer."""
    return together({shard: make() for shard in range(shards)}, optional=optional)


def on_one(shard: int, steps: Steps[Result]) -> Steps[Result]:
    return (yield from together({shard: steps}))[shard]


def remove_from_each(shards: int, make: Callable[[], Steps[None]]) -> Steps[None]:
    """Raises NotFound only if no shard had it, so that what one of them lacks can still be removed."""
    outcomes = yield from outcomes_of({shard: make() for shard in range(shards)})
    errors = [error for error in outcomes.values() if isinstance(error, ReplayError)]
    for error in errors:
        if len(errors) == shards or not isinstance(error, NotFound):
            raise error
