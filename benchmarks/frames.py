"""The file of real Atari frames behind the pixel workloads, recorded on first use."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.environments import Environment, peers_home, run_setup

_ATARI = Environment("atari", ("gymnasium", "ale-py", "opencv-python-headless"))


def frames_file(games: Sequence[str]) -> Path:
    path = peers_home() / f"{'-'.join(games)}.npy"
    if not path.exists():
        recorder = Path(__file__).with_name("record_atari.py")
        # Renamed once whole, so that an interrupted recording is not mistaken for a finished one.
        partial = path.with_suffix(".partial.npy")
        run_setup(f"recording {', '.join(games)}", _ATARI.python(), recorder, partial, *games)
        partial.rename(path)
    return path
