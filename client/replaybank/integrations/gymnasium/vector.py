"""Recording a batch of environments, each as a stream."""

import logging
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ...buffer import Buffer
from ...protocol.arrays import Array, as_array
from ...protocol.errors import InvalidRequest
from ...protocol.schema.field import Field
from .ale import AtariGames
from .batched import attribute, autoreset_of, single_space
from .infos import InfoKeys, KeyPath, is_listed, look_up_each
from .members import InfoMerger, OverwriteCheck, refuse_shared_memory
from .spaces import form_of, map_leaves, rows_at, with_rows_at
from .writer import step_of, with_known_fields

logger = logging.getLogger("replaybank")


class VectorRecorder:
    def __init__(self, env: Any, buffer: Buffer, info_keys: InfoKeys) -> None:
        self.count = int(attribute(env, "num_envs"))
        self._mode = autoreset_of(env)
        self._observation = form_of(single_space(env, "observation_space"))
        self._action = form_of(single_space(env, "action_space"))
        self._info_keys = info_keys
        base = env.unwrapped
        self._games = AtariGames(env) if isinstance(base, gym.vector.VectorEnv) and hasattr(base, "ale") else None
        self._merger: InfoMerger | None = None
        has_members = isinstance(base, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        if has_members and (self._mode == "same_step" or info_keys.defaults):
            self._merger = InfoMerger(base, (path[-1] for path in info_keys.defaults))
        self._overwrites: OverwriteCheck | None = None
        if isinstance(base, gym.vector.AsyncVectorEnv):
            self._overwrites = OverwriteCheck(base, info_keys.defaults)
        buffer = with_known_fields(buffer, self._observation, self._action, info_keys)
        self.writer = buffer.writer(num_envs=self.count, autoreset=self._mode)
        self._obs: Any = None
        self._ended = np.zeros(self.count, bool)
        self._reset_paths: set[KeyPath] | None = None
        self._last_values: dict[KeyPath, Any] = {}
        self._warned = False

    def note_reset(self, envs: Array, obs: Any, info: Any) -> None:
        self._obs, self._ended = self._observation.copy_batch(obs), self._ended & ~envs
        self.writer.reset(envs)
        if self._games:
            self._games.note_reset(info)
        if self._reset_paths is None:  # Only the first: Isaac Lab's later resets return the last step's keys too.
            self._reset_paths = {
                path
                for path in self._info_keys.defaults
                if any(value is not None for value in look_up_each(info, path, self.count))
            }

    def copy_actions(self, actions: Any) -> Any:
        taken = self._action.copy_batch(actions)
        if self.count == 1:  # ManiSkill then takes an action with the axis or without.
            taken = map_leaves(_with_env_axis, self._action.fields, taken)
        return taken

    def record(self, taken: Any, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> None:
        terminated, truncated = as_array(terminated, "terminated"), as_array(truncated, "truncated")
        previous, self._obs = self._obs, self._observation.copy_batch(obs)
        filler, was_reset = self._find_resets(terminated, truncated, info)
        following, left_out = self._obs, None
        if self._mode == "same_step" and was_reset.any():
            envs = np.flatnonzero(was_reset).tolist()
            final = self._final_observations(envs, obs, info)
            if final is None:
                # Nothing is bootstrapped from a terminal state, so its `next_obs` may repeat `obs`.
                final = rows_at(previous, envs)
                left_out = was_reset & ~_for_every_agent(terminated)
            following = with_rows_at(following, envs, final)
        unstored = filler if left_out is None else filler | left_out
        chosen = self._info_keys.fill(lambda path: self._info_column(path, info, was_reset, unstored))
        step = step_of(previous, taken, rewards, following, terminated, truncated, info=chosen)
        self.writer.add(step, skip=left_out)
        if left_out is not None and left_out.any():
            self.writer.reset(left_out)
            self._warn_of_time_limits()

    def _find_resets(self, terminated: Array, truncated: Array, info: Any) -> tuple[Array, Array]:
        """The environments that were reset in place of this step, and those that were reset after it."""
        ended_before, self._ended = self._ended, _for_every_agent(np.logical_or(terminated, truncated))
        resets = ended_before if self._mode == "next_step" else self._ended
        if self._games:
            self._games.note_step(info, terminated)
            goes_on = resets & ~self._games.restarted  # A life was lost, and the game was not.
            resets = resets & ~goes_on
            if self._mode == "next_step" and goes_on.any():
                self.writer.reset(goes_on)  # Or the writer would take this step for a filler.
        nobody = np.zeros(self.count, bool)
        return (resets if self._mode == "next_step" else nobody), (resets if self._mode == "same_step" else nobody)

    def _final_observations(self, envs: list[int], obs: Any, info: Any) -> Any:
        """The stored rows for `envs`, or None if the environment does not give them."""
        if is_listed(info):
            finals = [one.get("final_obs") for one in info]
        else:
            finals = info.get("final_obs", info.get("final_observation"))
        if finals is None:
            return None
        if not is_listed(finals):
            refuse_shared_memory(finals, obs)
            return rows_at(self._observation.copy_batch(finals), envs)
        if any(finals[env] is None for env in envs):
            return None
        rows = self._observation.copy_each([finals[env] for env in envs])
        for place, env in enumerate(envs):
            refuse_shared_memory(finals[env], obs)
            if self._overwrites:
                self._overwrites.check_observation(env, rows_at(rows, [place]), rows_at(self._obs, [env]))
        return rows

    def _info_column(self, path: KeyPath, info: Any, was_reset: Array, unstored: Array) -> list[Any]:
        values = look_up_each(info, path, self.count)
        if was_reset.any():
            values = self._before_reset(path, info, values, was_reset)
        for env in np.flatnonzero(~unstored).tolist():
            value = values[env] = self._info_keys.or_default(values[env], path)
            if isinstance(value, Mapping):
                key = path[-1]
                raise InvalidRequest(
                    f"info '{key}' is a dict: name its keys, as in info_keys={{'{key}': {{'part': 0.0}}}}"
                )
            self._last_values[path] = value
        for env in np.flatnonzero(unstored).tolist():  # Never stored, but they must have the right shape.
            values[env] = self._info_keys.or_default(self._last_values.get(path, values[env]), path)
        return values

    def _before_reset(self, path: KeyPath, info: Any, values: list[Any], was_reset: Array) -> list[Any]:
        """`values`, with the final step's in the place of those that came with a same-step reset."""
        envs = np.flatnonzero(was_reset).tolist()
        if self._games:
            finals = look_up_each(self._games.before_restart, path, self.count)
        elif "final_observation" in info and isinstance(info.get("final_info"), Mapping):
            # ManiSkill moves the whole step's info there, whichever environments ended.
            finals, envs = look_up_each(info["final_info"], path, self.count), list(range(self.count))
        else:
            finals = look_up_each(info, ("final_info", *path), self.count)
        # Any other value was added by a wrapper, such as RecordEpisodeStatistics, and describes the step.
        if self._merger:
            from_reset = bool({path[0], str(path[0]).partition(".")[0]} & self._merger.members_keys)
        else:
            from_reset = path in (self._reset_paths or ())
        for env in envs:
            if self._overwrites and finals[env] is not None:
                self._overwrites.check(env, path, finals[env], values[env])
            if finals[env] is not None or (from_reset and was_reset[env]):
                values[env] = finals[env]
        return values

    def _warn_of_time_limits(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "the environment gives no info['final_obs'], so the last step before each time limit is left out; "
                "in Isaac Lab set cfg.compute_final_obs"
            )


def _for_every_agent(flags: Array) -> Array:
    return np.asarray(flags.reshape(len(flags), -1).all(axis=1))


def _with_env_axis(field: Field, leaf: Any) -> Any:
    return leaf[None] if not field.varies and leaf.shape == field.shape else leaf
