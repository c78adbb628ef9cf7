"""A snapshot of shards is one on each, under one label."""

from functools import partial

from ..calls.call import Call, Steps, ask
from ..calls.rows import buffer_path
from ..calls.snapshots import Label, SnapshotCalls
from ..protocol.errors import Conflict, ReplayError
from ..protocol.messages import Find, Info, Restore, TakeSnapshot
from .rounds import on_each, outcomes_of, remove_from_each
from .totals import merge_infos


class ShardedSnapshots(SnapshotCalls):
    def __init__(self, shards: int) -> None:
        self._shards = shards

    def describe(self, name: str) -> Steps[dict[str, Info]]:
        lists = list((yield from on_each(self._shards, partial(super().describe, name))).values())
        labels = dict.fromkeys(label for found in lists for label in found)
        return {label: _total([found.get(label, {"fault": "a shard lacks it"}) for found in lists]) for label in labels}

    def drop(self, name: str, label: Label) -> Steps[None]:
        yield from self.describe(name)  # So that a shard that is down leaves the others unchanged.
        yield from remove_from_each(self._shards, partial(super().drop, name, label))

    def _take(self, name: str, message: TakeSnapshot) -> Steps[Info]:
        yield from on_each(self._shards, partial(ask, Call("GET", buffer_path(name), Find(brief=True))))
        if not message["replace"]:
            return _total((yield from self._take_on_all(name, message)))
        passing = f"passing-{message['nonce']}"
        yield from self._take_on_all(name, {**message, "label": passing})
        relabel = partial(super()._take, name, {**message, "taken_as": passing})
        return _total(list((yield from on_each(self._shards, relabel)).values()))

    def _take_on_all(self, name: str, message: TakeSnapshot) -> Steps[list[Info]]:
        """Or on none."""
        take = super()._take
        outcomes = yield from outcomes_of({shard: take(name, message) for shard in range(self._shards)})
        taken = {shard: outcome for shard, outcome in outcomes.items() if not isinstance(outcome, ReplayError)}
        for outcome in outcomes.values():
            if isinstance(outcome, ReplayError):
                yield from outcomes_of({shard: SnapshotCalls.drop(self, name, message["label"]) for shard in taken})
                raise outcome
        return list(taken.values())

    def _restore(self, name: str, message: Restore) -> Steps[Info]:
        restore = super()._restore
        found = yield from on_each(self._shards, partial(restore, name, {**message, "check_only": True}))
        for shard, part in found.items():
            if part["made_by"] != found[0]["made_by"] or part["shard"] != [shard, self._shards]:
                raise Conflict(
                    f"the servers' snapshots '{message['label']}' of buffer '{name}' were not taken together: "
                    "give the same URLs in the same order as then, or choose another snapshot"
                )
        return merge_infos((yield from on_each(self._shards, partial(restore, name, message))), self._shards)


def _total(parts: list[Info]) -> Info:
    for part in parts:
        if "fault" in part:
            return part
    return {key: sum(part[key] for part in parts) for key in ("size", "bytes")} | {"time": parts[0]["time"]}
