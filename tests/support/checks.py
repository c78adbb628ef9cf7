"""Rows that carry their own number, and assertions about draws."""

from contextlib import suppress

import numpy as np


def numbered(start, stop=None):
    return {"n": np.arange(start) if stop is None else np.arange(start, stop)}


def stored(buffer, field="n"):
    batch = buffer.at(slice(None))
    return batch[field].tolist() if len(batch) else []


def probabilities(buffer, draws=2000):
    """The reported probability of each `n` that is drawn."""
    batch = buffer.sample(draws)
    return dict(sorted(zip(batch["n"].tolist(), batch.probabilities.tolist(), strict=True)))


def assert_frequencies(drawn, expected):
    expected, draws = np.asarray(expected), len(drawn)
    error = np.abs(np.bincount(drawn, minlength=len(expected)) - draws * expected)
    # Five binomial deviations; zero where the probability is zero.
    assert np.all(error <= 5 * np.sqrt(draws * expected * (1 - expected)) + 1e-9)


def film(count, shape, seed=0):
    """Distinct frames like a game's: a fixed background, and a few pixels that change."""
    rng = np.random.default_rng(seed)
    size = int(np.prod(shape))
    frames = np.tile(rng.integers(256, size=size // 8 + 1, dtype=np.uint8).repeat(8)[:size], (count, 1))
    frames[np.arange(count)[:, None], rng.integers(size, size=(count, 6))] ^= 0x55
    return frames.reshape(count, *shape)


def noise(count, shape, seed=0):
    """Frames like a camera's, which do not compress."""
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def block_files(data_dir, name="*"):
    """Those that are not empty, oldest first."""
    found = []
    for path in sorted(data_dir.glob(f"buffers/{name}.*/*.blocks")):
        with suppress(FileNotFoundError):
            found += [path] if path.stat().st_size else []
    return found
