"""Creating, finding, listing and deleting buffers."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from ..net.retry import Call, Reply, checked_timeout
from ..protocol.errors import InvalidRequest, NotFound, ReplayError
from ..protocol.schema.schema import Schema
from ..sequences import Sequences
from ..sharding.totals import merge_infos, split_settings
from .rows import BufferCalls, buffer_path
from .steps import Steps, ask_each, ask_those_up

logger = logging.getLogger("replaybank")

_ELSEWHERE = dict.fromkeys(("n_step", "gamma", "batch_size"), "pass it to sample or batches") | {
    "beta": "pass it to batch.weights"
}


class Settings(TypedDict, total=False):
    """What `create` takes besides the name and the capacity. docs/api.md gives the defaults."""

    kind: Literal["circular", "prioritized", "queue"]
    if_exists: Literal["error", "resume", "replace"]
    alpha: float
    eps: float
    min_size: int | None
    schema: Any
    roles: Mapping[str, str | Sequence[str] | None] | None
    sequences: Sequences | None
    samples_per_insert: float | None
    slack: float | None
    max_bytes: int | str | None
    durable: bool
    seed: int | None


def create(shards: int, name: str, capacity: int, **settings: Unpack[Settings]) -> Steps[BufferCalls]:
    for unknown in sorted(settings.keys() - Settings.__annotations__.keys()):
        hint = _ELSEWHERE.get(unknown) or f"the settings are {', '.join(Settings.__annotations__)}"
        raise InvalidRequest(f"create has no setting '{unknown}': {hint}")
    message: dict[str, Any] = {**settings, "capacity": capacity, "nonce": secrets.token_hex(8)}
    if settings.get("schema") is not None:
        message["schema"] = Schema.declare(settings["schema"]).describe()
    if isinstance(sequences := settings.get("sequences"), Sequences):
        message["sequences"] = dataclasses.asdict(sequences)
    elif not isinstance(sequences, dict | None):
        raise InvalidRequest(f"sequences must be like rb.Sequences(length=64), not {sequences!r}")
    path = buffer_path(name)
    outcomes = yield {shard: Call("PUT", path, part) for shard, part in enumerate(split_settings(message, shards))}
    made = {shard: outcome for shard, outcome in outcomes.items() if not isinstance(outcome, ReplayError)}
    for outcome in outcomes.values():
        if isinstance(outcome, ReplayError):
            if made and settings.get("if_exists", "error") == "error":
                yield dict.fromkeys(made, Call("DELETE", path))  # Leaves no half-made buffer.
            raise outcome
    for key, (old, new) in made[0].pop("retuned").items():
        logger.warning("resuming buffer '%s' changed %s from %s to %s", name, key, old, new)
    return BufferCalls(merge_infos(made, shards), shards)


def find(shards: int, name: str, timeout: float | None) -> Steps[BufferCalls]:
    call = Call("GET", buffer_path(name), {"brief": True}, checked_timeout(timeout))
    return BufferCalls(merge_infos((yield from ask_those_up(shards, call)), shards), shards)


def list_buffers(shards: int) -> Steps[dict[str, Reply]]:
    by_name: dict[str, dict[int, Reply]] = {}
    for shard, reply in (yield from ask_those_up(shards, Call("GET", "/v1/buffers"))).items():
        for fault in reply["unreadable"].values():
            logger.warning("%s", fault)
        for info in reply["buffers"]:
            by_name.setdefault(info["name"], {})[shard] = info
    return {name: merge_infos(infos, shards, checked=False) for name, infos in sorted(by_name.items())}


def rename(shards: int, name: str, to: str, *, replace: bool, nonce: str) -> Steps[None]:
    """A repeat with the same `nonce` finishes what an interrupted call began."""
    yield from _require_all_up(shards)
    yield from ask_each(
        shards, Call("POST", f"{buffer_path(name)}/rename", {"to": to, "replace": replace, "nonce": nonce})
    )


def delete(shards: int, name: str) -> Steps[None]:
    yield from _require_all_up(shards)
    call = Call("DELETE", buffer_path(name), {"nonce": secrets.token_hex(8)})
    errors = [error for error in (yield dict.fromkeys(range(shards), call)).values() if isinstance(error, ReplayError)]
    for error in errors:
        if len(errors) == shards or not isinstance(error, NotFound):
            raise error


def _require_all_up(shards: int) -> Steps[None]:
    """So that a shard that is down leaves the others unchanged."""
    if shards > 1:
        yield from ask_each(shards, Call("GET", "/v1/buffers"))
