"""ALE's own vector environment, which may end an episode without a reset, and has no `final_info`."""

from typing import Any

import numpy as np

from ...protocol.arrays import Array, as_array
from ...protocol.errors import InvalidRequest
from .infos import look_up_each

_COUNTERS = ("lives", "frame_number", "episode_frame_number")


class AtariGames:
    """Follows each game's counters from step to step."""

    def __init__(self, env: Any) -> None:
        self._count = env.num_envs
        if getattr(env.unwrapped, "batch_size", self._count) != self._count:
            raise InvalidRequest("with a batch_size below num_envs each step is of other games: leave batch_size out")
        self._lives = self._first_frame = np.zeros(self._count, np.int64)
        self._outlives_a_life = False  # Never under `episodic_life`, which the environment does not reveal.
        self.restarted: Array = np.zeros(self._count, bool)
        self.before_restart: dict[str, Array] = {}  # The info of a game that a same-step reset has replaced.

    def note_reset(self, info: Any) -> None:
        self._lives, frame, episode_frame = (self._column(info, name) for name in _COUNTERS)
        self._first_frame = frame - episode_frame

    def note_step(self, info: Any, terminated: Array) -> None:
        lives, first_frame = self._lives, self._first_frame
        self.note_reset(info)
        self.restarted = self._first_frame != first_frame
        self._outlives_a_life |= bool(((self._lives < lives) & ~self.restarted).any())
        lives_left = 0 if self._outlives_a_life else np.maximum(lives - 1, 0)
        self.before_restart = {
            "env_id": self._column(info, "env_id"),
            "lives": np.where(terminated, lives_left, lives),
            "frame_number": self._first_frame,
            "episode_frame_number": self._first_frame - first_frame,
        }

    def _column(self, info: Any, name: str) -> Array:
        return as_array(look_up_each(info, (name,), self._count), f"info '{name}'")
