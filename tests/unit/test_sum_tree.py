import numpy as np
import pytest

from replaybank_server.core.selectors.sum_tree import SumTree


def tree_of(masses, capacity=None):
    tree = SumTree(capacity or len(masses))
    tree.masses[: len(masses)] = masses
    tree.propagate(np.arange(len(masses)))
    return tree


def test_ties_go_to_the_later_row():
    assert tree_of([3, 2, 1]).find(np.arange(6.0))[0].tolist() == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("capacity", [3, 8, 9, 1000])
def test_the_total_lands_on_the_last_row_with_mass(capacity):
    tree = tree_of([0.1, 0.2, 0], capacity)
    assert tree.find(np.array([tree.total, tree.total * 2]))[0].tolist() == [1, 1]


@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 27, 64, 65, 513, 5000])
def test_agrees_with_cumulative_sums(capacity):
    rng = np.random.default_rng(capacity)
    tree, masses = SumTree(capacity), np.zeros(capacity)
    for _ in range(100):
        slots = rng.integers(capacity, size=rng.choice([0, 1, 3, 40, 700]))
        masses[slots] = rng.integers(0, 4, len(slots)) * rng.integers(1, 100)  # Whole numbers add up exactly.
        tree.masses[slots] = masses[slots]
        tree.propagate(slots)
        assert tree.total == masses.sum()
        if tree.total:
            assert tree.least == masses[masses > 0].min()
            targets = rng.integers(tree.total, size=50).astype(float)
            assert np.array_equal(tree.find(targets.copy())[0], np.searchsorted(masses.cumsum(), targets, "right"))
