"""`record_atari.py FILE GAME...` saves what a random player sees, as 84x84 grey frames. Needs the Atari environment."""

import sys

import ale_py
import gymnasium
import numpy as np

FRAMES_PER_GAME = 10_000


def play(game: str) -> np.ndarray:
    frames = np.empty((FRAMES_PER_GAME, 84, 84), np.uint8)
    # The wrapper skips frames itself, so the emulator must not.
    with gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1)) as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        for index in range(FRAMES_PER_GAME):
            frames[index], _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()
    return frames


if __name__ == "__main__":
    path, *games = sys.argv[1:]
    gymnasium.register_envs(ale_py)
    np.save(path, np.concatenate([play(game) for game in games]))
