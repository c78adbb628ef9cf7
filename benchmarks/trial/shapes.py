"""The sweep: rows, batches and ways of calling that the headline workloads leave out."""

from dataclasses import dataclass, field

import numpy as np

from benchmarks.trial.data import Step

_STATE = {"obs": 17, "action": 6, "reward": 1, "next_obs": 17}
_STORED_BYTES = 400_000_000
_STORED_ROWS = 20_000
_random = np.random.default_rng(1)


@dataclass(frozen=True)
class Shape:
    """`sizes` gives each field's count of float32 values. A dot in its name is a level of nesting."""

    work: str
    sizes: dict[str, int] = field(default_factory=lambda: _STATE)
    batch: int = 256
    capacity: int | None = None  # replaybank's, if it is not the `stored` rows that the peers hold.
    prioritized: bool = True
    prefetch: bool = True
    delayed: bool = False
    envs: int | None = None

    @property
    def stored(self) -> int:
        return min(_STORED_BYTES // (4 * sum(self.sizes.values())), _STORED_ROWS, self.capacity or _STORED_ROWS)

    def rows(self, count: int) -> dict[str, np.ndarray]:
        return {name: _random.random((count, size), np.float32) for name, size in self.sizes.items()}

    def steps(self, count: int) -> list[Step]:
        rows = self.rows(count)
        return [{name: values[i] for name, values in rows.items()} for i in range(count)]


def nested(step: Step) -> Step:
    tree: Step = {}
    for name, value in step.items():
        *branches, leaf = name.split(".")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = value
    return tree


_ROWS = {
    "8_bytes": Shape("rows of 8 bytes", {"x": 2}),
    "100_fields": Shape("100 fields of 4 floats", {f"f{n}": 4 for n in range(100)}),
    "nested": Shape("10 fields, nested 1 to 10 deep", {"in." * depth + "x": 4 for depth in range(10)}),
    "40_kb": Shape("rows of 40 kB of noise, in batches of 64", {"x": 10_000}, batch=64),
    "4_mb": Shape("rows of 4 MB of noise, in batches of 4", {"x": 1_000_000}, batch=4),
}
_DELAYED = Shape("a link that delays every reply by 1 ms", delayed=True)

ADDS = {f"add_{name}": shape for name, shape in _ROWS.items()} | {
    "add_4096_envs": Shape("4,096 environments at once", envs=4096),
    "add_delayed": _DELAYED,
}
LEARNS = {f"learn_{name}": shape for name, shape in _ROWS.items()} | {
    "learn_batch_1": Shape("batches of 1", batch=1),
    "learn_batch_16": Shape("batches of 16", batch=16),
    "learn_batch_16384": Shape("batches of 16,384", batch=16_384),
    "learn_1000_rows": Shape("a capacity of 1,000", capacity=1000),
    "learn_20m_rows": Shape("20M rows (the peers hold 20,000)", capacity=20_000_000),
    "learn_circular": Shape("uniform sampling, with no priorities", prioritized=False),
    "learn_plain_calls": Shape("`sample` and `update_priorities` in a loop (the peers prefetch)", prefetch=False),
    "learn_delayed": _DELAYED,
}
