"""Every row alike."""

import numpy as np

from replaybank.protocol.arrays import Array

from .selector import Candidates, Draw, Weights


class Uniform(Weights):
    def candidates(self) -> Candidates:
        size = self.store.size
        return Candidates(size, size, 1.0)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        store, size = self.store, self.store.size
        numbers = (rng.random(count) * size).astype(np.int64)
        numbers += store.head
        return Draw(numbers % store.slots, np.full(count, 1 / size), 1 / size)

    def masses_of(self, slots: Array) -> Array:
        store = self.store
        return np.where((slots - store.head) % store.slots < store.size, 1.0, np.nan)
