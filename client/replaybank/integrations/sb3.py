"""Stable-Baselines3: a replay buffer whose rows live on a server, and a DQN that uses priorities."""

import copy
import logging
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ..batch import Batch
from ..batch.tensors import to_device
from ..buffer import Buffer
from ..calls.call import checked_count
from ..client import Client, connect
from ..protocol.arrays import Array, as_array
from ..protocol.errors import Conflict, InvalidRequest, NotFound
from ..reading.batches import Batches
from ..writing.writer import VectorWriter
from .gymnasium import schema_of
from .gymnasium.spaces import Space, leaves

logger = logging.getLogger("replaybank")

_BEFORE_LOAD = "before-sb3-load"
_MANY_SNAPSHOTS = 8
_SETTINGS = ("kind", "if_exists", "alpha", "eps", "min_size", "max_bytes", "durable", "seed")


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class`. The options after `*` come from `replay_buffer_kwargs`; `settings` go to `create`.

    The server is first contacted when rows are added or read, so a saved model loads and predicts without one.
    Pickling, which is what `save_replay_buffer` does, takes a snapshot on the server. `load_replay_buffer` restores it.
    """

    # Defaults on the class, for pickles that lack them.
    _asked_size: int | None = None
    _saved_as: str | None = None  # The snapshot's label, in one that was just unpickled.
    _expected: tuple[list[Array], Array] | None = None  # The last `next_obs`, and where its episode goes on.

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        *,
        name: str = "sb3",
        url: str | Sequence[str] | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        prefetch: int = 2,
        handle_timeout_termination: bool = True,
        **settings: Any,
    ) -> None:
        if settings.keys() & {"token", "client", "buffer"}:
            raise InvalidRequest(
                "replay_buffer_kwargs are saved with the model, so they must hold no token, client or buffer: "
                "pass url and name, and set REPLAYBANK_TOKEN"
            )
        if unknown := sorted(settings.keys() - _SETTINGS):
            raise InvalidRequest(f"replay_buffer_kwargs has '{unknown[0]}'; the settings are {', '.join(_SETTINGS)}")
        if settings.get("kind") == "queue":
            raise InvalidRequest("kind must be 'circular' or 'prioritized': a model would wait for itself on a queue")
        if optimize_memory_usage:
            raise InvalidRequest("leave optimize_memory_usage off: the server stores each frame once in any case")
        if checked_count(n_steps, "n_steps") > 1 and gamma is None:
            raise InvalidRequest("n_steps needs the model's gamma beside it in replay_buffer_kwargs")
        connect(url)  # Sends nothing, but refuses a bad URL, such as one with a password.
        # The parent would allocate the arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.name, self.url, self.n_steps, self.gamma = name, url, n_steps, gamma
        self._prefetch = checked_count(prefetch, "prefetch", least=0)
        schema = schema_of(observation_space, action_space)
        self._settings: dict[str, Any] = {"min_size": 1, "schema": schema} | settings
        self._asked_size = buffer_size
        self._created = False
        self._buffer: Buffer | None = None
        self._writer: VectorWriter | None = None
        self._batches: dict[int, Batches] = {}  # By batch size.

    def __getstate__(self) -> dict[str, Any]:
        state = self._state()
        if self._created:
            state["_saved_as"] = f"sb3-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
            self.buffer.snapshot(state["_saved_as"])
            count = sum(label.startswith("sb3-") for label in self.buffer.snapshots())
            if count >= _MANY_SNAPSHOTS and count.bit_count() == 1:
                logger.warning(
                    "buffer '%s' has %d snapshots from save_replay_buffer, and each keeps its rows on the server's "
                    "disk: drop those whose files you no longer have",
                    self.name,
                    count,
                )
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self._state(), memo))
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        """`load_replay_buffer` tells a buffer nothing but its device. Merely reading a pickle must undo no rows."""
        super().__setattr__(name, value)
        if name == "device" and self._saved_as:
            self._go_back(self._saved_as)

    def _state(self) -> dict[str, Any]:
        self.flush()
        holding_the_token: dict[str, Any] = {"_buffer": None, "_writer": None, "_batches": {}}
        return self.__dict__ | holding_the_token | {"_expected": None, "_saved_as": None}

    def _go_back(self, label: str) -> None:
        client = connect(self.url)
        if label in client.snapshots(self.name):
            with suppress(NotFound, Conflict):  # A buffer that is gone or damaged has nothing to keep.
                client.buffer(self.name, timeout=0).snapshot(_BEFORE_LOAD, replace=True)
        self._buffer, self._saved_as = client.restore(self.name, label), None

    @property
    def buffer(self) -> Buffer:
        """The buffer on the server. Its fields are those that `Record` writes."""
        if self._buffer is None:
            client = connect(self.url)
            if self._created:
                self._buffer = client.buffer(self.name, timeout=0)
            else:
                self._buffer = client.create(self.name, capacity=self._capacity(client), **self._settings)
            self._created = True
        return self._buffer

    def _capacity(self, client: Client) -> int:
        """Whole steps of all environments, as the library counts, or what an earlier run made of the same size."""
        if self._settings.get("if_exists") == "resume" and self._asked_size:
            earlier = client.buffers().get(self.name)
            if earlier and _is_rounded(earlier["capacity"], self._asked_size):
                return earlier["capacity"]
        return self.buffer_size * self.n_envs

    def add(self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]) -> None:
        ended = np.asarray(done, bool).reshape(-1)
        if self._writer is None:
            self._writer = self._open_writer(len(ended))
        truncated = np.zeros_like(ended)
        if self.handle_timeout_termination:
            truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        obs, next_obs = (_as_stored(self.observation_space, each, self.n_envs) for each in (obs, next_obs))
        if self._was_reset(obs):
            self.note_reset()
        self._expected = None  # After a step that is refused, the next one jumps without a reset.
        self._writer.add(
            {
                "obs": obs,
                "action": _as_stored(self.action_space, action, self.n_envs),
                "reward": np.reshape(reward, -1),
                "next_obs": next_obs,
                "terminated": ended & ~truncated,
                "truncated": truncated,
            }
        )
        self._expected = [leaf.copy() for leaf in leaves(next_obs)], ~ended
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def note_reset(self) -> None:
        """Says that the environments were reset, so that unfinished episodes are not joined to the next."""
        if self._writer:
            self._writer.reset()

    def _was_reset(self, obs: Any) -> bool:
        """The library tells a buffer nothing when `learn` resets. It resets all environments, so one jump shows it."""
        if self._expected is None:
            return False
        expected, goes_on = self._expected
        for found, last in zip(leaves(obs), expected, strict=True):
            # As bytes, because NaN is not equal to itself.
            if found[goes_on].astype(last.dtype, copy=False).tobytes() != last[goes_on].tobytes():
                return True
        return False

    def _open_writer(self, n_envs: int) -> VectorWriter:
        if self._created and n_envs != self.n_envs:  # `load_replay_buffer` in a model with other environments.
            self.buffer_size, self.n_envs = max(self.buffer_size * self.n_envs // n_envs, 1), n_envs
        return self.buffer.writer(num_envs=self.n_envs, autoreset="same_step")

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return self.samples_of(self.draw(batch_size), env)

    def draw(self, batch_size: int) -> Batch:
        """The next batch as it comes from the server, with its weights and `update_priorities`."""
        # Waiting for the newest rows would cost a round trip on every step. They arrive within 100 ms anyway.
        if batch_size not in self._batches or not self._prefetch:
            self.flush()
        if batch_size not in self._batches:
            self._batches[batch_size] = self.buffer.batches(
                batch_size, prefetch=self._prefetch, n_step=self.n_steps, gamma=self.gamma
            )
        return next(self._batches[batch_size])

    def samples_of(self, batch: Batch, env: VecNormalize | None = None) -> Any:
        """`batch` with the shapes, dtypes and normalization of Stable-Baselines3's own buffers."""
        actions = batch["action"].reshape(-1, self.action_dim)
        # A sum of n rewards may be this many times as large as one before VecNormalize's clipping applies.
        span = 1.0 if self.gamma is None else sum(float(self.gamma) ** step for step in range(self.n_steps))
        rewards = batch["reward"] if env is None else self._normalize_reward(batch["reward"] / span, env) * span
        kind: Any = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(
            observations=self._observations(batch["obs"], env),
            actions=to_device(actions.astype(self._maybe_cast_dtype(actions.dtype), copy=False), self.device),
            next_observations=self._observations(batch["next_obs"], env),
            dones=self._column(batch["terminated"]),
            rewards=self._column(rewards),
            discounts=None if batch.discounts is None else self._column(batch.discounts),
        )

    def size(self) -> int:
        """Rows for each environment, as Stable-Baselines3 counts."""
        self.flush()
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.close()
        self.buffer.clear()
        super().reset()

    def flush(self) -> None:
        """Returns once every step added so far is stored."""
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        """Sends the last steps and priorities. The rows stay on the server, and training may go on."""
        self.flush()
        while self._batches:
            self._batches.popitem()[1].close()

    def _observations(self, stored: Any, env: VecNormalize | None) -> Any:
        obs, shape = self._normalize_obs(stored, env), self.obs_shape
        if isinstance(obs, dict):
            assert isinstance(shape, dict)
            return {key: to_device(value.reshape(-1, *shape[key]), self.device) for key, value in obs.items()}
        return to_device(obs.reshape(-1, *shape), self.device)

    def _column(self, values: Array) -> torch.Tensor:
        return to_device(values.astype(np.float32, copy=False).reshape(-1, 1), self.device)


def _is_rounded(capacity: int, size: int) -> bool:
    """Whether some number of environments rounds `size` down to `capacity`."""
    most_envs = min(max(size // 10, 8), 2**16)  # Any capacity would do for a number near `size`.
    return bool(np.any(size - size % np.arange(1, most_envs + 1) == capacity))


def _as_stored(space: Space, value: Any, n_envs: int) -> Any:
    """A value may be flattened, have an axis too many, or lack the axis of a single environment."""
    if isinstance(space, spaces.Dict):
        return {key: _as_stored(part, value[key], n_envs) for key, part in space.items()}
    array, shape = as_array(value, "a step's value"), (n_envs, *(space.shape or ()))
    if array.size != math.prod(shape):
        raise InvalidRequest(f"a value of shape {array.shape} does not fit n_envs={n_envs} and the space {space}")
    return array.reshape(shape)


class PrioritizedDQN(DQN):
    """DQN with prioritized replay (Schaul et al. 2016). The weights' exponent rises from `beta` to 1 during `learn`.

    `n_steps` and `gamma` are the model's own. `alpha`, `name` and the like go in `replay_buffer_kwargs`.
    """

    def __init__(self, *args: Any, beta: float = 0.4, **kwargs: Any) -> None:
        if not 0 <= beta <= 1:
            raise InvalidRequest(f"beta must be between 0 and 1, not {beta}")
        self.beta = beta
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        self.replay_buffer_class = self.replay_buffer_class or ReplayBuffer
        if not issubclass(self.replay_buffer_class, ReplayBuffer):
            raise InvalidRequest("PrioritizedDQN needs replaybank's ReplayBuffer: leave replay_buffer_class out")
        given, n_steps = self.replay_buffer_kwargs, self.n_steps
        # For this call only: DQN would warn that it ignores n_steps, and a saved copy of gamma could go out of date.
        self.replay_buffer_kwargs = {"kind": "prioritized", "n_steps": n_steps, "gamma": self.gamma} | given
        self.n_steps = 1
        try:
            super()._setup_model()
        finally:
            self.replay_buffer_kwargs, self.n_steps = given, n_steps

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        last_obs = self._last_obs
        result = super()._setup_learn(*args, **kwargs)
        # The buffer cannot see a reset whose observation equals the last one.
        if self._last_obs is not last_obs and isinstance(self.replay_buffer, ReplayBuffer):
            self.replay_buffer.note_reset()
        return result

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        assert isinstance(self.replay_buffer, ReplayBuffer)
        optimizer = self.policy.optimizer
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)
        beta = 1 - (1 - self.beta) * max(self._current_progress_remaining, 0)
        losses = []
        for _ in range(gradient_steps):
            batch = self.replay_buffer.draw(batch_size)
            values, targets = self._values_and_targets(self.replay_buffer.samples_of(batch, self._vec_normalize_env))
            row_losses = torch.nn.functional.huber_loss(values, targets, reduction="none")[:, 0]
            loss = (to_device(batch.weights(beta), self.device) * row_losses).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            batch.update_priorities((values - targets).abs())
            losses.append(loss.item())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", beta)

    def _values_and_targets(self, samples: Any) -> tuple[torch.Tensor, torch.Tensor]:
        discounts = self.gamma * (1 - samples.dones) if samples.discounts is None else samples.discounts
        with torch.no_grad():
            targets = samples.rewards + discounts * self.q_net_target(samples.next_observations).amax(1, keepdim=True)
        return self.q_net(samples.observations).gather(1, samples.actions.long()), targets
