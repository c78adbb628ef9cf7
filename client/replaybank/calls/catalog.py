"""Creating, finding, listing, renaming and deleting buffers."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from ..protocol.errors import InvalidRequest
from ..protocol.limits import checked_name
from ..protocol.messages import Find, Info, Once, Rename
from ..protocol.schema.schema import Schema
from ..sequences import Sequences
from .call import Call, Steps, checked_timeout
from .generations import changing
from .rows import BufferCalls, buffer_path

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


class CatalogCalls:
    def open(self, summary: Info) -> BufferCalls:
        return BufferCalls(summary)

    def create(self, name: str, capacity: int, **settings: Unpack[Settings]) -> Steps[BufferCalls]:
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
        summary = yield from self.put(name, message)
        for key, (old, new) in summary.pop("retuned").items():
            logger.warning("resuming buffer '%s' changed %s from %s to %s", name, key, old, new)
        return self.open(summary)

    def find(self, name: str, timeout: float | None) -> Steps[BufferCalls]:
        return self.open((yield from self.describe(name, timeout)))

    def put(self, name: str, message: dict[str, Any]) -> Steps[Info]:
        call = Call("PUT", buffer_path(name), message)
        with changing(name):
            return (yield call)

    def describe(self, name: str, timeout: float | None) -> Steps[Info]:
        return (yield Call("GET", buffer_path(name), Find(brief=True), checked_timeout(timeout)))

    def list_buffers(self) -> Steps[dict[str, Info]]:
        reply = yield Call("GET", "/v1/buffers")
        for fault in reply["unreadable"].values():
            logger.warning("%s", fault)
        return {info["name"]: info for info in reply["buffers"]}

    def rename(self, name: str, to: str, *, replace: bool, nonce: str) -> Steps[None]:
        """A repeat with the same `nonce` finishes what an interrupted call began."""
        call = Call("POST", f"{buffer_path(name)}/rename", Rename(to=checked_name(to), replace=replace, nonce=nonce))
        with changing(name, to):
            yield call

    def delete(self, name: str) -> Steps[None]:
        call = Call("DELETE", buffer_path(name), Once(nonce=secrets.token_hex(8)))
        with changing(name):
            yield call
