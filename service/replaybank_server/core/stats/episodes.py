"""Statistics of recent episodes. Appends only keep each stream's running return; the rest is worked out when asked."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest

from ..storage.store import Store, total_rewards
from ..tables.table import Table

_MAX_ELEMENTS = 256
# These keep an info request at a few milliseconds.
_MAX_STEPS = 100_000
_MAX_VALUES = 500_000


def describe_episodes(table: Table | None, asked: Sequence[str]) -> dict[str, Any]:
    """`fields` covers the reward, the action and the fields `asked` for, over those episodes' stored steps."""
    if table is None:
        return {"count": 0, "recent": 0, "return": None, "length": None, "steps": 0, "fields": {}}
    store = table.store
    schema, roles, recent = store.schema, store.blueprint.roles, store.streams.recent_episodes
    sizes = {name: math.prod(column.shape) for name, column in schema.columns.items() if not column.pooled}
    small = {name: size for name, size in sizes.items() if size <= _MAX_ELEMENTS}
    for name in asked:
        if not schema.under(name) or not small.keys() >= set(schema.under(name)):
            raise InvalidRequest(
                f"statistics need a numeric field of at most {_MAX_ELEMENTS} values, and '{name}' is not among "
                + ", ".join(small)
            )
    wanted = (roles.name("reward"), roles.name("action"), *asked)
    names = [name for prefix in wanted for name in schema.under(prefix) if name in small]
    most = min(_MAX_STEPS, _MAX_VALUES // max(sum(small[name] for name in names), 1))
    slots = store.streams.trace_back(recent, store.head, most)
    return {
        "count": store.streams.episode_count,
        "recent": len(recent),
        "return": _summary(recent["reward"]) if store.blueprint.reward else None,
        "length": _summary(recent["length"]),
        "steps": len(slots),
        "fields": {name: _summary(store.column(name, slots)) for name in names},
    }


def rewards_of(store: Store, slots: Array) -> Array:
    """Summed over the agents."""
    assert store.blueprint.reward is not None
    return total_rewards(store.column(store.blueprint.reward, slots))


def corrected_returns(store: Store, numbers: Array, old_rewards: Array) -> tuple[Array, Array]:
    """After the rewards of these sorted rows were overwritten: their episodes' last rows, and their returns now."""
    episodes, which = store.streams.episodes_through(numbers)
    with np.errstate(invalid="ignore"):
        changes = rewards_of(store, numbers % store.slots) - old_rewards
        returns = episodes["reward"] + np.bincount(which[which >= 0], changes[which >= 0], len(episodes))
    for index in np.flatnonzero(~np.isfinite(returns)):  # A NaN that stood in for a reward cannot be subtracted.
        length = episodes["length"][index]
        slots = store.streams.trace_back(episodes[index : index + 1], store.head, min(length, store.size))
        if len(slots) == length:
            returns[index] = rewards_of(store, slots).sum()
    return episodes["last"].copy(), returns


def _summary(values: Array) -> dict[str, Any] | None:
    """Over the first axis, so each has the shape of one value."""
    if not len(values):
        return None
    values = np.ascontiguousarray(np.moveaxis(values, 0, -1), np.float64)
    with np.errstate(all="ignore"):
        return {name: getattr(values, name)(axis=-1).tolist() for name in ("mean", "std", "min", "max")}
