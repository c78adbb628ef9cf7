"""A sample of format 1 whose snapshots link rows by the first release's rules. Never change it.

It was written by running this file with that release's packages and tests on PYTHONPATH.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np

import replaybank as rb
from servers import Server

N = np.arange(4)
ROWS = {"n": N, "reward": [1, 4, 100, 8], "next_n": N + 1, "terminated": N == 3, "truncation": N == 1}
SETTINGS = {
    "returns": {"samples_per_insert": 2, "slack": 1e6},
    "windows": {"sequences": {"length": 3}},
}


def write(path):
    from banks import CALLER, OpenBank, Settings, chunk_of

    async def fill(hosted):
        for compacted in (True, False):
            chunk = chunk_of(ROWS)
            chunk.streams[:] = 4
            await hosted.append(chunk, 0, 0, CALLER)
            if compacted:
                await hosted.journal.compact()
        await hosted.journal.keep_up(closing=True)

    with OpenBank(path) as bank:
        for name, settings in SETTINGS.items():
            asyncio.run(fill(bank.create(name, Settings(capacity=9, min_size=2, **settings), None, "error", None)))
    (path / "lock").unlink()


def check(path):
    server = Server(path).start()
    try:
        client = rb.connect(server.url)
        batch = client.buffer("returns").sample(200, n_step=3, gamma=0.5)
        assert len(set(batch.ids)) == 8
        assert set(zip(batch["n"], batch["reward"], strict=True)) == {(0, 3), (1, 4), (2, 104), (3, 8)}
        assert client.buffer("returns").info()["balance"] == 2 * 8 - 200
        batch = client.buffer("windows").sample(8)
        windows = [window[valid].tolist() for window, valid in zip(batch["n"], batch.valid, strict=True)]
        assert sorted(windows) == sorted(2 * [[0, 1], [1], [2, 3], [3]])
    finally:
        server.kill()


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
