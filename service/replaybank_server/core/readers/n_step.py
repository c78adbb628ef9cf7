"""n-step transitions, computed when sampling.

With k steps up to any agent's end, a step below `min_version` or the stream's newest row, at most n:
reward = sum(gamma**i * r[i]), discounts = gamma**k * (1 - terminated), and step k gives the `next` fields and flags.
"""

import math
from typing import Annotated

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_REPLY_BYTES
from replaybank.protocol.messages import Rows, SampleOptions
from replaybank.protocol.rows.columns import Layout, place_columns

from ..kernels import Floats, FloatsOut, IntsOut, kernel, reads, writes
from ..storage.links import STOPS_RETURN
from ..storage.store import Store
from .reader import Reader, check_reply_size


def choose(store: Store, options: SampleOptions, limit: int) -> Reader | None:
    gamma = options.get("gamma")
    return None if gamma is None else NStep(store, limit, options.get("n_step", 1), gamma, options.get("min_version"))


class NStep(Reader):
    """Made only if the schema has what it takes."""

    def __init__(self, store: Store, limit: int, n: int, gamma: float, min_version: int | None) -> None:
        super().__init__(store, limit)
        blueprint, schema, roles = store.blueprint, store.schema, store.blueprint.roles
        purpose = f"n_step={n}" if n > 1 else "gamma"
        self._n, self._gamma, self._min_version = n, gamma, min_version
        self._reward = reward = schema.columns[roles.require("reward", purpose)]
        self._terminal = blueprint.flags.terminal(purpose)
        self._late: tuple[str, ...] = ()
        if n > 1:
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

    def check(self) -> None:
        if self._n > 1 and self.store.streams.unlinked_end > self.store.head:
            raise InvalidRequest(
                "n_step needs consecutive steps, but the buffer holds rows without a stream: "
                "add them with a writer or append(stream=)"
            )

    def read(self, slots: Array) -> Rows:
        store, count, reward = self.store, len(slots), self._reward
        check_reply_size(count, count * self._n * reward.size, MAX_REPLY_BYTES)  # All their rewards are gathered.
        paths = store.streams.follow(slots, self._n, STOPS_RETURN)
        if self._min_version is not None:
            paths[np.logical_or.accumulate(store.versions_of(paths) < self._min_version, axis=1)] = -1
        rewards = store.column(reward.name, paths).reshape(count, self._n, -1).astype(np.float64, copy=False)
        last, returns, decays = np.empty_like(slots), np.zeros((count, rewards.shape[2])), np.empty(count)
        _sum_rewards(paths, rewards, self._gamma, last, returns, decays)
        layout = Layout(store.schema, count)
        rows = self.gather(layout, slots, self._late, last)
        placed, columns = place_columns(layout)[0], rows["columns"]
        placed[reward.name].view(columns).reshape(count, -1)[:] = returns
        terminated = self._terminal.read(lambda name: placed[name].view(columns))
        _discount(decays, terminated.reshape(count, self._agents, -1), returns.reshape(count, self._agents, -1))
        rows["per_row"]["discounts"] = returns.astype(reward.dtype).reshape(count, *reward.shape)
        rows["reward"] = reward.name
        return rows


def _count_agents(reward: tuple[int, ...], flags: tuple[int, ...]) -> int:
    """How many have both a reward and a flag of their own: 1 if either is the team's, 0 if the shapes clash."""
    rewards, agents = math.prod(reward), math.prod(flags)
    if rewards == 0:
        return 0
    if 1 in (rewards, agents):
        return 1
    return agents if agents in np.cumprod(reward) else 0


@kernel
def _sum_rewards(
    paths: Annotated[Array, reads("i8", 2)],
    rewards: Annotated[Array, reads("f8", 3)],
    gamma: float,
    last: IntsOut,
    returns: Annotated[Array, writes("f8", 2)],
    decays: FloatsOut,
) -> None:
    for i in range(len(paths)):
        decays[i] = 1.0
        for step in range(paths.shape[1]):
            if paths[i, step] < 0:
                break
            for agent in range(returns.shape[1]):
                returns[i, agent] += decays[i] * rewards[i, step, agent]
            last[i], decays[i] = paths[i, step], decays[i] * gamma


@kernel
def _discount(
    decays: Floats, terminated: Annotated[Array, reads("?", 3)], discounts: Annotated[Array, writes("f8", 3)]
) -> None:
    for i in range(len(decays)):
        for agent in range(terminated.shape[1]):
            over = True
            for member in range(terminated.shape[2]):  # A team's reward stops once all its members have.
                over = over and terminated[i, agent, member]
            for part in range(discounts.shape[2]):
                discounts[i, agent, part] = 0.0 if over else decays[i]
