"""Writers and learners through `kill -9`s and a bad link: python tests/support/faults.py [--kills 100] [--seed 0]

Checks that no acknowledged row is lost, doubled or torn, that no cleared row returns, and that a
snapshot is restored whole.
"""

import argparse
import itertools
import logging
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import replaybank as rb
from checks import film, noise
from proxy import Proxy
from servers import Server

FRAMES = film(97, (32, 32))
VIEWS = noise(7, (128, 128, 3))
WRITERS = 3


def rows_of(actor, n):
    """Every field follows from `actor` and `n`, so a row proves itself."""
    n = np.asarray(n)
    wide = (n[..., None] % 1000 + np.arange(50)).astype(np.float32)
    values = {"actor": n * 0 + actor, "n": n, "next_n": n + 1, "wide": wide, "frame": FRAMES[(n + actor) % 97]}
    return values | {"reward": (n % 3).astype(np.float32), "terminated": n % 50 == 49}


def views_of(n):
    """The blank stays in use for ever, and so has to be moved out of each file that is nearly dead."""
    n, views = np.array(n), VIEWS[np.array(n) % len(VIEWS)]
    views[:, 0, :8, 0] = n.astype("<i8")[:, None].view(np.uint8)
    return {"n": n, "view": views, "blank": VIEWS[n * 0]}


def assert_whole(batch):
    np.testing.assert_equal(batch.data, rows_of(batch["actor"], batch["n"]))


class Run:
    def __init__(self, url):
        self.client = client = rb.connect(url, timeout=120)
        self.kept = client.create("kept", capacity=5_000_000, kind="prioritized", min_size=1)
        self.turning = client.create("turning", capacity=500, min_size=1)
        self.cameras = client.create("cameras", capacity=150, kind="prioritized")
        self.queue = client.create("queue", capacity=200, kind="queue", min_size=1)
        self.stopping = threading.Event()

    def turns(self, pause):
        return itertools.takewhile(lambda _: not self.stopping.wait(pause), itertools.count())

    def write(self, buffer, actor):
        count = 0
        with buffer.writer() as writer:
            for _ in self.turns(0.005):
                for count in range(count + 1, count + 6):  # noqa: B020
                    writer.add(rows_of(actor, count - 1))
        return count

    def learn(self):
        with self.kept.batches(16, n_step=3, gamma=1) as batches:
            for turn in self.turns(0.002):  # noqa: B007
                batch = next(batches)
                assert np.all(batch["next_n"] - batch["n"] <= np.minimum(3, 50 - batch["n"] % 50))
                assert np.array_equal(batch["frame"], rows_of(batch["actor"], batch["n"])["frame"])
                batch.update_priorities(batch["n"] % 7)
        return turn

    def turn_over(self):
        """The only user of its buffer, so it knows exactly what must be there after each call."""
        expected, total, rng = [], 0, random.Random(0)
        for turn in self.turns(0.002):
            new = range(total, total := total + rng.randrange(1, 400))
            ids = self.turning.append(rows_of(0, new))
            self.turning.update(ids, {"wide": rows_of(0, new)["wide"]})
            expected = [*expected, *new][-500:]
            if rng.random() < 0.1:
                self.turning.clear()
                expected = []
            assert_whole(batch := self.turning.at(slice(None)))
            assert batch["n"].tolist() == expected
            version = self.client.publish("policy", [turn])
            assert self.client.fetch("policy") == (version, [turn])
        return total

    def film_and_go_back(self):
        """Large frames, whose files are read here, emptied, removed, and shared with snapshots."""
        expected, saved, total, rng = [], {}, 0, random.Random(0)
        for _ in self.turns(0.01):
            new = range(total, total := total + rng.randrange(1, 60))
            ids = self.cameras.append(views_of(new))
            self.cameras.update(ids[::7], {"view": views_of(new)["view"][::7] ^ 1})
            self.cameras.update(ids[::7], {"view": views_of(new)["view"][::7]})
            expected, label = [*expected, *new][-150:], rng.choice("abc")
            if rng.random() < 0.15:
                self.cameras.snapshot(label, replace=True)
                saved[label] = expected
            elif rng.random() < 0.1 and label in saved:
                self.client.restore("cameras", label)
                expected = saved[label]
            batch = self.cameras.at(slice(None))
            assert batch["n"].tolist() == expected
            np.testing.assert_equal(batch.data, views_of(expected))
        return total

    def read(self, writer):
        taken = []
        with self.queue.batches(16, timeout=0.2) as batches:
            while not (writer.done() and len(taken) >= writer.result()):
                try:
                    assert_whole(batch := next(batches))
                except (rb.Timeout, rb.Unavailable):
                    assert not (writer.done() and self.queue.info()["size"] == self.queue.info()["unacknowledged"] == 0)
                    continue
                taken += batch["n"].tolist()
        assert sorted(taken) == list(range(writer.result())), "rows were lost or doubled"
        assert taken == sorted(taken), "rows are out of order"
        return len(taken)

    def audit(self, counts):
        seen = [0] * WRITERS
        for start in range(0, len(self.kept), 5000):
            assert_whole(batch := self.kept.at(slice(start, start + 5000)))
            for actor in range(WRITERS):
                own = batch["n"][batch["actor"] == actor].tolist()
                assert own == list(range(seen[actor], seen[actor] + len(own)))
                seen[actor] += len(own)
        assert seen == counts


def survive(directory, kills, seed):
    rng, server = random.Random(seed), Server(directory / "data").start()
    with Proxy(server.url) as proxy, ThreadPoolExecutor(WRITERS + 5) as pool:
        run = Run(proxy.url)
        try:
            proxy.on_request = proxy.on_reply = lambda data: rng.choice([None] * 60 + ["drop", "cut", 0.02])
            writers = [pool.submit(run.write, run.kept, actor) for actor in range(WRITERS)]
            feeder = pool.submit(run.write, run.queue, 0)
            others = [pool.submit(run.learn), pool.submit(run.turn_over), pool.submit(run.read, feeder)]
            others.append(pool.submit(run.film_and_go_back))
            for _ in range(kills):
                time.sleep(rng.uniform(0.1, 1.6))
                server.crash_and_restart()
            run.stopping.set()
            counts, (batches, turned, queued, filmed) = ([job.result() for job in jobs] for jobs in (writers, others))
            proxy.on_request = proxy.on_reply = lambda data: None
            run.audit(counts)
        finally:
            run.stopping.set()
            server.kill()
    assert "Traceback" not in server.log.read_text()
    return {
        "rows": sum(counts),
        "batches": batches,
        "turned over": turned,
        "queued": queued,
        "filmed": filmed,
        "link faults": proxy.faults,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("replaybank").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        print(f"Survived {arguments.kills} kills:", survive(Path(directory), arguments.kills, arguments.seed))
