"""Recording Gymnasium environments."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..buffer import Buffer
from ..lanes import checked_autoreset
from ..protocol.arrays import as_array, cast
from ..protocol.errors import InvalidRequest
from ..protocol.field import Field
from ..writer import Writer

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
        with _cut_on_error(self.writer):
            obs, reward, terminated, truncated, info = result = self.env.step(action)
            filler, self._filler_next = self._filler_next, self._autoresets and (terminated or truncated)
            previous, self._obs = self._obs, _copy(self.observation_space, obs)
            if not filler:
                chosen = _chosen(self._defaults, lambda path, default: _look_up(info, path, default))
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
        self._columns: dict[tuple[str, ...], list[Any]] = {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        envs = np.array((options or {}).get("reset_mask", True))  # Gymnasium pops it.
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._ended = _copy(self.single_observation_space, obs), self._ended & ~envs
        self.writer.reset(envs)
        return obs, info

    def step(self, actions: Any) -> Any:
        taken = _copy(self.single_action_space, actions)
        with _cut_on_error(self.writer):
            result = self.env.step(actions)
            self._record(taken, *result)
        return result

    def _record(self, taken: Any, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> None:
        space, ended = self.single_observation_space, np.logical_or(terminated, truncated)
        filler, self._ended = self._ended & (self._mode == "next_step"), ended
        previous, self._obs = self._obs, _copy(space, obs)
        following, was_reset = self._obs, ended & (self._mode == "same_step")
        if was_reset.any():
            following = _copy(space, obs)
            for env in np.flatnonzero(was_reset):
                _assign(space, following, env, info["final_obs"][env])

        def column(path: tuple[str, ...], default: Any) -> Any:
            # A filler's value is never stored, but must have the right shape.
            self._columns[path] = [
                self._columns[path][env]
                if filler[env] and path in self._columns
                else _look_up(info.get("final_info", {}) if was_reset[env] else info, path, default, env)
                for env in range(self.num_envs)
            ]
            return self._columns[path]

        chosen = _chosen(self._defaults, column)
        self.writer.add(_step(previous, taken, rewards, following, terminated, truncated, chosen))

    def close(self, **options: Any) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close(**options)


@contextmanager
def _cut_on_error(writer: Writer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        writer.cut()
        raise


def _step(*values: Any) -> dict[str, Any]:
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "info")
    return {name: value for name, value in zip(names, values, strict=False) if name != "info" or value}


def _chosen(defaults: Mapping[str, Any], value: Callable[[Any, Any], Any], path: tuple[str, ...] = ()) -> Any:
    return {
        key: _chosen(default, value, (*path, key)) if isinstance(default, Mapping) else value((*path, key), default)
        for key, default in defaults.items()
    }


def _look_up(info: Any, path: tuple[str, ...], default: Any, env: int | None = None) -> Any:
    """A vector environment's info has arrays for values, and beside each key a mask of who has it."""
    for key in path:
        if key not in info or (env is not None and f"_{key}" in info and not info[f"_{key}"][env]):
            if default is None:
                raise InvalidRequest(
                    f"this step's info has no '{key}': give a default, as in info_keys={{'{key}': 0.0}}"
                )
            return default
        info = info[key]
    if env is not None and isinstance(info, Mapping):
        raise InvalidRequest(f"info '{key}' is a dict: name its keys, as in info_keys={{'{key}': {{'part': 0.0}}}}")
    return info if env is None else info[env]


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
