"""The calls on names, rows and parameters, each spread over the shards."""

import secrets
from functools import partial
from typing import Any

import numpy as np

from ..calls.call import Call, Steps, ask
from ..calls.catalog import CatalogCalls
from ..calls.parameters import ParameterCalls, Seen, was_lost
from ..calls.rows import BufferCalls, Updated, buffer_path
from ..process.forks import restart_in_children
from ..protocol.arrays import Array, checked_ids
from ..protocol.errors import InvalidRequest, ReplayError, Unavailable
from ..protocol.limits import checked_name
from ..protocol.messages import Append, Fetch, Fetched, Find, Info, PriorityUpdate, Rename
from ..protocol.rows.chunk import Chunk
from ..protocol.rows.replies import Decoded
from ..protocol.rows.stream_keys import FLAG_BITS
from .rounds import on_each, on_one, outcomes_of, remove_from_each, together
from .routing import join_rows, route, split_update
from .sampler import Sampler
from .totals import merge_infos, split_settings


class Outages:
    """Why each shard that is down is so. A forked or unpickled copy has to find that out for itself."""

    def __init__(self) -> None:
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outages, ()

    def _start_afresh(self) -> None:
        self.down: dict[int, Unavailable] = {}


class ShardedCalls(BufferCalls):
    def __init__(self, summary: Info, shards: int, outages: Outages) -> None:
        super().__init__(summary)
        self.shards = shards
        self._outages = outages
        self._sampler = Sampler(self.name, shards, summary["seed"])
        self._turn = secrets.randbelow(shards)

    def describe(self, message: Find) -> Steps[Info]:
        infos = yield from on_each(self.shards, partial(super().describe, message), optional=True)
        return merge_infos(infos, self.shards)

    def place_writer(self) -> Steps[int]:
        """The first shard that is up deals them out in turn, to every client."""
        up = [shard for shard, info in enumerate((yield from self.refresh())["shards"]) if info]
        return up[(yield from on_one(up[0], ask(Call("POST", f"{self.path}/ticket"))))["ticket"] % len(up)]

    def append_chunk(self, chunk: Chunk, options: Append, wait: float) -> Steps[Array]:
        """A stream stays on one shard, and other rows go to each in turn."""
        if len(chunk) and chunk.streams[0]:
            shard = int(chunk.streams[0] >> FLAG_BITS) % self.shards
        else:
            turns = [(self._turn + step) % self.shards for step in range(1, self.shards + 1)]
            shard = self._turn = next((turn for turn in turns if turn not in self._outages.down), turns[0])
        # The schema that we know may be another shard's, and this one is to take it too.
        return on_one(shard, super().append_chunk(chunk, {**options, "exact": False}, wait))

    def sample(self, call: Call) -> Steps[Decoded]:
        return self._sampler.sample(call, self.summary)

    def send_priorities(self, update: PriorityUpdate) -> Steps[Updated]:
        """Priorities for a shard that is down are dropped and count as stale: a learner must be able to go on."""
        send = super().send_priorities
        steps = {shard: send(part) for shard, part in split_update(update, self.shards).items()}
        applied = sum(part.applied for part in (yield from together(steps, optional=True)).values())
        return Updated(applied, len(update["ids"]) - applied)

    def overwrite(self, ids: Array, chunk: Chunk) -> Steps[Updated]:
        send = super().overwrite
        steps = {shard: send(ids[chosen], chunk.select(chosen)) for shard, chosen in route(ids, self.shards).items()}
        applied = sum(part.applied for part in (yield from together(steps)).values())
        return Updated(applied, len(ids) - applied)

    def get(self, ids: Any, *, details: bool = False) -> Steps[Decoded]:
        ids, get = checked_ids(ids).ravel(), super().get
        routes = route(ids, self.shards)
        parts = yield from together({shard: get(ids[chosen], details=details) for shard, chosen in routes.items()})
        return join_rows(list(parts.values()), np.concatenate(list(routes.values())))

    def at(self, positions: Any, *, details: bool = False) -> Steps[Decoded]:
        raise InvalidRequest("rows on several shards have no common order: use get(ids), or buffer.shards[i].at")

    def clear(self) -> Steps[None]:
        yield from on_each(self.shards, super().clear)


class ShardedCatalog(CatalogCalls):
    def __init__(self, shards: int, outages: Outages) -> None:
        self._shards = shards
        self._outages = outages

    def open(self, summary: Info) -> BufferCalls:
        return ShardedCalls(summary, self._shards, self._outages)

    def put(self, name: str, message: dict[str, Any]) -> Steps[Info]:
        put, parts = super().put, split_settings(message, self._shards)
        checks = (Call("PUT", buffer_path(name), part | {"check_only": True}) for part in parts)
        yield from together(dict(enumerate(map(ask, checks))))
        outcomes = yield from outcomes_of({shard: put(name, part) for shard, part in enumerate(parts)})
        made = {shard: outcome for shard, outcome in outcomes.items() if not isinstance(outcome, ReplayError)}
        for outcome in outcomes.values():
            if isinstance(outcome, ReplayError):
                if message.get("if_exists", "error") == "error":  # Leaves no half-made buffer.
                    yield from outcomes_of({shard: CatalogCalls.delete(self, name) for shard in made})
                raise outcome
        return merge_infos(made, self._shards)

    def describe(self, name: str, timeout: float | None) -> Steps[Info]:
        infos = yield from on_each(self._shards, partial(super().describe, name, timeout), optional=True)
        return merge_infos(infos, self._shards)

    def list_buffers(self) -> Steps[dict[str, Info]]:
        lists = yield from on_each(self._shards, super().list_buffers, optional=True)
        return {
            name: merge_infos(
                {s: infos[name] for s, infos in lists.items() if name in infos}, self._shards, checked=False
            )
            for name in sorted(set().union(*lists.values()))
        }

    def rename(self, name: str, to: str, *, replace: bool, nonce: str) -> Steps[None]:
        check = Rename(to=checked_name(to), replace=replace, nonce=nonce, check_only=True)
        yield from on_each(self._shards, partial(ask, Call("POST", f"{buffer_path(name)}/rename", check)))
        yield from on_each(self._shards, partial(super().rename, name, to, replace=replace, nonce=nonce))

    def delete(self, name: str) -> Steps[None]:
        # So that a shard that is down leaves the others unchanged.
        yield from on_each(self._shards, partial(ask, Call("GET", "/v1/buffers")))
        yield from remove_from_each(self._shards, partial(super().delete, name))


class ShardedParameters(ParameterCalls):
    """Every shard that is up gets each version, and a fetch goes to any that has the newest."""

    def __init__(self, shards: int) -> None:
        super().__init__()
        self._shards = shards

    def _highest_version(self, path: str, seen: Seen) -> Steps[int]:
        """A shard that was down has missed versions, and must not give out an old number."""
        return max(seen.version, *(latest.version for latest in (yield from self._latest(path)).values()))

    def _store(self, call: Call) -> Steps[int]:
        return max((yield from on_each(self._shards, partial(super()._store, call), optional=True)).values())

    def _look(self, path: str, newer_than: int, seen: Seen) -> Steps[tuple[Fetched, bool]]:
        by_shard = yield from self._latest(path)
        newest = max(latest.version for latest in by_shard.values())
        # While a shard is down, it may be the one that has ours.
        is_lost = len(by_shard) == self._shards and was_lost(seen, list(by_shard.values()))
        if is_lost or newest <= newer_than or newest < seen.version:
            return {"version": newest}, is_lost
        shard = secrets.choice([shard for shard, latest in by_shard.items() if latest.version == newest])
        return (yield from on_one(shard, ask(Call("GET", path, Fetch(newer_than=newer_than))))), False

    def _latest(self, path: str) -> Steps[dict[int, Seen]]:
        replies = yield from on_each(
            self._shards, partial(ask, Call("GET", path, Fetch(newer_than=2**62))), optional=True
        )
        return {shard: Seen.of(reply) for shard, reply in replies.items()}
