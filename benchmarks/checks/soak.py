"""Ten minutes of appends, samples, write-backs, a queue and publishes, watching memory and disk."""

import contextlib
import itertools
import subprocess
import tempfile
import time

import numpy as np

import replaybank as rb
from benchmarks.checks.rigs import Figures, atari_steps, filled_with_states, forked, learner
from benchmarks.trial import data
from benchmarks.trial.meters import resident_bytes

_SECONDS = 600


def _act(client: rb.Client) -> None:
    steps, queue, rows = atari_steps(10**8), client.buffer("queue"), data.state_rows(64)
    while True:
        with client.buffer("atari").writer() as writer:  # Actors come and go.
            for step in itertools.islice(steps, 500):
                writer.add(step)
        queue.append(rows)
        queue.sample(64)
        time.sleep(0.05)


def _learn(client: rb.Client) -> None:
    states, step = client.buffer("states"), learner(client.buffer("atari"), 32)
    while True:
        step()
        batch = states.sample(1024)
        states.update(batch.ids, {"obs": batch["obs"] + 1})
        client.publish("policy", {"weights": batch["obs"]})
        time.sleep(0.01)


def measure() -> Figures:
    with tempfile.TemporaryDirectory() as directory, rb.local(data_dir=directory) as client:
        atari = client.create("atari", capacity=200_000, kind="prioritized")
        client.create("queue", capacity=1000, kind="queue")
        filled_with_states(client, "states", 200_000)
        levels = []
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(forked(role, client)) for role in (_act, _learn)]
            for _ in range(_SECONDS // 2):
                time.sleep(2)
                disk = subprocess.run(["du", "-sb", directory], capture_output=True).stdout.split()[0]
                levels.append((resident_bytes(client.pid), int(disk)))
            if not all(worker.is_alive() for worker in workers):
                raise RuntimeError("a worker failed")
        yield "Atari steps appended", atari.info()["counters"]["appended"], "steps"
    _, early, *_, late = np.array_split(np.array(levels) / 1e6, 5)
    for column, what in enumerate(("memory", "disk use")):
        yield f"Highest {what} in minutes 3 and 4", early[:, column].max(), "MB"
        yield f"Highest {what} in minutes 9 and 10", late[:, column].max(), "MB"
