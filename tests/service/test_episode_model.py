"""Interleaved writers on a real server against lists of steps."""

import numpy as np
import pytest

import replaybank as rb
from model.streams import Step


class World:
    """Two named streams, a writer that is mostly idle and a three-environment writer."""

    def __init__(self, buffer, capacity, rng):
        self.buffer, self.capacity, self.rng = buffer, capacity, rng
        self.single, self.vector = buffer.writer(), buffer.writer(num_envs=3, autoreset="next_step")
        self.live, self.newest, self.filler, self.total = [], {}, set(), 0

    def act(self):
        actor = self.rng.choice(["a", "b", "single", "vector", "clear"], p=[0.25, 0.2, 0.1, 0.42, 0.03])
        if actor == "clear":
            self.buffer.clear()
            self.live = []
            return
        count = {"single": 1, "vector": 3}.get(actor) or self.rng.choice(
            [1, 2, 3, 2 * self.capacity + 1], p=[0.3] * 3 + [0.1]
        )
        n = np.arange(self.total + 1, self.total + 1 + count)
        self.total += count
        terminated, truncated, skip = self.rng.random((3, count)) < 0.1
        rows = {"n": n, "reward": n % 7, "next_n": -n, "terminated": terminated, "truncated": truncated}
        if actor == "single":
            self.single.add({name: value[0] for name, value in rows.items()}, skip=skip[0])
            self.single.flush()
        elif actor == "vector":
            self.vector.add(rows, skip=skip)
            self.vector.flush()
        else:
            self.buffer.append(rows, stream=str(actor))
            skip[:] = False
        for i in range(count):
            self.note((actor, i * (actor == "vector")), n[i], terminated[i], truncated[i], skip[i])

    def note(self, stream, n, terminated, truncated, skip):
        if stream in self.filler:
            return self.filler.remove(stream)
        if stream[0] == "vector" and (terminated or truncated):
            self.filler.add(stream)
        previous = self.newest.pop(stream, None)
        if skip and previous:
            previous.is_before_cut = True
        if not skip:
            step = Step(n, previous.position + 1 if previous and not previous.ends else 0, terminated, truncated)
            if previous:
                previous.following = step
            self.newest[stream] = step
            self.live = [*self.live, step][-self.capacity :]


@pytest.mark.parametrize("seed", range(8))
def test_n_step_agrees_with_the_model(circular, seed):
    rng, capacity = np.random.default_rng(seed), [1, 2, 7, 27][seed % 4]
    world = World(circular(capacity, kind=["circular", "prioritized"][seed // 4]), capacity, rng)
    for _ in range(150):
        world.act()
        if not world.live:
            continue
        n_step, gamma = rng.integers(1, 6), rng.choice([0, 0.5, 1])
        batch = world.buffer.sample(40, n_step=n_step, gamma=gamma)
        paths = {step.n: step.path(n_step) for step in world.live}
        for i, path in enumerate(paths[n] for n in batch["n"]):
            last = path[-1]
            assert batch["reward"][i] == sum(gamma**k * (step.n % 7) for k, step in enumerate(path))
            assert batch.discounts[i] == gamma ** len(path) * (not last.terminated)
            assert (batch["next_n"][i], batch["terminated"][i]) == (-last.n, last.terminated)
            assert batch["truncated"][i] == last.truncated


@pytest.mark.parametrize("mode", ["pad", "within", "across"])
@pytest.mark.parametrize("seed", range(10))
def test_windows_agree_with_the_model(circular, mode, seed):
    rng = np.random.default_rng(seed)
    capacity, length = [(1, 1), (2, 2), (7, 3), (12, 5), (27, 4)][seed % 5]
    stride = 1 if mode == "within" else rng.integers(1, length + 1)
    sequences = rb.Sequences(length, stride, mode, first_only=["next_n"])
    world = World(circular(capacity, kind=["circular", "prioritized"][seed % 2], sequences=sequences), capacity, rng)
    drawn = 0
    for _ in range(150):
        world.act()
        paths = [step.path(length, mode == "across") for step in world.live if step.position % stride == 0]
        padded = [path for path in paths if mode == "pad" and (path[-1].ends or path[-1].is_before_cut)]
        whole = [path for path in paths if len(path) == length or path in padded]
        assert world.buffer.info()["drawable"] == len(whole)
        if whole:
            # Draws are stratified, so with equal masses this many hold each window twice.
            batch = world.buffer.sample(2 * len(whole))
            expected = [[step.n for step in path] + [0] * (length - len(path)) for path in whole]
            assert sorted(batch["n"].tolist()) == sorted(2 * expected)
            assert np.array_equal(batch.valid, batch["n"] > 0)
            assert np.array_equal(batch["next_n"], -batch["n"][:, 0])
            assert np.array_equal(world.buffer.get(batch.step_ids[batch.valid])["n"], batch["n"][batch.valid])
            assert np.allclose(batch.probabilities, 1 / len(whole))
            drawn += 1
    assert drawn > 10
