"""What a learner gets."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from .protocol.arrays import Array
from .protocol.columns import owned, read_columns
from .protocol.errors import InvalidRequest
from .retry import Reply


class Updated(NamedTuple):
    """How many of the ids given named a stored row, and how many a row that is gone."""

    applied: int
    stale: int


class Batch:
    """Rows as writable, contiguous NumPy arrays that the caller owns.

    `data` has the structure that was appended. `probabilities` is each row's chance of being drawn, and None for
    rows that were read by id or position.
    """

    def __init__(self, reply: Reply, update: Callable[[Array, Any], Any]) -> None:
        self.data: dict[Any, Any] = {}
        self._fields: dict[str, Any] = {}
        if reply["schema"] is not None:
            schema, self._fields = read_columns(reply)
            self.data = schema.structure.fill(self._fields)
        self.ids: Array = owned(reply["ids"])
        self.probabilities: Array | None = _optional(reply, "probabilities")
        self._least_probability: float = reply.get("least_probability", 0.0)
        self._update = update

    def __getitem__(self, name: Any) -> Any:
        """A top-level entry of `data`, or a nested field by its dotted name."""
        if name in self.data:
            return self.data[name]
        if name not in self._fields:
            raise KeyError(f"{name!r} is not among the fields {', '.join(self._fields)}")
        return self._fields[name]

    def __contains__(self, name: Any) -> bool:
        return name in self.data or name in self._fields

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} rows: {', '.join(self._fields)}>"

    def weights(self, beta: float, normalize: Literal["batch", "buffer"] = "batch") -> Array:
        """Importance weights `(N * P) ** -beta` over the largest in the batch or the buffer, as float32."""
        if self.probabilities is None:
            raise InvalidRequest("these rows were not drawn at random, so they have no weights")
        if not 0 <= beta < math.inf:
            raise InvalidRequest(f"beta must be at least 0, not {beta}")
        if normalize not in ("batch", "buffer"):
            raise InvalidRequest(f"normalize must be 'batch' or 'buffer', not {normalize!r}")
        least = self.probabilities.min() if normalize == "batch" else self._least_probability
        return ((least / self.probabilities) ** beta).astype(np.float32)

    def update_priorities(self, priorities: Any) -> None:
        """Sets one priority for each row. For a batch from `batches` it travels with the next request."""
        self._update(self.ids, priorities)


def _optional(reply: Reply, name: str) -> Array | None:
    return owned(reply[name]) if name in reply else None
