"""The wrappers that send each step to a buffer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

from ...buffer import Buffer
from ...protocol.errors import InvalidRequest
from ...writing.writer import Writer
from .batched import attribute, envs_to_reset, is_batched, single_space
from .infos import InfoKeys, look_up
from .spaces import Space, form_of
from .vector import VectorRecorder
from .writer import fields_of, step_of, with_known_fields


def schema_of(observation_space: Space, action_space: Space) -> dict[str, Any]:
    """The schema of what `Record` stores. For a vector environment pass its `single_` spaces."""
    return fields_of(form_of(observation_space), form_of(action_space))


def Record(env: Any, buffer: Buffer, *, info_keys: Iterable[str] | Mapping[str, Any] = ()) -> Any:
    """`env`, single, vector or a batched simulator, wrapped so that every step goes to `buffer`. Closing it flushes.

    Rows hold obs, action, reward, next_obs, terminated and truncated, and `info_keys` under `info`. For keys that
    some steps lack, give a dict of defaults.
    """
    if isinstance(env, gym.vector.VectorEnv):
        return _RecordVector(env, buffer, InfoKeys(info_keys))
    if is_batched(env):
        return _RecordSimulator(env, buffer, InfoKeys(info_keys))
    return _RecordSingle(env, buffer, InfoKeys(info_keys))


class _RecordSingle(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], buffer: Buffer, info_keys: InfoKeys) -> None:
        super().__init__(env)
        self._observation, self._action = form_of(env.observation_space), form_of(env.action_space)
        self.writer = with_known_fields(buffer, self._observation, self._action, info_keys).writer()
        self._info_keys = info_keys
        self._obs: Any = None
        self._autoresets = env.has_wrapper_attr("autoreset")  # The Autoreset wrapper works in next-step mode.
        self._filler_next: Any = False
        self._claimed_envs = attribute(env, "num_envs")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._filler_next = self._observation.copy(obs), False
        self.writer.reset()
        return obs, info

    def step(self, action: Any) -> Any:
        taken = self._action.copy(action)
        with _cut_on_error(self.writer):
            obs, reward, terminated, truncated, info = result = self.env.step(action)
            if self._claimed_envs and getattr(terminated, "shape", ()) == (self._claimed_envs,):
                raise InvalidRequest(
                    f"the environment steps {self._claimed_envs} at once, but does not say when it resets them: set "
                    "env.metadata['autoreset_mode'] to 'next_step', 'same_step' or 'disabled' before Record"
                )
            filler, self._filler_next = self._filler_next, self._autoresets and (terminated or truncated)
            previous, self._obs = self._obs, self._observation.copy(obs)
            if not filler:
                chosen = self._info_keys.fill(lambda path: self._info_keys.or_default(look_up(info, path), path))
                self.writer.add(step_of(previous, taken, reward, self._obs, terminated, truncated, info=chosen))
        return result

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close()


class _RecordBatch:
    """The calls that the two kinds of wrapper below share."""

    env: Any

    def _start(self, buffer: Buffer, info_keys: InfoKeys) -> None:
        self._recorder = VectorRecorder(self.env, buffer, info_keys)
        self.writer = self._recorder.writer

    def reset(self, **arguments: Any) -> Any:
        envs = envs_to_reset(self._recorder.count, arguments)  # First, because Gymnasium pops the mask.
        obs, info = self.env.reset(**arguments)
        self._recorder.note_reset(envs, obs, info)
        return obs, info

    def step(self, actions: Any) -> Any:
        taken = self._recorder.copy_actions(actions)
        with _cut_on_error(self.writer):
            result = self.env.step(actions)
            self._recorder.record(taken, *result)
        return result

    def close(self, **options: Any) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close(**options)


class _RecordVector(_RecordBatch, gym.vector.VectorWrapper):
    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], buffer: Buffer, info_keys: InfoKeys) -> None:
        super().__init__(env)
        self._start(buffer, info_keys)


class _RecordSimulator(_RecordBatch, gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], buffer: Buffer, info_keys: InfoKeys) -> None:
        super().__init__(env)
        self._start(buffer, info_keys)
        self.num_envs = self._recorder.count
        self.single_observation_space = single_space(env, "observation_space")
        self.single_action_space = single_space(env, "action_space")


@contextmanager
def _cut_on_error(writer: Writer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        writer.cut()
        raise
