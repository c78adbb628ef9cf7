"""How long a million state rows take to import and export, with a durable buffer on a local server."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from benchmarks.trial.servers import logged_server

ROWS = 1_000_000
EPISODE_STEPS = 1000


def _half_cheetah_sized() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    states = rng.random((ROWS + 1, 17), np.float32)
    return {
        "observations": states[:-1],
        "next_observations": states[1:],
        "actions": rng.random((ROWS, 6), np.float32),
        "rewards": rng.random(ROWS, np.float32),
        "terminals": np.zeros(ROWS, bool),
        "timeouts": np.arange(1, ROWS + 1) % EPISODE_STEPS == 0,
    }


def measure() -> Iterator[tuple[str, float, str]]:
    with tempfile.TemporaryDirectory() as folder, logged_server() as client:
        npz, hdf5, exported = (Path(folder, name) for name in ("flat.npz", "flat.hdf5", "export.npz"))
        arrays = _half_cheetah_sized()
        np.savez(npz, **arrays)
        with h5py.File(hdf5, "w") as file:
            file.update(arrays)
        for what, path in {"flat .npz": npz, "flat HDF5": hdf5, "an export": exported}.items():
            start = time.perf_counter()
            buffer = client.import_dataset("rows", path, kind="prioritized", durable=True)
            yield f"import 1M state rows from {what}", time.perf_counter() - start, "s"
            if path == npz:
                start = time.perf_counter()
                buffer.export(exported)
                yield "export 1M state rows", time.perf_counter() - start, "s"
            client.delete("rows")
