"""n-step transitions, computed when sampling.

With k steps up to any agent's end or the stream's newest row, at most n: reward = sum(gamma**i * r[i]),
discounts = gamma**k * (1 - terminated), and step k gives the `next` fields and the flags.
"""

import math

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.rows.columns import Layout, place_columns

from ..blueprint import Blueprint
from ..kernels import f8, i8, kernel, prefetch, reads, writes
from ..storage.store import Store
from ..storage.streams import LINK
from .fields import Reply, gather


class NStep:
    """Made only if the schema has what it takes."""

    def __init__(self, blueprint: Blueprint, steps: int, gamma: float) -> None:
        schema, roles = blueprint.schema, blueprint.roles
        purpose = f"n_step={steps}" if steps > 1 else "gamma"
        self._steps, self._gamma = steps, gamma
        self._reward = reward = schema.columns[roles.require("reward", purpose)]
        self._terminal = blueprint.flags.terminal(purpose)
        self._late: tuple[str, ...] = ()
        if steps > 1:
            blueprint.flags.require_clear(purpose)
            self._late = (*(flag.name for flag in blueprint.flags.stops), *roles.require_next(purpose))
        flags = [schema.columns[flag.name] for flag in (self._terminal.flag, *self._terminal.time_limits)]
        terminated = max(flags, key=lambda column: math.prod(column.shape))
        if reward.dtype not in (np.float32, np.float64):
            raise InvalidRequest(f"{purpose} needs '{reward.name}' declared as float32 or float64, not {reward.dtype}")
        self._agents = _count_agents(reward.shape, terminated.shape)
        if not self._agents:
            raise InvalidRequest(
                f"{purpose} needs '{terminated.name}' {terminated.shape} to hold one flag, or to share the agent axis "
                f"of '{reward.name}' {reward.shape}"
            )

    def read(self, store: Store, slots: Array, limit: int) -> Reply:
        count, reward, rows = len(slots), self._reward, store.ring.rows
        last, returns, decays = slots.copy(), np.zeros((count, math.prod(reward.shape))), np.ones(count)
        versions = (store.gate.versions, store.gate.floor) if store.gate else (slots[:0], 0)
        _accumulate(
            store.streams.links, rows.view(np.float32), rows.view(np.float64), reward.offset, reward.dtype.itemsize,
            self._steps, self._gamma, *versions, last, returns, decays,
        )  # fmt: skip
        layout = Layout(store.schema, count)
        reply = gather(store, layout, slots, limit, self._late, last)
        placed, columns = place_columns(layout)[0], reply["columns"]
        placed[reward.name].view(columns).reshape(count, -1)[:] = returns
        terminated = self._terminal.read(lambda name: placed[name].view(columns))
        _discount(decays, terminated.reshape(count, self._agents, -1), returns.reshape(count, self._agents, -1))
        reply["discounts"], reply["reward"] = returns.astype(reward.dtype).reshape(count, *reward.shape), reward.name
        return reply


def _count_agents(reward: tuple[int, ...], flags: tuple[int, ...]) -> int:
    """How many have both a reward and a flag of their own: 1 if either is the team's, 0 if the shapes clash."""
    rewards, agents = math.prod(reward), math.prod(flags)
    if rewards == 0:
        return 0
    if 1 in (rewards, agents):
        return 1
    return agents if agents in np.cumprod(reward) else 0


@kernel(
    reads(LINK),
    reads("f4", 2),
    reads("f8", 2),
    i8,
    i8,
    i8,
    f8,
    reads("i8"),
    i8,
    writes("i8"),
    writes("f8", 2),
    writes("f8"),
)
def _accumulate(
    links: Array, singles: Array, doubles: Array, offset: int, size: int, steps: int, gamma: float,
    versions: Array, floor: int, slots: Array, returns: Array, decays: Array,
) -> None:  # fmt: skip
    """Moves `slots` to step k. `singles` and `doubles` both view the ring, whose rewards are `size` bytes each."""
    width, first = doubles.shape[1] * 8, offset // size
    walking, count = np.arange(len(slots)), len(slots)
    # Step by step over the whole batch, so that the cache misses of different paths overlap.
    for step in range(steps):
        for i in walking[:count]:
            prefetch(links, slots[i] * links.itemsize)
            prefetch(doubles, slots[i] * width + offset)
        going_on = 0
        for i in walking[:count]:
            slot = slots[i]
            for agent in range(returns.shape[1]):
                reward = singles[slot, first + agent] if size == 4 else doubles[slot, first + agent]
                returns[i, agent] += decays[i] * reward
            decays[i] *= gamma
            if step + 1 < steps and links[slot]["next"] and not links[slot]["stops_return"]:
                slot += links[slot]["next"]
                slot = slot - len(links) if slot >= len(links) else slot
                if len(versions) == 0 or versions[slot] >= floor:
                    slots[i], walking[going_on] = slot, i
                    going_on += 1
        count = going_on


@kernel(reads("f8"), reads("?", 3), writes("f8", 3))
def _discount(decays: Array, terminated: Array, discounts: Array) -> None:
    for i in range(len(decays)):
        for agent in range(terminated.shape[1]):
            over = True
            for member in range(terminated.shape[2]):  # A team's reward stops once all its members have.
                over = over and terminated[i, agent, member]
            for part in range(discounts.shape[2]):
                discounts[i, agent, part] = 0.0 if over else decays[i]
