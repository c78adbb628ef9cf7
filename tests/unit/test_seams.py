"""A selector from outside, added as docs/architecture.md says, works with priorities, bounds and readers."""

import asyncio

import numpy as np
import pytest

import replaybank as rb
from catalogs import CALLER, OpenCatalog, chunk_of, create, sample
from replaybank_server.core.selectors import choice
from replaybank_server.core.selectors.selector import Candidates, Draw, Selector


def choose(selector, weights, options):
    count = options.get("oldest")
    return selector if count is None else Oldest(selector, weights.store, count)


class Oldest(Selector):
    """Only the first `count` candidates of another selector."""

    def __init__(self, other, store, count):
        self.condition, self.most_candidates = other.condition, count
        self._other, self._store = other, store

    def masses_of(self, slots):
        return np.where(np.isin(slots, self._slots()), self._other.masses_of(slots), np.nan)

    def candidates(self):
        masses = self._other.masses_of(self._slots())
        return Candidates(len(masses), masses.sum(), masses[masses > 0].min(initial=np.inf))

    def draw(self, rng, count):
        slots, (_, total, least) = self._slots(), self.candidates()
        shares = self._other.masses_of(slots) / total
        chosen = rng.choice(len(slots), count, p=shares)
        return Draw(slots[chosen], shares[chosen], least / total)

    def _slots(self):
        slots = self._store.slots_of(self._store.head, self._store.end)
        return slots[~np.isnan(self._other.masses_of(slots))][: self.most_candidates]


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """From the last 8 of rows 0 to 10, where row n has priority n and version n % 2."""
    monkeypatch.setattr(choice, "CHOICES", (*choice.CHOICES, choose))

    async def run(catalog, settings, options):
        service, numbers = await create(catalog, {"capacity": 8} | settings), np.arange(11)
        for rows in np.split(numbers, [5]):
            chunk = chunk_of({"n": rows, "version": rows % 2, "reward": rows, "terminated": rows < 0})
            if settings["kind"] == "prioritized":
                chunk.priorities[:] = rows
            await service.append(chunk, {}, CALLER)
        return await sample(service, 8, **options)

    with OpenCatalog(tmp_path) as catalog:
        yield lambda settings, **options: asyncio.run(run(catalog, settings, options))


@pytest.mark.parametrize(("bound", "rows"), [(None, {3, 4}), (1, {3, 5})])
def test_it_draws_by_mass_among_the_rows_that_pass_a_bound(draw, bound, rows):
    batch = draw({"kind": "prioritized", "alpha": 1, "eps": 0, "seed": 0}, oldest=2, min_version=bound, gamma=0.5)
    assert set(batch["n"].tolist()) == rows and batch.discounts.tolist() == [0.5] * 8
    np.testing.assert_allclose(batch.probabilities, batch["n"] / sum(rows))


def test_a_queue_refuses_it_by_name(draw):
    with pytest.raises(rb.InvalidRequest, match="is a queue, so it does not take oldest"):
        draw({"kind": "queue"}, oldest=2)
