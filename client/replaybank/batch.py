"""What a learner gets."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from .merging import AXES, count_agents, merge
from .protocol.arrays import Array
from .protocol.columns import layout_of, owned, read_columns
from .protocol.errors import InvalidRequest
from .retry import Reply


class Updated(NamedTuple):
    """How many of the ids given named a stored row, and how many a row that is gone."""

    applied: int
    stale: int


class Batch:
    """Rows as writable, contiguous NumPy arrays that the caller owns.

    `data` has the structure that was appended. `probabilities` is each row's chance of being drawn, and None for
    rows that were read by id or position. `discounts` comes with `gamma`. Windows have `valid` and `step_ids`, of
    shape `[batch, length]`; padding is False and -1 there.
    """

    def __init__(self, reply: Reply, update: Callable[[Array, Any], Any]) -> None:
        self.data: dict[Any, Any] = {}
        self._fields: dict[str, Any] = {}
        self._layout = None if reply["schema"] is None else layout_of(reply)
        if self._layout:
            self._fields = read_columns(self._layout, reply)
            self.data = self._layout.schema.structure.fill(self._fields)
        self.ids: Array = owned(reply["ids"])
        self.probabilities: Array | None = _optional(reply, "probabilities")
        self.discounts: Array | None = _optional(reply, "discounts")
        self.step_ids: Array | None = _optional(reply, "step_ids")
        self.valid: Array | None = None if self.step_ids is None else self.step_ids >= 0
        self._least_probability: float = reply.get("least_probability", 0.0)
        self._reward: str | None = reply.get("reward")  # The field that `discounts` is shaped like.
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

    @property
    def nbytes(self) -> int:
        """The size of the fields whose shape is fixed."""
        return sum([getattr(value, "nbytes", 0) for value in self._fields.values()])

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

    def merge_axes(self, *axes: Literal["batch", "time", "agent"], shared: Iterable[str] = ()) -> "Batch":
        """A copy whose first axis is the named ones, merged in that order, with ids, weights and the rest to match.

        Whatever lacks one of the axes is repeated along it. Scalars, and the fields named in `shared`, are taken to
        have no agent axis.
        """
        layout = self._layout
        if layout is None:
            raise InvalidRequest("this batch is merged already, or has no fields")
        if "batch" not in axes or len(set(axes)) != len(axes) or not set(axes) <= set(AXES):
            raise InvalidRequest(f"name 'batch' and any of 'time' and 'agent', each once, not {axes}")
        if "time" in axes and not layout.length:
            raise InvalidRequest("only a sequence buffer's batches have a time axis")
        schema, common = layout.schema, set()
        for name in [shared] if isinstance(shared, str) else shared:
            if not schema.under(name):
                raise InvalidRequest(f"shared names '{name}', which is not among {', '.join(schema.fields)}")
            common.update(schema.under(name))
        per_agent = {name: field.shape for name, field in schema.fields.items() if field.shape and name not in common}
        sizes = {"batch": len(self), "time": layout.length, "agent": count_agents(per_agent) if "agent" in axes else 0}

        def merged(array: Any, timed: bool = False, name: str | None = None) -> Any:
            has = ["batch", *["time"] * timed, *["agent"] * (name in per_agent)]
            return None if array is None else merge(array, has, {axis: sizes[axis] for axis in axes})

        batch = copy.copy(self)
        batch._layout, batch._update = None, _refuse_merged_update
        batch._fields = {
            name: merged(value, bool(layout.length) and name not in layout.first_only, name)
            for name, value in self._fields.items()
        }
        batch.data = schema.structure.fill(batch._fields)
        batch.ids, batch.probabilities = merged(self.ids), merged(self.probabilities)
        batch.step_ids, batch.valid = merged(self.step_ids, True), merged(self.valid, True)
        batch.discounts = merged(self.discounts, name=self._reward)
        return batch


def _refuse_merged_update(ids: Array, priorities: Any) -> None:
    raise InvalidRequest("a row has one priority: reduce over the merged axes and update the original batch")


def _optional(reply: Reply, name: str) -> Array | None:
    return owned(reply[name]) if name in reply else None
