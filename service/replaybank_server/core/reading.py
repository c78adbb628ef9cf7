"""Replies from slots: plain rows, n-step transitions and windows."""

import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.columns import Layout, place_columns
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.roles import Roles
from replaybank.protocol.schema import Schema

from .store import Store

Reply = dict[str, Any]


def read_rows(store: Store, slots: Array, base: int) -> Reply:
    return _gather(store, Layout(store.schema, len(slots)), slots, base)


def read_windows(store: Store, slots: Array, base: int) -> Reply:
    sequences = store.settings.sequences
    assert sequences is not None
    paths, _ = store.streams.follow(slots, sequences.length, across=sequences.episodes == "across")
    layout = Layout(store.schema, len(slots), sequences.length, store.first_only)
    timed = tuple(name for name in store.schema.fields if name not in store.first_only)
    reply = _gather(store, layout, slots, base, timed, paths.reshape(-1))
    return reply | {"step_ids": np.where(paths >= 0, _ids(store, paths, base), -1), "first_only": store.first_only}


class NStep:
    """With k steps up to the episode's end or the stream's newest row, at most n:

    reward = sum(gamma**i * r[i]), discounts = gamma**k * (1 - terminated), and step k gives `next` and the flags.
    """

    def __init__(self, schema: Schema, roles: Roles, steps: int, gamma: float) -> None:
        purpose = f"n_step={steps}" if steps > 1 else "gamma"
        self.steps = steps
        self._reward = roles.require(schema, "reward", purpose)
        flags = roles.flags(schema, purpose)
        self._terminated = flags[0]
        self._late = (*flags, *roles.next_fields(schema, purpose)) if steps > 1 else ()
        reward, terminated = schema.fields[self._reward], schema.fields[self._terminated]
        if reward.dtype.kind != "f":
            raise InvalidRequest(f"{purpose} needs a float '{self._reward}': declare it as float32, not {reward.dtype}")
        self._agents = _count_agents(reward.shape, terminated.shape)
        if not self._agents:
            raise InvalidRequest(
                f"{purpose} needs '{self._terminated}' {terminated.shape} to hold one flag, or to share the agent axis "
                f"of '{self._reward}' {reward.shape}"
            )
        self._powers = gamma ** np.arange(steps + 1.0)

    def read(self, store: Store, slots: Array, base: int) -> Reply:
        count = len(slots)
        paths, lengths = store.streams.follow(slots, self.steps)
        layout = Layout(store.schema, count)
        reply = _gather(store, layout, slots, base, self._late, paths[np.arange(count), lengths - 1])
        placed = place_columns(layout)[0]
        reward = placed[self._reward].view(reply["columns"])
        if self.steps > 1:
            rewards = store.column(self._reward, paths).reshape(count, self.steps, -1)
            reward.reshape(count, -1)[:] = np.einsum("bsr,s->br", rewards, self._powers[:-1])
        terminated = placed[self._terminated].view(reply["columns"]).reshape(count, self._agents, -1)
        discounts = np.empty_like(reward)
        discounts.reshape(count, self._agents, -1)[:] = np.where(
            terminated.all(axis=2, keepdims=True) if terminated.shape[2] > 1 else terminated,
            0.0,
            self._powers.take(lengths)[:, None, None],
        )
        reply["discounts"], reply["reward"] = discounts, self._reward
        return reply


def _count_agents(reward: tuple[int, ...], flags: tuple[int, ...]) -> int:
    """How many have both a reward and a flag of their own: 1 if either is the team's, 0 if the shapes clash."""
    rewards, agents = math.prod(reward), math.prod(flags)
    if rewards == 0:
        return 0
    if 1 in (rewards, agents):
        return 1
    return agents if agents in np.cumprod(reward) else 0


def _ids(store: Store, slots: Array, base: int) -> Array:
    return (slots - store.head) % store.slots + (base + store.head)


def _gather(
    store: Store, layout: Layout, slots: Array, base: int, others: tuple[str, ...] = (), other_slots: Any = None
) -> Reply:
    """The fields in `others` come from `other_slots`, and the rest from `slots`."""
    spans, other_spans, size = _spans(layout, others)
    columns = np.empty(size, np.uint8)
    store.ring.gather(slots, spans, columns)
    if others:
        store.ring.gather(other_slots, other_spans, columns)
    return {"schema": store.schema.encoded, "columns": columns, "ids": _ids(store, slots, base)}


@functools.lru_cache(maxsize=256)
def _spans(layout: Layout, others: Collection[str]) -> tuple[Array, Array, int]:
    placed, size = place_columns(layout)
    spans = np.array([(column.offset, column.size, start) for column, start, _ in placed.values()])
    is_other = np.array([name in others for name in placed])
    return spans[~is_other], spans[is_other], size
