"""Recording Gymnasium environments."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..buffer import Buffer
from ..lanes import checked_autoreset
from ..protocol.arrays import as_array, cast
from ..protocol.errors import InvalidRequest
from ..protocol.field import Field

Env = gym.Env[Any, Any]
VectorEnv = gym.vector.VectorEnv[Any, Any, Any]
Space = gym.Space[Any]


def schema_of(observation_space: Space, action_space: Space) -> dict[str, Any]:
    """The schema of what `Record` stores. For a vector environment pass its `single_` spaces."""
    observation, flag = _fields_of(observation_space), Field((), "bool")
    return _step(observation, _fields_of(action_space), Field((), "float32"), observation, flag, flag)


def Record(env: Any, buffer: Buffer, *, info_keys: Iterable[str] | Mapping[str, Any] = ()) -> Any:
    """`env`, single or vector, wrapped so that every step goes to `buffer`. Closing it flushes.

    Rows hold obs, action, reward, next_obs, terminated and truncated, and `info_keys` under `info`. For keys that
    some steps lack, give a dict of defaults.
    """
    names = [info_keys] if isinstance(info_keys, str) else info_keys
    defaults = dict(info_keys) if isinstance(info_keys, Mapping) else dict.fromkeys(names)
    return (_RecordVector if isinstance(env, gym.vector.VectorEnv) else _RecordSingle)(env, buffer, defaults)


class _RecordSingle(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, buffer: Buffer, defaults: dict[str, Any]) -> None:
        super().__init__(env)
        schema_of(env.observation_space, env.action_space)
        self.writer = buffer.writer()
        self._defaults = defaults
        self._obs: Any = None
        self._autoresets = env.has_wrapper_attr("autoreset")  # The Autoreset wrapper works in next-step mode.
        self._filler_next: Any = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._filler_next = _copy(self.observation_space, obs), False
        self.writer.reset()
        return obs, info

    def step(self, action: Any) -> Any:
        taken = _copy(self.action_space, action)
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        previous, self._obs = self._obs, _copy(self.observation_space, obs)
        filler, self._filler_next = self._filler_next, self._autoresets and (terminated or truncated)
        if not filler:
            chosen = {key: _required(info.get(key, default), key) for key, default in self._defaults.items()}
            self.writer.add(_step(previous, taken, reward, self._obs, terminated, truncated, chosen))
        return result

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close()


class _RecordVector(gym.vector.VectorWrapper):
    def __init__(self, env: VectorEnv, buffer: Buffer, defaults: dict[str, Any]) -> None:
        super().__init__(env)
        schema_of(env.single_observation_space, env.single_action_space)
        # The attribute comes first: vector environments of one class can share one metadata dict.
        self._mode = checked_autoreset(getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode")))
        self.writer = buffer.writer(num_envs=env.num_envs, autoreset=self._mode)
        self._defaults = defaults
        self._obs: Any = None
        self._ended = np.zeros(env.num_envs, bool)
        self._chosen: dict[str, Any] = {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        envs = np.array((options or {}).get("reset_mask", True))  # Gymnasium pops it.
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._ended = _copy(self.single_observation_space, obs), self._ended & ~envs
        self.writer.reset(envs)
        return obs, info

    def step(self, actions: Any) -> Any:
        space = self.single_observation_space
        taken = _copy(self.single_action_space, actions)
        obs, rewards, terminated, truncated, info = result = self.env.step(actions)
        previous, self._obs = self._obs, _copy(space, obs)
        following, ended = self._obs, np.logical_or(terminated, truncated)
        was_reset = ended & (self._mode == "same_step")
        if was_reset.any():
            following = _copy(space, obs)
            for env in np.flatnonzero(was_reset):
                _assign(space, following, env, info["final_obs"][env])
        filler, self._ended = self._ended & (self._mode == "next_step"), ended
        self._chosen = {key: self._info_column(info, key, was_reset, filler) for key in self._defaults}
        self.writer.add(_step(previous, taken, rewards, following, terminated, truncated, self._chosen))
        return result

    def close(self, **options: Any) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close(**options)

    def _info_column(self, info: dict[str, Any], key: str, was_reset: Any, filler: Any) -> Any:
        if key in info and np.all(info.get(f"_{key}", True)) and not was_reset.any() and info[key].dtype != object:
            return info[key]

        def value(env: int) -> Any:
            if filler[env]:
                return self._chosen[key][env]  # Never stored, but it has the right shape.
            source = info.get("final_info", {}) if was_reset[env] else info
            present = key in source and (f"_{key}" not in source or source[f"_{key}"][env])
            return source[key][env] if present else _required(self._defaults[key], key)

        return np.array([value(env) for env in range(self.num_envs)])


def _step(*values: Any) -> dict[str, Any]:
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "info")
    return {name: value for name, value in zip(names, values, strict=False) if name != "info" or value}


def _required(value: Any, key: str) -> Any:
    if value is None:
        raise InvalidRequest(f"this step's info has no '{key}': give a default, as in info_keys={{'{key}': 0.0}}")
    return value


def _fields_of(space: Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _fields_of(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_fields_of, space))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Field(space.shape, space.dtype)
    raise InvalidRequest(f"a {type(space).__name__} space has no fixed shape: add its steps with buffer.writer()")


def _copy(space: Space, value: Any) -> Any:
    """Environments reuse their arrays. The copy has the space's dtype, whatever the policy's was."""
    if space.dtype is not None:
        return np.array(cast(as_array(value, "a value"), space.dtype, f"the space {space}"))
    if isinstance(space, spaces.Dict):
        return {key: _copy(part, value[key]) for key, part in space.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(map(_copy, space, value))


def _assign(space: Space, batched: Any, env: Any, value: Any) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            _assign(part, batched[key], env, value[key])
    else:
        batched[env] = value
