"""Random calls on a real server against a list of rows."""

import numpy as np
import pytest

from checks import stored


class Model:
    def __init__(self, capacity, alpha, eps):
        self.capacity, self.alpha, self.eps = capacity, alpha, eps
        self.rows = {}  # id -> [n, priority], oldest first
        self.largest = 1

    def append(self, row_id, n, priority):
        self.largest = max(self.largest, priority or 0)
        self.rows[row_id] = [n, self.largest if priority is None else priority]
        if len(self.rows) > self.capacity:
            del self.rows[next(iter(self.rows))]

    def update(self, row_id, priority):
        if row_id in self.rows:
            self.rows[row_id][1] = priority
            self.largest = max(self.largest, priority)
        return row_id in self.rows

    def probabilities(self):
        masses = {row_id: (priority + self.eps) ** self.alpha for row_id, (_, priority) in self.rows.items()}
        return {row_id: mass / sum(masses.values()) for row_id, mass in masses.items() if mass}


def rows_of(n):
    return {"n": n, "small": (n % 251).astype(np.uint8), "deep": {"wide": np.outer(n, np.float32([1, 2, 3]))}}


@pytest.mark.parametrize("kind", ["circular", "prioritized"])
@pytest.mark.parametrize("seed", range(12))
def test_buffer_agrees_with_the_model(circular, kind, seed):
    rng = np.random.default_rng(seed)
    capacity = [1, 2, 3, 8, 27, 100][seed % 6]
    tuning = {"alpha": rng.choice([0.5, 1]), "eps": rng.choice([0, 0.01])} if kind == "prioritized" else {}
    buffer = circular(capacity, kind=kind, **tuning)
    model, ids, total = Model(capacity, tuning.get("alpha", 0), tuning.get("eps", 0)), [], 0
    for _ in range(120):
        action = rng.choice(["append", "update", "clear"], p=[0.6, 0.36, 0.04])
        if action == "append":
            n = np.arange(total, total := total + rng.choice([0, 1, 2, 5, capacity, 2 * capacity + 1]))
            priorities = rng.integers(0, 9, len(n)) if tuning and rng.random() < 0.5 else None
            new = buffer.append(rows_of(n), priorities=priorities).tolist()
            for i, row_id in enumerate(new):
                model.append(row_id, n[i], None if priorities is None else priorities[i])
            ids += new
        elif action == "update" and tuning and ids:
            chosen, priorities = rng.choice(ids[-2 * capacity :], 6), rng.integers(0, 20, 6)
            applied = sum(map(model.update, chosen.tolist(), priorities))
            assert buffer.update_priorities(chosen, priorities) == (applied, 6 - applied)
        elif action == "clear":
            buffer.clear()
            model = Model(capacity, model.alpha, model.eps)

        assert stored(buffer) == [n for n, _ in model.rows.values()]
        if expected := model.probabilities():
            batch = buffer.sample(20)
            chances = np.array([expected[row_id] for row_id in batch.ids])
            np.testing.assert_equal(batch.data, rows_of(np.array([model.rows[row_id][0] for row_id in batch.ids])))
            np.testing.assert_equal(buffer.get(batch.ids).data, batch.data)
            np.testing.assert_allclose(batch.probabilities, chances)
            largest = (len(model.rows) * min(expected.values())) ** -0.4
            weights = (len(model.rows) * chances) ** -0.4 / largest
            np.testing.assert_allclose(batch.weights(0.4, "buffer"), weights, rtol=1e-6)
