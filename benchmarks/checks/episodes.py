"""What windows cost as a buffer grows, and what episode statistics cost an append."""

from functools import partial

import numpy as np

import replaybank as rb
from benchmarks.checks.rigs import Figures, learner, rates_in_turn
from benchmarks.trial import data
from benchmarks.trial.servers import logged_server


def _windows(client: rb.Client, steps: int) -> rb.Buffer:
    """From 50 interleaved environments, so that a window's steps are not neighbours in memory."""
    buffer = client.create(str(steps), capacity=steps, kind="prioritized", sequences=rb.Sequences(64))
    with buffer.writer(num_envs=50, autoreset="same_step") as writer:
        step = data.state_rows(50)
        for turn in range(steps // 50):
            writer.add(step | {"terminated": (np.arange(50) + turn) % 500 == 0})
    return buffer


def measure() -> Figures:
    with logged_server() as client:
        small, large = rates_in_turn(*(learner(_windows(client, steps), 16) for steps in (100_000, 10_000_000)))
        yield "`batches(16)` of 64-step windows from 100k steps", small, "batches/s"
        yield "Cost of the same from 10M steps", small / large, "x"
    with logged_server() as client:
        rows = data.state_rows(64) | {"terminated": np.arange(64) % 16 == 0}
        # Without a `terminated` role there are no episodes to count.
        unflagged = {name.replace("terminated", "flag"): values for name, values in rows.items()}
        buffers = (client.create(name, capacity=100_000, kind="prioritized") for name in "ab")
        appends = (partial(next(buffers).append, values, stream="a") for values in (rows, unflagged))
        counting, plain = rates_in_turn(*appends, rounds=11)
        yield "64-row appends with episode statistics, against none", counting / plain, "x"
