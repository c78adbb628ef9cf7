"""The sizes and the data that every contestant is given."""

import os
from typing import Any

import numpy as np

from benchmarks.trial import FRAMES_VARIABLE

Rows = dict[str, np.ndarray]  # every field has the same leading axis
Step = dict[str, Any]

CAPACITY = 1_000_000
ALPHA = 0.6
BETA = 0.4
APPEND_ROWS = 64
STATE_BATCH = 256
PIXEL_BATCH = 32
SEQUENCE_BATCH = 16
SEQUENCE_LENGTH = 64
STACK = 4
CAMERA_STEPS = 6_000
CAMERA_BATCH = 256
CAMERA_SHAPE = (128, 128, 3)
CAMERAS = ("front", "wrist")
STORED_STATE_STEPS = 60_000
# Few enough to stay in the processor's cache, like a step that an actor has just made.
REPEATED_STATE_STEPS = 1_000

_ATARI_SCALARS = {"action": np.int64(1), "reward": np.float32(1), "terminated": np.False_}
_random = np.random.default_rng(0)


def new_priorities(count: int) -> np.ndarray:
    return _random.random(count)


def state_rows(count: int) -> Rows:
    """Consecutive steps, shaped like those of MuJoCo's HalfCheetah."""

    def noise(*shape: int) -> np.ndarray:
        return _random.standard_normal(shape, dtype=np.float32)

    visited = noise(count + 1, 17)
    return {
        "obs": visited[:-1],
        "action": noise(count, 6),
        "reward": noise(count),
        "next_obs": visited[1:],
        "terminated": np.zeros(count, dtype=bool),
    }


def state_steps(count: int) -> list[Step]:
    rows = state_rows(count)
    return [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]


def frame_steps() -> list[Step]:
    """Atari steps of one 84x84 frame each."""
    return [{"frame": frame, **_ATARI_SCALARS} for frame in _recorded_frames()]


def pixel_steps() -> list[Step]:
    """Atari steps as DQN sees them: `obs` and `next_obs` are stacks that share all but one frame."""
    frames = _recorded_frames()
    windows = (frames[start : start + STACK + 1] for start in range(len(frames) - STACK))
    return [{"obs": window[:-1], "next_obs": window[1:], **_ATARI_SCALARS} for window in windows]


def camera_steps() -> list[Step]:
    """A robot's steps, with two cameras whose noise does not compress. Their names end the fields' names."""
    views = {name: _random.integers(0, 256, (CAMERA_STEPS + 1, *CAMERA_SHAPE), np.uint8) for name in CAMERAS}
    actions = _random.standard_normal((CAMERA_STEPS, 7), dtype=np.float32)
    return [
        {
            **{f"obs.{name}": frames[step] for name, frames in views.items()},
            **{f"next_obs.{name}": frames[step + 1] for name, frames in views.items()},
            **{"action": action, "reward": np.float32(1), "terminated": np.False_},
        }
        for step, action in enumerate(actions)
    ]


def _recorded_frames() -> np.ndarray:
    return np.load(os.environ[FRAMES_VARIABLE])
