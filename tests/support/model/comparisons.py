"""Assertions that what a server gave agrees with the model."""

import numpy as np
import pytest

from .queue import Queue


def assert_values(data, expected):
    """`expected` has a dict for each row."""
    assert data.keys() == expected[0].keys()
    for name, found in data.items():
        wanted = [values[name] for values in expected]
        assert np.array_equal(found, wanted), f"'{name}' is {found}, not {wanted}, for n={data['n']}"


def assert_rows(batch, rows):
    assert batch.ids.tolist() == [row.id for row in rows]
    if rows:
        assert_values(batch.data, [row.values for row in rows])


def assert_drawn(batch, ring, bound, n_step=1, gamma=None):
    """Everything about a ring's batch but its probabilities."""
    drawable = {row.id: row for row in ring.drawable(bound)}
    assert set(batch.ids.tolist()) <= drawable.keys()
    rows = [drawable[row_id] for row_id in batch.ids.tolist()]
    if ring.sequences:
        _assert_windows(batch, ring, [ring.window(row) for row in rows])
    elif gamma is None:
        assert_rows(batch, rows)
    else:
        values, discounts = zip(*(ring.n_step(row, n_step, gamma, bound) for row in rows), strict=True)
        assert_values(batch.data, values)
        assert batch.discounts.tolist() == list(discounts)


def _assert_windows(batch, ring, windows):
    blank = {name: "" if name == "text" else np.zeros_like(value) for name, value in windows[0][0].values.items()}
    expected, step_ids = [], []
    for window in windows:
        padding = ring.length - len(window)
        steps = [row.values for row in window] + [blank] * padding
        values = {name: [step[name] for step in steps] for name in blank}
        expected.append(values | {name: steps[0][name] for name in ring.sequences.first_only})
        step_ids.append([row.id for row in window] + [-1] * padding)
    assert batch.step_ids.tolist() == step_ids
    assert np.array_equal(batch.valid, batch.step_ids >= 0)
    assert_values(batch.data, expected)


def has_probabilities(batch, probabilities):
    return np.allclose(batch.probabilities, [probabilities.get(row_id, -1) for row_id in batch.ids.tolist()], atol=0)


def assert_info(info, model):
    """Brings the model up to date with what it cannot know."""
    assert (info["size"], info["capacity"]) == (len(model.rows), model.capacity)
    if model.rows:
        assert info["first_id"] == model.rows[0].id
    for name in model.inexact:
        assert info["counters"][name] >= model.counters[name], name
        model.counters[name] = info["counters"][name]
    assert {name: info["counters"][name] for name in model.counters} == model.counters
    _assert_episodes(info["episodes"], model)
    if isinstance(model, Queue):
        assert (info["drawable"], info["unacknowledged"]) == (len(model.rows), model.unacknowledged)
        return
    assert info["drawable"] == len(model.drawable())
    assert info["max_priority"] == (model.max_priority if model.is_prioritized else None)
    if model.ratio.samples_per_insert and not model.ratio.is_exact:
        model.ratio.balance = info["balance"]
    assert info["balance"] == (model.ratio.balance if model.ratio.samples_per_insert else None)


def _assert_episodes(found, model):
    recent = model.episodes[-100:]
    assert found["count"] == len(model.episodes)
    assert found["length"] == _summary([len(episode) for episode in recent])
    assert found["return"] == _summary([sum(row.values[model.reward] for row in episode) for episode in recent])
    if not isinstance(model, Queue):
        rewards = [row.values[model.reward] for episode in recent for row in episode if row in model.rows]
        assert (found["steps"], found["fields"].get(model.reward)) == (len(rewards), _summary(rewards))


def _summary(values):
    if not values:
        return None
    values = np.array(values, np.float64)
    return pytest.approx({"mean": values.mean(), "std": values.std(), "min": values.min(), "max": values.max()})
