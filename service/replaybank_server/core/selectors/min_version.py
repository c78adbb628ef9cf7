"""Only the rows, or windows, of a policy version that is new enough."""

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.messages import SampleOptions

from .selector import Candidates, Draw, Selector, Weights
from .versions import VersionIndex


def choose(selector: Selector, weights: Weights, options: SampleOptions) -> Selector:
    bound = options.get("min_version")
    if bound is None:
        return selector
    assert selector is weights, "its index is built on the weights, so it comes first"
    weights.store.blueprint.require_version()
    return MinVersion(VersionIndex.of(weights), bound)


class MinVersion(Selector):
    def __init__(self, index: VersionIndex, bound: int) -> None:
        self.condition = f" of version {bound} or later"
        self._index = index
        self._bound = bound

    def masses_of(self, slots: Array) -> Array:
        indexed = self._index.slots[slots]
        return np.where(indexed["version"] >= self._bound, indexed["mass"], np.nan)

    def candidates(self) -> Candidates:
        view = self._index.view(self._bound)
        return Candidates(view.rows, view.tree.total, view.tree.least)

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        self._index.count_passed_over(self._bound)
        return self._index.view(self._bound).draw(rng, count)
