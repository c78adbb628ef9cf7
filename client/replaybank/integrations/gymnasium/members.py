"""What Gymnasium's own vector environments lose between their members and the caller."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from ...protocol.errors import InvalidRequest
from .infos import KeyPath, look_up
from .spaces import form_of, leaves

_TRIAL_EPISODES = 8


class InfoMerger:
    """Takes the place of a vector environment's `_add_info`, which sees each member's info before the member resets.

    Gymnasium's keeps the final observation without a copy, and gives a column the dtype of the first member's value,
    so that 0.5 after 0 becomes 0.
    """

    def __init__(self, env: Any, recorded_keys: Iterable[str]) -> None:
        self._merge = env._add_info
        self._recorded_keys = set(recorded_keys)
        self.members_keys: set[str] = set()  # Of the latest info. Its other keys come from wrappers.
        env._add_info = self

    def __call__(self, merged: dict[str, Any], info: dict[str, Any], member: int) -> dict[str, Any]:
        if "final_obs" in info:
            info = info | {"final_obs": copy.deepcopy(info["final_obs"])}
        for key in self._recorded_keys:
            if key in info and isinstance(merged.get(key), np.ndarray):
                merged[key] = _widened(merged[key], info[key])
        merged = self._merge(merged, info, member)
        self.members_keys = set(merged)  # Nested dicts come through here too, but the outermost call ends last.
        return merged


def _widened(column: Any, value: Any) -> Any:
    if value is None:
        return column.astype(object) if column.ndim == 1 else column
    if isinstance(value, int | float | np.number | np.ndarray):
        return column.astype(np.result_type(column, np.asarray(value)), copy=False)
    return column


class OverwriteCheck:
    """Refuses an `AsyncVectorEnv` whose members' resets overwrite what the final step returned.

    That happens in another process, and shows only as a final value that equals the next episode's first. The two may
    truly be equal, so a trial on one more copy of the member decides.
    """

    def __init__(self, env: Any, paths: Iterable[KeyPath]) -> None:
        self._makers, self._paths = env.env_fns, list(paths)
        self._seen_to_differ: set[int | KeyPath] = set()
        self._overwrites: bool | None = None

    def check_observation(self, member: int, final: Any, first: Any) -> None:
        """Takes one stored row of each."""
        for place, (final_rows, first_rows) in enumerate(zip(leaves(final), leaves(first), strict=True)):
            if np.ndim(final_rows[0]) > 0:  # Numbers and text cannot be overwritten.
                self.check(member, place, final_rows[0], first_rows[0])

    def check(self, member: int, place: int | KeyPath, final: Any, first: Any) -> None:
        if self._overwrites is None and place not in self._seen_to_differ:
            if _same(final, first):
                with closing(self._makers[member]()) as env:
                    self._overwrites = self._try_resets(env)
            else:
                self._seen_to_differ.add(place)
        if self._overwrites:
            _refuse()

    def _try_resets(self, env: gym.Env[Any, Any]) -> bool:
        form, actions = form_of(env.observation_space), copy.deepcopy(env.action_space)
        actions.seed(0)
        env.reset()
        for _ in range(_TRIAL_EPISODES):
            final, *_, info = env.step(actions.sample())
            before = self._snapshot(form.copy(final), info)
            first, _ = env.reset()
            if _share_memory(final, first) or not _same(before, self._snapshot(form.copy(final), info)):
                return True
        return False

    def _snapshot(self, obs: Any, info: Any) -> Any:
        return obs, copy.deepcopy([look_up(info, path) for path in self._paths])


def refuse_shared_memory(final: Any, returned: Any) -> None:
    """Refuses a final observation that is a view of the one after the reset."""
    if _share_memory(final, returned):
        _refuse()


def _same(value: Any, other: Any) -> bool:
    try:
        np.testing.assert_equal(value, other)  # It walks containers, and takes NaN to equal NaN.
    except AssertionError:
        return False
    return True


def _share_memory(value: Any, other: Any) -> bool:
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return any(_share_memory(part, other.get(key)) for key, part in value.items())
    if isinstance(value, tuple) and isinstance(other, tuple):
        return any(map(_share_memory, value, other))
    if hasattr(value, "data_ptr") and hasattr(other, "data_ptr"):
        return bool(value.data_ptr() == other.data_ptr() != 0)
    return isinstance(value, np.ndarray) and isinstance(other, np.ndarray) and np.shares_memory(value, other)


def _refuse() -> None:
    raise InvalidRequest(
        "the environment's reset overwrites the observation or info of its final step: return a copy from its step, "
        "or use autoreset_mode='NextStep'"
    )
