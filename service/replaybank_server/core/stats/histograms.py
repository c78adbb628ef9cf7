"""Histograms whose cost does not grow with the buffer."""

from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array

from ..tables.ring import RingTable

_BINS = 32
_ROWS = 2048
_WIDE_RATIO = 50  # Between the largest and the least priority. From here on, equal bins would hide the small ones.


def priority_histogram(table: RingTable) -> dict[str, Any] | None:
    """Of the drawable rows among a bounded choice. `zeros` counts those that a logarithmic axis has no place for."""
    slots = (table.store.head + _spread(table.size)) % table.store.slots
    values = table.priorities_of(slots[~np.isnan(table.weights.masses_of(slots))])
    if not len(values):
        return None
    positive = values[values > 0]
    if len(positive) and positive.max() / _WIDE_RATIO > positive.min():
        logs = np.log(positive)
        edges, counts = _binned(logs, logs.min(), logs.max(), _BINS)
        return {"edges": np.exp(edges), "counts": counts, "logarithmic": True, "zeros": len(values) - len(positive)}
    edges, counts = _binned(values, values.min(), values.max(), _BINS)
    return {"edges": edges, "counts": counts, "logarithmic": False, "zeros": 0}


def age_histogram(ages: Array, size: int) -> dict[str, Any] | None:
    """The axis covers the whole buffer, so that a preference for new rows shows."""
    if not len(ages):
        return None
    stop = max(size, int(ages.max()) + 1)
    width = -(-stop // _BINS)  # Whole rows, or some bins would hold more ages than others.
    counts = np.bincount(ages // width, minlength=-(-stop // width))
    return {"edges": np.arange(len(counts) + 1) * width, "counts": counts, "logarithmic": False, "zeros": 0}


def _spread(size: int) -> Array:
    """One position from each of equal strata. A fixed stride could fall in step with interleaved actors."""
    if size <= _ROWS:
        return np.arange(size)
    bounds = np.arange(_ROWS + 1) * size // _ROWS
    # A generator of its own leaves seeded runs alone, and a fixed seed keeps an idle buffer's picture still.
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def _binned(values: Array, low: float, high: float, bins: int) -> tuple[Array, Array]:
    """np.histogram raises where the range is too narrow for its bins."""
    if low == high:
        return np.array([low, high]), np.array([len(values)])
    which = np.minimum(((values - low) / (high - low) * bins).astype(np.int64), bins - 1)
    return np.linspace(low, high, bins + 1), np.bincount(which, minlength=bins)
